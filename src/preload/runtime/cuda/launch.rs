//! Kernel launches: the kernel's name, and the words of its arguments that may be pointers.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use devsan_shadow::{KernelId, Role, Step};
use hashbrown::HashMap;

use super::abi::*;
use super::driver::*;
use super::stream::{StackRation, Stream};
use crate::checker;
use crate::process::hook::hooks;
use crate::process::{Call, Lock};
use crate::report::sink;

struct Kernel {
    id: KernelId,
    stacks: StackRation,
    /// `None` if the driver is too old to tell.
    words: Option<Vec<Word>>,
    /// Those that are still read once launches are routine. Structures may have hundreds.
    pointers: OnceLock<Vec<Place>>,
}

struct Word {
    place: Place,
    has_held_buffer: AtomicBool,
}

/// Where 8 bytes of the arguments are.
#[derive(Clone, Copy)]
struct Place {
    argument: u16,
    in_argument: u16,
    /// Among all the arguments, when they come as one block.
    in_block: u16,
    /// The driver knows no types. An argument of exactly 8 bytes is taken for a pointer if it holds
    /// a buffer's address. The words of a larger one may be unused, so they are never accused.
    role: Role,
}

impl Word {
    fn all_of(argument: usize, offset: usize, size: usize) -> impl Iterator<Item = Self> {
        let argument = argument as u16;
        let role = if size == 8 {
            Role::Argument(argument)
        } else {
            Role::Indirect
        };
        (0..size as u16 / 8).map(move |word| {
            let (in_argument, in_block) = (8 * word, offset as u16 + 8 * word);
            let place = Place {
                argument,
                in_argument,
                in_block,
                role,
            };
            Self {
                place,
                has_held_buffer: AtomicBool::new(false),
            }
        })
    }
}

const STACKS_PER_KERNEL: u32 = 32;

static KERNELS: Lock<Option<HashMap<Handle, Arc<Kernel>>>> = Lock::new(None);

/// Handles may be about to stand for other kernels.
pub fn forget_kernels() {
    *KERNELS.lock() = None;
}

impl Kernel {
    #[inline]
    fn of(handle: Handle) -> Arc<Self> {
        let known = KERNELS
            .lock()
            .as_ref()
            .and_then(|kernels| kernels.get(&handle).cloned());
        known.unwrap_or_else(|| {
            let kernel = Arc::new(apart_from_captures(|| Self::describe(handle)));
            KERNELS
                .lock()
                .get_or_insert_default()
                .insert(handle, kernel.clone());
            kernel
        })
    }

    /// A launch takes a `CUfunction` or a `CUkernel`, and each has its own queries.
    #[cold]
    fn describe(handle: Handle) -> Self {
        type Name = unsafe fn(&mut *const c_char, Handle) -> Status;
        type Info = unsafe fn(Handle, usize, &mut usize, &mut usize) -> Status;
        let queries: [(Name, Info); 2] = [
            (cuFuncGetName, cuFuncGetParamInfo),
            (cuKernelGetName, cuKernelGetParamInfo),
        ];
        for (name_of, info_of) in queries {
            // SAFETY: the driver refuses a handle of the other type, and gives a C string.
            let name =
                unsafe { get(|name| name_of(name, handle)).map(|name| CStr::from_ptr(name)) };
            let Ok(name) = name else { continue };
            let parameter = |index| {
                let mut offset = 0;
                // SAFETY: the handle is of this type, and the pointers are to locals.
                let size = get(|size| unsafe { info_of(handle, index, &mut offset, size) });
                size.map(|size| Word::all_of(index, offset, size))
            };
            let words = (0..).map_while(|index| parameter(index).ok()).flatten();
            let is_known = !matches!(parameter(0), Err(ERROR_NOT_SUPPORTED));
            return Self::new(&name.to_string_lossy(), is_known.then(|| words.collect()));
        }
        sink::note("the name and the arguments of a kernel are unknown before CUDA 12.4");
        Self::new("<unknown>", None)
    }

    fn new(name: &str, words: Option<Vec<Word>>) -> Self {
        let (stacks, pointers) = (StackRation::new(STACKS_PER_KERNEL), OnceLock::new());
        Self {
            id: checker::kernel(name),
            stacks,
            words,
            pointers,
        }
    }

    /// Every word, while noting which of them hold buffers.
    #[cold]
    fn study(&self, read: impl Fn(&Place) -> Option<(Role, Pointer)>) -> Vec<(Role, Pointer)> {
        let note = |word: &Word| {
            let (role, value) = read(&word.place)?;
            if role == Role::Indirect && checker::lookup(value).is_some() {
                word.has_held_buffer.store(true, Relaxed);
            }
            Some((role, value))
        };
        self.words.iter().flatten().filter_map(note).collect()
    }

    #[inline]
    fn pointers(&self) -> &[Place] {
        let is_pointer =
            |word: &&Word| word.place.role != Role::Indirect || word.has_held_buffer.load(Relaxed);
        let choose = || {
            self.words
                .iter()
                .flatten()
                .filter(is_pointer)
                .map(|word| word.place)
                .collect()
        };
        self.pointers.get_or_init(choose)
    }
}

/// The block of arguments that `extra` names, if it does.
///
/// # Safety
///
/// `extra` is null, or a list of keys and values as `cuLaunchKernel` takes it.
unsafe fn packed<'a>(mut extra: Arguments) -> &'a [u8] {
    let (mut start, mut size) = (std::ptr::null(), 0);
    // SAFETY: the caller says so.
    unsafe {
        while let Some(key) = extra
            .as_ref()
            .map(|key| key.addr())
            .filter(|&key| key != LAUNCH_PARAM_END)
        {
            let value = *extra.add(1);
            match key {
                LAUNCH_PARAM_BUFFER_POINTER => start = value.cast(),
                LAUNCH_PARAM_BUFFER_SIZE => {
                    size = value.cast::<usize>().as_ref().map_or(0, |size| *size)
                }
                _ => {}
            }
            extra = extra.add(2);
        }
        array(start, size)
    }
}

/// Checks a launch, whose `arguments` and `extra` are as the driver's documentation demands.
#[inline]
pub fn check(call: &Call, function: Handle, arguments: Arguments, extra: Arguments) -> Step {
    let kernel = Kernel::of(function);
    // SAFETY: the driver reads the same list.
    let block = unsafe { packed(extra) };
    let read = |place: &Place| {
        let word = if arguments.is_null() {
            Pointer::from_ne_bytes(*block.get(place.in_block.into()..)?.first_chunk()?)
        } else {
            // SAFETY: the driver reads the same bytes of the same argument.
            unsafe {
                let argument = *arguments.add(place.argument.into());
                argument
                    .byte_add(place.in_argument.into())
                    .cast::<Pointer>()
                    .read_unaligned()
            }
        };
        could_be_buffer(word).then_some((place.role, word))
    };
    let anywhere = kernel.words.is_none();
    if kernel.stacks.draw(call) {
        checker::launch(call, kernel.id, kernel.study(read), anywhere)
    } else {
        checker::launch(
            call,
            kernel.id,
            kernel.pointers().iter().filter_map(read),
            anywhere,
        )
    }
}

/// Spares the look-up for counts, strides and most floats.
#[inline]
fn could_be_buffer(word: Pointer) -> bool {
    (1 << 32..1 << 56).contains(&word)
}

#[inline]
fn launch(call: &Call, stream: Handle, step: Step, real: impl FnOnce() -> Status) -> Status {
    Stream::named(call, stream).submitted(call, real(), [step])
}

hooks! { pub static HOOKS in DRIVER, exported = true;
    fn cuLaunchKernel | cuLaunchKernel_ptsz(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, x: u32, y: u32, z: u32,
        shared_bytes: u32, stream: Handle, arguments: Arguments, extra: Arguments,
    ) -> Status = |call, pass, _| launch(call, stream, check(call, function, arguments, extra), pass);

    fn cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, x: u32, y: u32, z: u32,
        shared_bytes: u32, stream: Handle, arguments: Arguments,
    ) -> Status = |call, pass, _| launch(call, stream, check(call, function, arguments, std::ptr::null()), pass);

    fn cuLaunchKernelEx | cuLaunchKernelEx_ptsz(
        config: *const LaunchConfig, function: Handle, arguments: Arguments, extra: Arguments,
    ) -> Status = |call, pass, _| {
        // SAFETY: the driver reads the same structure.
        let Some(config) = (unsafe { config.as_ref() }) else { return pass() };
        launch(call, config.stream, check(call, function, arguments, extra), pass)
    };
}
