//! The inputs of a framework's own kernels, which a kernel of devsan's scans for the pattern just before them.
//!
//! A scan costs a launch and a read. So it is spared what the framework has made itself, and what has been scanned or uploaded whole.

use devsan_shadow::{
    Buffer, BufferRef, DeviceId, Finding, KernelId, Lane, Located, Problem, ScopeId, Site, Span,
    StackId, StreamPoint,
};
use hashbrown::HashSet;

use super::MOST_BLAMED;
use crate::checker::{Call, Checker, DeviceError, State};
use crate::{stack, sys};

/// Scans are judged whenever so many more are pending. Else they would pile up in a program that never waits.
const BATCH: usize = 1024;

/// Floats that a launch is about to compute with, all of them.
#[derive(Clone, Copy)]
pub struct Input {
    pub span: Span,
    /// The bytes of each.
    pub element: u64,
    pub kernel: KernelId,
    /// Where the launch's result starts. A maximum, or arithmetic on doubles, passes the pattern on to that.
    pub output: u64,
}

/// Whole aligned words, one in every `step` bytes.
#[derive(Clone, Copy)]
pub struct Words {
    pub span: Span,
    pub step: u64,
}

impl Words {
    /// Those that prove elements of so many bytes to be unwritten. The low word of a double can have any value.
    fn of(
        Input {
            span: input,
            element,
            ..
        }: Input,
    ) -> Option<Self> {
        let start = (input.start + element.saturating_sub(4)).next_multiple_of(4);
        let len = ((input.start + input.len) & !3)
            .checked_sub(start)
            .filter(|&len| len > 0)?;
        Some(Self {
            span: Span::new(start, len),
            step: element.max(4),
        })
    }
}

#[derive(Default)]
pub(in crate::checker) struct Scans {
    pending: Vec<Scan>,
    /// The buffers that have been scanned whole.
    done: HashSet<BufferRef>,
}

struct Scan {
    /// Of the stream, which the pinned memory ends with.
    device: DeviceId,
    end: StreamPoint,
    /// Gets the address of a word that begins a run of the pattern, and else stays 0.
    result: Span,
    input: Input,
    buffer: BufferRef,
    /// A copy, as the buffer may be gone by the time that the scan is judged.
    record: Buffer,
    output: Option<BufferRef>,
    site: Site,
    scope: Option<ScopeId>,
}

impl Scan {
    /// The first byte of an unwritten element, if it has found one yet. The driver may have unmapped the result.
    fn found(&self) -> Option<u64> {
        let (words, word) = (Words::of(self.input)?, sys::peek_word(self.result.start)?);
        words.span.contains(word).then(|| word + 4 - words.step)
    }
}

/// An operator allocates its result and first launches a kernel on it in one call, and so from the same lines of Python, if any.
/// What it leaves unwritten, such as the rows after the last group of a grouped product, is not the program's to fill.
fn is_operators_result(record: &Buffer) -> bool {
    let lines = |id: StackId| {
        let lines = stack::get(id).into_iter().flat_map(|stack| &stack.lines);
        lines.map(|&line| std::ptr::from_ref(line))
    };
    record
        .stock_maker()
        .is_some_and(|launch| lines(launch).eq(lines(record.allocated.stack)))
}

impl State {
    fn needs_scan(&mut self, buffer: BufferRef, input: Span) -> Option<Buffer> {
        let (record, done) = (self.shadow.get(buffer)?, &mut self.scans.done);
        let is_settled = is_operators_result(record)
            || done.contains(&buffer)
            || self.uploads.0.contains_key(&buffer)
            || self.blamed.has(buffer);
        if is_settled {
            return None;
        }
        if done.len() >= MOST_BLAMED {
            done.clear();
        }
        done.extend((input == record.user).then_some(buffer));
        Some(record.clone())
    }

    fn verdict_on(&mut self, scan: &Scan) -> Option<Finding> {
        let address = scan.found().filter(|_| !self.blamed.has(scan.buffer))?;
        self.blamed
            .add([scan.buffer].into_iter(), scan.output.into_iter());
        Some(Finding {
            problem: Problem::UnwrittenInput {
                kernel: self.shadow.kernel_name(scan.input.kernel),
                input: scan.input.span,
                kernels: self.shadow.kernels_of(&scan.record),
            },
            address,
            site: Some(scan.site),
            buffer: Some(scan.record.describe()),
        })
    }
}

impl Checker {
    /// Comes just before the launch. `enqueue` launches a scan in `lane`, with the pinned word for its result.
    pub fn scan_input(
        &self,
        call: &Call,
        lane: Lane,
        input: Input,
        enqueue: impl FnOnce(Words, u64) -> Result<(), DeviceError>,
    ) -> Option<()> {
        let buffer_with = |span| match self.index.locate(span) {
            Located::Inside(buffer) => Some(buffer),
            _ => None,
        };
        let (buffer, words) = (buffer_with(input.span)?, Words::of(input)?);
        let record = self.state().needs_scan(buffer, input.span)?;
        let attached = self
            .attached(lane.device)
            .filter(|attached| self.is_usable(attached))?;
        let mut result = Span::default();
        let recorded = self.borrow_stream(self.state(), lane, |stream| {
            let own = self.state().timelines.identify(stream);
            self.enqueue_fenced(&attached, own, || {
                result = self.result_buffer(stream, size_of::<u64>() as u64)?;
                // SAFETY: the word is pinned and aligned, and no kernel has it yet.
                unsafe { (result.start as *mut u64).write(0) };
                enqueue(words, result.start)
            })
        })??;
        let scan = Scan {
            device: lane.device,
            end: recorded.point,
            result,
            input,
            buffer,
            record,
            output: buffer_with(Span::new(input.output, 1)),
            site: call.site(),
            scope: call.scope(),
        };
        let mut state = self.state();
        state.add_fence(recorded, &[], None);
        state.scans.pending.push(scan);
        let is_due = state.scans.pending.len().is_multiple_of(BATCH);
        drop(state);
        if is_due {
            self.judge_scans();
        }
        Some(())
    }

    /// Reports what scans have found so far. A fence is not needed for that, and is never reached once a NaN has failed a kernel's assertion.
    #[inline]
    pub(in crate::checker) fn judge_scans(&self) -> usize {
        if !self.detect_uninitialized {
            return 0;
        }
        let (mut state, mut findings) = (self.state(), Vec::new());
        for scan in std::mem::take(&mut state.scans.pending) {
            findings.extend(state.verdict_on(&scan).map(|finding| (finding, scan.scope)));
            match state.timelines.fence_from(scan.end) {
                Some(_) => state.scans.pending.push(scan),
                None => state.keep_result_buffer(scan.device, scan.result),
            }
        }
        drop(state);
        findings
            .into_iter()
            .map(|(finding, scope)| self.sink.finding(finding, scope))
            .sum()
    }
}
