//! How to get from a return address to the caller's frame, boiled down from `.eh_frame`.

use gimli::{BaseAddresses, CfaRule, EhFrame, EhFrameOffset, NativeEndian};
use gimli::{RegisterRule, UnwindContext, UnwindExpression, UnwindSection, X86_64};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rule {
    /// The caller's stack pointer is `base + offset`, and its return address lies just below.
    Step {
        base: Base,
        offset: i32,
        /// Where the caller's `rbp` is, from its stack pointer. `None`: still in the register.
        saved_bp: Option<i32>,
    },
    /// GCC has realigned the stack. The caller's stack pointer is kept at `rbp + offset`, and the
    /// caller's `rbp` where this one points.
    Realigned { offset: i8 },
    /// The outermost frame, or code without unwind tables.
    End,
    /// The return from a signal handler, which takes a full unwinder.
    Signal,
    /// So does any other frame.
    Complex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Base {
    Sp,
    Bp,
    /// `rbp` too, but it is on another stack, which may lie lower.
    OtherStack,
}

unsafe extern "C" {
    /// libgcc's search of the loaded modules' unwind tables.
    fn _Unwind_Find_FDE(address: usize, bases: *mut [usize; 3]) -> *const u32;
}

impl Rule {
    /// The frame by which devsan moves to a spare stack. Its unwind table calls it a signal's.
    pub const STACK_SWITCH: Self = Self::Step {
        base: Base::OtherStack,
        offset: 16,
        saved_bp: Some(-16),
    };

    /// The rule for the instruction at `address`.
    pub fn at(address: usize) -> Self {
        // SAFETY: any address may be asked about, and the bases are three words.
        let entry = unsafe { _Unwind_Find_FDE(address, &mut [0; 3]) };
        if entry.is_null() {
            return Self::End;
        }
        // SAFETY: an entry starts with its length and the distance back to its common part
        // (CIE), which is in the same section. That is mapped, since its code is running.
        let (section, offset) = unsafe {
            let (length, back) = (entry.read_unaligned(), entry.add(1).read_unaligned());
            if length == u32::MAX || back.cast_signed() < 4 {
                return Self::Complex;
            }
            let offset = back as usize - 4;
            let start = entry.cast::<u8>().sub(offset);
            (
                std::slice::from_raw_parts(start, offset + 4 + length as usize),
                offset,
            )
        };
        Self::parse(section, offset, address).unwrap_or(Self::Complex)
    }

    fn parse(section: &[u8], offset: usize, address: usize) -> Option<Self> {
        let bases = BaseAddresses::default().set_eh_frame(section.as_ptr() as u64);
        let section = EhFrame::new(section, NativeEndian);
        let entry =
            section.fde_from_offset(&bases, EhFrameOffset(offset), EhFrame::cie_from_offset);
        let entry = entry.ok()?;
        if entry.is_signal_trampoline() {
            return Some(Self::Signal);
        }
        let mut context = Box::new(UnwindContext::new());
        let row = entry
            .unwind_info_for_address(&section, &bases, &mut context, address as u64)
            .ok()?;

        match row.register(X86_64::RA) {
            Some(RegisterRule::Offset(-8)) if row.register(X86_64::RSP).is_none() => {}
            None | Some(RegisterRule::Undefined) => return Some(Self::End),
            _ => return None,
        }
        let (base, offset) = match *row.cfa() {
            CfaRule::Expression(cfa) => {
                let RegisterRule::Expression(bp) = row.register(X86_64::RBP)? else {
                    return None;
                };
                let bytes = |it: UnwindExpression<usize>| Some(it.get(&section).ok()?.0.slice());
                return Self::realigned(bytes(cfa)?, bytes(bp)?);
            }
            CfaRule::RegisterAndOffset {
                register: X86_64::RSP,
                offset,
            } => (Base::Sp, offset),
            CfaRule::RegisterAndOffset {
                register: X86_64::RBP,
                offset,
            } => (Base::Bp, offset),
            _ => return None,
        };
        let saved_bp = match row.register(X86_64::RBP) {
            None | Some(RegisterRule::Undefined | RegisterRule::SameValue) => None,
            Some(RegisterRule::Offset(offset)) => Some(offset.try_into().ok()?),
            _ => return None,
        };
        Some(Self::Step {
            base,
            offset: offset.try_into().ok()?,
            saved_bp,
        })
    }

    /// From the DWARF expressions for the caller's stack pointer and for the place of its `rbp`.
    fn realigned(cfa: &[u8], bp: &[u8]) -> Option<Self> {
        const RBP_PLUS: u8 = gimli::DW_OP_breg6.0;
        const LOAD: u8 = gimli::DW_OP_deref.0;
        match (cfa, bp) {
            // The offset is a signed number of seven bits.
            (&[RBP_PLUS, offset, LOAD], [RBP_PLUS, 0]) => Some(Self::Realigned {
                offset: (offset << 1).cast_signed() >> 1,
            }),
            _ => None,
        }
    }
}
