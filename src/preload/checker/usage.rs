//! Where the memory went, and who has it when there is no more.

use std::time::Instant;

use devsan_shadow::{Id, Location, RuntimeId, Shadow, Statement};
use hashbrown::HashMap;

use super::{Call, Checker, Code, Request};
use crate::report::sink::{Occupancy, Shortage};

#[derive(Default)]
pub(super) struct Usage {
    /// They outlive their devices.
    pub runtimes: HashMap<RuntimeId, &'static str>,
    pub has_run_short: bool,
}

impl Usage {
    /// CUDA and HIP number their GPUs. The others' handles are only worth showing to tell two apart.
    fn name(&self, location: Location, all: &[Location]) -> String {
        const LEAST_HANDLE: u64 = 4096;
        let Id(runtime, number) = match location {
            Location::Gpu(gpu) => gpu,
            Location::Mapped => return "mapped virtual memory".into(),
            Location::Host => return "pinned host memory".into(),
        };
        let name = self.runtimes.get(&runtime).unwrap_or(&"a");
        let is_sibling =
            |other: &&Location| matches!(other, Location::Gpu(gpu) if gpu.0 == runtime);
        match (number, all.iter().filter(is_sibling).count()) {
            (..LEAST_HANDLE, _) => format!("{name} GPU {number}"),
            (_, 1) => format!("{name} GPU"),
            _ => format!("{name} GPU {number:#x}"),
        }
    }
}

pub(super) fn keep_books(shadow: &mut Shadow) {
    let start = Instant::now();
    shadow.keep_books(Box::new(move || start.elapsed().as_micros() as u64));
}

impl Checker {
    /// A number that differs after each change in [`usage`](Self::usage).
    pub fn usage_version(&self) -> u64 {
        self.state().shadow.usage_version()
    }

    /// Under `memory=1`: the time in microseconds, and each device that has had a buffer.
    pub fn usage(&self) -> Option<(u64, Vec<(String, Statement)>)> {
        let state = self.state();
        let usage = state.shadow.usage()?;
        let all: Vec<_> = usage
            .statements
            .iter()
            .map(|statement| statement.0)
            .collect();
        let named = |(location, statement)| (state.usage.name(location, &all), statement);
        Some((
            usage.time,
            usage.statements.into_iter().map(named).collect(),
        ))
    }

    /// A call has failed even with nothing held back. Programs run out of memory on purpose, to
    /// learn what fits, so that is no finding, and only the first time is told.
    #[cold]
    pub(super) fn note_failure(&self, error: impl Code, allocation: Option<(&Call, &Request)>) {
        let mut state = self.state();
        if !error.is_out_of_memory() || std::mem::replace(&mut state.usage.has_run_short, true) {
            return;
        }
        let mut inventory = state.shadow.inventory();
        let wanted = allocation
            .and_then(|(_, request)| state.shadow.location(request.device, request.memory));
        wanted.inspect(|&location| _ = inventory.entry(location).or_default());
        let all: Vec<_> = inventory.keys().copied().collect();
        inventory.retain(|&location, _| {
            wanted.is_none_or(|wanted| [wanted, Location::Mapped].contains(&location))
        });
        let devices = inventory.into_iter().map(|(location, held)| Occupancy {
            name: state.usage.name(location, &all),
            live: held.live.statement(0),
            padding: held.padding,
            quarantine: held.quarantine,
        });
        let devices = devices.collect();
        drop(state);
        let allocation = allocation.map(|(call, request)| (call.site(), request.size));
        self.sink.shortage(Shortage {
            allocation,
            devices,
        });
    }
}
