//! One bug is one finding, although a redzone or a fault may show it too.
//!
//! A rule may know the bug only by such an echo: one that was written when the kernel was not checked. Then the
//! finding is held back until the canaries have been read.

use devsan_shadow::{BufferRef, Finding, Problem, ScopeId, StrayWrite};
use hashbrown::HashMap;

use super::log::Evidence;
use super::verdict::Verdict;
use crate::checker::Checker;

/// A write that has jumped over the canaries has no echo, so nothing else would bound these.
const MOST_AWAITED: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Echoes {
    /// The bug that has changed the canaries of each block.
    awaited: HashMap<BufferRef, Finding>,
    held: Vec<Verdict>,
}

impl Checker {
    /// Reports what kernels have recorded. Returns the number of findings.
    #[inline]
    pub(in crate::checker) fn judge_launches(&self, evidence: Vec<Evidence>) -> usize {
        let verdicts = evidence
            .into_iter()
            .flat_map(|evidence| self.judge_launch(evidence));
        verdicts.map(|verdict| self.pronounce(verdict)).sum()
    }

    /// Reports what all kernels have recorded so far, whether or not they have finished.
    pub(in crate::checker) fn judge_all_launches(&self) -> usize {
        self.judge_launches(self.take_evidence()) + self.judge_scans()
    }

    #[cold]
    fn pronounce(&self, verdict: Verdict) -> usize {
        let may_hold = self.sink.may_hide_echoes();
        let mut state = self.state();
        let Echoes { awaited, held } = &mut state.kernels.echoes;
        if awaited.len() >= MOST_AWAITED {
            awaited.clear();
        }
        awaited.extend(
            verdict
                .damaged
                .iter()
                .map(|&block| (block, verdict.finding.clone())),
        );
        if may_hold && !verdict.damaged.is_empty() && held.len() < MOST_AWAITED {
            held.push(verdict);
            return 0;
        }
        drop(state);
        self.sink.finding(verdict.finding, verdict.scope)
    }

    /// Reports a write that canaries have shown, unless its kernel has told of it. Returns the number of findings.
    pub(in crate::checker) fn report_stray(
        &self,
        stray: StrayWrite,
        scope: Option<ScopeId>,
    ) -> usize {
        let mut state = self.state();
        let Echoes { awaited, held } = &mut state.kernels.echoes;
        let first = awaited.remove(&stray.buffer);
        let held: Vec<_> = held
            .extract_if(.., |verdict| verdict.damaged.contains(&stray.buffer))
            .collect();
        drop(state);
        match first {
            None if held.is_empty() => self.sink.finding(stray.finding, scope),
            _ if !held.is_empty() && self.sink.hides(&stray.finding) => 0,
            first => {
                let count = held
                    .into_iter()
                    .map(|verdict| self.sink.finding(verdict.finding, verdict.scope))
                    .sum();
                first.inspect(|first| self.sink.echo(first, &stray.finding));
                count
            }
        }
    }

    /// Reports the findings whose echoes have not come: those of one scope, or else all.
    pub(in crate::checker) fn stop_awaiting_echoes(&self, scope: Option<ScopeId>) {
        let is_due = |verdict: &mut Verdict| scope.is_none() || verdict.scope == scope;
        let due: Vec<_> = self
            .state()
            .kernels
            .echoes
            .held
            .extract_if(.., is_due)
            .collect();
        due.into_iter()
            .for_each(|verdict| _ = self.sink.finding(verdict.finding, verdict.scope));
    }

    /// Reports a fault, as the access that caused it if a kernel has recorded that.
    pub(in crate::checker) fn report_fault(
        &self,
        fault: Finding,
        reason: &str,
        scope: Option<ScopeId>,
    ) {
        let verdicts = self
            .take_evidence()
            .into_iter()
            .flat_map(|evidence| self.judge_launch(evidence));
        let (causes, others): (Vec<_>, Vec<_>) = verdicts.partition(|verdict| verdict.may_fault);
        others
            .into_iter()
            .for_each(|verdict| _ = self.pronounce(verdict));
        self.stop_awaiting_echoes(None);
        if causes.is_empty() {
            self.sink.finding(fault, scope);
        } else if !self.sink.hides(&fault) {
            for Verdict {
                mut finding, scope, ..
            } in causes
            {
                if let Problem::BadAccess(access) = &mut finding.problem {
                    access.fault = Some(reason.into());
                }
                self.sink.finding(finding.clone(), scope);
                self.sink.echo(&finding, &fault);
            }
        }
    }
}
