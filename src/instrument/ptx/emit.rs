//! The code of the checks.
//!
//! Several share one branch, around the code that stores their records. A store among a kernel's own loads, even
//! one that never runs, keeps the assembler from starting those loads together.

use std::mem::offset_of;

use super::builder::Builder;
use super::context::{Bounds, Context};
use super::syntax::Operand::{self, Number};
use crate::record::THREAD_BITS;
use crate::{Record, Word, limit};

/// So many checks store their records behind branches of their own, which saves registers. Later ones use guards, as
/// the assembler's time grows with the square of the branches.
const MOST_BRANCHES: usize = 128;

/// A check, with operands that hold its values where it is to stand.
pub struct Test {
    /// Its place in [`Checked::checks`](crate::Checked::checks).
    pub check: usize,
    /// 32 for an address in a window, and else 64.
    pub bits: u32,
    pub base: Operand,
    /// It covers `width` bytes at this distance from the base.
    pub offset: i64,
    pub width: u64,
    /// A register that says how many of those are touched.
    pub length: Option<Operand>,
    /// If the length has no limit: it covers that many times this, and its width more.
    pub pitch: Option<u64>,
    /// The accesses are made only if all these hold.
    pub guards: Vec<Operand>,
    pub bounds: Bounds,
    /// The pointer that the bounds are of, if the host gives them.
    pub pointer: Option<usize>,
}

pub fn emit(tests: &[Test], context: &mut Context) {
    let mut any = None;
    for test in tests {
        let fails = test.may_fail(context);
        any = Some(context.code.join("or", any, fails));
    }
    let Some(any) = any else { return };
    let [records, flag, launch] =
        [Word::Records, Word::Flag, Word::Launch].map(|word| context.word(word));
    let code = &mut context.code;
    let done = code.skip_unless(any);
    let has_guards = tests.iter().any(|test| test.check >= MOST_BRANCHES);
    let thread = has_guards.then(|| thread_number(code));
    for test in tests {
        test.record(&records, thread.as_ref(), &launch, code);
    }
    raise(flag, code);
    code.statements.push(done);
}

pub fn raise(flag: Operand, code: &mut Builder) {
    // The records must have left the GPU before the flag does, and before an access that may fault.
    code.push(None, "membar.sys", &[]);
    code.push(
        None,
        "st.volatile.global.u32",
        &[&Operand::Address(flag.into(), 0), &Number(1)],
    );
}

/// The fields are in the order of a [`Record`]'s, with the launch and the check as one.
pub fn store_record(
    record: &Operand,
    [address, thread, start, size, label, length]: [Operand; 6],
    guard: Option<&Operand>,
    code: &mut Builder,
) {
    for (type_name, field, value) in [
        (
            "v2.u64",
            offset_of!(Record, address),
            Operand::Vector(vec![address, thread]),
        ),
        (
            "v2.u64",
            offset_of!(Record, start),
            Operand::Vector(vec![start, size]),
        ),
        ("u64", offset_of!(Record, launch), label),
        ("u32", offset_of!(Record, length), length),
    ] {
        let place = Operand::Address(record.clone().into(), field as i64);
        code.push(
            guard,
            &format!("st.volatile.global.{type_name}"),
            &[&place, &value],
        );
    }
}

/// The same values, as far as the assembler can tell only from here on. Else it computes what several records derive from them
/// ahead of the branches, in registers that the kernel's loops need.
fn opaque<const N: usize>(values: [Operand; N], code: &mut Builder) -> [Operand; N] {
    let processor = code.resize(32, 'u', &Operand::name("%smid"));
    let zero = code.compute(32, "shr.u32", &[&processor, &Number(31)]);
    let zero = code.resize(64, 'u', &zero);
    values.map(|value| code.compute(64, "xor.b64", &[&value, &zero]))
}

pub fn thread_number(code: &mut Builder) -> Operand {
    let mut row_of = |index: &str, extent: &str| {
        let mut read =
            |name: &str, axis| code.resize(32, 'u', &Operand::name(&format!("%{name}.{axis}")));
        let ([x, y, z], [columns, rows]) = (
            ['x', 'y', 'z'].map(|axis| read(index, axis)),
            ['x', 'y'].map(|axis| read(extent, axis)),
        );
        [code.integer(32, "mad.lo", &[&z, &rows, &y]), columns, x]
    };
    let ([row, columns, x], thread) = (row_of("ctaid", "nctaid"), row_of("tid", "ntid"));
    let thread = code.integer(32, "mad.lo", &thread.each_ref());
    let [x, thread] = [x, thread].map(|value| code.resize(64, 'u', &value));
    let block = code.compute(64, "mad.wide.u32", &[&row, &columns, &x]);
    code.integer(64, "mad.lo", &[&block, &Number(1 << THREAD_BITS), &thread])
}

impl Test {
    fn address(&self, code: &mut Builder) -> Operand {
        let base = code.resize(self.bits, 'u', &self.base);
        code.offset(self.bits, &base, self.offset)
    }

    /// An address below the object wraps round, so one comparison does for both ends.
    fn may_fail(&self, context: &mut Context) -> Operand {
        let (bits, width) = (self.bits, if self.pitch.is_some() { 1 } else { self.width });
        let limit = match (self.pointer, &self.bounds.size) {
            (Some(pointer), _) => context.word(Word::Limit { pointer, width }),
            (None, &Number(size)) => Number(limit(size as u64, width) as i64),
            (None, size) => {
                let (code, rest) = (&mut context.code, width as i64 - 1);
                let size = code.resize(bits, 'u', size);
                let size = code.compute(bits, &format!("max.u{bits}"), &[&size, &Number(rest)]);
                code.offset(bits, &size, -rest)
            }
        };
        let code = &mut context.code;
        let (address, start) = (
            self.address(code),
            code.resize(bits, 'u', &self.bounds.start),
        );
        let offset = code.integer(bits, "sub", &[&address, &start]);
        let mut fails = code.compute(1, &format!("setp.ge.u{bits}"), &[&offset, &limit]);
        if self.pitch.is_some() {
            let (room, length) = (
                code.integer(bits, "sub", &[&limit, &offset]),
                self.bytes(bits, code),
            );
            fails = code.compute(1, &format!("setp.gt.or.u{bits}"), &[&length, &room, &fails]);
        }
        self.if_made(fails, code)
    }

    fn bytes(&self, bits: u32, code: &mut Builder) -> Operand {
        let width = Number(self.width as i64);
        let Some(length) = &self.length else {
            return width;
        };
        let length = code.resize(bits, 'u', length);
        match self.pitch {
            Some(pitch) => code.integer(bits, "mad.lo", &[&length, &Number(pitch as i64), &width]),
            None => length,
        }
    }

    fn if_made(&self, predicate: Operand, code: &mut Builder) -> Operand {
        let has_length = self
            .length
            .as_ref()
            .map(|length| code.compute(1, "setp.ne.u32", &[length, &Number(0)]));
        self.guards
            .iter()
            .cloned()
            .chain(has_length)
            .fold(predicate, |all, guard| code.join("and", Some(all), guard))
    }

    /// This finds out anew whether the check fails, and in another way. Had it anything in common with
    /// [`may_fail`](Self::may_fail), the assembler would keep that in a register.
    ///
    /// Code that never runs still takes registers, and so leaves room for fewer blocks. Each value is therefore computed
    /// late and stored at once. Only records without a branch of their own share the number of the `thread`.
    fn record(
        &self,
        records: &Operand,
        thread: Option<&Operand>,
        launch: &Operand,
        code: &mut Builder,
    ) {
        let (address, start) = (
            self.address(code),
            code.resize(self.bits, 'u', &self.bounds.start),
        );
        let [address, start] = [address, start].map(|value| code.resize(64, 's', &value));
        let size = code.compute(64, "mov.b64", &[&self.bounds.size]);
        let [start, size] = opaque([start, size], code);
        let width = self.bytes(64, code);
        let distance = code.integer(64, "sub", &[&start, &address]);
        // Whether the access starts more than `below` before the object, or more than `size - above` into it.
        let is_outside = |below: &Operand, above: &Operand, code: &mut Builder| {
            let is_below = code.compute(1, "setp.gt.s64", &[&distance, below]);
            let least = code.integer(64, "sub", &[above, &size]);
            code.compute(1, "setp.lt.or.s64", &[&distance, &least, &is_below])
        };
        let leaves = is_outside(&Number(0), &width, code);
        let fails = code.compute(
            1,
            "setp.ne.and.s64",
            &[&size, &Bounds::UNKNOWN.size, &leaves],
        );
        let fails = self.if_made(fails, code);
        let guard = (self.check >= MOST_BRANCHES).then(|| fails.clone());
        let next = guard.is_none().then(|| code.skip_unless(fails));
        let is_far = is_outside(&width, &Number(0), code);
        let thread = thread
            .filter(|_| guard.is_some())
            .cloned()
            .unwrap_or_else(|| thread_number(code));

        let [near, far] =
            [0, 1].map(|which| Number(((2 * self.check + which) * size_of::<Record>()) as i64));
        let place = code.integer(64, "selp", &[&far, &near, &is_far]);
        let record = code.integer(64, "add", &[records, &place]);
        let label = code.offset(64, launch, (self.check as i64 + 1) << 32);
        let length = self
            .length
            .as_ref()
            .map_or(Number(0), |_| code.resize(32, 'u', &width));
        store_record(
            &record,
            [address, thread, start, size, label, length],
            guard.as_ref(),
            code,
        );
        code.statements.extend(next);
    }
}
