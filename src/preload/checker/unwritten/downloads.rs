//! Copies that bring unwritten bytes to the host.
//!
//! The copy itself has brought the evidence, so devsan reads its destination once it has finished, and asks nothing of the device.

use std::sync::Arc;

use devsan_shadow::{
    Download, Finding, Memory, Origin, Problem, Region, Role, Span, Unwritten, Use,
};

use crate::checker::{Call, Checker, State};
use crate::sys;

/// So many bytes are read at a time, until the pattern turns up. Its words are never split, as this is a multiple of four.
const PIECE: u64 = 256 << 10;

impl Checker {
    /// Leaves a copy with its call if it is a download. The call's [work](Call::work) takes it along.
    #[cold]
    pub(in crate::checker) fn note_copy(
        &self,
        call: &Call,
        to: Region,
        from: Region,
        uses: &[Use],
    ) {
        let (
            site,
            scope,
            State {
                shadow,
                blamed,
                uploads,
                ..
            },
        ) = (call.site(), call.scope(), &mut *self.state());
        let side = |role| {
            let buffer = uses.iter().find(|used| used.role == role)?.buffer;
            let record = shadow.get(buffer)?;
            let is_on_host = record.memory == Memory::Host
                || matches!(record.origin, Origin::Registered | Origin::Heap);
            Some((buffer, record.describe(), is_on_host))
        };
        let sides = (side(Role::Source), side(Role::Destination));
        if let (Some((source, ..)), Some((destination, ..))) = sides {
            blamed.note_copy(destination, source);
        }
        match sides {
            (None | Some((_, _, true)), Some((destination, described, false)))
                if to.width * to.rows * to.slices == described.span.len =>
            {
                uploads.add(destination, shadow.now());
            }
            // It may bring the pattern along.
            (Some((_, _, false)), Some((destination, ..))) => _ = uploads.0.remove(&destination),
            _ => {}
        }
        if let (Some((source, described, false)), destination @ (None | Some((_, _, true)))) = sides
        {
            let destination = destination
                .filter(|(_, described, _)| described.origin == Origin::Allocated)
                .map(|side| side.0);
            let mut downloads = call.downloads.take().unwrap_or_default();
            Arc::make_mut(&mut downloads).push(Download {
                site,
                scope,
                to,
                from,
                destination,
                source,
                described,
            });
            call.downloads.set(Some(downloads));
        }
    }

    /// The copies of this call have finished, without having been work in a lane.
    #[inline]
    pub fn copied(&self, call: &Call) {
        if let Some(downloads) = call.downloads.take() {
            self.judge_scans();
            self.examine_downloads(&downloads);
        }
    }

    #[cold]
    pub(in crate::checker) fn examine_downloads(&self, downloads: &[Download]) {
        for (index, download) in downloads.iter().enumerate() {
            let state = self.state();
            // A new pinned buffer in the destination's place would have the pattern too.
            let is_gone = download.destination.is_some_and(|buffer| {
                !state
                    .shadow
                    .get(buffer)
                    .is_some_and(|record| record.phase().is_live())
            });
            let is_moot = is_gone || state.blamed.has(download.source);
            drop(state);
            if !is_moot {
                self.examine_download(download, &downloads[index + 1..]);
            }
        }
    }

    fn examine_download(
        &self,
        &Download {
            site,
            scope,
            to,
            from,
            source,
            described,
            ..
        }: &Download,
        later: &[Download],
    ) {
        let rows = to.each_row().zip(from.each_row());
        let Some(unwritten) = rows
            .filter_map(|(to, from)| examine_row(to, from, later))
            .reduce(Unwritten::and)
        else {
            return;
        };
        let state = self.state();
        let kernels = state
            .shadow
            .get(source)
            .map(|record| state.shadow.kernels_of(record));
        drop(state);
        let (len, kernels) = (
            from.width * from.rows * from.slices,
            kernels.unwrap_or_default(),
        );
        let finding = Finding {
            problem: Problem::UnwrittenCopy {
                len,
                unwritten,
                kernels,
            },
            address: unwritten.longest.start,
            site: Some(site),
            buffer: Some(described),
        };
        self.sink.finding(finding, scope);
    }
}

/// The program may have learnt unseen that the copy had finished, and have unmapped its destination.
fn examine_row(to: Span, from: Span, later: &[Download]) -> Option<Unwritten> {
    let read = |part: Span| {
        let mut bytes = vec![0_u8; part.len as usize];
        (sys::peek(to.start + (part.start - from.start), &mut bytes) == bytes.len())
            .then_some(bytes)
    };
    let head = if from.len < 4 {
        0
    } else {
        from.start.wrapping_neg() % 4
    };
    let mut pieces = Span::new(from.start + head, from.len - head).pieces(PIECE);
    pieces.find(|&piece| {
        read(piece).is_some_and(|bytes| Unwritten::may_be_in(piece.start, &bytes))
    })?;
    let mut bytes = read(from)?;
    // What later copies have brought to the same place is theirs to answer for.
    for theirs in later
        .iter()
        .filter_map(|later| later.to.hull().intersection(to))
    {
        bytes[(theirs.start - to.start) as usize..][..theirs.len as usize].fill(0);
    }
    Unwritten::find(from.start, &bytes)
}
