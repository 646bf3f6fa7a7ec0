//! Fills, compares and reads any number of spans with one launch, on a stream of devsan's own.
//!
//! Streams share a few hardware queues, so even this one can be stuck behind work that waits for
//! the host. Unlike a memset, the kernel can then be called off: it takes its jobs from host
//! memory, where they can still be erased.

use std::time::Duration;

use devsan_shadow::{Pattern, Piece, Span};
use parking_lot::{Mutex, MutexGuard};

use super::abi::*;
use super::driver::*;
use super::launch::cuLaunchKernel;
use super::memory::cuMemHostAlloc;
use super::module::cuModuleLoadData;
use super::stream::{cuStreamCreateWithPriority, cuStreamQuery};
use crate::checker::{Code, DeviceError, Progress, output};
use crate::runtime::cuda_like::Dialect;
use crate::sys::{Backoff, In, Out, Text};

const KERNEL: &str = concat!(include_str!("sweep.ptx"), "\0");
const THREADS: u32 = 128;
/// A span is cut into jobs of this size, or into `JOBS` larger ones.
const JOB_BYTES: u64 = 8 << 10;
const JOBS: usize = 2048;
const STAGING_BYTES: usize = 128 << 10;
const SWEEP_TIMEOUT: Duration = Duration::from_secs(2);

#[repr(u8)]
#[derive(Clone, Copy)]
enum Action {
    Fill = 0,
    Compare = 1,
    Copy = 2,
}

/// One piece of work, in the layout that `sweep.ptx` reads.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Job {
    pub start: Pointer,
    pub end: Pointer,
    /// From a word to the place that it is copied to.
    offset: u64,
    pub value: u32,
    action: Action,
    /// 4 or 1.
    pub width: u8,
}

/// Pinned host memory, which has the same address on the device.
#[repr(C)]
struct Mailbox {
    jobs: [Job; JOBS],
    staging: [u8; STAGING_BYTES],
    damaged: u32,
}

/// All that it holds ends with its context, which must be current for every method.
pub struct Channel {
    sweep: Handle,
    pub inspect: Handle,
    pub scan: Handle,
    stream: Handle,
    mailbox: Pointer,
    /// Guards the mailbox. True while a kernel that was called off has yet to run.
    is_stuck: Mutex<bool>,
}

/// The right to use the mailbox.
struct Session<'a> {
    channel: &'a Channel,
    mailbox: *mut Mailbox,
    is_stuck: MutexGuard<'a, bool>,
}

impl Channel {
    pub fn open() -> Result<Self, DeviceError> {
        let (mut stream, mut mailbox) = (0, 0);
        // SAFETY: a context is current.
        let (sweep, inspect, scan) = unsafe {
            let module = output(|module| cuModuleLoadData(module, In::to_all(KERNEL.as_bytes())))
                .map_err(|status| {
                DeviceError::Failed(format!(
                    "the driver cannot compile PTX (error {})",
                    status.0
                ))
            })?;
            // The driver clamps the priority to its highest.
            cuStreamCreateWithPriority(Out::to(&mut stream), STREAM_NON_BLOCKING, -100).result()?;
            cuMemHostAlloc(
                Out::to(&mut mailbox),
                size_of::<Mailbox>() as u64,
                MEMHOSTALLOC_DEVICEMAP,
            )
            .result()?;
            let kernel = |name| output(|out| cuModuleGetFunction(out, module, Text::of(name)));
            (
                kernel(c"devsan_sweep")?,
                kernel(c"devsan_inspect")?,
                kernel(c"devsan_scan")?,
            )
        };
        Ok(Self {
            sweep,
            inspect,
            scan,
            stream,
            mailbox,
            is_stuck: Mutex::new(false),
        })
    }

    pub fn fill(&self, spans: &[Span], pattern: Pattern) -> Result<(), DeviceError> {
        self.session()?
            .run(pattern_jobs(spans, pattern, Action::Fill))
            .map(drop)
    }

    pub fn are_intact(&self, spans: &[Span]) -> Result<bool, DeviceError> {
        self.session()?.run(comparisons(spans))
    }

    /// Only needed once damage is known of, so it takes one span at a time.
    pub fn read(&self, span: Span, bytes: &mut [u8]) -> Result<(), DeviceError> {
        let mut session = self.session()?;
        let staging = self.mailbox + std::mem::offset_of!(Mailbox, staging) as u64;
        let mut start = span.start;
        for part in bytes.chunks_mut(STAGING_BYTES - 8) {
            // In whole words, which cannot reach into another page.
            let (first, end) = (start & !3, start + part.len() as u64);
            let offset = staging.wrapping_sub(first);
            session.run(cut(Job {
                start: first,
                end,
                offset,
                value: 0,
                action: Action::Copy,
                width: 4,
            }))?;
            // SAFETY: the kernel has finished, and has copied the part to there.
            unsafe {
                part.as_mut_ptr()
                    .copy_from((staging + start % 4) as *const u8, part.len())
            };
            start = end;
        }
        Ok(())
    }

    fn session(&self) -> Result<Session<'_>, DeviceError> {
        let mut is_stuck = self.is_stuck.lock();
        if *is_stuck && !self.is_idle()? {
            return Err(stuck());
        }
        *is_stuck = false;
        Ok(Session {
            channel: self,
            mailbox: self.mailbox as _,
            is_stuck,
        })
    }

    /// A fault of any kernel of the context shows here.
    pub fn status(&self) -> Status {
        // SAFETY: the stream lives as long as the context.
        super::core_dump::awaited_stream(unsafe { cuStreamQuery(self.stream) }, self.stream)
    }

    fn is_idle(&self) -> Result<bool, Status> {
        let status = self.status();
        match status.progress() {
            Progress::Unknown => Err(status),
            progress => Ok(progress == Progress::Reached),
        }
    }

    /// Returns false if the time runs out.
    fn wait(&self, limit: Duration) -> Result<bool, Status> {
        let mut is_idle = Ok(false);
        Backoff::until(limit, || {
            is_idle = self.is_idle();
            is_idle != Ok(false)
        });
        is_idle
    }
}

impl Session<'_> {
    /// Returns whether every comparison found its value.
    fn run(&mut self, mut jobs: impl Iterator<Item = Job>) -> Result<bool, DeviceError> {
        // SAFETY: these are fields of the mailbox.
        let (table, damaged) = unsafe {
            (
                &raw mut (*self.mailbox).jobs[0],
                &raw mut (*self.mailbox).damaged,
            )
        };
        // SAFETY: this session has the mailbox to itself, and no kernel is using the mailbox.
        unsafe { damaged.write_volatile(0) };
        loop {
            let mut count = 0;
            for job in jobs.by_ref().take(JOBS) {
                // SAFETY: this session has the mailbox to itself, and no kernel is running, and `count` is below `JOBS`.
                unsafe { table.add(count).write(job) };
                count += 1;
            }
            if count == 0 {
                // SAFETY: this session has the mailbox to itself, and no kernel is running.
                return Ok(unsafe { damaged.read_volatile() } == 0);
            }
            self.launch(table, count, damaged)?;
        }
    }

    fn launch(
        &mut self,
        table: *mut Job,
        count: usize,
        damaged: *mut u32,
    ) -> Result<(), DeviceError> {
        let Channel { sweep, stream, .. } = *self.channel;
        // SAFETY: these are the kernel's two parameters, and the checker vouches for the spans.
        unsafe { launch(sweep, count, stream, [table.addr(), damaged.addr()]) }?;
        if self.channel.wait(SWEEP_TIMEOUT)? {
            return Ok(());
        }
        for index in 0..count {
            // SAFETY: the job is in the table. The device sees either end, and both are safe now.
            unsafe { (&raw mut (*table.add(index)).end).write_volatile(0) };
        }
        // A kernel that has only just started has read its jobs, and must be let finish.
        *self.is_stuck = !self.channel.wait(SWEEP_TIMEOUT / 16)?;
        Err(stuck())
    }
}

/// # Safety
/// The kernel must be devsan's, and be safe to run with these arguments.
pub unsafe fn launch<const N: usize>(
    kernel: Handle,
    blocks: usize,
    stream: Handle,
    arguments: [usize; N],
) -> Result<(), Status> {
    let values = arguments.map(usize::to_ne_bytes);
    // SAFETY: the driver reads an element for each parameter, and each is as long as that.
    unsafe {
        let each = values.each_ref().map(|value| In::to(value).cast::<u8>());
        let each = In::to(&each).cast();
        cuLaunchKernel(
            kernel,
            blocks as u32,
            1,
            1,
            THREADS,
            1,
            1,
            0,
            stream,
            each,
            In::NULL,
        )
        .result()
    }
}

pub fn comparisons(spans: &[Span]) -> impl Iterator<Item = Job> {
    pattern_jobs(spans, Pattern::CANARY, Action::Compare)
}

fn stuck() -> DeviceError {
    DeviceError::Failed("the GPU did not get to devsan's own work in time".into())
}

fn pattern_jobs(spans: &[Span], pattern: Pattern, action: Action) -> impl Iterator<Item = Job> {
    let job = move |piece| {
        let (start, count, value, width) = match piece {
            Piece::Byte { address, value } => (address, 1, value.into(), 1),
            Piece::Words { address, count } => (address, count, pattern.0, 4),
        };
        Job {
            start,
            end: start + count * u64::from(width),
            offset: 0,
            value,
            action,
            width,
        }
    };
    spans
        .iter()
        .flat_map(move |&span| pattern.pieces(span))
        .map(job)
        .flat_map(cut)
}

fn cut(job: Job) -> impl Iterator<Item = Job> {
    let size = (job.end - job.start)
        .div_ceil(JOBS as u64)
        .next_multiple_of(JOB_BYTES);
    let starts = (job.start..job.end).step_by(size.max(JOB_BYTES) as usize);
    starts.map(move |start| Job {
        start,
        end: job.end.min(start + size),
        ..job
    })
}
