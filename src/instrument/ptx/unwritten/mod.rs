//! Tests what a kernel loads for the pattern of unwritten memory.
//!
//! A load costs one comparison for each word, and all those up to the next store share one branch, so that they still start together.
//! The code behind the branch loads again what is in doubt, and so keeps no value in a register. The first thread to overwrite
//! unwritten bytes has by then passed that code, so a race cannot hide them from all.

mod marks;
mod uses;

pub use self::marks::{library_arrays, mark};
use self::uses::Uses;
use super::access::{Access, accesses};
use super::builder::Builder;
use super::checks::Placer;
use super::context::{Bounds, Context};
use super::emit::{raise, store_record, thread_number};
use super::provenance::Base;
use super::syntax::Operand::{self, Number};
use super::syntax::{Instruction, Register, Space, Statement, bits_of};
use crate::{AccessKind, Check, NEIGHBOURHOOD, Object, Purpose, Record, Word};

/// The most loads before one branch. Each keeps its address in registers until there.
const MOST_TOGETHER: usize = 16;

/// A read of memory. Its operands are copies, as the kernel may go on to change its own.
struct Load {
    check: usize,
    /// As an opcode names it, with its dot. Empty for a generic address.
    space: String,
    bits: u32,
    base: Operand,
    offset: i64,
    guard: Option<Operand>,
    bounds: Bounds,
    /// The bytes of each element.
    element: u64,
    width: u64,
    /// The elements that the kernel computes with. If there is none, the load goes by its [neighbourhood](NEIGHBOURHOOD).
    computed: Vec<usize>,
    /// Its neighbourhood is all its own.
    is_wide: bool,
}

/// The loads since the last branch, and whether any of them may have found the pattern.
#[derive(Default)]
struct Group {
    loads: Vec<Load>,
    is_suspect: Option<Operand>,
}

/// Whether the memory that has been loaded may change at this statement, or the next may not follow. Nor may a branch come
/// between the arguments of a call.
fn ends_group(statement: &Statement) -> bool {
    const WRITERS: [&str; 9] = [
        "st", "atom", "red", "stmatrix", "multimem", "sust", "bar", "barrier", "mbarrier",
    ];
    match statement {
        Statement::Instruction(next) => {
            next.ends_block()
                || WRITERS.contains(&next.mnemonic())
                || next.has("store")
                || next.has("wait_group")
                || next.has("wait_all")
        }
        Statement::Directive(text) => text.starts_with(".param"),
        Statement::Label(_) => true,
        Statement::Open | Statement::Close => false,
    }
}

/// Whether its own results show what it has read. Others get a load before them.
fn is_load(instruction: &Instruction) -> bool {
    ["ld", "ldu"].contains(&instruction.mnemonic())
}

impl Placer<'_> {
    /// Returns the statements with their tests, after those that have been written so far.
    pub fn test_loads(
        &mut self,
        statements: Vec<Statement>,
        pattern: u32,
        exempt: &[&str],
    ) -> Vec<Statement> {
        let (uses, mut group) = (Uses::of(&statements), Group::default());
        for (at, statement) in statements.into_iter().enumerate() {
            let moved = self.moved.remove(&at);
            let original = moved.as_ref().or(statement.instruction());
            let load = original.and_then(|instruction| self.load(instruction, &uses, exempt));
            let context = &mut *self.shadows.context;
            let later = match (load, original) {
                (Some(load), Some(instruction)) if is_load(instruction) => {
                    context.code.statements.push(statement.clone());
                    let lanes = instruction.operands[0].elements();
                    group.add(load, lanes, pattern, &mut context.code);
                    None
                }
                (Some(load), _) => {
                    let address = load.address(&mut context.code);
                    let old = load.read("ld", &address, load.element, &mut context.code);
                    group.add(load, &[old], pattern, &mut context.code);
                    Some(statement)
                }
                (None, _) => Some(statement),
            };
            if later.as_ref().is_some_and(ends_group) || group.loads.len() == MOST_TOGETHER {
                std::mem::take(&mut group).confirm(pattern, context);
            }
            context.code.statements.extend(later);
        }
        group.confirm(pattern, self.shadows.context);
        std::mem::take(&mut self.shadows.context.code.statements)
    }

    /// Adds a check for an instruction of the original's that reads memory, and copies its operands.
    fn load(&mut self, instruction: &Instruction, uses: &Uses, exempt: &[&str]) -> Option<Load> {
        let is_read = |access: &Access| {
            instruction.line > 0 && access.kind != AccessKind::Write && !instruction.has("exch")
        };
        let access = accesses(instruction).pop().flatten().filter(is_read)?;
        // A copy or the load of a matrix goes by its first word.
        let is_scalar = is_load(instruction) || access.kind == AccessKind::Atomic;
        let element = if is_scalar {
            u64::from(instruction.qualifiers().filter_map(bits_of).last()? / 8)
        } else {
            4
        };
        let is_plain = |result: &Register| (8 * element..=64).contains(&result.bits.into());
        let base = self.shadows.provenance.base(&access.base);
        if access.space == Space::Const
            || matches!(base, Base::Array { array, .. } if exempt.contains(&&*array.symbol))
            || self.is_tritons_own(access.space)
            || !(1..=8).contains(&element)
            || is_load(instruction) && !instruction.results().all(is_plain)
        {
            return None;
        }
        let computed = match access.kind {
            _ if element < 4 || !is_scalar => Vec::new(),
            AccessKind::Atomic => vec![0],
            _ => Vec::from_iter(
                instruction
                    .lanes()
                    .filter(|(_, result)| uses.computed.contains(result))
                    .map(|(lane, _)| lane),
            ),
        };
        let may_be_speculative = self.surely_fits(&access)
            && !instruction
                .results()
                .any(|result| uses.needed.contains(result));
        let may_be_padding = !instruction
            .results()
            .any(|result| uses.computed.contains(result))
            && uses.continues_a_load(&access);
        if is_load(instruction) && (may_be_speculative || may_be_padding) {
            return None;
        }
        let (object, bounds) = match self.object(&access) {
            Some(object) => (object, self.shadows.bounds(&access.base)),
            None => (Object::Varying, Bounds::UNKNOWN),
        };
        let site = self.site(instruction, access.kind, &access.base, access.width);
        let checks = &mut self.shadows.checked.checks;
        checks.push(Check {
            purpose: if computed.is_empty() {
                Purpose::Neighbourhood
            } else {
                Purpose::Elements
            },
            object,
            sites: vec![site],
        });
        let code = &mut self.shadows.context.code;
        let space = instruction
            .qualifiers()
            .filter(|part| Space::named(part) == Some(access.space))
            .last();
        let conditions = instruction.guard.iter().chain(&access.condition);
        let guard = conditions.fold(None, |all, condition| {
            let holds = match condition.register() {
                Some(Register { bits: 1, .. }) => copy(condition, code),
                _ => code.compute(1, "setp.ne.u32", &[condition, &Number(0)]),
            };
            Some(code.join("and", all, holds))
        });
        Some(Load {
            check: checks.len() - 1,
            space: space.map(|space| format!(".{space}")).unwrap_or_default(),
            bits: if access.space.is_window() { 32 } else { 64 },
            base: copy(&access.base, code),
            offset: access.offset,
            guard,
            bounds: Bounds {
                start: copy(&bounds.start, code),
                size: copy(&bounds.size, code),
            },
            element,
            width: if is_scalar { access.width } else { element },
            computed,
            is_wide: access.width >= NEIGHBOURHOOD,
        })
    }
}

fn copy(operand: &Operand, code: &mut Builder) -> Operand {
    match operand {
        Operand::Not(register) => copy(&Operand::Register(register.clone()), code).negated(),
        Operand::Register(Register { bits: 1, .. }) => code.compute(1, "mov.pred", &[operand]),
        Operand::Register(Register { bits, .. }) => {
            code.compute(*bits, &format!("mov.b{bits}"), &[operand])
        }
        _ => operand.clone(),
    }
}

/// Adds the comparison of `value`, which has so many bytes, with the pattern. `join` is how that combines with what is `known`.
fn compare(
    value: &Operand,
    (bytes, pattern): (u64, u32),
    (join, known): (&str, Option<Operand>),
    code: &mut Builder,
) -> Operand {
    let bits = 8 * bytes as u32;
    let (value, pattern) = (
        code.resize(bits, 'u', value),
        Number(((u64::from(pattern) * 0x1_0000_0001) >> (64 - bits)) as i64),
    );
    match known {
        Some(known) => code.compute(
            1,
            &format!("setp.eq.{join}.b{bits}"),
            &[&value, &pattern, &known],
        ),
        None => code.compute(1, &format!("setp.eq.b{bits}"), &[&value, &pattern]),
    }
}

impl Load {
    fn address(&self, code: &mut Builder) -> Operand {
        let base = code.resize(self.bits, 'u', &self.base);
        code.offset(self.bits, &base, self.offset)
    }

    /// A cache may still have the pattern that another block has overwritten, so a verdict rests on a volatile load.
    fn reload(&self, address: &Operand, bytes: u64, code: &mut Builder) -> Operand {
        let opcode = if self.space == ".local" {
            "ld"
        } else {
            "ld.volatile"
        };
        self.read(opcode, address, bytes, code)
    }

    /// Zero if the load is not made.
    fn read(&self, opcode: &str, address: &Operand, bytes: u64, code: &mut Builder) -> Operand {
        let bits = 8 * bytes as u32;
        let value = code.compute(
            bits.max(16),
            &format!("mov.b{}", bits.max(16)),
            &[&Number(0)],
        );
        code.push(
            self.guard.as_ref(),
            &format!("{opcode}{}.b{bits}", self.space),
            &[&value, &Operand::Address(address.clone().into(), 0)],
        );
        value
    }

    fn is_all_unwritten_around(
        &self,
        address: &Operand,
        pattern: u32,
        code: &mut Builder,
    ) -> Operand {
        let bits = self.bits;
        let [own, first] = [4, NEIGHBOURHOOD as i64]
            .map(|unit| code.compute(bits, &format!("and.b{bits}"), &[address, &Number(-unit)]));
        // A kernel may load thousands of matrices, and the assembler would take long over the bounds of each word.
        if self.is_wide {
            let last = code.offset(bits, &first, 8);
            let [first, last] = [first, last].map(|half| self.reload(&half, 8, code));
            let first = compare(&first, (8, pattern), ("and", None), code);
            return compare(&last, (8, pattern), ("and", Some(first)), code);
        }
        let start = code.resize(bits, 'u', &self.bounds.start);
        let own = compare(
            &self.reload(&own, 4, code),
            (4, pattern),
            ("and", None),
            code,
        );
        (0..NEIGHBOURHOOD as i64).step_by(4).fold(own, |all, at| {
            let word = code.offset(bits, &first, at);
            let offset = code.integer(bits, "sub", &[&word, &start]);
            let last = code.offset(bits, &offset, 3);
            let last = code.resize(64, 'u', &last);
            let is_outside = code.compute(1, "setp.ge.u64", &[&last, &self.bounds.size]);
            let is_unwritten = compare(
                &self.reload(&word, 4, code),
                (4, pattern),
                ("or", Some(is_outside)),
                code,
            );
            code.join("and", Some(all), is_unwritten)
        })
    }

    /// Each way in which it may be unwritten: whether it is, and the address and the width to report.
    fn verdicts(&self, pattern: u32, code: &mut Builder) -> Vec<(Operand, Operand, u64)> {
        let address = self.address(code);
        if self.computed.is_empty() {
            return vec![(
                self.is_all_unwritten_around(&address, pattern, code),
                address,
                self.width,
            )];
        }
        let verdict = |&lane: &usize| {
            let own = code.offset(self.bits, &address, lane as i64 * self.element as i64);
            let value = self.reload(&own, self.element, code);
            (
                compare(&value, (self.element, pattern), ("and", None), code),
                own,
                self.element,
            )
        };
        self.computed.iter().map(verdict).collect()
    }
}

impl Group {
    /// `lanes` hold what it has loaded.
    fn add(&mut self, load: Load, lanes: &[Operand], pattern: u32, code: &mut Builder) {
        let first = lanes
            .iter()
            .position(|lane| lane.register().is_some())
            .filter(|_| load.computed.is_empty());
        for lane in load.computed.iter().copied().chain(first) {
            let mut test = |value: &Operand, wanted, code: &mut Builder| {
                self.is_suspect = Some(compare(value, wanted, ("or", self.is_suspect.take()), code))
            };
            match load.element {
                // Any of four values would be too common in an image, so a byte is compared with the one for its address.
                1 => {
                    let address = load.address(code);
                    let [address, byte] =
                        [&address, &lanes[lane]].map(|value| code.resize(32, 'u', value));
                    let shift = code.integer(
                        32,
                        "mad.lo",
                        &[&address, &Number(8), &Number(8 * lane as i64)],
                    );
                    let shift = code.compute(32, "and.b32", &[&shift, &Number(24)]);
                    let wanted = code.compute(32, "shr.u32", &[&Number(pattern.into()), &shift]);
                    let difference = code.compute(32, "xor.b32", &[&wanted, &byte]);
                    test(
                        &code.compute(32, "and.b32", &[&difference, &Number(0xff)]),
                        (4, 0),
                        code,
                    );
                }
                2 => [pattern, pattern.rotate_left(16)]
                    .into_iter()
                    .for_each(|half| test(&lanes[lane], (2, half), code)),
                bytes => test(&lanes[lane], (bytes, pattern), code),
            }
        }
        self.loads.push(load);
    }

    /// Adds the branch, and behind it the record of the first load that is unwritten.
    fn confirm(self, pattern: u32, context: &mut Context) {
        let Some(is_suspect) = self.is_suspect else {
            return;
        };
        let [records, flag, launch] =
            [Word::Records, Word::Flag, Word::Launch].map(|word| context.word(word));
        let code = &mut context.code;
        let done = code.label();
        code.jump(Some(&is_suspect.negated()), &done);
        // Branches take fewer registers here than choosing each field would.
        let (fields, found) = ([(); 5].map(|()| code.register(64)), code.label());
        for load in &self.loads {
            for (is_unwritten, address, width) in load.verdicts(pattern, code) {
                let next = code.skip_unless(is_unwritten);
                let start = code.resize(load.bits, 'u', &load.bounds.start);
                let [address, start] = [address, start].map(|value| code.resize(64, 's', &value));
                let (number, width) = (Number(load.check as i64 + 1), Number(width as i64));
                let own = [&number, &address, &start, &load.bounds.size, &width];
                for (field, value) in fields.iter().zip(own) {
                    code.push(None, "mov.b64", &[field, value]);
                }
                code.jump(None, &found);
                code.statements.push(next);
            }
        }
        code.jump(None, &done);
        code.statements.push(Statement::Label(found));
        let [number, address, start, size, width] = fields;
        let pair = 2 * size_of::<Record>() as i64;
        let after = code.integer(64, "mad.lo", &[&number, &Number(pair), &records]);
        let (record, label) = (
            code.offset(64, &after, -pair),
            code.integer(64, "mad.lo", &[&number, &Number(1 << 32), &launch]),
        );
        let fields = [
            address,
            thread_number(code),
            start,
            size,
            label,
            code.resize(32, 'u', &width),
        ];
        store_record(&record, fields, None, code);
        raise(flag, code);
        code.statements.push(Statement::Label(done));
    }
}
