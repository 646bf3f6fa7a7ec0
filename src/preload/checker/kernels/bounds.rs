//! What a checked kernel is told of its pointers.

use std::ops::Range;
use std::sync::Arc;

use devsan_instrument::{Argument, Form, Pointer, UNBOUNDED, Word, limit};
use devsan_shadow::{Extent, Origin, Role, Shadow, Shape, Site, Span};
use smallvec::SmallVec;

use super::mailbox::Slip;
use super::{CheckedKernel, Directory};
use crate::checker::work::null::LOWEST_DEVICE_ADDRESS;
use crate::checker::{Call, Checker};

/// The bounds of a null pointer. A kernel may add a whole address to one.
pub(super) const NOT_NULL: Span = Span::new(
    LOWEST_DEVICE_ADDRESS,
    i64::MAX as u64 - LOWEST_DEVICE_ADDRESS,
);

/// The last argument of a checked kernel.
pub type Table = SmallVec<[u64; 32]>;

/// One launch, or one node of a graph, with all that its records will need to be understood.
#[derive(Clone)]
pub struct CheckedLaunch {
    pub(super) kernel: Arc<CheckedKernel>,
    pub(super) slip: Slip,
    pub(super) shape: Shape,
    pub(super) arguments: SmallVec<[u8; 128]>,
    /// For each of the kernel's pointers, and then for each buffer that it searches.
    pub(super) bounds: SmallVec<[Bound; 4]>,
    /// See [`Shadow::displaced`].
    pub(super) displaced: u64,
    /// It is a node, which keeps its bounds however its buffers change.
    pub(super) is_replayed: bool,
    /// That of the index. While it is the same, no buffer has come or gone.
    pub(super) version: u64,
    /// The kernel's directory has all buffers.
    is_listed: bool,
    /// Where it was recorded, if another call submits it.
    pub site: Option<Site>,
}

#[derive(Clone, Copy)]
pub(super) enum Bound {
    None,
    Null(Argument),
    /// With the argument, unless the kernel has found the pointer in memory.
    Buffer(Option<Argument>, Extent),
    /// A pointer of this value, which is in no buffer. Each access through it is recorded.
    Stray(Option<Argument>, u64),
}

impl Bound {
    pub fn extent(&self) -> Option<&Extent> {
        if let Self::Buffer(_, extent) = self {
            Some(extent)
        } else {
            None
        }
    }

    #[inline]
    pub fn span(&self) -> Option<Span> {
        match self {
            Self::None => None,
            Self::Null(_) => Some(NOT_NULL),
            Self::Buffer(_, extent) => Some(extent.usable()),
            &Self::Stray(_, pointer) => Some(Span::new(pointer, 0)),
        }
    }
}

impl CheckedLaunch {
    /// The bytes of each argument of the original.
    #[inline]
    pub fn arguments(&self) -> impl Iterator<Item = &[u8]> {
        self.kernel
            .params()
            .iter()
            .map(|param| &self.arguments[param.clone()])
    }

    /// Those of an argument from its offset on.
    #[inline]
    pub(super) fn bytes(&self, Argument { index, offset }: Argument) -> &[u8] {
        let param = self.kernel.params().get(index);
        param
            .and_then(|param| self.arguments[param.clone()].get(offset..))
            .unwrap_or_default()
    }

    #[inline]
    pub(super) fn word(&self, argument: Argument) -> Option<u64> {
        self.bytes(argument)
            .first_chunk()
            .map(|&bytes| u64::from_ne_bytes(bytes))
    }

    #[inline]
    pub(super) fn extent_of(
        &self,
        shadow: &Shadow,
        argument: Argument,
        address: u64,
    ) -> Option<Extent> {
        let is_whole = self.kernel.params()[argument.index].len() == size_of::<u64>();
        let role = if is_whole {
            Role::Argument(argument.index as u16)
        } else {
            Role::Indirect
        };
        // A graph's stale pointers are found when it is launched. Its chunks may have had other sizes in the capture.
        let lasts = |Extent { described, .. }: &Extent| {
            described.phase.is_live() && described.origin != Origin::Chunk
        };
        shadow
            .extent_of(address, role, self.kernel.loaded.checked.has_plain_pointers)
            .filter(|extent| !self.is_replayed || lasts(extent))
    }

    /// An address has a buffer if just one of the arguments in it is a pointer.
    #[inline]
    fn bound_of(&self, shadow: &Shadow, pointer: &Pointer) -> Bound {
        let (mut chosen, mut null) = (None, None);
        for &argument in &pointer.added {
            // An offset may be as large as an address.
            let is_known = |address| shadow.innermost(address).is_some();
            match (self.word(argument), chosen) {
                (Some(0), _) => null = null.or(Some(argument)),
                (Some(word), _) if !NOT_NULL.contains(word) => {}
                (Some(word), Some((_, other))) if is_known(other) && is_known(word) => {
                    return Bound::None;
                }
                (Some(word), _) if chosen.is_none() || is_known(word) => {
                    chosen = Some((argument, word))
                }
                _ => {}
            }
        }
        let is_address = |&argument: &Argument| {
            self.word(argument)
                .is_some_and(|word| NOT_NULL.contains(word))
        };
        match chosen {
            _ if pointer.subtracted.iter().any(is_address) => Bound::None,
            Some((argument, address)) => self
                .extent_of(shadow, argument, address)
                .map_or(Bound::None, |extent| Bound::Buffer(Some(argument), extent)),
            None => null.map_or(Bound::None, Bound::Null),
        }
    }

    /// Adds the distinct live buffers that the arguments point into, as many as the kernel searches.
    fn add_searched(&mut self, shadow: &Shadow) {
        let (first, kernel) = (self.bounds.len(), self.kernel.clone());
        let words = kernel
            .params()
            .iter()
            .enumerate()
            .flat_map(|(index, param)| {
                (0..param.len())
                    .step_by(size_of::<u64>())
                    .map(move |offset| Argument { index, offset })
            });
        for argument in words {
            let address = self.word(argument).filter(|&word| NOT_NULL.contains(word));
            let extent = address.and_then(|address| self.extent_of(shadow, argument, address));
            let is_new = |extent: &Extent| {
                self.bounds[first..]
                    .iter()
                    .all(|bound| bound.span() != Some(extent.usable()))
            };
            let extent = extent.filter(|extent| extent.described.phase.is_live() && is_new(extent));
            self.bounds
                .extend(extent.map(|extent| Bound::Buffer(Some(argument), extent)));
        }
        self.bounds.resize(first + kernel.searched, Bound::None);
    }

    #[inline]
    pub fn fill(&self, table: &mut Table) {
        let (kernel, loaded) = (&self.kernel, &self.kernel.loaded);
        let span = |slot: usize| {
            self.bounds[slot]
                .span()
                .filter(|_| !kernel.is_excused(slot))
        };
        let searched = |nth: usize| span(loaded.checked.pointers.len() + nth).unwrap_or_default();
        let value = |word: &Word| match *word {
            Word::Records => loaded.mailbox.address_of(self.slip),
            Word::Flag => loaded.mailbox.address_of_flag(),
            Word::Launch => self.slip.launch.into(),
            Word::Start(pointer) => span(pointer).map_or(0, |span| span.start),
            Word::Limit { pointer, width } => {
                span(pointer).map_or(UNBOUNDED, |span| limit(span.len, width))
            }
            Word::Size(pointer) => span(pointer).map_or(UNBOUNDED, |span| span.len),
            Word::SizeOfLocal(index) => self
                .word(Argument { index, offset: 0 })
                .unwrap_or(UNBOUNDED),
            Word::Directory => loaded
                .directory
                .as_ref()
                .map_or(0, |directory| directory.address(self.is_listed)),
            Word::StartOfNth(nth) => searched(nth).start,
            Word::SizeOfNth(nth) => searched(nth).len,
            Word::Variable(ref name) => loaded.variables[name],
        };
        for word in &loaded.checked.table {
            table.push(value(word));
        }
        // A kernel that needs no word still takes one.
        table.push(0);
    }
}

impl Checker {
    /// Finds the bounds for a launch, or for a node of a graph if it `is_replayed`. `read` gives the bytes of an
    /// argument, by its index and its place among all. `None` if the launch lacks some, which is for the runtime to say.
    #[inline]
    pub fn bind<'a>(
        &self,
        call: &Call,
        kernel: Arc<CheckedKernel>,
        (shape, is_replayed): (Shape, bool),
        read: impl Fn(usize, &Range<usize>) -> &'a [u8],
    ) -> Option<Arc<[CheckedLaunch; 1]>> {
        let slip = kernel
            .loaded
            .mailbox
            .reserve(kernel.loaded.checked.records());
        let spare = self.state().kernels.log.spares.take();
        // It is large, so it is filled in where it stays.
        let mut made = spare.unwrap_or_else(|| {
            Arc::new([CheckedLaunch {
                kernel: kernel.clone(),
                slip,
                shape,
                arguments: SmallVec::new(),
                bounds: SmallVec::new(),
                displaced: 0,
                is_replayed,
                version: 0,
                is_listed: false,
                site: None,
            }])
        });
        let [launch] = Arc::get_mut(&mut made)?;
        (launch.kernel, launch.slip, launch.shape) = (kernel, slip, shape);
        (launch.is_replayed, launch.site) = (is_replayed, None);
        launch.arguments.clear();
        launch.bounds.clear();
        for (index, param) in launch.kernel.params().iter().enumerate() {
            while launch.arguments.len() < param.start {
                launch.arguments.push(0);
            }
            launch
                .arguments
                .extend_from_slice(read(index, param).get(..param.len())?);
        }
        let state = self.state();
        (launch.displaced, launch.version) = (state.shadow.displaced(), self.index.version());
        for pointer in &launch.kernel.loaded.checked.pointers {
            launch.bounds.push(match launch.kernel.loaded.checked.form {
                Form::Ptx => launch.bound_of(&state.shadow, pointer),
                Form::Spirv => launch.bound_or_stray(&state, pointer),
            });
        }
        let directory = launch.kernel.loaded.directory.as_ref();
        launch.is_listed =
            directory.is_some_and(|directory| directory.refresh(&state.shadow, launch.version));
        if launch.kernel.searched > 0 {
            launch.add_searched(&state.shadow);
        }
        drop(state);
        if launch.kernel.loaded.directory.is_some() && !launch.is_listed {
            Directory::say_that_it_is_full();
        }
        if !launch.kernel.loaded.checked.described.is_empty() {
            self.check_descriptors(call, launch);
        }
        Some(made)
    }
}
