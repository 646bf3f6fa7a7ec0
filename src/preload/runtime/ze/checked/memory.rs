//! The host memory through which devsan and the twins on one GPU talk.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use devsan_instrument::spirv::MOST_WORDS;
use parking_lot::Mutex;

use crate::checker::{Code, Directory, Mailbox, output};
use crate::process::checker;
use crate::runtime::ze::abi::{self, AccessProperties, Handle, HostDesc, Tagged};
use crate::runtime::ze::device::zeDeviceGetMemoryAccessProperties;
use crate::runtime::ze::memory::{zeMemAllocHost, zeMemFree};
use crate::runtime::ze::residency::zeContextMakeMemoryResident;
use crate::sys::{In, Lock, Out, SharedWords};

const WORD: usize = size_of::<u64>();
/// With the word that every table ends in.
const SLOT_WORDS: usize = MOST_WORDS + 8;
const SLOTS_AT_ONCE: usize = 240;

pub struct Memory {
    context: Handle,
    gpu: Handle,
    blocks: Mutex<Vec<u64>>,
    mailbox: OnceLock<Option<Arc<Mailbox>>>,
    directory: OnceLock<Option<Arc<Directory>>>,
    spare_slots: Mutex<Vec<u64>>,
}

static ALL: Lock<Vec<Arc<Memory>>> = Lock::new(Vec::new());

pub fn of(context: Handle, gpu: Handle) -> Arc<Memory> {
    let mut all = ALL.lock();
    all.iter()
        .find(|known| (known.context, known.gpu) == (context, gpu))
        .cloned()
        .unwrap_or_else(|| {
            let (blocks, mailbox, directory, spare_slots) = Default::default();
            all.push_mut(Arc::new(Memory {
                context,
                gpu,
                blocks,
                mailbox,
                directory,
                spare_slots,
            }))
            .clone()
        })
}

pub fn free_all(context: Handle) {
    let ended = Vec::from_iter(
        ALL.lock()
            .extract_if(.., |memory| memory.context == context),
    );
    for memory in ended {
        memory
            .mailbox
            .get()
            .into_iter()
            .flatten()
            .for_each(|mailbox| checker().close_mailbox(mailbox));
        for block in memory.blocks.lock().drain(..) {
            // SAFETY: the block is devsan's, and no work may outlast the context.
            unsafe { zeMemFree(context, block) };
        }
    }
}

impl Memory {
    /// A twin gets these addresses as plain numbers, so the driver would not know that it needs the memory.
    fn allocate(&self, words: usize) -> Option<SharedWords> {
        let (desc, size) = (
            Tagged::new(abi::HOST_DESC, HostDesc { flags: 0 }),
            (words * WORD) as u64,
        );
        // SAFETY: a launch in this context is being made. The words are written only by later ones, and a mailbox is
        // closed before its block is freed.
        unsafe {
            let block =
                output(|out| zeMemAllocHost(self.context, In::to(&desc), size, 64, out)).ok()?;
            self.blocks.lock().push(block);
            zeContextMakeMemoryResident(self.context, self.gpu, block, size)
                .result()
                .ok()?;
            Some(SharedWords::lent(block, words))
        }
    }

    pub fn mailbox(&self) -> Option<Arc<Mailbox>> {
        let make = || {
            let mut access = Tagged::new(abi::ACCESS_PROPERTIES, AccessProperties::default());
            // SAFETY: the handle of a device is good for as long as its driver.
            if !unsafe { zeDeviceGetMemoryAccessProperties(self.gpu, Out::to(&mut access)) }.is_ok()
                || access.fields.system != 0
            {
                checker().allow_host_memory();
            }
            let memory = self.allocate(Mailbox::WORDS)?;
            memory.iter().for_each(|word| word.store(0, Relaxed));
            let address = memory.address();
            Some(Arc::new(Mailbox::at(memory, address)))
        };
        self.mailbox.get_or_init(make).clone()
    }

    pub fn directory(&self) -> Option<Arc<Directory>> {
        self.directory
            .get_or_init(|| Some(Arc::new(Directory::new(self.allocate(Directory::WORDS)?))))
            .clone()
    }

    pub fn slot(self: Arc<Self>) -> Option<Slot> {
        let mut spare = self.spare_slots.lock();
        if spare.is_empty() {
            let first = self.allocate(SLOTS_AT_ONCE * SLOT_WORDS)?.address();
            spare.extend((first..).step_by(SLOT_WORDS * WORD).take(SLOTS_AT_ONCE));
        }
        let address = spare.pop()?;
        drop(spare);
        Some(Slot {
            address,
            memory: self,
        })
    }
}

/// Room for the table of one launch in a regular list.
pub struct Slot {
    pub address: u64,
    memory: Arc<Memory>,
}

impl Slot {
    pub fn write(&self, table: &[u64]) {
        // SAFETY: its list is being filled or submitted, so its context is running.
        let words = unsafe { SharedWords::lent(self.address, SLOT_WORDS) };
        words
            .iter()
            .zip(table)
            .for_each(|(word, &value)| word.store(value, Relaxed));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.memory.spare_slots.lock().push(self.address);
    }
}
