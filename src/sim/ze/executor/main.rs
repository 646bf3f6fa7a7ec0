//! The process in which the simulated Intel GPU runs SPIR-V kernels, on an OpenCL engine for the CPU.
//!
//! It has the GPU's memory at the GPU's addresses, and none of the program's. So a kernel reaches what it would reach
//! on hardware, and the engine's libraries and signal handlers stay out of the program.
//!
//! Its standard input is a socket to the driver, and it ends when that closes.

mod engine;
mod faults;
mod pocl;
#[path = "../wire.rs"]
mod wire;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::{Arc, LazyLock, Mutex, PoisonError, mpsc};

use self::engine::{Engine, Launch, Program};
use self::wire::{Reply, Request};

static ENGINE: LazyLock<Result<Engine, String>> = LazyLock::new(Engine::find);

fn main() {
    // SAFETY: nothing here has opened a descriptor yet. The program's would keep its pipes and locks from closing.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{}", panic.payload_as_str().unwrap_or_default());
        end()
    }));
    faults::start(std::env::args().any(|argument| argument == wire::SCRATCH_PAGE));
    let (mut programs, mut lanes) = (HashMap::new(), HashMap::new());
    let mut requests = BufReader::new(io::stdin());
    while let Ok(request) = wire::receive(&mut requests) {
        match request {
            Request::Map {
                address,
                size,
                path,
                offset,
            } => map(address, size, &path, offset),
            // SAFETY: the range is the GPU's, and nothing but a kernel points into it.
            Request::Unmap { address, size } => _ = unsafe { libc::munmap(address as _, size) },
            Request::Load { program, modules } => {
                _ = programs.insert(program, Arc::new(Program::new(modules)))
            }
            Request::Unload { program } => _ = programs.remove(&program),
            Request::Divergence { lane } => reply(&match &*ENGINE {
                Ok(engine) if engine.is_pocl => Reply::Skipped {
                    lane,
                    why: pocl::NO_DIVERGENCE.into(),
                },
                _ => Reply::Done { lane },
            }),
            Request::Launch {
                lane,
                program,
                kernel,
                arguments,
                shape,
            } => {
                let launch = Launch {
                    program: programs[&program].clone(),
                    kernel,
                    arguments,
                    shape,
                };
                lanes
                    .entry(lane)
                    .or_insert_with(|| start_lane(lane))
                    .send(launch)
                    .expect("a lane lasts");
            }
        }
    }
    end()
}

/// Kernels may still be running, so the engine's destructors must not.
fn end() -> ! {
    // SAFETY: it takes no pointer.
    unsafe { libc::_exit(0) }
}

fn map(address: usize, size: usize, path: &str, offset: usize) {
    // The file of an import is gone if that has been closed since.
    let Ok(file) = File::options().read(true).write(true).open(path) else {
        return;
    };
    let (protection, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_SHARED | libc::MAP_FIXED,
    );
    // SAFETY: the GPU's addresses are far from those that the kernel picks, so nothing of this process is there.
    let mapped = unsafe {
        libc::mmap(
            address as _,
            size,
            protection,
            flags,
            file.as_raw_fd(),
            offset as _,
        )
    };
    assert!(
        mapped != libc::MAP_FAILED,
        "cannot map the GPU's memory: {}",
        io::Error::last_os_error()
    );
}

fn start_lane(lane: u64) -> mpsc::Sender<Launch> {
    /// Engines compile on the thread that calls them, and recurse deeply.
    const STACK: usize = 64 << 20;
    let (sender, launches) = mpsc::channel();
    let serve = move || {
        let queue = ENGINE
            .as_ref()
            .map_err(String::clone)
            .and_then(Engine::queue);
        for launch in launches {
            let outcome = queue
                .as_ref()
                .map_err(String::clone)
                .and_then(|queue| queue.run(&launch));
            // SAFETY: it flushes all of the C library's streams, which have what the kernel printed.
            unsafe { libc::fflush(std::ptr::null_mut()) };
            reply(&outcome.map_or_else(
                |why| Reply::Skipped { lane, why },
                |()| Reply::Done { lane },
            ));
        }
    };
    std::thread::Builder::new()
        .stack_size(STACK)
        .spawn(serve)
        .expect("cannot start a thread");
    sender
}

fn reply(reply: &Reply) {
    static BUFFER: Mutex<Vec<u8>> = Mutex::new(Vec::new());
    let mut buffer = BUFFER.lock().unwrap_or_else(PoisonError::into_inner);
    buffer.clear();
    wire::frame(reply, &mut buffer);
    // SAFETY: standard input is open, and this does not close it.
    let mut socket = ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDIN_FILENO) });
    // If the driver has gone, the main thread is about to learn that.
    let _ = socket.write_all(&buffer);
}
