//! What any library needs that lives in someone else's process. It knows nothing of GPUs.

mod arg;
mod callback;
pub mod failpoint;
mod heap;
mod large_stack;
pub mod library;
pub mod limits;
pub mod linkage;
pub mod loaded;
pub mod lock;
mod map;
pub mod maps;
mod memory;
mod old_glibc;
pub mod registers;
pub mod sanitizers;
mod shared_words;
mod sparse;
mod thread;

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use object::LittleEndian;
use object::elf::{FileHeader64, NoteType};
use object::read::elf::{FileHeader, ProgramHeader};

pub use self::arg::{In, Out, Text};
pub use self::callback::Callback;
pub use self::heap::{Heap, reclaim_reserve, without_malloc};
pub use self::large_stack::{own_stack, with_large_stack, with_stack_for_a_hook};
pub use self::lock::Lock;
pub use self::map::{Map, map};
pub use self::memory::{
    can_peek, is_mapped, is_readable, keeping_errno, peek, peek_word, poke_word, prefetch,
};
pub(crate) use self::old_glibc::define_hidden;
pub use self::shared_words::SharedWords;
pub use self::sparse::Sparse;
pub use self::thread::{
    Backoff, forget_thread_id, spawn, thread_exists, thread_id, without_cancellation,
};

/// Takes one entry out of an unordered list, which may have the item several times or not at all.
#[inline]
pub fn remove_one<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if let Some(at) = list.iter().position(|other| *other == item) {
        list.swap_remove(at);
    }
}

/// Declares `$name` as an `Option` of a symbol that the process may lack. The loader fills it in,
/// so unlike `dlsym` it takes no lock.
macro_rules! weak {
    ($name:ident = $symbol:literal: $type:ty) => {
        std::arch::global_asm!(
            concat!(".weak ", $symbol),
            ".pushsection .data.rel.ro, \"aw\"",
            ".balign 8",
            concat!(".globl devsan_weak_", $symbol),
            concat!(".hidden devsan_weak_", $symbol),
            concat!("devsan_weak_", $symbol, ": .8byte ", $symbol),
            ".popsection",
        );
        unsafe extern "C" {
            #[link_name = concat!("devsan_weak_", $symbol)]
            safe static $name: Option<$type>;
        }
    };
}

pub(crate) use weak;

unsafe extern "C" {
    safe static environ: AtomicPtr<*mut c_char>;
}

/// `false` until the C library has started, and after `clearenv`.
pub fn has_environment() -> bool {
    !environ.load(Acquire).is_null()
}

/// Sets a variable of the environment. Unlike `setenv`, this frees nothing that another thread may
/// be reading: the library may have been loaded with a plugin, when there are threads already.
pub fn set_variable(name: &str, value: impl AsRef<OsStr>) {
    let prefix = format!("{name}=");
    let Ok(new) = CString::new([prefix.as_bytes(), value.as_ref().as_encoded_bytes()].concat())
    else {
        return;
    };
    /// Each array that has been the environment. LeakSanitizer would report one that nothing names.
    static ARRAYS: Lock<Vec<AtomicPtr<*mut c_char>>> = Lock::new(Vec::new());
    let mut arrays = ARRAYS.lock();
    let (mut next, mut all) = (environ.load(Acquire), Vec::new());
    // SAFETY: it is null, or an array of C strings that ends in a null.
    unsafe {
        while let Some(&entry) = next.as_ref().filter(|entry| !entry.is_null()) {
            let text = CStr::from_ptr(entry).to_bytes();
            all.extend((!text.starts_with(prefix.as_bytes())).then_some(entry));
            next = next.add(1);
        }
    }
    all.extend([new.into_raw(), std::ptr::null_mut()]);
    let all = all.leak().as_mut_ptr();
    arrays.push(all.into());
    environ.store(all, Release);
}

/// The contents of a note of an ELF image, of which the start may be all that is given.
pub fn elf_note<'a>(image: &'a [u8], owner: &[u8], kind: NoteType) -> Option<&'a [u8]> {
    let header = FileHeader64::<LittleEndian>::parse(image).ok()?;
    let segments = header.program_headers(LittleEndian, image).ok()?.iter();
    let mut notes = segments
        .filter_map(|segment| segment.notes(LittleEndian, image).ok()?)
        .flatten()
        .flatten();
    let note = notes.find(|note| note.name() == owner && note.n_type(LittleEndian) == kind)?;
    Some(note.desc())
}

unsafe extern "C" {
    static stdout: *mut libc::FILE;
    static stderr: *mut libc::FILE;
    fn ftrylockfile(stream: *mut libc::FILE) -> c_int;
}

/// Ends the process now, with the standard streams flushed but none of its handlers run.
pub fn die(status: c_int) -> ! {
    // Not `fflush(NULL)`, which waits for ever for a thread that is blocked reading a stream.
    // SAFETY: the streams are libc's own, and each is flushed under its lock.
    unsafe {
        for stream in [stdout, stderr] {
            if ftrylockfile(stream) == 0 {
                libc::fflush(stream);
            }
        }
    }
    end(status)
}

/// Ends the process now, and nothing more.
pub fn end(status: c_int) -> ! {
    loop {
        // SAFETY: the call takes one integer and does not return.
        unsafe { libc::syscall(libc::SYS_exit_group, status) };
    }
}
