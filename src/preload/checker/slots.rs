//! The bookkeeping of [guard pages](super::guard): which slots there are, and which have no buffer.

use std::collections::{BTreeMap, VecDeque};

use devsan_shadow::{DeviceId, Span};

use super::ordered::Behind;

#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub device: DeviceId,
    pub block: Span,
    pub mapped: Span,
    pub handle: u64,
    /// The size of its buffer, live or in quarantine.
    pub used: u64,
    pub fate: Fate,
}

/// What becomes of a slot after its buffer. A later variant overrides an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fate {
    Reused,
    /// It has something that no later buffer may inherit.
    Unmapped,
    /// Work that devsan cannot wait for may still use it, so it lasts as long as its context.
    Abandoned,
}

#[derive(Default)]
struct Account {
    /// The mapped bytes that are in no buffer.
    added: u64,
    budget: u64,
    /// The starts of the slots that have no buffer, by their mapped length.
    idle: BTreeMap<u64, Vec<u64>>,
}

#[derive(Default)]
pub(super) struct Slots {
    by_start: BTreeMap<u64, Slot>,
    accounts: BTreeMap<DeviceId, Account>,
    /// The slots that a stream has yet to finish with, in its order.
    busy: BTreeMap<Busy, VecDeque<(u64, Behind)>>,
    pub reserved: u64,
}

/// A device, a mapped length, and the stream that may have such a slot at once.
type Busy = (DeviceId, u64, u32);

impl Slots {
    pub fn devices(&self) -> Vec<DeviceId> {
        self.accounts.keys().copied().collect()
    }

    pub fn count(&self) -> usize {
        self.by_start.len()
    }

    fn account(&mut self, device: DeviceId) -> &mut Account {
        self.accounts.entry(device).or_default()
    }

    pub fn holds(&self, address: u64) -> bool {
        let below = self.by_start.range(..=address).next_back();
        below.is_some_and(|(_, slot)| slot.block.contains(address))
    }

    pub fn idle_bytes(&self, device: DeviceId) -> u64 {
        let idle = self
            .accounts
            .get(&device)
            .into_iter()
            .flat_map(|it| &it.idle);
        let idle = idle.map(|(len, starts)| len * starts.len() as u64);
        let busy = self.busy.iter().filter(|(key, _)| key.0 == device);
        idle.chain(busy.map(|(key, slots)| key.1 * slots.len() as u64))
            .sum()
    }

    /// Does nothing for a block that is no slot.
    pub fn destine(&mut self, block: Span, fate: Fate) {
        if let Some(slot) = self.by_start.get_mut(&block.start) {
            slot.fate = slot.fate.max(fate);
        }
    }

    /// A slot with no buffer, for one of `size` bytes. What it is behind must outlive the lock.
    pub fn reuse(
        &mut self,
        key @ (device, len, _): Busy,
        size: u64,
    ) -> Option<(Slot, Option<Behind>)> {
        let (start, behind) = match self.pop_busy(key) {
            Some((start, behind)) => (start, Some(behind)),
            None => (
                self.accounts.get_mut(&device)?.idle.get_mut(&len)?.pop()?,
                None,
            ),
        };
        self.account(device).added -= size;
        let slot = self.by_start.get_mut(&start).expect("a listed slot");
        slot.used = size;
        Some((*slot, behind))
    }

    pub fn busy(&self, device: DeviceId) -> Vec<Busy> {
        self.busy
            .keys()
            .copied()
            .filter(|it| it.0 == device)
            .collect()
    }

    /// Takes out the one that its stream will finish with first.
    pub fn pop_busy(&mut self, key: Busy) -> Option<(u64, Behind)> {
        let slots = self.busy.get_mut(&key)?;
        let oldest = slots.pop_front();
        if slots.is_empty() {
            self.busy.remove(&key);
        }
        oldest
    }

    /// Undoes [`pop_busy`](Self::pop_busy).
    pub fn keep_busy(&mut self, key: Busy, slot: (u64, Behind)) {
        self.busy.entry(key).or_default().push_front(slot);
    }

    /// Takes `bytes` of a device's budget, and says whether it could. The slots must make way for them.
    pub fn book(&mut self, device: DeviceId, bytes: u64, budget: u64) -> (bool, Vec<Slot>) {
        let Some(most) = budget.checked_sub(bytes) else {
            return (false, Vec::new());
        };
        let unwanted = self.trim(device, most);
        let account = self.account(device);
        let fits = account.added <= most;
        account.budget = budget;
        account.added += if fits { bytes } else { 0 };
        (fits, unwanted)
    }

    pub fn unbook(&mut self, device: DeviceId, bytes: u64) {
        self.account(device).added -= bytes;
    }

    pub fn add(&mut self, slot: Slot) {
        self.reserved += slot.block.len;
        self.by_start.insert(slot.block.start, slot);
    }

    /// The slot at `start`, if there is one, has lost its buffer. Returns those to be unmapped.
    pub fn vacate(&mut self, start: u64, behind: &Option<Behind>) -> Option<Vec<Slot>> {
        let slot = self.by_start.get_mut(&start)?;
        let (device, len) = (slot.device, slot.mapped.len);
        let account = self.accounts.entry(device).or_default();
        account.added += std::mem::take(&mut slot.used);
        let (budget, mut spent) = (account.budget, None);
        match (slot.fate, behind) {
            (Fate::Abandoned, _) => {}
            (fate, Some(behind)) => {
                // No stream has the last number.
                let stream = if fate == Fate::Reused {
                    behind.stream
                } else {
                    u32::MAX
                };
                let slots = self.busy.entry((device, len, stream)).or_default();
                slots.push_back((start, behind.clone()));
            }
            (Fate::Reused, None) => account.idle.entry(len).or_default().push(start),
            (Fate::Unmapped, None) => spent = self.remove(start),
        }
        Some(self.trim(device, budget).into_iter().chain(spent).collect())
    }

    fn remove(&mut self, start: u64) -> Option<Slot> {
        let slot = self.by_start.remove(&start)?;
        self.reserved -= slot.block.len;
        self.account(slot.device).added -= slot.mapped.len - slot.used;
        Some(slot)
    }

    /// Takes out idle slots, largest first, until no more than `most` bytes are added.
    pub fn trim(&mut self, device: DeviceId, most: u64) -> Vec<Slot> {
        let mut unwanted = Vec::new();
        while let Some(account) = self.accounts.get_mut(&device).filter(|it| it.added > most)
            && let Some(start) = account.idle.values_mut().rev().find_map(Vec::pop)
        {
            unwanted.extend(self.remove(start));
        }
        unwanted
    }

    /// Takes out every slot of a device, and the fences that must outlive the lock.
    pub fn end(&mut self, device: DeviceId) -> (Vec<Slot>, Vec<(u64, Behind)>) {
        let own = self.by_start.values().filter(|it| it.device == device);
        let starts: Vec<_> = own.map(|it| it.block.start).collect();
        let slots = starts
            .into_iter()
            .filter_map(|it| self.remove(it))
            .collect();
        self.accounts.remove(&device);
        let busy = self.busy.extract_if(.., |key, _| key.0 == device);
        (slots, busy.flat_map(|it| it.1).collect())
    }
}
