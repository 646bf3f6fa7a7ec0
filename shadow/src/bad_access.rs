//! What a checked kernel has done outside the object that its address came from, or to bytes of it that nothing had written.

use crate::{Described, Kind, SourceLine};

#[derive(Clone, Debug)]
pub struct BadAccess {
    /// Its symbol.
    pub kernel: String,
    /// Of the instruction, and then of each call that it was inlined into. Empty if the code does not say.
    pub source: Vec<SourceLine>,
    pub effect: Effect,
    /// It is in bounds, and reads what nothing has written.
    pub is_unwritten: bool,
    pub width: u64,
    pub target: Target,
    /// From the start of the target.
    pub offset: i64,
    /// Of the target.
    pub size: u64,
    /// The indices of the block and of one thread that did it. `None` if a descriptor covers these bytes, which
    /// the kernel may or may not get to.
    pub position: Option<[[u32; 3]; 2]>,
    pub shape: Shape,
    /// The index of the argument that had the pointer, and how many the kernel takes.
    pub argument: Option<(usize, usize)>,
    /// That of the argument, if the code has it.
    pub argument_name: Option<String>,
    pub terms: Terms,
    /// The other buffer that has the address.
    pub victim: Option<Described>,
    /// The reason, if it has made the device fault.
    pub fault: Option<String>,
}

/// Whose words to use. What CUDA calls shared and local memory, OpenCL and SYCL call local and private.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Terms {
    Cuda,
    OpenCl,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Read,
    Write,
    Atomic,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// That of the finding.
    Buffer,
    /// That of the finding, which had been freed by the launch.
    FreedBuffer,
    Null,
    /// Memory of the host's that the device cannot reach.
    Host,
    /// An address with no memory.
    Nowhere,
    /// Memory of which the map knows nothing.
    Unknown,
    /// A module's, by its symbol.
    Variable(String),
    Shared(String),
    /// The shared memory that the launch has asked for.
    DynamicShared,
    Local,
    /// A variable, or one in shared or local memory: the kernel has not said which.
    Array,
}

/// The dimensions of a launch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Shape {
    /// Zeroes if the device has read it from memory.
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
}

impl BadAccess {
    pub fn kind(&self) -> Kind {
        match (&self.target, self.effect) {
            _ if self.is_unwritten => Kind::UninitializedRead,
            (Target::Null | Target::Host | Target::Nowhere, _) => Kind::InvalidPointer,
            (Target::FreedBuffer, _) => Kind::UseAfterFree,
            (_, Effect::Read) => Kind::OutOfBoundsRead,
            _ if self.offset < 0 => Kind::BufferUnderflow,
            _ => Kind::BufferOverflow,
        }
    }
}
