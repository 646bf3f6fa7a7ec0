//! Compares any number of canaries in a stream of the program's, with no copy and no wait.

use devsan_shadow::{Damage, Pattern, Span};

use super::abi::*;
use super::channel::{self, Channel, Job};
use crate::checker::{DeviceError, Reader, ResultBuffer};

/// Enough for the bytes that a report shows, wherever in a word they start.
const SAMPLE_WORDS: usize = Damage::BYTES_KEPT / 4 + 1;

/// One comparison, in the layout that `sweep.ptx` reads and writes.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Probe {
    start: Pointer,
    end: Pointer,
    value: u32,
    /// 4 or 1.
    width: u32,
    /// The first word that differs, or 0, and the last.
    first: Pointer,
    last: Pointer,
    at_last: u32,
    from_first: [u32; SAMPLE_WORDS],
}

/// The probes follow it.
#[repr(C, align(8))]
struct Header {
    is_damaged: u32,
    probes: u32,
}

/// [`Stream::check`](crate::checker::Stream::check), in the current context.
///
/// # Safety
/// The zones must be devsan's to write when the stream gets to them.
pub unsafe fn launch(
    channel: &Channel,
    stream: Handle,
    zones: &[Span],
    result: ResultBuffer,
) -> Result<Reader, DeviceError> {
    let jobs = || channel::comparisons(zones);
    let count = jobs().count();
    let header = result((size_of::<Header>() + count * size_of::<Probe>()) as u64)? as *mut Header;
    // SAFETY: there is room for the header and the probes, and no kernel has it yet.
    let probes = unsafe {
        header.write(Header {
            is_damaged: 0,
            probes: count as u32,
        });
        let probes = header.add(1).cast::<Probe>();
        for (
            index,
            Job {
                start,
                end,
                value,
                width,
                ..
            },
        ) in jobs().enumerate()
        {
            let width = width.into();
            probes.add(index).write(Probe {
                start,
                end,
                value,
                width,
                ..Probe::default()
            });
        }
        probes
    };
    for mends in [0, 1] {
        let arguments = [probes.addr(), header.addr(), mends];
        // SAFETY: these are the kernel's parameters, and the caller vouches for the zones.
        unsafe { channel::launch(channel.inspect, count, stream, arguments) }?;
    }
    Ok(read)
}

/// # Safety
/// `result` must be what [`launch`] was given for these zones, and its kernels must have finished.
unsafe fn read(result: Pointer, zones: &[Span]) -> Vec<(usize, Damage)> {
    let header = result as *const Header;
    // SAFETY: the caller's promise.
    let probes: &[Probe] = unsafe {
        let Header { is_damaged, probes } = header.read();
        let count = if is_damaged == 0 { 0 } else { probes };
        std::slice::from_raw_parts(header.add(1).cast(), count as usize)
    };
    let hits: Vec<_> = probes.iter().filter(|probe| probe.first != 0).collect();
    let damage = |(index, &zone): (usize, &Span)| {
        let mut own = hits
            .iter()
            .filter(|probe| zone.contains(probe.start))
            .peekable();
        own.peek()?;
        // The zone as far as a report needs it: what lies between the samples is left intact.
        let mut bytes = vec![0; zone.len as usize];
        Pattern::CANARY.write(zone.start, &mut bytes);
        for probe in own {
            let sample = (probe.first..probe.end).step_by(4).zip(probe.from_first);
            for (address, word) in sample.chain([(probe.last, probe.at_last)]) {
                let found = &word.to_le_bytes()[..probe.width as usize];
                bytes[(address - zone.start) as usize..][..found.len()].copy_from_slice(found);
            }
        }
        Some((index, Damage::find(zone.start, &bytes)?))
    };
    zones.iter().enumerate().filter_map(damage).collect()
}

const _: () = assert!(size_of::<Probe>() == 80);
