//! A correct program that does random work, with an overflow now and then, on blocks of every kind.
//!
//! The fake GPU fails the test if a block is released twice, is touched before its stream is done
//! with it, or is released with a wait. After each step, every block must be on the one list of its
//! phase. The program checks that its buffers never overlap, that an allocation fails only when nothing
//! is withheld, that each overflow is reported once and nothing else is, and that in the end every
//! block has gone back. `SEED` picks other programs.

use devsan_shadow::{Buffer, Phase, Span};
use fastrand::Rng;

use super::streams::{Command, FakeStream};
use super::*;
use crate::options::GuardPages;

const PROGRAMS: u64 = 200;
const STEPS: usize = 400;
const POOL: Id = Id(RuntimeId(0), 7);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    Driver,
    Pool,
    Capture,
}

#[derive(Clone, Copy, Debug)]
struct Allocation {
    span: Span,
    source: Source,
    /// All its work goes to this stream.
    stream: u64,
    has_overflowed: bool,
}

struct Model {
    program: Program,
    /// The device of the pool's blocks.
    pool_device: DeviceId,
    random: Rng,
    live: Vec<Allocation>,
    /// The captures whose graphs may still run, with all the buffers that each has allocated.
    graphs: Vec<(Capturing, Vec<Span>)>,
    captures: u64,
    overflows: usize,
}

impl Model {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut gpu = Gpu::new(random.choice([600 << 10, 64 << 20]).unwrap());
        (gpu.frees_wait, gpu.failing_queries) = (random.bool(), random.u64(..4));
        let program = Program::with(gpu, Heap::Main, |config| {
            config.stands_in_for_pools = true;
            config.padding_budget = random.choice([Some(100 << 10), Some(u64::MAX)]).unwrap();
            config.limits.quarantine = random.choice([0, 100 << 10, 1 << 20]).unwrap();
            config.limits.is_elastic = random.bool();
            config.guarding.side = random.choice([GuardPages::Off, GuardPages::Back]).unwrap();
            config.guarding.budget = random.choice([None, Some(200 << 10)]).unwrap();
        });
        let place = Place {
            context: Some(CONTEXT),
            gpu: CONTEXT,
            heap: Heap::Ordered,
        };
        let make = || {
            Arc::new(FakeDevice {
                gpu: program.gpu.clone(),
                heap: place.heap,
            }) as _
        };
        Self {
            pool_device: program.checker.attach(place, make),
            program,
            random,
            live: Vec::new(),
            graphs: Vec::new(),
            captures: 0,
            overflows: 0,
        }
    }

    fn stream(&self, handle: u64) -> FakeStream {
        FakeStream::new(&self.program.gpu, self.program.lane(handle))
    }

    fn any_stream(&mut self) -> u64 {
        self.random.u64(1..=3)
    }

    fn step(&mut self) {
        let stream = self.any_stream();
        match self.random.u32(..100) {
            0..10 => self.allocate(Source::Driver, stream),
            10..30 => self.allocate(Source::Pool, stream),
            30..50 => self.launch(),
            50..78 => self.free(),
            78..80 => self.fail_to_free(),
            80..88 => (0..self.random.u32(..20)).for_each(|_| _ = self.stream(stream).step()),
            88..92 => self.wait(stream),
            92..94 => self.capture(stream),
            94..96 => self.launch_graph(),
            96..98 => self.destroy_graph(),
            98 => self.program.checker.flush_pool(POOL),
            _ => _ = self.program.checker.verify_all(&self.program.call()),
        }
        self.program.checker.state().shadow.assert_consistent();
    }

    /// The driver's own allocation. When that fails the streams finish, with no word to the host.
    fn driver_allocate(&self, len: u64) -> Result<u64, Status> {
        let finish = |_: &_| (1..=3).for_each(|stream| self.stream(stream).finish());
        self.program.gpu.allocate(len).inspect_err(finish)
    }

    fn assert_nothing_is_withheld(&self) {
        let is_avoidable =
            |record: &Buffer| !(record.is_guarded() && record.phase() == Phase::AwaitingWork);
        assert_eq!(
            self.program.checker.state().shadow.withheld(is_avoidable),
            []
        );
    }

    fn request(&mut self, device: DeviceId) -> Request<'static> {
        let size = self.random.choice([1, 3, 70, 300]).unwrap() * SIZE;
        Request {
            guardable: true,
            ..Request::new(device, Memory::Device, FAMILY, size)
        }
    }

    fn allocate(&mut self, source: Source, handle: u64) {
        let stream = self.stream(handle);
        let request = match source {
            Source::Pool => Request {
                stream: Some(&stream),
                pool: Some(POOL),
                ..self.request(self.pool_device)
            },
            _ => Request {
                class: Some(std::num::NonZeroU32::MIN),
                ..self.request(self.program.device)
            },
        };
        let address = self
            .program
            .checker
            .allocate(&self.program.call(), request, |len| {
                let start = self.driver_allocate(len)?;
                if source == Source::Pool {
                    stream.push(Command::Allocate(Span::new(start, len)));
                }
                Ok::<_, Status>(start)
            });
        match address {
            Ok(address) => self.add(Span::new(address, request.size), source, handle),
            Err(_) => self.assert_nothing_is_withheld(),
        }
    }

    fn add(&mut self, span: Span, source: Source, stream: u64) {
        let live = self.live.iter().map(|other| other.span);
        let in_graphs = self.graphs.iter().flat_map(|(_, spans)| spans).copied();
        let mut taken = live.chain(in_graphs);
        assert_eq!(taken.find(|other| other.intersection(span).is_some()), None);
        self.live.push(Allocation {
            span,
            source,
            stream,
            has_overflowed: false,
        });
    }

    fn run_kernel(&self, stream: u64, buffer: u64, len: u64) {
        let enqueue = |_: &_| self.stream(stream).push(Command::Kernel { buffer, len });
        self.program.launch(stream, "fill", buffer, enqueue);
    }

    fn launch(&mut self) {
        let Some(index) = self.random.choice(0..self.live.len()) else {
            return;
        };
        let buffer = &mut self.live[index];
        let known = self.program.checker.lookup(buffer.span.start).unwrap();
        let overflows = known.block.last() > known.user.last()
            && !buffer.has_overflowed
            && self.random.u8(..8) == 0;
        buffer.has_overflowed |= overflows;
        self.overflows += usize::from(overflows);
        let Allocation { span, stream, .. } = *buffer;
        self.run_kernel(stream, span.start, span.len + u64::from(overflows));
    }

    fn free(&mut self) {
        let Some(index) = self.random.choice(0..self.live.len()) else {
            return;
        };
        let buffer = self.live.swap_remove(index);
        let address = buffer.span.start;
        match (buffer.source, self.random.u8(..4)) {
            (Source::Driver, 0) => self.program.free_with(address, Timing::Deferred),
            (Source::Driver, 1) => {
                self.wait_for_device();
                self.program.free_with(address, Timing::Waited);
            }
            (_, 2) => {
                self.wait(buffer.stream);
                self.program.free(address);
            }
            (_, 3) => {
                self.wait(buffer.stream);
                let other = self.any_stream();
                self.free_in_order(address, other);
            }
            _ => self.free_in_order(address, buffer.stream),
        }
    }

    /// A free that goes straight to the driver, which refuses it.
    fn fail_to_free(&mut self) {
        let is_ordinary = |buffer: &&Allocation| {
            buffer.source == Source::Driver
                && !self
                    .program
                    .checker
                    .lookup(buffer.span.start)
                    .unwrap()
                    .is_guarded
        };
        let Some(&Allocation { span, stream, .. }) = self.live.iter().find(is_ordinary) else {
            return;
        };
        self.wait(stream);
        let request = Free {
            hold: false,
            ..Free::new(span.start, &[FAMILY])
        };
        let status = self
            .program
            .checker
            .free(&self.program.call(), request, |_| Status::Invalid);
        assert_eq!(status, Status::Invalid);
    }

    fn free_in_order(&self, address: u64, handle: u64) {
        let stream = self.stream(handle);
        let request = Free {
            timing: Timing::InOrder(&stream),
            ..Free::new(address, &[FAMILY])
        };
        let real = |base| {
            stream.free(base);
            Status::Success
        };
        let status = (self.program.checker).free(&self.program.call(), request, real);
        assert_eq!(status, Status::Success);
    }

    fn wait(&self, stream: u64) {
        self.stream(stream).finish();
        self.program.wait(stream);
    }

    fn wait_for_device(&self) {
        (1..=3).for_each(|stream| self.stream(stream).finish());
        let program = &self.program;
        (program.checker).waited_for_device(&program.call(), program.device);
    }

    /// Allocates some buffers in a capture, and frees most of them there.
    fn capture(&mut self, stream: u64) {
        self.captures += 1;
        let capture = Id(RuntimeId(0), self.captures);
        let (capturing, mut spans) = (Capturing { capture, stream }, Vec::new());
        let program = self.program.clone();
        program.checker.capture_began(capture);
        for _ in 0..self.random.u8(..10) {
            let request = self.request(program.device);
            let allocate = |len| self.driver_allocate(len);
            let Ok(address) = program
                .checker
                .allocate_in_capture(&program.call(), request, capturing, allocate)
                .unwrap()
            else {
                break;
            };
            spans.push(Span::new(address, request.size));
            self.add(Span::new(address, request.size), Source::Capture, stream);
            if self.random.u8(..4) > 0 {
                self.live.pop();
                assert!((program.checker).free_in_capture(&program.call(), address, capturing));
            }
        }
        self.graphs.push((capturing, spans));
    }

    fn launch_graph(&mut self) {
        if let Some((capturing, spans)) = self.random.choice(&self.graphs) {
            for span in spans {
                self.run_kernel(capturing.stream, span.start, span.len);
            }
        }
    }

    /// The driver tells of a graph's end once its launches have finished, whether or not the host waits.
    fn destroy_graph(&mut self) {
        if let Some(index) = self.random.choice(0..self.graphs.len()) {
            let (capturing, _) = self.graphs.swap_remove(index);
            self.stream(capturing.stream).finish();
            self.program.checker.graph_ended(capturing.capture);
        }
    }

    fn finish(mut self) {
        while !self.live.is_empty() || !self.graphs.is_empty() {
            self.free();
            self.destroy_graph();
        }
        self.wait_for_device();
        let program = &self.program;
        program.checker.flush_pool(POOL);
        self.wait_for_device();
        program.checker.shut_down(&program.call(), CONTEXT);
        self.wait_for_device();
        assert_eq!(program.kinds(), vec![Kind::BufferOverflow; self.overflows]);
        assert_eq!(program.said.lock().unwrap().leaks, []);
        assert_eq!(program.gpu.block_count(), 0);
    }
}

#[test]
fn every_block_has_one_life() {
    let first = std::env::var("SEED").map_or(0, |seed| seed.parse().unwrap());
    for seed in first..first + PROGRAMS {
        println!("SEED={seed}");
        let mut model = Model::new(seed);
        (0..STEPS).for_each(|_| model.step());
        model.finish();
    }
}
