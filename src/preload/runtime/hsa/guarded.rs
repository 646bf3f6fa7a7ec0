//! The calls that devsan serves for a buffer with guard pages. To ROCr such a buffer is no
//! allocation, and its blocking copies would read and write the host's memory at that address.

use std::sync::Arc;

use devsan_shadow::Span;

use super::abi::*;
use super::session::{self, Session};
use super::{channel, copy, driver, memory};
use crate::checker::Code;
use crate::process::{checker, reentry};
use crate::sys::{Lock, Map, map};

/// The most pinned memory that one copy or fill goes through.
const CHUNK: u64 = 4 << 20;

/// What ROCr would keep with each buffer, by its start.
static NOTES: Lock<Map<Pointer, Notes>> = Lock::new(map());

#[derive(Default)]
struct Notes {
    user_data: Pointer,
    callbacks: Vec<Callback>,
}

struct Callback {
    address: Pointer,
    function: Pointer,
    data: Pointer,
}

/// A live buffer with guard pages.
pub struct Guarded {
    start: Pointer,
    gpu: Handle,
    session: Arc<Session>,
}

impl Guarded {
    pub fn at(address: Pointer) -> Option<Self> {
        let known = checker()
            .is_guarding()
            .then(|| checker().lookup(address))??;
        let is_ours = known.is_guarded && known.family == memory::ALLOCATED;
        (is_ours && known.live && known.user.contains(address)).then_some(())?;
        Some(Self {
            start: known.user.start,
            gpu: checker().place_of(known.device)?.gpu.1,
            session: session::current()?,
        })
    }

    pub fn starting_at(address: Pointer) -> Option<Self> {
        Self::at(address).filter(|it| it.start == address)
    }

    fn notes<T>(&self, work: impl FnOnce(&mut Notes) -> T) -> T {
        work(NOTES.lock().entry(self.start).or_default())
    }

    /// An ordinary buffer that differs from this one only in its place, size and user data.
    pub fn sample(&self) -> Option<Pointer> {
        self.session.mapper(self.gpu)?.sample().ok()
    }

    pub fn user_data(&self) -> Pointer {
        self.notes(|it| it.user_data)
    }

    pub fn set_user_data(&self, data: Pointer) -> Status {
        self.notes(|it| it.user_data = data);
        STATUS_SUCCESS
    }

    /// It is open already to every agent that can reach it.
    pub fn allow_access(&self, agents: &[Handle], flags: Pointer) -> Status {
        if agents.is_empty() || flags != 0 {
            STATUS_ERROR_INVALID_ARGUMENT
        } else if agents
            .iter()
            .all(|&it| driver::agents().any(|(known, _)| known == it))
        {
            STATUS_SUCCESS
        } else {
            STATUS_ERROR_INVALID_AGENT
        }
    }

    pub fn add_callback(&self, address: Pointer, function: Pointer, data: Pointer) -> Status {
        if function == 0 {
            return STATUS_ERROR_INVALID_ARGUMENT;
        }
        self.notes(|it| {
            it.callbacks.push(Callback {
                address,
                function,
                data,
            })
        });
        STATUS_SUCCESS
    }

    pub fn remove_callback(&self, address: Pointer, function: Pointer) -> Status {
        let is_meant = |it: &mut Callback| (it.address, it.function) == (address, function);
        match self.notes(|it| it.callbacks.extract_if(.., is_meant).count()) {
            0 => STATUS_ERROR_INVALID_ARGUMENT,
            _ => STATUS_SUCCESS,
        }
    }

    /// Comes before the free, after which another thread may be given the address.
    pub fn end(self) {
        let notes = NOTES.lock().remove(&self.start).unwrap_or_default();
        for Callback {
            address,
            function,
            data,
        } in notes.callbacks
        {
            // SAFETY: the program gave this as a `hsa_amd_deallocation_callback_t`, and it is not null.
            let function = unsafe {
                std::mem::transmute::<Pointer, extern "C" fn(Pointer, Pointer)>(function)
            };
            reentry::with_callbacks(|| function(address, data));
        }
    }

    pub fn fill(&self, dst: Pointer, value: u32, words: u64) -> Status {
        if !dst.is_multiple_of(4) {
            return STATUS_ERROR_INVALID_ARGUMENT;
        }
        self.staged(Span::new(dst, words.saturating_mul(4)), |staging, piece| {
            // SAFETY: the staging area is this call's own, and as long as any piece.
            unsafe { std::slice::from_raw_parts_mut(staging as *mut u32, piece.len as usize / 4) }
                .fill(value);
            channel::copy_now(self.gpu, (piece.start, staging, piece.len))
        })
    }

    /// Calls `step` for each piece of a span, with pinned memory that every GPU can reach.
    fn staged(&self, span: Span, step: impl Fn(Pointer, Span) -> Result<(), Status>) -> Status {
        if span.len == 0 {
            return STATUS_SUCCESS;
        }
        Status::of(self.session.pin(span.len.min(CHUNK)).and_then(|staging| {
            let result = span
                .pieces(CHUNK)
                .try_for_each(|piece| step(staging, piece));
            memory::release(staging);
            result
        }))
    }
}

/// `hsa_memory_copy`. It takes the same queue as ROCr's own, and so waits for the same work.
pub fn copy(dst: Pointer, src: Pointer, size: u64, real: impl FnOnce() -> Status) -> Status {
    let (to, from) = (Guarded::at(dst), Guarded::at(src));
    let Some(either) = to
        .as_ref()
        .or(from.as_ref())
        .filter(|_| size > 0 && dst != 0 && src != 0)
    else {
        return real();
    };
    let (to, from) = (to.as_ref().map(|it| it.gpu), from.as_ref().map(|it| it.gpu));
    let leg = |gpu, (dst, src, size)| match gpu {
        Some(gpu) => channel::copy_now(gpu, (dst, src, size)),
        // SAFETY: one side is the staging area, and the other is the program's argument.
        None => unsafe { copy::hsa_memory_copy(dst, src, size) }.result(),
    };
    if to == from {
        return Status::of(leg(to, (dst, src, size)));
    }
    either.staged(Span::new(0, size), |staging, Span { start, len }| {
        leg(from, (staging, src + start, len))?;
        leg(to, (dst + start, staging, len))
    })
}

pub fn forget_all() {
    NOTES.lock().clear();
}
