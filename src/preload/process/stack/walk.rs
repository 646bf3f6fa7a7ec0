//! Following the chain of return addresses.

use std::ops::Range;

use super::module::{Module, module_at};
use super::python;
use super::rule::{Base, Rule};
use super::table::{Table, mix};

static CALLS: Table<Call, { super::MAX_CALLS }> = Table::new();

/// A call instruction that has been on a stack.
#[derive(Debug)]
pub(crate) struct Call {
    /// The instruction's last byte: the return address may belong to the next line.
    pub address: usize,
    /// `None` for generated code.
    pub module: Option<&'static Module>,
    rule: Rule,
    /// What `module` says, asked once.
    in_devsan: bool,
    in_ffi: bool,
    in_interpreter: bool,
    permanent: bool,
}

impl Call {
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
        Self {
            address,
            module,
            // Generated code comes and goes unseen, so no rule of it can be kept.
            rule: module.map_or(Rule::End, |_| Rule::at(address)),
            in_devsan: module.is_some_and(Module::is_devsan),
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
pub(super) struct Registers {
    pub pc: usize,
    pub sp: usize,
    pub bp: usize,
}

impl Registers {
    /// Those of the function that this is inlined into, which must still run during the walk.
    #[inline(always)]
    pub fn here() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        {
            let (pc, sp, bp);
            // SAFETY: only copies registers. Fixed outputs, so that none of them is `rbp`.
            unsafe {
                std::arch::asm!(
                    "lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp",
                    out("rax") pc, out("rcx") sp, out("rdx") bp,
                    options(nomem, preserves_flags),
                );
            }
            Some(Self { pc, sp, bp })
        }
        #[cfg(not(target_arch = "x86_64"))]
        None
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
    pub calls: Vec<&'static Call>,
    /// Those that were read, in order.
    pub words: Vec<Word>,
    /// One call in each module that could be unloaded.
    pub witnesses: Vec<&'static Call>,
}

impl Walk {
    pub fn by_rules(
        &mut self,
        start: &Registers,
        memory: &mut Memory,
        limit: Limit,
    ) -> Result<(), Stop> {
        self.clear();
        let (mut pc, mut sp) = (start.pc, start.sp);
        // Most saved `rbp`s are plain data that changes all the time: read one only to use it.
        let mut bp_at = (&raw const start.bp).expose_provenance();
        while let Some(call) = self.visit(pc, limit) {
            let (base, offset, saved_bp) = match call.rule {
                Rule::Step {
                    base,
                    offset,
                    saved_bp,
                } => (base, offset, saved_bp),
                Rule::Complex => return Err(Stop::Complex),
                Rule::End => break,
            };
            let base = match base {
                Base::Sp => sp,
                Base::Bp => self.read(memory, bp_at)?,
            };
            let caller_sp = base.wrapping_add_signed(offset as isize);
            if caller_sp <= sp {
                return Err(Stop::Cut);
            }
            sp = caller_sp;
            pc = self.read(memory, sp.wrapping_sub(8))?;
            if let Some(offset) = saved_bp {
                bp_at = sp.wrapping_add_signed(offset as isize);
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
        self.calls.clear();
        self.words.clear();
        self.witnesses.clear();
    }

    /// Notes a frame. `None` if the walk is over.
    #[inline]
    fn visit(&mut self, return_address: usize, limit: Limit) -> Option<&'static Call> {
        let address = return_address
            .checked_sub(1)
            .filter(|_| self.calls.len() < limit.depth)?;
        let witnesses = &mut self.witnesses;
        let vouched_for =
            |call: &Call| call.permanent || witnesses.iter().rev().any(|w| w.shares_module(call));
        let matches =
            |call: &Call| call.address == address && (vouched_for(call) || call.is_current());
        let entry = CALLS.intern(mix(0, address), matches, || Call::new(address))?;
        let call = &entry.value;
        if !vouched_for(call) {
            witnesses.push(call);
        }
        // The interpreter calls no GPU: a first call in its module is of a program that embeds it.
        if limit.at_interpreter && (call.in_ffi || call.in_interpreter && !self.calls.is_empty()) {
            return None;
        }
        if !call.in_devsan {
            self.calls.push(call);
        }
        Some(call)
    }

    #[inline]
    fn read(&mut self, memory: &mut Memory, address: usize) -> Result<usize, Stop> {
        let value = memory.read(address).ok_or(Stop::Cut)?;
        self.words.push(Word { address, value });
        Ok(value)
    }
}

/// Reads a stack, and never faults however wrong the address is.
pub(super) struct Memory {
    /// Known to be readable. Elsewhere, as on a coroutine's stack, the kernel is asked first.
    pub readable: Range<usize>,
}

impl Memory {
    #[inline]
    fn read(&mut self, address: usize) -> Option<usize> {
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
