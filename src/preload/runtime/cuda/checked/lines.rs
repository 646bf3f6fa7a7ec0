//! The source of a line of the PTX in a cubin, which has lost its own `.loc` directives.
//!
//! One table leads from the PTX to machine code, and another from there to the source.

use std::sync::Arc;

use devsan_instrument::Place;
use devsan_instrument::ptx::Cubin;
use devsan_shadow::SourceLine;

use super::image::Parsed;
use crate::checker::LineTable;
use crate::runtime::cuda::dump_lines;

/// `None` if the PTX is not from a cubin.
pub fn table(parsed: &Arc<Parsed>) -> Option<LineTable> {
    parsed.borrow_owner().cubin.as_ref()?;
    let parsed = parsed.clone();
    Some(Box::new(move |place| {
        source_of(&parsed, place).unwrap_or_default()
    }))
}

fn source_of(parsed: &Parsed, place: &Place) -> Option<Vec<SourceLine>> {
    let cubin = Cubin::parse(parsed.borrow_owner().cubin.as_ref()?)?;
    let (tables, strings) = (
        cubin.section(".debug_line")?,
        cubin.section(".debug_str").unwrap_or_default(),
    );
    dump_lines::at(
        &tables,
        &strings,
        (cubin.address_of(place.code_line)?, place.function.clone()),
    )
}
