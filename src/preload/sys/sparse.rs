//! A huge array of words that takes memory only where it is used, and takes none from `malloc`.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use devsan_shadow::heap::{RUN, RUNS, Store};

const FAN: usize = 1 << 15;
const _: () = assert!(RUNS <= (FAN * FAN) as u64);

type Run = [AtomicU64; RUN];
type Directory = [AtomicPtr<Run>; FAN];

/// All zeroes when empty: as a `static` it costs only the pages that get used.
pub struct Sparse([AtomicPtr<Directory>; FAN]);

impl Sparse {
    pub const fn new() -> Self {
        Self([const { AtomicPtr::new(null_mut()) }; FAN])
    }
}

impl Store for Sparse {
    #[inline(always)]
    fn run(&self, number: u64) -> Option<&Run> {
        let number = number as usize;
        follow(&follow(&self.0[number / FAN % FAN])?[number % FAN])
    }

    #[inline(always)]
    fn make_run(&self, number: u64) -> Option<&Run> {
        let at = number as usize;
        // SAFETY: zeroes are null pointers, and words.
        let make = || unsafe { fill(&fill(&self.0[at / FAN % FAN])?[at % FAN]) };
        self.run(number).or_else(make)
    }

    fn numbers(&self) -> Vec<u64> {
        let directories = (0..FAN).filter(|&it| follow(&self.0[it]).is_some());
        let numbers = directories.flat_map(|it| (it * FAN) as u64..((it + 1) * FAN) as u64);
        numbers.filter(|&it| self.run(it).is_some()).collect()
    }
}

#[inline(always)]
fn follow<T>(link: &AtomicPtr<T>) -> Option<&T> {
    // SAFETY: a link is null, or a mapping that is never unmapped.
    unsafe { link.load(Acquire).as_ref() }
}

/// # Safety
/// Zeroes must be a valid `T`.
#[cold]
unsafe fn fill<T>(link: &AtomicPtr<T>) -> Option<&T> {
    if link.load(Acquire).is_null() {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new mapping, which is unmapped only if no other thread can have seen it.
        super::keeping_errno(|| unsafe {
            let new = libc::mmap(null_mut(), size_of::<T>(), access, flags, -1, 0);
            if new != libc::MAP_FAILED
                && (link.compare_exchange(null_mut(), new.cast(), AcqRel, Acquire)).is_err()
            {
                libc::munmap(new, size_of::<T>());
            }
        });
    }
    follow(link)
}
