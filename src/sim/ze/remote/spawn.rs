//! Starting the executor so that the program cannot tell.
//!
//! It must not be a child, which `wait` would return and whose end would raise `SIGCHLD`. So a go-between forks it, and
//! that is a kind of child that raises nothing. Both use plain system calls, which run no hook or fork handler.

use std::ffi::{CStr, CString, OsStr, OsString, c_char};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::ptr::null;
use std::{env, io};

const EXECUTOR: &str = "devsan-sim-executor";
const ICD_LOADER: &str = "libOpenCL.so.1";

/// What the executor gets unless the user has set it. PoCL would compile a kernel again for each size of group, and by its usual
/// method it takes minutes or never ends where there are many barriers, as in dpnp's `argmax`.
const DEFAULTS: [(&str, &str); 2] = [
    ("POCL_WORK_GROUP_SPECIALIZATION", "0"),
    ("POCL_WORK_GROUP_METHOD", "cbs"),
];

/// `streams` become its standard input, output and error.
pub fn executor(arguments: &[&str], streams: [RawFd; 3]) -> io::Result<()> {
    let path = own_path().with_file_name(EXECUTOR);
    path.metadata()?;
    let arguments = arguments.iter().map(OsString::from);
    let (arguments, variables) = (
        c_strings([path.into()].into_iter().chain(arguments)),
        c_strings(environment()),
    );
    let pointers = |strings: &[CString]| {
        Vec::from_iter(strings.iter().map(|string| string.as_ptr()).chain([null()]))
    };
    let (arguments, variables) = (pointers(&arguments), pointers(&variables));
    // SAFETY: the copies of this process make nothing but system calls, on memory that they have copies of.
    unsafe {
        match libc::syscall(libc::SYS_clone, 0, 0, 0, 0, 0) {
            ..0 => return Err(io::Error::last_os_error()),
            0 => go_between(&arguments, &variables, streams),
            child => {
                while libc::waitpid(child as _, std::ptr::null_mut(), libc::__WCLONE) < 0
                    && *libc::__errno_location() == libc::EINTR
                {}
            }
        }
    }
    Ok(())
}

/// # Safety
/// Both lists must be of C strings, and end in null.
unsafe fn go_between(
    arguments: &[*const c_char],
    variables: &[*const c_char],
    streams: [RawFd; 3],
) -> ! {
    // SAFETY: the caller's promise.
    unsafe {
        if libc::syscall(libc::SYS_fork) == 0 {
            // A terminal's interrupt is for the program, which may go on.
            libc::syscall(libc::SYS_setsid);
            // One of them may have the number that another is to get.
            let moved = streams
                .map(|stream| libc::syscall(libc::SYS_fcntl, stream, libc::F_DUPFD_CLOEXEC, 3));
            (0..)
                .zip(moved)
                .for_each(|(number, stream)| _ = libc::syscall(libc::SYS_dup2, stream, number));
            libc::syscall(
                libc::SYS_execve,
                arguments[0],
                arguments.as_ptr(),
                variables.as_ptr(),
            );
        }
        loop {
            libc::syscall(libc::SYS_exit_group, 0);
        }
    }
}

fn c_strings(strings: impl Iterator<Item = OsString>) -> Vec<CString> {
    strings
        .filter_map(|string| CString::new(string.into_vec()).ok())
        .collect()
}

/// The program's, without what would make the executor a process under test.
fn environment() -> impl Iterator<Item = OsString> {
    let is_kept = |(name, _): &(OsString, _)| {
        name != "LD_PRELOAD" && !name.as_bytes().starts_with(b"DEVSAN_")
    };
    let defaults = DEFAULTS
        .map(|(name, value)| (name, OsString::from(value)))
        .into_iter()
        .chain([("OPENCL_DYLIB_PATH", icd_loaders())]);
    let defaults = defaults
        .filter(|(name, _)| env::var_os(name).is_none())
        .map(|(name, value)| (name.into(), value));
    env::vars_os()
        .filter(is_kept)
        .chain(defaults)
        .map(|(name, value)| [name, value].join(OsStr::new("=")))
}

/// The first of these that loads is used. That of a conda environment knows the engines there, and no others.
fn icd_loaders() -> OsString {
    let conda = env::var_os("CONDA_PREFIX").map(PathBuf::from);
    let vendors = env::var_os("OCL_ICD_VENDORS").map(PathBuf::from);
    let of_vendors = vendors.as_deref().and_then(|folder| {
        folder
            .ancestors()
            .find(|prefix| prefix.join("conda-meta").exists())
    });
    let has_engine = |prefix: &&Path| {
        prefix
            .join("etc/OpenCL/vendors")
            .read_dir()
            .is_ok_and(|mut files| files.next().is_some())
    };
    let loaders = of_vendors
        .into_iter()
        .chain(conda.as_deref())
        .filter(has_engine)
        .map(|prefix| prefix.join("lib").join(ICD_LOADER));
    Vec::from_iter(loaders.map(OsString::from).chain([ICD_LOADER.into()])).join(OsStr::new(";"))
}

fn own_path() -> PathBuf {
    let mut found = MaybeUninit::zeroed();
    // SAFETY: this function is in a library, so the call gives that library's name as a C string.
    let name = unsafe {
        libc::dladdr(own_path as *const _, found.as_mut_ptr());
        CStr::from_ptr(found.assume_init().dli_fname)
    };
    OsStr::from_bytes(name.to_bytes()).into()
}
