//! Writing poison and reading canaries back, a batch at a time.

use devsan_shadow::{
    BufferRef, Damage, Finding, Inspection, Memory, Pattern, ScopeId, Shadow, Site, Span, Work,
};

use super::device::{Attached, with_device};
use super::{scope, state};
use crate::options;
use crate::process::Call;
use crate::report::sink;

/// Bounds the host memory of one read-back.
const BATCH_BYTES: u64 = 4 << 20;

/// Why canaries are being read.
#[derive(Clone, Copy, Default)]
pub(super) struct Occasion<'a> {
    pub seen_at: Option<Site>,
    /// All the work since they were last read, where that is known.
    pub suspects: &'a [Work],
    /// The scope to charge, if not the current one.
    pub scope: Option<ScopeId>,
}

/// Reads every canary now. Returns the number of findings.
pub fn verify_all(call: &Call) -> usize {
    let buffers = state().shadow.guarded(None);
    verify(
        &buffers,
        Occasion {
            seen_at: Some(call.site()),
            ..Occasion::default()
        },
    )
}

/// Returns the number of findings.
pub(super) fn verify(buffers: &[BufferRef], occasion: Occasion) -> usize {
    let mut findings = Vec::new();
    each_batch(buffers, Shadow::inspect, |attached, memory, batch| {
        findings.extend(read_back(attached, memory, batch, occasion));
    });
    let scope = occasion.scope.or_else(scope::current);
    findings
        .into_iter()
        .map(|finding| sink::finding(finding, scope))
        .sum()
}

/// Fills the redzones of those buffers that the driver has not got back.
pub(super) fn arm(buffers: &[BufferRef]) {
    each_batch(
        buffers,
        Shadow::inspect_unarmed,
        |attached, memory, batch| {
            let spans: Vec<_> = batch
                .iter()
                .flat_map(|it| &it.zones)
                .map(|zone| zone.1)
                .collect();
            if !spans.is_empty() && attached.fill(memory, &spans, Pattern::CANARY) {
                let shadow = &mut state().shadow;
                for it in batch {
                    if let Some(record) = shadow.get_mut(it.buffer) {
                        record.armed = true;
                    }
                }
            }
        },
    );
}

pub(super) fn poison(buffers: &[BufferRef]) {
    let most = options::get().poison_kb << 10;
    each_batch(buffers, Shadow::inspect, |attached, memory, batch| {
        // In whole words, so that one fill does it.
        let start_of = |it: &Inspection| Span::new(it.user.start, it.user.len.min(most) & !3);
        let spans: Vec<_> = batch
            .iter()
            .map(start_of)
            .filter(|span| span.len > 0)
            .collect();
        if !spans.is_empty() && attached.fill(memory, &spans, Pattern::CANARY) {
            let shadow = &mut state().shadow;
            batch
                .iter()
                .for_each(|it| shadow.poisoned(it.buffer, start_of(it).len as u32));
        }
    });
}

/// Claims the buffers that can be touched now, and hands them to `work` in batches of one device
/// and kind of memory.
fn each_batch(
    buffers: &[BufferRef],
    claim: fn(&mut Shadow, BufferRef) -> Option<Inspection>,
    mut work: impl FnMut(&Attached, Memory, &[Inspection]),
) {
    let mut rest = buffers.iter();
    while rest.len() > 0 {
        let mut claims = Claims(Vec::new());
        let (mut locked, mut bytes) = (state(), 0);
        while bytes < BATCH_BYTES
            && let Some(&buffer) = rest.next()
        {
            let Some(claim) = claim(&mut locked.shadow, buffer) else {
                continue;
            };
            bytes += claim.zones.iter().map(|(_, span)| span.len).sum::<u64>();
            claims.0.push(claim);
        }
        drop(locked);

        let place = |it: &Inspection| (it.block.device, it.block.memory == Memory::Host);
        claims.0.sort_by_key(place);
        for batch in claims.0.chunk_by(|a, b| place(a) == place(b)) {
            let (device, memory) = (batch[0].block.device, batch[0].block.memory);
            with_device(device, |attached| {
                let touchable = |it: &&Inspection| attached.device.can_touch(it.block);
                if attached.can_guard(memory) {
                    let batch: Vec<_> = batch.iter().filter(touchable).cloned().collect();
                    work(attached, memory, &batch);
                }
            });
        }
    }
}

/// Given up even in a panic, as other threads wait for that.
struct Claims(Vec<Inspection>);

impl Drop for Claims {
    fn drop(&mut self) {
        let shadow = &mut state().shadow;
        self.0.iter().for_each(|claim| shadow.inspected(claim));
    }
}

fn read_back(
    attached: &Attached,
    memory: Memory,
    batch: &[Inspection],
    occasion: Occasion,
) -> Vec<Finding> {
    let zones = || {
        batch
            .iter()
            .flat_map(|it| it.zones.iter().map(move |&zone| (it.buffer, zone)))
    };
    let exact: Vec<_> = zones().map(|(_, (_, span))| span).collect();
    if exact.is_empty() || (memory != Memory::Host && attached.device.surely_intact(&exact)) {
        return Vec::new();
    }

    // The zones of a small freed buffer touch, but for its odd bytes, and make one read.
    let (mut reads, mut offsets, mut total) = (Vec::<Span>::new(), Vec::new(), 0);
    for inspection in batch {
        let first_read = reads.len();
        for &(_, span) in &inspection.zones {
            match reads[first_read..].last_mut() {
                Some(read) if span.start - read.last() <= 4 => {
                    let gap = span.start - read.last() - 1;
                    total += gap;
                    read.len += gap + span.len;
                }
                _ => reads.push(span),
            }
            offsets.push(total as usize);
            total += span.len;
        }
    }
    let mut bytes = vec![0; total as usize];
    if !attached.read(memory, &reads, &mut bytes) {
        return Vec::new();
    }

    let mut findings = Vec::new();
    for ((buffer, (zone, span)), offset) in zones().zip(offsets) {
        let found = Damage::find(span.start, &bytes[offset..][..span.len as usize]);
        let Some(damage) = found else { continue };
        // Mended, so that this write is reported once and the next one again.
        let mended = attached.fill(memory, &[span], Pattern::CANARY);
        let shadow = &mut state().shadow;
        if !mended && let Some(record) = shadow.get_mut(buffer) {
            record.armed = false;
            shadow.poisoned(buffer, 0);
        }
        findings.extend(shadow.written(
            buffer,
            (zone, damage),
            occasion.suspects,
            occasion.seen_at,
        ));
    }
    findings
}
