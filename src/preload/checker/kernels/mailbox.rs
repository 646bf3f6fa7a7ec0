//! The host memory in which the checked kernels of one context leave their records.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use devsan_instrument::Record;
use devsan_shadow::Span;

use crate::sys::{SharedWords, is_readable};

/// Launches take their places in turn. Two that are pending may share one, as each record names its launch.
const PLACES: usize = 1 << 15;
const WORDS: usize = size_of::<Record>() / size_of::<u64>();

pub struct Mailbox {
    /// The first place is the flag's.
    memory: SharedWords,
    /// The device's address for it.
    address: u64,
    /// Its driver has taken the memory back. This changes, and the memory is read, only under the checker's lock.
    is_closed: AtomicBool,
    launches: AtomicU32,
    next: AtomicUsize,
}

/// The part of a mailbox that one launch has.
#[derive(Clone, Copy)]
pub(super) struct Slip {
    pub launch: u32,
    first: usize,
}

impl Mailbox {
    pub const MOST_RECORDS: usize = PLACES / 2;
    pub const WORDS: usize = PLACES * WORDS;

    /// `map` lets the device reach the memory, and gives its address there.
    pub fn new(map: impl FnOnce(Span) -> Option<u64>) -> Option<Self> {
        let memory = SharedWords::new(Self::WORDS)?;
        let address = map(Span::new(memory.address(), size_of_val(&*memory) as u64))?;
        Some(Self::at(memory, address))
    }

    /// `memory` must be [`WORDS`](Self::WORDS) zeroes, which the device has at `address`.
    pub fn at(memory: SharedWords, address: u64) -> Self {
        Self {
            memory,
            address,
            is_closed: AtomicBool::new(false),
            launches: AtomicU32::new(0),
            next: AtomicUsize::new(0),
        }
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    #[inline]
    pub(super) fn reserve(&self, records: usize) -> Slip {
        Slip {
            launch: self.launches.fetch_add(1, Relaxed),
            first: 1 + self.next.fetch_add(records, Relaxed) % (PLACES - records),
        }
    }

    #[inline]
    pub(super) fn address_of_flag(&self) -> u64 {
        self.address
    }

    #[inline]
    pub(super) fn address_of(&self, slip: Slip) -> u64 {
        self.address + (slip.first * size_of::<Record>()) as u64
    }

    /// Lowers the flag, and returns whether a kernel had raised it. A driver's destructor frees its memory without a word.
    #[inline]
    pub(super) fn take_flag(&self, is_exiting: bool) -> bool {
        if is_exiting && self.memory.is_lent && !is_readable(self.memory.address()) {
            self.close();
        }
        !self.is_closed.load(Relaxed)
            && self.memory[0].load(Relaxed) != 0
            && self.memory[0].swap(0, Acquire) != 0
    }

    /// Those that a launch has left. Unless it `is_preview`, they are taken out.
    pub(super) fn records(&self, slip: Slip, count: usize, is_preview: bool) -> Vec<Record> {
        let (places, _) = self.memory.as_chunks::<WORDS>();
        let take = |place: &[AtomicU64; WORDS]| {
            let word = |offset: usize| &place[offset / size_of::<u64>()];
            let label = word(offset_of!(Record, launch));
            let both = label.load(Acquire);
            let (launch, check) = (both as u32, (both >> 32) as u32);
            (launch == slip.launch && check != 0).then_some(())?;
            if !is_preview {
                label.store(0, Relaxed);
            }
            let read = |offset| word(offset).load(Relaxed);
            Some(Record {
                address: read(offset_of!(Record, address)),
                thread: read(offset_of!(Record, thread)),
                start: read(offset_of!(Record, start)),
                size: read(offset_of!(Record, size)),
                launch,
                check,
                length: read(offset_of!(Record, length)) as u32,
            })
        };
        places[slip.first..][..count]
            .iter()
            .filter(|_| !self.is_closed.load(Relaxed))
            .filter_map(take)
            .collect()
    }
}
