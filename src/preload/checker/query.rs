//! The driver knows blocks, and the program knows buffers. This translates between the two, so that
//! to the program redzones and the quarantine are unallocated memory.

use devsan_shadow::{Buffer, BufferRef, DeviceId, Family, Located, Memory, Origin, Owner, Span};

use super::{Call, Checker, Code};
use crate::clients;

/// An address that no driver knows, and that is not null, which some treat apart. Asked about it, a
/// driver answers in its own way for unallocated memory.
pub const NOWHERE: u64 = 8;

/// A block that the driver still has.
#[derive(Clone, Copy, Debug)]
pub struct Known {
    pub user: Span,
    pub block: Span,
    pub device: DeviceId,
    pub memory: Memory,
    pub origin: Origin,
    pub family: Family,
    /// `false` in quarantine.
    pub live: bool,
    /// Its block is mapped by devsan, and is no allocation to the driver.
    pub is_guarded: bool,
}

impl Known {
    pub fn is_padded(&self) -> bool {
        self.user != self.block
    }

    /// How far the buffer is from the start of its block.
    pub fn offset(&self) -> u64 {
        self.user.start - self.block.start
    }
}

/// What an address is to the program.
#[derive(Clone, Copy, Debug)]
pub enum View {
    Untracked,
    /// Padding, or a freed buffer, which the driver would take for allocated.
    Hidden,
    Buffer(Known),
}

impl View {
    /// Puts a question about `address` to the driver. If that is in a padded buffer, `correct` then
    /// gets the buffer, to put in place of the block in the answer.
    pub fn query<E: Code>(
        self,
        address: u64,
        real: impl FnOnce(u64) -> E,
        correct: impl FnOnce(Span),
    ) -> E {
        match self {
            Self::Hidden => real(NOWHERE),
            Self::Buffer(known) if known.is_padded() => {
                real(address).on_success(|| correct(known.user))
            }
            Self::Buffer(_) | Self::Untracked => real(address),
        }
    }
}

impl Checker {
    /// The buffer whose block holds `address`.
    pub fn lookup(&self, address: u64) -> Option<Known> {
        if self.index.locate(Span::new(address, 1)) == Located::Outside {
            return None;
        }
        let shadow = &self.state().shadow;
        let record = Some(&shadow[shadow.block_at(address)?])
            .filter(|record| record.phase().is_allocated())?;
        let Buffer {
            user,
            block,
            device,
            memory,
            origin,
            family,
            ..
        } = *record;
        Some(Known {
            user,
            block,
            device,
            memory,
            origin,
            family,
            live: record.phase().is_live(),
            is_guarded: record.is_guarded(),
        })
    }

    pub fn view(&self, address: u64) -> View {
        self.view_rounded(address, |known| known.user.len)
    }

    /// For a driver that takes buffers to be longer than they were asked for, by its own rule.
    pub fn view_rounded(&self, address: u64, len: impl FnOnce(&Known) -> u64) -> View {
        match self.lookup(address) {
            None => View::Untracked,
            Some(known) if !known.live => View::Hidden,
            Some(known) if !known.is_padded() => View::Buffer(known),
            Some(known) => match Span::new(known.user.start, len(&known)) {
                user if user.contains(address) => View::Buffer(Known { user, ..known }),
                _ => View::Hidden,
            },
        }
    }

    /// See [`View::query`].
    pub fn query<E: Code>(
        &self,
        address: u64,
        real: impl FnOnce(u64) -> E,
        correct: impl FnOnce(Span),
    ) -> E {
        self.view(address).query(address, real, correct)
    }

    /// A driver has said that `address` is not allocated. Anyone may ask, but a launcher does so only
    /// for an argument of a kernel, and then gives up with no word of a free.
    pub fn explain_refusal(&self, call: &Call, address: u64) {
        let is_known = self.state().shadow.block_at(address).is_some();
        if is_known && clients::is_launcher(call.site().stack) {
            let _ = self.range(call, Span::new(address, 1));
        }
    }

    /// The program has changed the block in a way that a later buffer must not inherit.
    pub fn never_reuse(&self, address: u64) {
        self.change(address, |buffer| buffer.class = None);
    }

    /// The program has tried to free the buffer that starts here, if one does, so that is no leak.
    pub fn excuse(&self, address: u64) {
        self.change(address, |buffer| {
            if buffer.user.start == address && buffer.phase().is_live() {
                buffer.owner = Owner::Nobody;
            }
        });
    }

    /// Others see the block, so its free must go straight to the driver, with no poison. They may
    /// write to it with no launch that devsan sees, so its canaries must be in place from now on.
    pub fn share(&self, address: u64) {
        let buffer = self.change(address, |buffer| {
            (buffer.holdable, buffer.exposed) = (false, true)
        });
        self.write_canaries(buffer.as_slice());
    }

    fn change(&self, address: u64, change: impl FnOnce(&mut Buffer)) -> Option<BufferRef> {
        let shadow = &mut self.state().shadow;
        shadow
            .block_at(address)
            .inspect(|&buffer| change(&mut shadow[buffer]))
    }
}
