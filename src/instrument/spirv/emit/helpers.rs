//! The functions that a twin gains. They have all its new branches, so no block of the kernel's has to be split.

use std::mem::offset_of;

use devsan_spirv::Id;
use devsan_spirv::names::{BuiltIn, FunctionControl, Op};

use super::builder::Builder;
use crate::directory::Entry;
use crate::record::{Record, THREAD_BITS};

impl Builder<'_> {
    pub(super) fn begin<const N: usize>(
        &mut self,
        result: Id,
        parameters: [Id; N],
    ) -> (Id, [Id; N]) {
        let kind = self.kind(Op::TypeFunction, &[&[result], &parameters[..]].concat());
        let function = self.value(
            Op::Function,
            result,
            &[FunctionControl::INLINE.bits(), kind],
        );
        (
            function,
            parameters.map(|kind| self.value(Op::FunctionParameter, kind, &[])),
        )
    }

    fn pair(&mut self, halves: [Id; 2]) -> (Id, Id) {
        let kind = self.kind(Op::TypeVector, &[self.word, 2]);
        (self.value(Op::CompositeConstruct, kind, &halves), kind)
    }

    /// It takes whether an access is bad, the number of its check, its address and its width, the start and the size of
    /// its object, and then [what a record is made with](crate::spirv::plan::Plan::reporting).
    pub fn define_report(&mut self) -> Id {
        let (nothing, word) = (self.kind(Op::TypeVoid, &[]), self.word);
        let parameters = std::array::from_fn(|index| if index == 0 { self.truth } else { word });
        let (
            function,
            [
                is_bad,
                check,
                address,
                width,
                start,
                size,
                records,
                flag,
                launch,
                thread,
            ],
        ) = self.begin(nothing, parameters);
        let [entry, bad, done, next_rounds] = [(); 4].map(|()| self.id());
        self.effect(Op::Label, &[entry]);
        // The stores are in a loop that runs once, as a launch's number has 32 bits. A vectorizer skips a loop that no
        // lane enters, where it would try each store of a plain branch for each lane.
        let none = self.with_number(Op::ShiftRightLogical, launch, 32);
        self.effect(Op::BranchConditional, &[is_bad, bad, done, 1, 1 << 20]);

        self.effect(Op::Label, &[bad]);
        let rounds = self.wide(Op::Phi, &[none, entry, next_rounds, bad]);
        let offset = self.wide(Op::ISub, &[address, start]);
        let [end, farthest] = [offset, size].map(|value| self.wide(Op::IAdd, &[value, width]));
        let is_far = self.test(Op::UGreaterThan, &[end, farthest]);
        let [near, far] = [0, size_of::<Record>() as u64].map(|bytes| self.number(bytes));
        let (own, which) = (
            self.with_number(Op::IMul, check, 2 * size_of::<Record>() as u64),
            self.wide(Op::Select, &[is_far, far, near]),
        );
        let record = [own, which]
            .into_iter()
            .fold(records, |sum, part| self.wide(Op::IAdd, &[sum, part]));
        for (at, halves) in [
            (offset_of!(Record, address), [address, thread]),
            (offset_of!(Record, start), [start, size]),
        ] {
            let (pair, kind) = self.pair(halves);
            self.publish((record, at), (kind, 16), pair);
        }
        let longest = self.number(u32::MAX.into());
        let is_long = self.test(Op::UGreaterThan, &[width, longest]);
        let length = self.wide(Op::Select, &[is_long, longest, width]);
        self.publish((record, offset_of!(Record, length)), (word, 8), length);
        let number = self.with_number(Op::IAdd, check, 1);
        let number = self.with_number(Op::ShiftLeftLogical, number, 32);
        let label = self.wide(Op::BitwiseOr, &[launch, number]);
        self.publish((record, offset_of!(Record, launch)), (word, 8), label);
        let one = self.number(1);
        self.publish((flag, 0), (word, 8), one);
        self.effect(Op::ShiftRightLogical, &[word, next_rounds, rounds, one]);
        let is_last = self.test(Op::ULessThan, &[rounds, one]);
        self.effect(Op::BranchConditional, &[is_last, done, bad]);

        self.effect(Op::Label, &[done]);
        self.effect(Op::Return, &[]);
        self.effect(Op::FunctionEnd, &[]);
        function
    }

    /// It takes a directory and an address, and gives the last entry that does not start after that. Its loop has one exit,
    /// which all work-items take together. Intel's vectorizer for CPUs gives a lane the other branch's result if each side of a
    /// divergent branch has a loop with two exits.
    pub fn define_search(&mut self) -> Id {
        const ENTRY: u64 = size_of::<Entry>() as u64;
        let (function, [directory, address]) = self.begin(self.word, [self.word; 2]);
        let [entry, head, body, done, next_step, next_best] = [(); 6].map(|()| self.id());
        self.effect(Op::Label, &[entry]);
        let (half, first) = (
            self.load(directory, 0),
            self.with_number(Op::IAdd, directory, ENTRY),
        );
        self.effect(Op::Branch, &[head]);

        self.effect(Op::Label, &[head]);
        let (step, best) = (
            self.wide(Op::Phi, &[half, entry, next_step, body]),
            self.wide(Op::Phi, &[first, entry, next_best, body]),
        );
        let [zero, one] = [0, 1].map(|value| self.number(value));
        let is_over = self.test(Op::IEqual, &[step, zero]);
        self.effect(Op::BranchConditional, &[is_over, done, body]);

        self.effect(Op::Label, &[body]);
        let distance = self.with_number(Op::IMul, step, ENTRY);
        let tried = self.wide(Op::IAdd, &[best, distance]);
        let block = self.load(tried, 0);
        let is_before = self.test(Op::ULessThanEqual, &[block, address]);
        self.effect(Op::Select, &[self.word, next_best, is_before, tried, best]);
        self.effect(Op::ShiftRightLogical, &[self.word, next_step, step, one]);
        self.effect(Op::Branch, &[head]);

        self.effect(Op::Label, &[done]);
        self.effect(Op::ReturnValue, &[best]);
        self.effect(Op::FunctionEnd, &[]);
        function
    }

    /// The start and the size that a directory has for `address`. Both are 0 if it has none.
    pub fn look_up(&mut self, search: Id, directory: Id, address: Id) -> [Id; 2] {
        let entry = self.wide(Op::FunctionCall, &[search, directory, address]);
        let [block, room, start, size] =
            [0, 1, 2, 3].map(|word| self.load(entry, word * size_of::<u64>()));
        let (offset, zero) = (self.wide(Op::ISub, &[address, block]), self.number(0));
        let is_inside = self.test(Op::ULessThan, &[offset, room]);
        [start, size].map(|value| self.wide(Op::Select, &[is_inside, value, zero]))
    }

    /// As [`Record::thread`] has it.
    pub fn thread(&mut self) -> Id {
        let [group, item] = [
            (BuiltIn::WorkgroupId, BuiltIn::NumWorkgroups),
            (BuiltIn::LocalInvocationId, BuiltIn::WorkgroupSize),
        ]
        .map(|(position, extents)| {
            let ([x, y, z], [width, height, _]) = (self.sides(position), self.sides(extents));
            [(height, y), (width, x)]
                .into_iter()
                .fold(z, |number, (extent, index)| {
                    let scaled = self.wide(Op::IMul, &[number, extent]);
                    self.wide(Op::IAdd, &[scaled, index])
                })
        });
        let group = self.with_number(Op::ShiftLeftLogical, group, THREAD_BITS.into());
        self.wide(Op::IAdd, &[group, item])
    }
}
