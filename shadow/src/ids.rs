//! Names for the things that the shadow map keeps track of.

use std::num::NonZeroU32;

/// A host stack, interned by whoever captured it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StackId(pub u32);

impl StackId {
    pub const NONE: Self = Self(0);
}

/// One call that the program made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    /// The name of the runtime's function. The second reference keeps it to one word of a record.
    pub call: &'static &'static str,
    pub stack: StackId,
    pub thread: u32,
}

/// One of the runtimes in a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RuntimeId(pub u8);

/// A runtime's own handle to an object. Two runtimes may use the same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub RuntimeId, pub u64);

/// Where a device is, in its runtime's own terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// The context that its memory ends with, if there is one.
    pub context: Option<Id>,
    pub gpu: Id,
    pub heap: Heap,
}

/// A part of a GPU's memory that has a quarantine to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Heap {
    Main,
    /// Stream-ordered memory.
    Ordered,
    /// Host memory, which takes none of the GPU's.
    Host,
}

/// One [`Place`], from the start of its context to the end. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DeviceId(pub(crate) u32);

impl DeviceId {
    /// The device of a chunk whose pool lies in memory that no hook has seen.
    pub const NONE: Self = Self(0);
}

/// A test, or one fuzz input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScopeId(pub NonZeroU32);

/// An interned kernel name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelId(pub(crate) NonZeroU32);

/// One of a runtime's pools of stream-ordered memory. Unlike its handle, this is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PoolId(pub NonZeroU32);

/// One stream, from its creation to its end. Unlike its handle, this is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamId(pub NonZeroU32);

/// How far a stream had been given work at some time. It is packed because every record has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(Rust, packed(4))]
pub struct StreamPoint {
    pub stream: StreamId,
    /// A stream reaches its points in this order.
    pub sequence: u64,
}

/// Names one buffer for good: a later buffer at the same address has another `BufferRef`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BufferRef {
    pub(crate) entry: u32,
    pub(crate) generation: u32,
}

impl BufferRef {
    /// Where a range of them starts.
    pub(crate) const FIRST: Self = Self {
        entry: 0,
        generation: 0,
    };
}
