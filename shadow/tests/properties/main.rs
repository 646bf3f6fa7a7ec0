//! The shadow map against naive models. Runs are seeded; `PROPTEST_RNG_SEED` and `PROPTEST_CASES`
//! give other and longer ones.

mod account;
mod arithmetic;
mod buffers;
mod heap;
mod pending;
mod pools;
mod readers;
mod unwritten;

use devsan_shadow::{
    Buffer, BufferRef, DeviceId, Family, FreeCall, Heap, Id, Limits, Origin, Place, RuntimeId,
    Shadow, Site, Span, StackId,
};
use proptest::test_runner::{Config, RngSeed};

const FAMILY: Family = Family(&"free");
const LIMITS: Limits = Limits {
    poison: 4096,
    quarantine: 1 << 20,
    is_elastic: false,
    history: 1 << 20,
};

const PLACE: Place = Place {
    context: Some(id(1)),
    gpu: id(1),
    heap: Heap::Main,
};

const fn id(number: u64) -> Id {
    Id(RuntimeId(0), number)
}

fn seeded() -> Config {
    let config = Config {
        failure_persistence: None,
        ..Config::default()
    };
    match config.rng_seed {
        RngSeed::Random => Config {
            rng_seed: RngSeed::Fixed(23),
            ..config
        },
        RngSeed::Fixed(_) => config,
    }
}

fn site(stack: u32) -> Site {
    Site {
        call: &"call",
        stack: StackId(stack),
        thread: 1,
    }
}

fn shadow_with_device(limits: Limits) -> (Shadow, DeviceId) {
    let mut shadow = Shadow::new(limits);
    let device = shadow.attach(PLACE, |len| len);
    (shadow, device)
}

fn buffer(user: Span, device: DeviceId, origin: Origin) -> Buffer {
    Buffer::new(user, device, origin, FAMILY, site(0))
}

/// Gives a block straight back, as the checker does with one that it does not hold.
fn release(shadow: &mut Shadow, buffer: BufferRef) {
    assert!(shadow.begin_release(buffer).is_some());
    shadow.released(buffer);
}

fn free_call(address: u64) -> FreeCall<'static> {
    FreeCall {
        address,
        accepts: &[FAMILY],
        context: None,
        site: site(0),
        scope: None,
    }
}
