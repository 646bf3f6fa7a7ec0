//! Joining modules into one, so that accesses in a function from another are checked too.

use std::collections::{BTreeSet, HashMap, HashSet};

use devsan_spirv::names::{Decoration, LinkageType, Op};
use devsan_spirv::{Binary, Id, Instruction, Types, text};

use super::grammar::{self, Section};

/// Changes each id. `None` if some instruction is not known.
fn rename(binary: &mut Binary, new: impl Fn(Id) -> Id) -> Option<()> {
    let types = Types::of(binary);
    let results = binary.instructions.iter().filter_map(grammar::result);
    let wide = HashSet::<Id>::from_iter(
        results.filter_map(|(id, kind)| (types.size(kind?)? == 8).then_some(id)),
    );
    for instruction in &mut binary.instructions {
        for place in grammar::ids(instruction, |id| wide.contains(&id))? {
            instruction.operands[place] = new(instruction.operands[place]);
        }
    }
    Some(())
}

/// Also returns the imports that stay open because their definitions have other types.
pub fn join(mut parts: Vec<Binary>) -> Option<(Binary, BTreeSet<String>)> {
    let mut all = parts.drain(..parts.len().min(1)).next()?;
    if parts.is_empty() {
        return Some((all, BTreeSet::new()));
    }
    for mut part in parts {
        let first = all.header[3];
        rename(&mut part, |id| id.wrapping_add(first))?;
        (all.header[1], all.header[3]) = (
            all.header[1].max(part.header[1]),
            first.checked_add(part.header[3])?,
        );
        all.instructions.append(&mut part.instructions);
    }
    let mut units = Vec::from_iter(grammar::units(&all.instructions));
    units.sort_by_key(|unit| unit.0);
    all.instructions = units.into_iter().flat_map(|unit| unit.1).cloned().collect();
    let mut same = doubles(&all);
    let misfits = resolve(&all, &mut same);
    let mut declarations = HashSet::new();
    let mut is_kept = |(section, unit): &(Section, &[Instruction])| match section {
        Section::Capabilities | Section::Extensions | Section::Model => {
            declarations.insert(unit[0].clone())
        }
        Section::Names | Section::Decorations => unit[0]
            .operands
            .first()
            .is_none_or(|target| !same.contains_key(target)),
        _ => grammar::result(&unit[0]).is_none_or(|(id, _)| !same.contains_key(&id)),
    };
    all.instructions = grammar::units(&all.instructions)
        .filter(|unit| is_kept(unit))
        .flat_map(|unit| unit.1)
        .cloned()
        .collect();
    rename(&mut all, |id| same.get(&id).copied().unwrap_or(id))?;
    Some((all, misfits))
}

/// The types, constants and sets that an earlier one is equal to. A module may declare most types only once.
fn doubles(binary: &Binary) -> HashMap<Id, Id> {
    let packed = HashSet::<Id>::from_iter(
        binary
            .decorated(Decoration::CPacked as u32)
            .map(|(id, _)| id),
    );
    let (mut same, mut first, mut forward) = (HashMap::new(), HashMap::new(), HashSet::<Id>::new());
    for instruction in binary
        .instructions
        .iter()
        .take_while(|instruction| instruction.op() != Op::Function)
    {
        let op = instruction.op();
        forward.extend(
            instruction
                .operands
                .first()
                .filter(|_| op == Op::TypeForwardPointer),
        );
        let may_repeat = op.is_type() || matches!(op, Op::Constant | Op::ExtInstImport);
        let Some((id, _)) =
            grammar::result(instruction).filter(|(id, _)| may_repeat && !forward.contains(id))
        else {
            continue;
        };
        let mut key = instruction.clone();
        for place in grammar::ids(instruction, |_| false).unwrap_or_default() {
            let word = &mut key.operands[place];
            *word = if *word == id {
                0
            } else {
                same.get(word).copied().unwrap_or(*word)
            };
        }
        let &mut earliest = first.entry((key, packed.contains(&id))).or_insert(id);
        same.extend((earliest != id).then_some((id, earliest)));
    }
    same
}

/// Adds each import to `same`, with the first definition of its name or else the first import. So does any linker.
fn resolve(binary: &Binary, same: &mut HashMap<Id, Id>) -> BTreeSet<String> {
    let kinds = binary.parts().filter_map(|parts| match parts {
        (Op::Function, &[_, id, _, kind]) | (Op::Variable, &[kind, id, ..]) => {
            Some((id, same.get(&kind).copied().unwrap_or(kind)))
        }
        _ => None,
    });
    let kinds = HashMap::<Id, Id>::from_iter(kinds);
    let symbols = binary.decorated(Decoration::LinkageAttributes as u32);
    let mut symbols = Vec::from_iter(symbols.map(|(id, words)| {
        (
            words.last() == Some(&(LinkageType::Import as u32)),
            text(words),
            id,
        )
    }));
    symbols.sort_by_key(|symbol| symbol.0);
    let (mut chosen, mut misfits) = (HashMap::new(), BTreeSet::new());
    for (is_import, name, id) in symbols {
        let &mut first = chosen.entry(name.clone()).or_insert(id);
        if is_import && first != id && kinds.get(&id) == kinds.get(&first) {
            same.insert(id, first);
        } else if is_import && first != id {
            misfits.insert(name);
        }
    }
    misfits
}
