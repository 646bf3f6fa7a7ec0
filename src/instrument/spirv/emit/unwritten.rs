//! The instructions that fill arrays with the pattern of unwritten memory, and that look for it.

use devsan_spirv::Id;
use devsan_spirv::names::{BuiltIn, MemoryAccess, MemorySemantics, Op, Scope, StorageClass};

use super::Emitter;
use super::builder::Builder;
use crate::NEIGHBOURHOOD;
use crate::record::THREAD_BITS;
use crate::spirv::plan::Need;
use crate::spirv::unwritten::Probe;

const WORD: u64 = 4;

/// The pattern, and how to read the memory that may have it.
#[derive(Clone, Copy)]
pub struct Sought {
    pub class: StorageClass,
    pub is_atomic: bool,
    pub pattern: u32,
}

impl Builder<'_> {
    /// Returns its type too.
    fn word_at(&mut self, class: StorageClass, address: Id) -> (Id, Id) {
        let word = self.kind(Op::TypeInt, &[32, 0]);
        let pointer = self.pointer_to(class, word);
        (self.value(Op::ConvertUToPtr, pointer, &[address]), word)
    }

    /// Whether so many bytes from a word's address all have the pattern.
    fn has_pattern(
        &mut self,
        Sought {
            class,
            is_atomic,
            pattern,
        }: Sought,
        start: Id,
        bytes: u64,
    ) -> Id {
        let (pattern, truth) = (self.narrow_number(pattern), self.truth_itself());
        (0..bytes).step_by(WORD as usize).fold(truth, |all, at| {
            let address = self.with_number(Op::IAdd, start, at);
            let (pointer, kind) = self.word_at(class, address);
            let value = if is_atomic {
                let [scope, order] = [Scope::Device as u32, MemorySemantics::RELAXED.bits()]
                    .map(|value| self.narrow_number(value));
                self.value(Op::AtomicLoad, kind, &[pointer, scope, order])
            } else {
                self.value(
                    Op::Load,
                    kind,
                    &[pointer, MemoryAccess::ALIGNED.bits(), WORD as u32],
                )
            };
            let is_equal = self.test(Op::IEqual, &[value, pattern]);
            self.test(Op::LogicalAnd, &[all, is_equal])
        })
    }

    /// `offset` is that of `address` in an object of `size` bytes.
    fn is_all_unwritten_around(&mut self, sought: Sought, [address, offset, size]: [Id; 3]) -> Id {
        let [own, first] = [WORD, NEIGHBOURHOOD]
            .map(|unit| self.with_number(Op::BitwiseAnd, address, unit.wrapping_neg()));
        let (own, before) = (
            self.has_pattern(sought, own, WORD),
            self.with_number(Op::BitwiseAnd, address, NEIGHBOURHOOD - 1),
        );
        let offset = self.wide(Op::ISub, &[offset, before]);
        (0..NEIGHBOURHOOD)
            .step_by(WORD as usize)
            .fold(own, |all, at| {
                let (word, last) = (
                    self.with_number(Op::IAdd, first, at),
                    self.with_number(Op::IAdd, offset, at + WORD - 1),
                );
                let either = [
                    self.has_pattern(sought, word, WORD),
                    self.test(Op::UGreaterThanEqual, &[last, size]),
                ];
                let is_unwritten = self.test(Op::LogicalOr, &either);
                self.test(Op::LogicalAnd, &[all, is_unwritten])
            })
    }

    /// Whether an access is about to read unwritten memory, and the offset in it and the width of the part to report.
    pub fn probe(
        &mut self,
        probe: Probe,
        sought: Sought,
        [address, width, offset, size]: [Id; 4],
    ) -> [Id; 3] {
        let Probe::Elements { count, bytes } = probe else {
            return [
                self.is_all_unwritten_around(sought, [address, offset, size]),
                self.number(0),
                width,
            ];
        };
        let (start, truth) = (
            self.with_number(Op::BitwiseAnd, address, WORD.wrapping_neg()),
            self.truth_itself(),
        );
        let none = [
            self.test(Op::LogicalNot, &[truth]),
            self.number(0),
            self.number(bytes),
        ];
        (0..count).rev().fold(none, |[any, later, width], index| {
            let own = self.with_number(Op::IAdd, start, index * bytes);
            let (is_unwritten, further) = (
                self.has_pattern(sought, own, bytes),
                self.number(index * bytes),
            );
            [
                self.test(Op::LogicalOr, &[any, is_unwritten]),
                self.wide(Op::Select, &[is_unwritten, further, later]),
                width,
            ]
        })
    }

    /// It takes the start and the size of an array, and which words of it to fill: the first, and the step to the next.
    pub fn define_marker(&mut self, class: StorageClass, pattern: u32) -> Id {
        let nothing = self.kind(Op::TypeVoid, &[]);
        let (function, [start, size, first, step]) = self.begin(nothing, [self.word; 4]);
        let [entry, head, body, done, next] = [(); 5].map(|()| self.id());
        self.effect(Op::Label, &[entry]);
        let ends = [
            self.with_number(Op::IAdd, start, WORD - 1),
            self.wide(Op::IAdd, &[start, size]),
        ];
        let [start, end] =
            ends.map(|address| self.with_number(Op::BitwiseAnd, address, WORD.wrapping_neg()));
        let [first, step] = [first, step].map(|words| self.with_number(Op::IMul, words, WORD));
        let first = self.wide(Op::IAdd, &[start, first]);
        self.effect(Op::Branch, &[head]);

        self.effect(Op::Label, &[head]);
        let at = self.wide(Op::Phi, &[first, entry, next, body]);
        let is_inside = self.test(Op::ULessThan, &[at, end]);
        self.effect(Op::BranchConditional, &[is_inside, body, done]);

        self.effect(Op::Label, &[body]);
        let ((pointer, _), pattern) = (self.word_at(class, at), self.narrow_number(pattern));
        self.effect(
            Op::Store,
            &[pointer, pattern, MemoryAccess::ALIGNED.bits(), WORD as u32],
        );
        self.effect(Op::IAdd, &[self.word, next, at, step]);
        self.effect(Op::Branch, &[head]);

        self.effect(Op::Label, &[done]);
        self.effect(Op::Return, &[]);
        self.effect(Op::FunctionEnd, &[]);
        function
    }
}

impl Emitter<'_> {
    /// Marks the arrays that this function owns. The work-items of a group share the work on its local ones, and then wait for each other.
    pub(super) fn mark_arrays(&mut self) -> Option<()> {
        let Some([private, local]) = self.markers else {
            return Some(());
        };
        let (frame, mut has_local) = (self.function.frame, false);
        for (variable, &bounds) in self
            .plan
            .marked
            .iter()
            .filter(|(variable, _)| variable.frame.unwrap_or(0) == frame)
        {
            let [_, start, size] = self.bounds((bounds, 0), variable.class)?;
            let (thread, out) = (self.given(Need::Thread), &mut self.out);
            let (marker, first, step) = if variable.class == StorageClass::Workgroup {
                let [x, y, z] = out.sides(BuiltIn::WorkgroupSize);
                let plane = out.wide(Op::IMul, &[x, y]);
                (
                    local,
                    out.with_number(Op::BitwiseAnd, thread?, (1 << THREAD_BITS) - 1),
                    out.wide(Op::IMul, &[plane, z]),
                )
            } else {
                (private, out.number(0), out.number(1))
            };
            let nothing = out.kind(Op::TypeVoid, &[]);
            out.value(
                Op::FunctionCall,
                nothing,
                &[marker, start, size, first, step],
            );
            has_local |= marker == local;
        }
        if has_local {
            let order =
                MemorySemantics::SEQUENTIALLY_CONSISTENT | MemorySemantics::WORKGROUP_MEMORY;
            let [scope, order] =
                [Scope::Workgroup as u32, order.bits()].map(|value| self.out.narrow_number(value));
            self.out.effect(Op::ControlBarrier, &[scope, scope, order]);
        }
        Some(())
    }
}
