//! The inputs of a framework's own kernels, which a kernel of devsan's scans for the pattern just before them.
//!
//! A scan costs a launch and a read. So it is spared what the framework has made itself, and what has been scanned or uploaded whole.

use devsan_shadow::{
    Buffer, BufferRef, DeviceId, Finding, KernelId, Lane, Located, Problem, ScopeId, Site, Span,
    StackId, Work,
};
use hashbrown::HashSet;

use super::MOST_BLAMED;
use crate::checker::timeline::Deferred;
use crate::checker::{Call, Checker, DeviceError, State};
use crate::stack;

/// Whole aligned words, one in every `step` bytes.
#[derive(Clone, Copy)]
pub struct Words {
    pub span: Span,
    pub step: u64,
}

impl Words {
    /// Those that prove elements of so many bytes to be unwritten. The low word of a double can have any value.
    fn of(input: Span, element: u64) -> Option<Self> {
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

/// The buffers that have been scanned whole.
#[derive(Default)]
pub(in crate::checker) struct Scanned(HashSet<BufferRef>);

/// A scan that has been given to a stream.
pub(in crate::checker) struct Scan {
    /// Of the stream, which the pinned memory ends with.
    device: DeviceId,
    /// Gets the address of a word that begins a run of the pattern, and else stays 0.
    result: Span,
    input: Span,
    words: Words,
    buffer: BufferRef,
    /// A copy, as the buffer may be gone by the time that the scan is judged.
    record: Buffer,
    reader: Launch,
}

/// The launch that a scan is for.
struct Launch {
    kernel: KernelId,
    site: Site,
    scope: Option<ScopeId>,
    /// Arithmetic on doubles passes the pattern on to it.
    output: Option<BufferRef>,
}

/// An operator allocates its result and writes all of it in one call, and so on one line of Python. The program's own `empty` does not.
fn is_operators_result(record: &Buffer) -> bool {
    let line = |id: StackId| Some(std::ptr::from_ref(*stack::get(id)?.lines.first()?));
    line(record.allocated.stack).is_some_and(|own| {
        record
            .stock_launches()
            .any(|launch| line(launch) == Some(own))
    })
}

impl State {
    fn needs_scan(&mut self, buffer: BufferRef, input: Span) -> Option<Buffer> {
        let record = self.shadow.get(buffer)?;
        let is_settled = is_operators_result(record)
            || self.scanned.0.contains(&buffer)
            || self.uploads.0.contains_key(&buffer)
            || self.blamed.has(buffer);
        if is_settled {
            return None;
        }
        if self.scanned.0.len() >= MOST_BLAMED {
            self.scanned.0.clear();
        }
        self.scanned
            .0
            .extend((input == record.user).then_some(buffer));
        Some(record.clone())
    }
}

impl Checker {
    /// Comes just before the launch `work`, which computes with all the floats of `input`. They have `element` bytes each.
    /// `enqueue` launches a scan in `lane`, with the pinned word for its result.
    pub fn scan_input(
        &self,
        call: &Call,
        (lane, work): (Lane, &Work),
        (input, element): (Span, u64),
        enqueue: impl FnOnce(Words, u64) -> Result<(), DeviceError>,
    ) -> Option<()> {
        let (Located::Inside(buffer), words) =
            (self.index.locate(input), Words::of(input, element)?)
        else {
            return None;
        };
        let record = self.state().needs_scan(buffer, input)?;
        let (stream, attached) = (self.stream_of(lane)?, self.attached(lane.device)?);
        let own = self.state().timelines.identify(&*stream);
        let mut result = Span::default();
        let recorded = self.enqueue_fenced(&attached, own, || {
            result = self.result_buffer(&*stream, size_of::<u64>() as u64)?;
            // SAFETY: the word is pinned and aligned, and no kernel has it yet.
            unsafe { (result.start as *mut u64).write(0) };
            enqueue(words, result.start)
        })?;
        let reader = Launch {
            kernel: work.kernel?.name,
            site: work.site,
            scope: call.scope(),
            output: work.uses.first().map(|used| used.buffer),
        };
        let scan = Scan {
            device: lane.device,
            result,
            input,
            words,
            buffer,
            record,
            reader,
        };
        self.state()
            .add_fence(recorded, &[], Some(Deferred::Scan(scan.into())));
        Some(())
    }

    /// For a scan that its stream has finished. Returns the number of findings.
    pub(in crate::checker) fn judge_scan(&self, scan: Scan) -> usize {
        let Scan {
            device,
            result,
            input,
            words,
            buffer,
            record,
            reader,
        } = scan;
        // SAFETY: the word lasts as long as the device, and the stream is done with it.
        let read = || unsafe { (result.start as *const u64).read() };
        let word = self
            .attached(device)
            .and_then(|attached| attached.enter(read));
        self.keep_result_buffer(device, result);
        let mut state = self.state();
        let Some(word) = word.filter(|&word| word != 0 && !state.blamed.has(buffer)) else {
            return 0;
        };
        state
            .blamed
            .add([buffer].into_iter(), reader.output.into_iter());
        let finding = Finding {
            problem: Problem::UnwrittenInput {
                kernel: state.shadow.kernel_name(reader.kernel),
                input,
                kernels: state.shadow.kernels_of(&record),
            },
            address: word + 4 - words.step,
            site: Some(reader.site),
            buffer: Some(record.describe()),
        };
        drop(state);
        self.sink.finding(finding, reader.scope)
    }
}
