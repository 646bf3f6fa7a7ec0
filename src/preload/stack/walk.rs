//! Following the chain of return addresses.

use std::ops::Range;

use super::module::{Module, module_at};
use super::python;
use super::rule::{Base, Rule};
use super::table::{Table, mix};
use crate::sys;

static FRAMES: Table<Frame, { super::MAX_FRAMES }> = Table::new();

/// A call instruction that has been on a stack.
#[derive(Debug)]
pub(crate) struct Frame {
    /// The instruction's last byte: the return address may belong to the next line.
    pub address: usize,
    /// `None` for generated code.
    pub module: Option<&'static Module>,
    pub(super) rule: Rule,
    /// What `module` says, asked once.
    pub(super) in_devsan: bool,
    in_ffi: bool,
    in_interpreter: bool,
    permanent: bool,
}

impl Frame {
    /// `is_current` must tell whether a frame that was seen at this address before still holds.
    #[inline]
    pub(super) fn returning_to(
        pc: usize,
        is_current: impl Fn(&Self) -> bool,
    ) -> Option<&'static Self> {
        let address = pc.checked_sub(1)?;
        let matches = |frame: &Self| frame.address == address && is_current(frame);
        let make = || sys::with_large_stack(|| Self::new(address));
        Some(&FRAMES.intern(mix(0, address), matches, make)?.value)
    }

    pub(super) fn count() -> usize {
        FRAMES.len()
    }

    /// Whether the code at this address is still the same.
    #[inline]
    pub(super) fn is_current(&self) -> bool {
        self.permanent
            || match self.module {
                Some(module) => module.is_loaded(self.address),
                None => module_at(self.address).is_none(),
            }
    }

    fn shares_module(&self, other: &Self) -> bool {
        self.module
            .zip(other.module)
            .is_some_and(|(a, b)| std::ptr::eq(a, b))
    }

    fn new(address: usize) -> Self {
        let module = module_at(address);
        let in_devsan = module.is_some_and(Module::is_devsan);
        Self {
            address,
            module,
            // Generated code comes and goes unseen, so no rule of it can be kept.
            rule: match module.map_or(Rule::End, |_| Rule::at(address)) {
                Rule::Signal if in_devsan => Rule::STACK_SWITCH,
                rule => rule,
            },
            in_devsan,
            in_ffi: module.is_some_and(python::is_ffi),
            in_interpreter: module.is_some_and(python::is_interpreter),
            permanent: module.is_some_and(Module::is_permanent),
        }
    }
}

/// Where a walk starts.
///
/// It is kept on the stack and passed by reference, so that `bp` is one more word to read there.
#[derive(Default)]
pub(crate) struct Registers {
    pub(super) pc: usize,
    pub(super) sp: usize,
    pub(super) bp: usize,
}

impl Registers {
    /// Those of the function that this is inlined into, which must still run during the walk.
    #[inline(always)]
    pub fn here() -> Self {
        let (pc, sp, bp);
        // SAFETY: only copies registers. Fixed outputs, so that none of them is `rbp`.
        unsafe {
            std::arch::asm!(
                "lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp",
                out("rax") pc, out("rcx") sp, out("rdx") bp,
                options(nomem, preserves_flags),
            );
        }
        Self { pc, sp, bp }
    }
}

/// Where a walk has got to.
pub(super) struct Cursor {
    pub pc: usize,
    pub sp: usize,
    /// Most saved `rbp`s are plain data that changes all the time, so one is read only to use it.
    bp_at: usize,
}

impl Cursor {
    #[inline]
    pub fn new(start: &Registers) -> Self {
        Self {
            pc: start.pc,
            sp: start.sp,
            bp_at: (&raw const start.bp).expose_provenance(),
        }
    }

    /// Moves to the caller's frame. `false` if there is none.
    #[inline]
    pub fn step(
        &mut self,
        rule: Rule,
        mut read: impl FnMut(usize) -> Option<usize>,
    ) -> Result<bool, Stop> {
        let (base, offset, saved_bp) = match rule {
            Rule::Step {
                base,
                offset,
                saved_bp,
            } => (base, offset, saved_bp),
            Rule::Realigned { offset } => {
                let bp = read(self.bp_at).ok_or(Stop::Cut)?;
                let caller_sp =
                    read(bp.wrapping_add_signed(offset.into())).filter(|&caller| caller > self.sp);
                self.sp = caller_sp.ok_or(Stop::Cut)?;
                (self.pc, self.bp_at) = (read(self.sp - 8).ok_or(Stop::Cut)?, bp);
                return Ok(true);
            }
            Rule::Signal | Rule::Complex => return Err(Stop::Complex),
            Rule::End => return Ok(false),
        };
        let from = match base {
            Base::Sp => self.sp,
            Base::Bp | Base::OtherStack => read(self.bp_at).ok_or(Stop::Cut)?,
        };
        let caller_sp = from.wrapping_add_signed(offset as isize);
        if caller_sp <= self.sp && base != Base::OtherStack {
            return Err(Stop::Cut);
        }
        self.sp = caller_sp;
        self.pc = read(caller_sp.wrapping_sub(8)).ok_or(Stop::Cut)?;
        if let Some(offset) = saved_bp {
            self.bp_at = caller_sp.wrapping_add_signed(offset as isize);
        }
        Ok(true)
    }
}

/// Where a walk ends, if the stack does not end first.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub depth: usize,
    /// From there on, Python's lines say it better.
    pub at_interpreter: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Word {
    pub address: usize,
    pub value: usize,
}

/// Why a walk has no result that its words account for.
pub(super) enum Stop {
    /// [`Walk::by_backtrace`] has to do it.
    Complex,
    /// The calls found so far are all there is to have, this time.
    Cut,
}

/// A walk's findings. Reused, so that a warm walk allocates nothing.
#[derive(Default)]
pub(super) struct Walk {
    /// Innermost first, without devsan's own.
    pub frames: Vec<&'static Frame>,
    /// Those that were read, in order.
    pub words: Vec<Word>,
    /// One call in each module that could be unloaded.
    pub witnesses: Vec<&'static Frame>,
}

impl Walk {
    pub fn by_rules(
        &mut self,
        start: &Registers,
        reader: &mut Reader,
        limit: Limit,
    ) -> Result<(), Stop> {
        self.clear();
        let mut cursor = Cursor::new(start);
        while let Some(frame) = self.visit(cursor.pc, limit) {
            let read = |address| {
                reader
                    .read(address)
                    .inspect(|&value| self.words.push(Word { address, value }))
            };
            if !cursor.step(frame.rule, read)? {
                break;
            }
        }
        Ok(())
    }

    #[cold]
    pub fn by_backtrace(&mut self, limit: Limit) {
        self.clear();
        let visit = |frame: &backtrace::Frame| self.visit(frame.ip() as usize, limit).is_some();
        // SAFETY: on Linux this is `_Unwind_Backtrace`, which is thread-safe. The lock that
        // `trace` adds for other systems could be held across a `fork`.
        unsafe { backtrace::trace_unsynchronized(visit) };
    }

    fn clear(&mut self) {
        self.frames.clear();
        self.words.clear();
        self.witnesses.clear();
    }

    /// Notes a frame. `None` if the walk is over.
    #[inline]
    fn visit(&mut self, return_address: usize, limit: Limit) -> Option<&'static Frame> {
        if self.frames.len() >= limit.depth {
            return None;
        }
        let witnesses = &mut self.witnesses;
        let vouched_for = |frame: &Frame| {
            frame.permanent || witnesses.iter().rev().any(|w| w.shares_module(frame))
        };
        let frame = Frame::returning_to(return_address, |module| {
            vouched_for(module) || module.is_current()
        })?;
        if !vouched_for(frame) {
            witnesses.push(frame);
        }
        // The interpreter calls no GPU: a first call in its module is of a program that embeds it.
        if limit.at_interpreter && (frame.in_ffi || frame.in_interpreter && !self.frames.is_empty())
        {
            return None;
        }
        if !frame.in_devsan {
            self.frames.push(frame);
        }
        Some(frame)
    }
}

/// Reads a stack, and never faults however wrong the address is.
pub(super) struct Reader {
    /// Known to be readable. Elsewhere, as on a coroutine's stack, the kernel is asked first.
    pub readable: Range<usize>,
}

impl Reader {
    #[inline]
    pub fn read(&mut self, address: usize) -> Option<usize> {
        let readable =
            address.is_multiple_of(8) && (self.readable.contains(&address) || self.probe(address));
        // SAFETY: aligned and readable.
        readable.then(|| unsafe { (address as *const usize).read_volatile() })
    }

    #[cold]
    fn probe(&mut self, address: usize) -> bool {
        // SAFETY: asks to move no waiter, if the word holds 0: the kernel only reads it, and
        // answers EFAULT where we would crash. `errno` is the program's, so it is put back.
        let readable = unsafe {
            let errno = *libc::__errno_location();
            let compare = libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG;
            let result = libc::syscall(
                libc::SYS_futex,
                address,
                compare,
                0usize,
                0usize,
                address,
                0usize,
            );
            let error = libc::__errno_location().replace(errno);
            result == 0 || error == libc::EAGAIN
        };
        if readable {
            self.readable = address & !0xfff..(address | 0xfff) + 1;
        }
        readable
    }
}
