//! A launch, and the three kinds of code that it may have.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use crate::api::device::{MAX_GROUP, SUB_GROUPS};
use crate::engine::EngineId;
use crate::memory::Reach;
use crate::program::Program;
use crate::remote::Ending;
use crate::wire::{Argument, Request, Shape};
use crate::{Gpu, lock, notices};
use devsan_spirv::{Divergence, Entry, Parameter};

/// A host function that stands for a kernel. It reaches the GPU's memory only through the two functions that it is
/// given, which return non-zero after a fault.
pub type KernelFn = extern "C" fn(arguments: &[u64; HOST_ARGUMENTS], load: Move, store: Move);
pub type Move = extern "C" fn(to: usize, from: usize, size: usize) -> i32;
pub const HOST_ARGUMENTS: usize = 16;

pub enum Code {
    /// It runs once, whatever the grid, and takes so many words.
    Host(KernelFn, usize),
    Spirv(Arc<Program>, Entry),
    /// It is skipped, but still takes its turn, and uses its buffers until then.
    Native(String),
}

#[derive(Clone)]
pub struct Launch {
    pub code: Arc<Code>,
    arguments: Arc<Vec<Argument>>,
    pub shape: Shape,
    /// Where the counts of groups are when its turn comes, unless they are in `shape`.
    pub counts: Option<usize>,
    /// Unless these flags are zero, it may use buffers that are not among its arguments.
    pub indirect: u32,
}

impl Code {
    /// `None` for a format that is not understood.
    pub fn parameter_count(&self) -> Option<usize> {
        match self {
            Self::Host(_, count) => Some(*count),
            Self::Spirv(_, entry) => Some(entry.parameters.len()),
            Self::Native(_) => None,
        }
    }

    pub fn parameter(&self, index: usize) -> Parameter {
        match self {
            Self::Spirv(_, entry) => entry
                .parameters
                .get(index)
                .copied()
                .unwrap_or(Parameter::Pointer),
            Self::Host(..) | Self::Native(_) => Parameter::Pointer,
        }
    }

    /// The most work-items in a sub-group, and why a work-group must be just one, if it must. The caller must not have the driver's lock.
    pub fn sub_groups(&self) -> (u32, Option<String>) {
        let Self::Spirv(program, entry) = self else {
            return (SUB_GROUPS[0], None);
        };
        let divergence = program.divergence(entry);
        let why = divergence
            .and_then(|_| lock().executor().ok())
            .and_then(|executor| executor.forbids_divergence().map(String::from));
        let is_widened = entry.sub_group_size == 0
            && divergence == Some(Divergence::BySubGroup)
            && why.is_some();
        (
            if is_widened {
                MAX_GROUP
            } else {
                entry.sub_group_size.max(SUB_GROUPS[0])
            },
            why,
        )
    }

    /// `value` is empty for a null pointer, which SYCL also passes for any eight bytes of zeroes.
    fn argument(&self, index: usize, size: usize, value: &[u8]) -> Argument {
        match self.parameter(index) {
            Parameter::Local => Argument::Local(size),
            Parameter::Value(size) => Argument::Value(
                value
                    .iter()
                    .copied()
                    .chain(std::iter::repeat(0))
                    .take(size)
                    .collect(),
            ),
            Parameter::Pointer | Parameter::Object => Argument::Pointer(first_word(value)),
        }
    }
}

pub fn first_word(bytes: &[u8]) -> usize {
    bytes
        .iter()
        .take(size_of::<usize>())
        .rev()
        .fold(0, |word, &byte| word << 8 | usize::from(byte))
}

impl Launch {
    pub fn new(code: Arc<Code>) -> Self {
        let arguments = (0..code.parameter_count().unwrap_or(0))
            .map(|index| code.argument(index, 0, &[]))
            .collect();
        let shape = Shape {
            groups: [1; 3],
            group_size: [1; 3],
            offset: [0; 3],
        };
        Self {
            code,
            arguments: Arc::new(arguments),
            shape,
            counts: None,
            indirect: 0,
        }
    }

    /// `None` if the kernel has no such parameter.
    pub fn set_argument(&mut self, index: usize, size: usize, value: &[u8]) -> Option<()> {
        /// Far more than the bytes of arguments that a GPU has room for.
        const MOST: usize = 1 << 16;
        (index < self.code.parameter_count().unwrap_or(MOST)).then_some(())?;
        let arguments = Arc::make_mut(&mut self.arguments);
        arguments.resize(arguments.len().max(index + 1), Argument::Pointer(0));
        arguments[index] = self.code.argument(index, size, value);
        Some(())
    }

    fn pointers(&self) -> impl Iterator<Item = usize> {
        self.arguments.iter().filter_map(|argument| {
            if let Argument::Pointer(address) = argument {
                Some(*address)
            } else {
                None
            }
        })
    }

    pub fn uses(&self, buffer: &Range<usize>) -> bool {
        self.indirect != 0 || self.pointers().any(|address| buffer.contains(&address))
    }

    /// Runs it to its end. The caller must not have the driver's lock.
    pub fn run(&self, engine: EngineId) {
        match &*self.code {
            Code::Host(function, _) => {
                let mut words = self.pointers();
                function(
                    &std::array::from_fn(|_| words.next().unwrap_or(0) as u64),
                    load,
                    store,
                );
            }
            Code::Native(name) => {
                notices::skipped(name, "its module is a GPU's machine code, and not SPIR-V")
            }
            Code::Spirv(program, entry) => match self.run_remotely(engine, program, entry) {
                Ending::Done => {}
                Ending::Skipped(why) => notices::skipped(&entry.name, &why),
                Ending::Lost(loss) => lock().lose(loss),
            },
        }
    }

    fn run_remotely(&self, engine: EngineId, program: &Program, entry: &Entry) -> Ending {
        if entry.parameters.contains(&Parameter::Object) {
            return Ending::Skipped("it takes an image or a sampler".into());
        }
        let mut shape = self.shape;
        let [columns, rows, layers] = shape.group_size;
        if let (width, Some(why)) = self.code.sub_groups()
            && (columns > width || rows * layers > 1)
        {
            return Ending::Skipped(why);
        }
        let is_lost = self.counts.is_some_and(|counts| {
            load(
                shape.groups.as_mut_ptr().addr(),
                counts,
                size_of_val(&shape.groups),
            ) != 0
        });
        if is_lost || shape.groups.contains(&0) {
            return Ending::Done;
        }
        self.send(engine.number(), program, entry, shape)
    }

    /// Whether the engine can build its kernel. The caller must not have the driver's lock.
    pub fn builds(&self) -> bool {
        static LANE: Mutex<u64> = Mutex::new(u64::MAX);
        let Code::Spirv(program, entry) = &*self.code else {
            return true;
        };
        let (lane, shape) = (
            LANE.lock().unwrap_or_else(PoisonError::into_inner),
            Shape {
                groups: [0; 3],
                ..self.shape
            },
        );
        matches!(self.send(*lane, program, entry, shape), Ending::Done)
    }

    fn send(&self, lane: u64, program: &Program, entry: &Entry, shape: Shape) -> Ending {
        let executor = lock().executor();
        executor.map_or_else(Ending::Skipped, |executor| {
            let program = program.load(&executor);
            executor.run(
                lane,
                &Request::Launch {
                    lane,
                    program,
                    kernel: entry.name.clone(),
                    arguments: self.arguments.to_vec(),
                    shape,
                },
            )
        })
    }
}

impl Gpu {
    /// Before Xe2, every unused address leads to a scratch page.
    pub fn has_scratch_page(&self) -> bool {
        self.quirks.architecture < 20
    }

    fn access_in_kernel(&mut self, to: (usize, Reach), from: (usize, Reach), size: usize) -> i32 {
        self.lost |= self.memory.copy(to, from, size).is_err() && !self.has_scratch_page();
        self.lost.into()
    }
}

extern "C" fn load(local: usize, from: usize, size: usize) -> i32 {
    lock().access_in_kernel((local, Reach::Local), (from, Reach::MappingsOnly), size)
}

extern "C" fn store(to: usize, local: usize, size: usize) -> i32 {
    lock().access_in_kernel((to, Reach::MappingsOnly), (local, Reach::Local), size)
}
