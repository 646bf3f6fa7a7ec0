//! The libraries between a program and its GPU runtime: which frames are theirs, which buffers
//! are their own, and how their pools are turned off. All that is known of each is in [`table`].

pub mod aten;
mod pools;
pub mod python;
mod pytorch;
pub mod sharing;
mod table;

use std::ffi::CStr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub use self::pools::{is_pool_on, note_watched, pools_left_on, turn_pools_off, would_have_pooled};
use self::table::{CLIENTS, WRAPPERS};
use crate::{options, stack};
use devsan_common::report::record::Frame;
use devsan_shadow::{Memory, StackId};

struct Client {
    /// A frame is the client's if it has any of these. The first client that fits has the frame.
    marks: &'static [Mark],
    owns: Owns,
    pool: Option<Pool>,
}

enum Mark {
    /// How the file name of the frame's module starts.
    Module(&'static str),
    /// A part of the path of its module, or of its source file if it has no module.
    Package(&'static str),
    /// A part of the path of its source file, for code that is compiled into the program.
    Header(&'static str),
    /// The name of its function, for code that is linked into the program. It may end in `*`.
    Function(&'static str),
}

/// Which of the buffers that a client allocates are its own, rather than its caller's.
enum Owns {
    Nothing,
    Everything,
    /// Those allocated beneath one of these functions.
    Beneath(&'static [&'static str]),
    /// Its pool's slabs, which cannot be told from other buffers while the pool is on.
    Slabs,
    /// Its arrays, which Python does not promise to free at exit. A scope may be asked to report
    /// them, but for the workspaces: those with one of these marks anywhere on their stack.
    Arrays(&'static [Mark]),
    /// What is left outside any scope, for the same reason.
    WhatOutlivesScopes,
}

/// Who would be blamed for a leak.
#[derive(Clone, Copy, Hash)]
pub enum LeakOwner {
    Process,
    Scope {
        counts_arrays: bool,
    },
    /// The scope, which counts arrays, for an array inside a pool.
    ScopeOfPooledArray,
}

struct Pool {
    /// For the launcher's closing line.
    name: &'static str,
    switch: Switch,
    /// Other variables that decide on the pool, each with the value that turns it off, if one does.
    /// If the user has set one of them, devsan sets nothing.
    rivals: &'static [(&'static str, Option<&'static str>)],
    /// Another variable that is set with the switch.
    companion: Option<(&'static str, &'static str)>,
    /// Which buffers it pools, by their kind and size, unless that is all.
    takes: Option<fn(Memory, u64) -> bool>,
}

enum Switch {
    /// A variable, and the value of it that turns the pool off and changes nothing else.
    Harmless(&'static str, &'static str),
    /// A variable and a value that turn it off at a cost in speed or features.
    Costly(&'static str, &'static str),
    /// A costly switch that has a better value where there is an NVIDIA GPU.
    CostlyByGpu {
        name: &'static str,
        nvidia: &'static str,
        other: &'static str,
    },
    /// A variable of devsan's own, for a client that has none. `frameworks.py` makes it `off`.
    InPython(&'static str),
    /// A key among other settings. See [`pytorch`].
    PyTorch,
    /// The client has no way to do without its pool.
    Missing,
}

impl Mark {
    fn fits(&self, frame: &Frame) -> bool {
        let (module, file) = (frame.module.as_deref(), frame.file.as_deref());
        match *self {
            Self::Module(start) => {
                let name = module.and_then(|path| path.rsplit('/').next());
                name.is_some_and(|name| name.starts_with(start))
            }
            Self::Package(part) => module.or(file).is_some_and(|path| path.contains(part)),
            Self::Header(part) => file.is_some_and(|path| path.contains(part)),
            Self::Function(name) => is_named(frame, name),
        }
    }
}

fn is_named(frame: &Frame, pattern: &str) -> bool {
    let name = frame.function.as_deref().unwrap_or_default();
    match pattern.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name == pattern,
    }
}

fn client_of(frame: &Frame) -> Option<&'static Client> {
    first_with(CLIENTS, frame)
}

fn first_with(clients: &'static [Client], frame: &Frame) -> Option<&'static Client> {
    clients
        .iter()
        .find(|client| client.marks.iter().any(|mark| mark.fits(frame)))
}

pub fn is_wrapper_frame(frame: &Frame) -> bool {
    first_with(WRAPPERS, frame).is_some()
}

fn client_at(module: &str) -> Option<&'static Client> {
    client_of(&Frame {
        module: Some(module.into()),
        ..Frame::default()
    })
}

pub fn file_name(path: &CStr) -> &[u8] {
    path.to_bytes()
        .rsplit(|&byte| byte == b'/')
        .next()
        .unwrap_or_default()
}

/// The module at `path` has been loaded, and its constructors have yet to run.
pub fn note_module(path: &CStr, imports: impl Fn(&CStr) -> bool) {
    match file_name(path) {
        name if name.starts_with(b"libc10_cuda") => pytorch::is_loading(true),
        name if name.starts_with(b"libc10_hip") => pytorch::is_loading(imports(c"hipMallocAsync")),
        _ => {}
    }
    let is_in = |package| path.to_string_lossy().contains(package);
    let (tracks_arrays, checks_kernels) =
        (options::get().track_arrays, options::get().checks_kernels());
    if (tracks_arrays || checks_kernels) && is_in(table::CUPY)
        || checks_kernels && is_in(table::NUMBA)
    {
        python::await_interpreter();
    }
    sharing::note_module(path);
}

/// NVTX looks for a tool in the library that this variable names, which the empty name makes the whole
/// process. A profiler that has set it keeps it, and a child without devsan finds no tool.
pub fn invite_nvtx() {
    const TOOL: &str = "NVTX_INJECTION64_PATH";
    if options::get().track_arrays && std::env::var_os(TOOL).is_none() {
        crate::sys::set_variable(TOOL, "");
    }
}

/// Whether the frame is in a runtime, a framework or the system, rather than in the user's code.
pub fn is_vendor_frame(frame: &Frame) -> bool {
    client_of(frame).is_some()
}

/// The same for a file of a kernel's source.
pub fn is_vendors_kernel_source(path: &str) -> bool {
    let frame = Frame {
        file: Some(path.into()),
        ..Frame::default()
    };
    is_vendor_frame(&frame)
        || table::TOOLKIT_HEADERS
            .iter()
            .any(|folder| path.contains(folder))
}

/// Whether a buffer that was allocated from `stack` belongs to a client, and so is no leak.
///
/// Only the frames inside the user's innermost one have a say: what a callback or a plugin
/// allocates is the user's, whoever called it.
pub fn runtime_owns(stack: &[Frame], leak_owner: LeakOwner) -> bool {
    let has = |mark: &Mark| stack.iter().any(|frame| mark.fits(frame));
    let mut clients = stack.iter().map_while(|frame| {
        Some((
            frame,
            client_of(frame).or_else(|| first_with(WRAPPERS, frame))?,
        ))
    });
    clients.any(|(frame, client)| match client.owns {
        Owns::Nothing => false,
        Owns::Everything => true,
        Owns::Beneath(functions) => functions.iter().any(|name| is_named(frame, name)),
        Owns::Slabs => client.pool.as_ref().is_some_and(Pool::is_on),
        Owns::Arrays(workspaces) => match leak_owner {
            LeakOwner::ScopeOfPooledArray => workspaces.iter().any(has),
            LeakOwner::Scope {
                counts_arrays: true,
            } => client.pool.as_ref().is_some_and(Pool::is_on) || workspaces.iter().any(has),
            _ => true,
        },
        Owns::WhatOutlivesScopes => matches!(leak_owner, LeakOwner::Process),
    })
}

/// What to call the work of a thread that has none of the user's frames, if that is PyTorch's backward pass.
pub fn backward_pass(stack: &[&Frame]) -> Option<String> {
    let functions = || {
        stack
            .iter()
            .filter_map(|frame| frame.function.as_deref()?.strip_prefix("torch::autograd::"))
    };
    functions()
        .find(|name| name.starts_with("Engine::"))
        .filter(|_| !stack.iter().any(|frame| frame.is_own()))?;
    let node = functions().find_map(|name| name.split_once("::apply(")?.0.rsplit("::").next());
    Some(node.map_or("the backward pass".into(), |node| {
        format!("the backward pass, in {node}")
    }))
}

/// Whether a call from `stack` is part of a launch by Triton.
pub fn is_launcher(stack: StackId) -> bool {
    let line = stack::get(stack).and_then(|stack| stack.lines.first());
    line.is_some_and(|line| line.file.contains(table::TRITON))
}

/// Whether each pointer that a kernel takes is the start of an array, and never the end of another.
pub fn takes_only_starts(kernel: &str, stack: StackId) -> bool {
    array_of_pointers(kernel).is_some() || is_launcher(stack)
}

/// Whether a graph that is made from `stack` is replayed only while its inputs have their old addresses.
/// The arrays there may well be new ones.
pub fn checks_addresses_of_graph(stack: StackId) -> bool {
    let mut lines = stack::get(stack).into_iter().flat_map(|stack| &stack.lines);
    lines.any(|line| line.file.contains(table::INDUCTOR))
}

/// If a library launches its own kernel from `stack`: the frames up to the first of that library's.
pub fn stock_launcher(stack: StackId) -> Option<StackId> {
    let (depth, _) = first_module(stack).filter(|&(_, name)| is_stock_library(name))?;
    Some(stack::innermost(stack, depth + 1))
}

/// Whether a call from `stack` is that of PyTorch's allocator.
#[inline]
pub fn is_pytorchs_allocator(stack: StackId) -> bool {
    /// It calls from few places, and each is asked about for every tensor.
    static KNOWN: [AtomicU32; 16] = [const { AtomicU32::new(u32::MAX) }; _];
    let known = &KNOWN[stack.0 as usize % KNOWN.len()];
    known.load(Relaxed) == stack.0 || {
        let is_allocator = first_module(stack).is_some_and(|(_, name)| name.starts_with("libc10_"));
        is_allocator
            .then(|| known.store(stack.0, Relaxed))
            .is_some()
    }
}

/// Whether a call from `stack` is that of a runtime that answers a driver's error with an exception or an abort.
pub fn stops_at_errors(stack: StackId) -> bool {
    let modules = stack::get(stack)
        .into_iter()
        .flat_map(|stack| stack.frames.iter())
        .filter_map(|frame| frame.module);
    let starts = |name: &str, starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    let caller = modules
        .map(|module| module.file_name())
        .find(|name| !starts(name, table::GO_BETWEENS));
    caller.is_some_and(|name| starts(name, table::STOPPING_RUNTIMES))
}

/// Whether a copy is a solver's own, or SYCL's moving a whole buffer to a host task, as for the text of a `sycl::stream`.
pub fn moves_for_itself(frames: &[Frame]) -> bool {
    let has = |name| frames.iter().any(|frame| is_named(frame, name));
    let is_solvers = |frame| table::SOLVERS.iter().any(|mark| mark.fits(frame));
    frames.iter().any(is_solvers)
        || has("sycl::_V1::detail::MemCpyCommand::*")
            && !has("sycl::_V1::detail::addHostAccessorAndWait*")
}

/// Whether a call from `stack` is NCCL's.
pub fn is_nccl(stack: StackId) -> bool {
    first_module(stack).is_some_and(|(_, name)| name.starts_with("libnccl"))
}

/// The depth and the file name of the innermost module of `stack`, but for CUDA's front end.
fn first_module(stack: StackId) -> Option<(usize, &'static str)> {
    let frames = stack::get(stack)?.frames.iter().enumerate();
    let mut modules = frames.filter_map(|(depth, frame)| Some((depth, frame.module?.file_name())));
    modules.find(|(_, name)| !name.starts_with("libcudart"))
}

fn is_stock_library(name: &str) -> bool {
    table::STOCK_LIBRARIES
        .iter()
        .any(|start| name.starts_with(start))
}

/// Whether a kernel that was launched from `stack` comes with a framework or a math library.
pub fn is_stock_kernel(kernel: &str, stack: StackId) -> bool {
    first_module(stack).is_some_and(|(_, name)| is_stock_library(name))
        || kernel.starts_with(table::STOCK_KERNELS)
}

/// Whether a call from `stack` is a math library's or a framework's, be it through SYCL.
pub fn is_stock_call(stack: StackId) -> bool {
    let modules = stack::get(stack)
        .into_iter()
        .flat_map(|stack| stack.frames.iter())
        .filter_map(|frame| frame.module);
    let mut names = modules.map(|module| module.file_name());
    let caller = names.find(|name| {
        !["libze_", "libur_", "libsycl"]
            .iter()
            .any(|layer| name.starts_with(layer))
    });
    caller.is_some_and(|name| is_stock_library(name) || is_self_contained(name))
}

/// Whose kernels an image has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loader {
    /// They come precompiled, or from a compiler of a library's own.
    Library,
    /// PyTorch has compiled them as it ran.
    Framework,
    Program,
}

/// `home` is the module that the image lies in, if any, and `stack` gives that of the call which loads it.
pub fn loader_of_code(home: Option<&str>, stack: impl FnOnce() -> StackId) -> Loader {
    if let Some(home) = home {
        return client_at(home).map_or(Loader::Program, |_| Loader::Library);
    }
    match first_module(stack()) {
        Some((_, name)) if is_self_contained(name) => Loader::Library,
        Some((_, name)) if is_stock_library(name) => Loader::Framework,
        _ => Loader::Program,
    }
}

/// Whether the module at `path` is a library whose buffers and kernels are all its own business.
pub fn is_self_contained(path: &str) -> bool {
    client_at(path).is_some_and(|client| matches!(client.owns, Owns::Everything))
}

/// The parameter of a kernel that is an array of pointers, all of which the kernel follows.
pub fn array_of_pointers(kernel: &str) -> Option<u16> {
    let mut known = table::ARRAYS_OF_POINTERS.iter();
    known
        .find(|array| kernel.starts_with(array.0))
        .map(|array| array.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runtime_owns(stack: &[Frame]) -> bool {
        super::runtime_owns(stack, LeakOwner::Process)
    }

    fn stack(frames: &[(&str, &str)]) -> Vec<Frame> {
        let frame = |&(module, function): &(&str, &str)| Frame {
            module: Some(module.into()),
            function: Some(function.into()),
            ..Frame::default()
        };
        frames.iter().map(frame).collect()
    }

    const MAIN: (&str, &str) = ("/home/me/model", "main");
    const CUDART: (&str, &str) = ("/opt/cuda/lib/libcudart.so.13", "cudaMalloc");
    const CUBLAS: (&str, &str) = ("/opt/cuda/lib/libcublas.so.13", "cublasCreate_v2");
    const TORCH: (&str, &str) = ("/venv/site-packages/torch/lib/libtorch_cpu.so", "call");

    #[test]
    fn a_library_owns_what_it_allocates_but_not_what_passes_through_it() {
        assert!(runtime_owns(&stack(&[CUDART, CUBLAS, MAIN])));
        assert!(!runtime_owns(&stack(&[CUDART, MAIN])));
        assert!(!runtime_owns(&[]));
    }

    #[test]
    fn math_and_communication_libraries_keep_their_buffers_until_exit() {
        for library in [
            "libmkl_sycl_blas.so.5",
            "libdnnl.so.3",
            "libccl.so.1",
            "libmpi.so.12",
            "libamdocl64.so",
        ] {
            assert!(
                runtime_owns(&stack(&[(library, "call"), MAIN])),
                "{library}"
            );
        }
    }

    #[test]
    fn what_a_plugin_allocates_is_the_users_whoever_called_it() {
        let plugin = ("/home/me/my_op.so", "forward");
        assert!(runtime_owns(&stack(&[CUDART, TORCH, MAIN])));
        assert!(!runtime_owns(&stack(&[CUDART, plugin, TORCH, MAIN])));
    }

    #[test]
    fn a_folder_of_the_users_that_is_named_after_a_framework_is_not_that_framework() {
        let python = |file: &str| Frame {
            file: Some(file.into()),
            ..Frame::default()
        };
        assert!(is_vendor_frame(&python("/venv/site-packages/torch/a.py")));
        assert!(!is_vendor_frame(&python("/home/me/torch/train.py")));
    }
}
