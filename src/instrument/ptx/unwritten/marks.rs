//! Fills shared and local arrays with the pattern, as their function begins.

use crate::ptx::body::Body;
use crate::ptx::builder::Builder;
use crate::ptx::module::Variable;
use crate::ptx::syntax::Operand::{self, Number};
use crate::ptx::syntax::{Space, Statement};

/// Each call would pay for all of a larger frame, however little of it is used.
const LARGEST_FRAME: u64 = 4096;

/// The tables of NVIDIA's sine and cosine, each with the frame that a large angle takes. Every thread would pay for marking that.
const REDUCTIONS: [(&str, u64); 2] = [("__cudart_i2opi_f", 28), ("__cudart_i2opi_d", 40)];

/// The arrays of a function that only NVIDIA's mathematical library uses, which need no mark and no test.
pub fn library_arrays<'a>(body: &Body<'a>) -> Vec<&'a str> {
    let used = REDUCTIONS
        .into_iter()
        .filter(|(table, _)| body.mentions.contains_key(*table));
    let with_frame = |(table, frame)| {
        let is_its =
            move |array: &&Variable| (array.space, array.size) == (Space::Local, Some(frame));
        body.variables
            .iter()
            .filter(is_its)
            .map(|array| array.name)
            .chain([table])
    };
    used.flat_map(with_frame).collect()
}

/// The threads of a block share the work on its shared arrays, and then wait for each other.
pub fn mark<'a>(arrays: impl Iterator<Item = &'a Variable<'a>>, pattern: u32, code: &mut Builder) {
    let mut has_shared = false;
    for array in arrays {
        let (space, [first, step]) = match array.space {
            Space::Shared => ("shared", place_in_block(code)),
            Space::Local if array.size.is_some_and(|size| size <= LARGEST_FRAME) => {
                ("local", [Number(0), Number(1)])
            }
            _ => continue,
        };
        has_shared |= array.space == Space::Shared;
        let size = array.size.map_or_else(
            || Operand::name("%dynamic_smem_size"),
            |size| Number(size as i64),
        );
        let [start, size] =
            [Operand::name(array.name), size].map(|value| code.resize(32, 'u', &value));
        let ends = [
            code.offset(32, &start, 3),
            code.integer(32, "add", &[&start, &size]),
        ];
        let [start, end] =
            ends.map(|address| code.compute(32, "and.b32", &[&address, &Number(-4)]));
        let (at, again) = (
            code.integer(32, "mad.lo", &[&first, &Number(4), &start]),
            code.label(),
        );
        code.statements.push(Statement::Label(again.clone()));
        let is_inside = code.compute(1, "setp.lt.u32", &[&at, &end]);
        let done = code.skip_unless(is_inside);
        code.push(
            None,
            &format!("st.{space}.b32"),
            &[
                &Operand::Address(at.clone().into(), 0),
                &Number(pattern.into()),
            ],
        );
        code.push(None, "mad.lo.s32", &[&at, &step, &Number(4), &at]);
        code.jump(None, &again);
        code.statements.push(done);
    }
    if has_shared {
        code.push(None, "bar.sync", &[&Number(0)]);
    }
}

/// The number of the thread in its block, and how many that has.
fn place_in_block(code: &mut Builder) -> [Operand; 2] {
    ["z", "y", "x"]
        .into_iter()
        .fold([Number(0), Number(1)], |[number, count], axis| {
            let [index, extent] = ["tid", "ntid"]
                .map(|name| code.resize(32, 'u', &Operand::name(&format!("%{name}.{axis}"))));
            [
                code.integer(32, "mad.lo", &[&number, &extent, &index]),
                code.integer(32, "mul.lo", &[&count, &extent]),
            ]
        })
}
