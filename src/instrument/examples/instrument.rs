//! Rewrites one kernel of a file of PTX, and prints the new code and its tables as JSON.
//!
//! `cargo run -p devsan-instrument --example instrument FILE KERNEL [REGISTERS]`

use std::error::Error;

use devsan_instrument::ptx::Module;
use devsan_instrument::{Argument, Check, Checked, Site, Word};
use serde_json::{Value, json};

fn word(word: &Word, checked: &Checked) -> Value {
    let pair = |argument: &Argument| [argument.index, argument.offset];
    let pointer = |&index: &usize| {
        let pointer = &checked.pointers[index];
        [&pointer.added, &pointer.subtracted]
            .map(|arguments| Vec::from_iter(arguments.iter().map(pair)))
    };
    match word {
        Word::Records => json!(["records"]),
        Word::Flag => json!(["flag"]),
        Word::Launch => json!(["launch"]),
        Word::Start(index) => json!(["start", pointer(index)]),
        Word::Limit {
            pointer: index,
            width,
        } => json!(["limit", pointer(index), width]),
        Word::Variable(name) => json!(["variable", name]),
    }
}

fn site(site: &Site) -> Value {
    let source = site
        .source
        .iter()
        .map(|place| format!("{}:{}", place.file, place.line));
    json!({
        "kind": format!("{:?}", site.kind),
        "offset": site.offset,
        "width": site.width,
        "source": Vec::from_iter(source),
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, file, kernel, registers @ ..] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: instrument FILE KERNEL [REGISTERS]".into());
    };
    let registers = registers.first().map(|most| most.parse()).transpose()?;
    let checked = Module::parse(&std::fs::read_to_string(file)?)?.instrument(kernel, registers)?;
    let sites = |check: &Check| Vec::from_iter(check.sites.iter().map(site));
    let all = json!({
        "code": checked.code,
        "table": Vec::from_iter(checked.table.iter().map(|each| word(each, &checked))),
        "checks": Vec::from_iter(checked.checks.iter().map(sites)),
        "checked": checked.coverage.checked,
        "unchecked": checked.coverage.unchecked,
    });
    println!("{all}");
    Ok(())
}
