//! An append-only hash table that takes no lock, so that `fork` cannot catch it half-way.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use super::Shortfall;

/// Few enough pages to stay in the TLB, as most tables stay far below their cap.
const BUCKETS: usize = 1 << 13;

/// Up to `CAP` values that live for ever, each found by its hash or by its number.
///
/// An empty table is all zeroes: as a `static` it costs only the pages that get used.
pub(super) struct Table<T, const CAP: usize> {
    buckets: [AtomicPtr<Entry<T>>; BUCKETS],
    by_number: [AtomicPtr<Entry<T>>; CAP],
    len: AtomicU32,
}

pub(super) struct Entry<T> {
    pub value: T,
    /// Counts from 1.
    pub number: u32,
    hash: u64,
    next: AtomicPtr<Entry<T>>,
}

/// Folds one more word into a hash.
#[inline]
pub(super) fn mix(hash: u64, word: usize) -> u64 {
    let product = u128::from(hash ^ word as u64) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

impl<T: Sync + 'static, const CAP: usize> Table<T, CAP> {
    pub const fn new() -> Self {
        Self {
            buckets: [const { AtomicPtr::new(null_mut()) }; BUCKETS],
            by_number: [const { AtomicPtr::new(null_mut()) }; CAP],
            len: AtomicU32::new(0),
        }
    }

    pub fn len(&self) -> usize {
        self.len.load(Relaxed) as usize
    }

    pub fn get(&self, number: u32) -> Option<&'static T> {
        let slot = self.by_number.get((number as usize).checked_sub(1)?)?;
        Self::follow(slot).map(|entry| &entry.value)
    }

    /// The entry that `matches`, made now if there is none. `None` if the table is full.
    #[inline]
    pub fn intern(
        &self,
        hash: u64,
        matches: impl Fn(&T) -> bool,
        make: impl FnOnce() -> T,
    ) -> Option<&'static Entry<T>> {
        let mut link = &self.buckets[hash as usize % BUCKETS];
        while let Some(entry) = Self::follow(link) {
            if entry.hash == hash && matches(&entry.value) {
                return Some(entry);
            }
            link = &entry.next;
        }
        self.append(link, hash, matches, make)
    }

    #[cold]
    fn append(
        &self,
        mut link: &AtomicPtr<Entry<T>>,
        hash: u64,
        matches: impl Fn(&T) -> bool,
        make: impl FnOnce() -> T,
    ) -> Option<&'static Entry<T>> {
        let grow = |len| (len < CAP as u32).then_some(len + 1);
        let Ok(index) = self.len.fetch_update(Relaxed, Relaxed, grow) else {
            Shortfall::NoRoom.note();
            return None;
        };
        let new = Box::into_raw(Box::new(Entry {
            value: make(),
            number: index + 1,
            hash,
            next: AtomicPtr::default(),
        }));
        self.by_number[index as usize].store(new, Release);
        loop {
            // Whether or not this wins, `link` holds an entry afterwards. If that is another
            // thread's equal value, everyone uses that one, and ours is never handed out.
            let _ = link.compare_exchange(null_mut(), new, Release, Relaxed);
            let entry = Self::follow(link)?;
            if std::ptr::eq(entry, new) || entry.hash == hash && matches(&entry.value) {
                return Some(entry);
            }
            link = &entry.next;
        }
    }

    #[inline]
    fn follow(link: &AtomicPtr<Entry<T>>) -> Option<&'static Entry<T>> {
        // SAFETY: a link is null, or a box that was complete when released and is never freed.
        unsafe { link.load(Acquire).as_ref() }
    }
}
