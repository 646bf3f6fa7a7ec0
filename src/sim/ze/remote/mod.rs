//! The driver's end of the executor, which is the process that runs SPIR-V kernels. It starts at the first launch.

mod spawn;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};

use crate::arena::memory_file;
use crate::wire::{self, Reply, Request};

/// How a launch has ended.
#[derive(Clone)]
pub enum Ending {
    Done,
    /// The text completes "a kernel is skipped if".
    Skipped(String),
    Lost(Loss),
}

/// Why a device is lost, which is more than Level Zero can tell.
#[derive(Clone)]
pub struct Loss {
    pub address: Option<usize>,
    pub reason: String,
}

pub struct Executor {
    socket: UnixStream,
    /// The process that started it.
    owner: u32,
    /// Held while a request is being sent.
    sending: Mutex<()>,
    /// The lanes that wait for a launch, until the executor has ended.
    waiting: Mutex<Result<BTreeMap<u64, mpsc::Sender<Ending>>, Loss>>,
    divergence: OnceLock<Ending>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Executor {
    pub fn start(has_scratch_page: bool) -> io::Result<Arc<Self>> {
        let ((socket, theirs), output, errors) =
            (UnixStream::pair()?, memory_file(), memory_file());
        let arguments = has_scratch_page.then_some(wire::SCRATCH_PAGE);
        spawn::executor(
            arguments.as_slice(),
            [theirs.as_raw_fd(), output.as_raw_fd(), errors.as_raw_fd()],
        )?;
        let executor = Arc::new(Self {
            socket,
            owner: std::process::id(),
            sending: Mutex::new(()),
            waiting: Mutex::new(Ok(BTreeMap::new())),
            divergence: OnceLock::new(),
        });
        let listener = executor.clone();
        std::thread::Builder::new()
            .spawn(move || listener.listen(Tail(output, 0), Tail(errors, 0)))?;
        Ok(executor)
    }

    /// If the executor has ended, its listener tells of that.
    pub fn send(&self, request: &Request) {
        let (mut bytes, _sending) = (Vec::new(), locked(&self.sending));
        wire::frame(request, &mut bytes);
        // A socket's write raises no `SIGPIPE`.
        let _ = io::Write::write_all(&mut &self.socket, &bytes);
    }

    /// Sends a launch on `lane`, and waits for its end.
    pub fn run(&self, lane: u64, launch: &Request) -> Ending {
        let (sender, ending) = mpsc::channel();
        match &mut *locked(&self.waiting) {
            Ok(lanes) => lanes.insert(lane, sender),
            Err(loss) => return Ending::Lost(loss.clone()),
        };
        self.send(launch);
        ending.recv().expect("each lane gets an answer")
    }

    /// Why the sub-groups of a work-group must all take the same path, if they must. It completes "a kernel is skipped if".
    pub fn forbids_divergence(&self) -> Option<&str> {
        let lane = u64::MAX - 1;
        match self
            .divergence
            .get_or_init(|| self.run(lane, &Request::Divergence { lane }))
        {
            Ending::Skipped(why) => Some(why),
            _ => None,
        }
    }

    pub fn is_ours(&self) -> bool {
        self.owner == std::process::id()
    }

    /// For a forked child, whose copy of the socket would keep the executor from ending with its parent.
    pub fn disown(self: Arc<Self>) {
        // SAFETY: the socket's owner is forgotten, so it is closed only here.
        drop(unsafe { File::from_raw_fd(self.socket.as_raw_fd()) });
        std::mem::forget(self);
    }

    fn listen(&self, mut output: Tail, mut errors: Tail) {
        let mut replies = BufReader::new(&self.socket);
        let loss = loop {
            let reply = wire::receive(&mut replies);
            print(&output.read());
            let (lane, ending) = match reply {
                Ok(Reply::Done { lane }) => (lane, Ending::Done),
                Ok(Reply::Skipped { lane, why }) => (lane, Ending::Skipped(why)),
                Ok(Reply::Fault { address, is_write }) => {
                    let access =
                        address.map_or("access", |_| if is_write { "write" } else { "read" });
                    break Loss {
                        address,
                        reason: format!("a kernel's {access} found no memory"),
                    };
                }
                Err(_) => break crash(&String::from_utf8_lossy(&errors.read())),
            };
            errors.read();
            let waiter = locked(&self.waiting)
                .as_mut()
                .ok()
                .and_then(|lanes| lanes.remove(&lane));
            waiter.map(|waiter| waiter.send(ending));
        };
        let lanes = std::mem::replace(&mut *locked(&self.waiting), Err(loss.clone()));
        lanes
            .into_iter()
            .flatten()
            .for_each(|(_, waiter)| _ = waiter.send(Ending::Lost(loss.clone())));
    }
}

fn crash(said: &str) -> Loss {
    let first = said.lines().find(|line| !line.trim().is_empty());
    let quote = first
        .map(|line| format!(" after saying \"{line:.300}\""))
        .unwrap_or_default();
    Loss {
        address: None,
        reason: format!("the OpenCL engine that runs its kernels crashed{quote}"),
    }
}

/// A file that the executor writes to, and how much of it has been read.
struct Tail(File, u64);

impl Tail {
    fn read(&mut self) -> Vec<u8> {
        let Self(file, read) = self;
        let mut new = vec![0; file.metadata().map_or(0, |file| file.len() - *read) as usize];
        let _ = file.read_exact_at(&mut new, *read);
        *read += new.len() as u64;
        new
    }
}

/// What kernels print goes to the program's standard output, behind what that has printed so far.
fn print(text: &[u8]) {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    if !text.is_empty() {
        // SAFETY: the C library's stream is always there, and the text has this length.
        unsafe {
            libc::fwrite(text.as_ptr().cast(), 1, text.len(), stdout);
            libc::fflush(stdout);
        }
    }
}
