//! The checker on a fake GPU. Each test has a checker of its own.

mod frees;
mod gpu;
mod interleavings;
mod loans;
mod model;
mod streams;
mod verdicts;

use std::sync::{Arc, Mutex};

use devsan_shadow::{
    DeviceId, Family, Finding, Heap, Id, Kind, Lane, Leak, Marker, Memory, Place, RuntimeId,
    ScopeId, Site, StackId,
};
use smallvec::smallvec;

use self::gpu::{FakeDevice, Gpu, Status};
use super::*;

const FAMILY: Family = Family(&"free");
const CONTEXT: Id = Id(RuntimeId(0), 1);
const SIZE: u64 = 100;

/// What a checker has said.
#[derive(Default)]
struct Said {
    findings: Vec<(Finding, Option<ScopeId>)>,
    leaks: Vec<Leak>,
    warnings: Vec<String>,
}

impl Sink for Arc<Mutex<Said>> {
    fn finding(&self, finding: Finding, scope: Option<ScopeId>) -> usize {
        self.lock().unwrap().findings.push((finding, scope));
        1
    }

    fn leaks(&self, leaks: Vec<Leak>, _: Option<Site>, _: Option<ScopeId>) {
        self.lock().unwrap().leaks.extend(leaks);
    }

    fn warn(&self, message: &str) {
        self.lock().unwrap().warnings.push(message.into());
    }

    fn note(&self, _: &str) {}

    fn count(&self, _: Counter) {}
}

/// A program with one GPU. Its calls do what a runtime's hooks would.
#[derive(Clone)]
struct Program {
    checker: Arc<Checker>,
    gpu: Arc<Gpu>,
    device: DeviceId,
    said: Arc<Mutex<Said>>,
    scope: Option<ScopeId>,
}

impl Caller for Program {
    fn stack(&self) -> StackId {
        StackId(1)
    }

    fn scope(&self) -> Option<ScopeId> {
        self.scope
    }

    fn is_interrupting_a_wait(&self) -> bool {
        false
    }

    fn fails_allocation(&self, _: Site) -> bool {
        false
    }
}

impl Program {
    fn new() -> Self {
        Self::with(Gpu::new(64 << 20), Heap::Main, |_| ())
    }

    fn with(gpu: Gpu, heap: Heap, change: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config::from(&Options::default());
        // The default is a share of the GPU, and these are tiny.
        config.padding_budget = Some(u64::MAX);
        change(&mut config);
        let (gpu, said) = (Arc::new(gpu), Arc::<Mutex<Said>>::default());
        let checker = Arc::new(Checker::new(config, Box::new(said.clone())));
        let place = Place {
            context: Some(CONTEXT),
            gpu: CONTEXT,
            heap,
        };
        let device = checker.attach(place, || {
            Arc::new(FakeDevice {
                gpu: gpu.clone(),
                heap,
            })
        });
        Self {
            checker,
            gpu,
            device,
            said,
            scope: None,
        }
    }

    fn call(&self) -> Call<'_> {
        Call::new(&"call", self, self.checker.now())
    }

    fn lane(&self, handle: u64) -> Lane {
        Lane::new(self.device, handle)
    }

    fn try_allocate(&self, size: u64, stream: Option<&dyn Stream>) -> Result<u64, Status> {
        let request = Request {
            stream,
            ..Request::new(self.device, Memory::Device, FAMILY, size)
        };
        self.checker
            .allocate(&self.call(), request, |len| self.gpu.allocate(len))
    }

    fn allocate(&self) -> u64 {
        self.try_allocate(SIZE, None).unwrap()
    }

    fn free_with(&self, address: u64, timing: Timing) {
        let request = Free {
            timing,
            ..Free::new(address, &[FAMILY])
        };
        let status = self
            .checker
            .free(&self.call(), request, |base| self.gpu.free(base));
        assert_eq!(status, Status::Success);
    }

    fn free(&self, address: u64) {
        self.free_with(address, Timing::Eager);
    }

    /// Launches a kernel that is given `argument`. It `runs` at once, as if the GPU were quick.
    fn launch(&self, lane: u64, name: &str, argument: u64, runs: impl FnOnce(&Gpu)) {
        let param = Param {
            index: 0,
            offset: 0,
            size: 8,
            kind: ParamKind::Pointer,
        };
        let (call, bytes) = (self.call(), argument.to_ne_bytes());
        let signature = self.checker.signature(name, vec![param], false);
        let step = self.checker.launch(&call, &signature, |_| &bytes);
        self.checker
            .submit(&call, Some(self.lane(lane)), smallvec![step], || {
                runs(&self.gpu);
                Status::Success
            });
    }

    /// Launches a kernel that writes `len` bytes, and waits for it.
    fn fill(&self, lane: u64, buffer: u64, len: u64) {
        self.launch(lane, "fill", buffer, |gpu| gpu.write(buffer, len));
        self.wait(lane);
    }

    fn wait(&self, lane: u64) {
        self.checker
            .waited(&self.call(), Marker::Idle(self.lane(lane)));
    }

    /// Those since this was last asked.
    fn findings(&self) -> Vec<(Finding, Option<ScopeId>)> {
        std::mem::take(&mut self.said.lock().unwrap().findings)
    }

    fn kinds(&self) -> Vec<Kind> {
        self.findings()
            .iter()
            .map(|(finding, _)| finding.kind())
            .collect()
    }
}
