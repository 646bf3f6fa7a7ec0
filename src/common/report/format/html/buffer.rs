//! A picture of a buffer with the bad access on it.
//!
//! The edges of both cut the addresses into at most three parts. Those are drawn to scale, except
//! that each has a least width: four bytes past the end of a gigabyte must show.

use maud::{Markup, html};

use crate::report::record::Layout;
use crate::report::text::counted;

pub(super) fn picture(kind: &str, layout: Layout) -> Markup {
    let buffer = 0..i128::from(layout.buffer_bytes);
    let start = i128::from(layout.offset);
    let access = start..start + i128::from(layout.access_bytes.max(1));
    let mut edges = vec![buffer.start, buffer.end, access.start, access.end];
    edges.sort_unstable();
    edges.dedup();
    let whole = edges[edges.len() - 1] - edges[0];
    let parts = || edges.iter().zip(&edges[1..]).map(|(&from, &to)| from..to);
    let share = |len: i128| (len * 100 / whole).max(1);
    let widths = parts().map(|part| format!("minmax(6em,{}fr) ", share(part.end - part.start)));
    // CSS counts a grid's lines from 1.
    let line = |edge| edges.partition_point(|&it| it < edge) + 1;
    let columns = |from, to| format!("grid-column:{}/{}", line(from), line(to));

    let is_overlap = kind == "copy-overlap";
    let (noun, verb) = match (is_overlap, layout.freed) {
        (true, _) => ("source", "destination"),
        (false, true) => ("freed buffer", "access"),
        (false, false) => ("buffer", "access"),
    };
    let is_bad = |at| layout.freed || buffer.contains(&at) == is_overlap;
    // An address has no width. It takes a part only so that its label has room.
    let is_address = layout.access_bytes == 0;
    let has_label = |edge| !is_address || [buffer.start, buffer.end, access.start].contains(&edge);
    html! {
        figure.buffer style={ "grid-template-columns:" (widths.collect::<String>()) } {
            div.block.freed[layout.freed] style=(columns(buffer.start, buffer.end)) {
                (noun) " of " (counted(layout.buffer_bytes, "byte"))
            }
            @for part in parts().filter(|part| access.contains(&part.start)) {
                @if is_address {
                    div.address style=(columns(part.start, part.end)) { "the pointer" }
                } @else {
                    div.access.bad[is_bad(part.start)] style=(columns(part.start, part.end)) {
                        (counted((part.end - part.start) as u64, "byte"))
                        @if !is_bad(part.start) { " of the " (verb) }
                    }
                }
            }
            @for part in parts().filter(|part| has_label(part.start)) {
                div.edge style=(columns(part.start, part.end)) { (part.start) }
            }
        }
    }
}
