//! Passes a function the bounds of its arguments, and the words of the table that it needs.

use std::collections::HashMap;

use super::context::{Bounds, Extra};
use super::doubts::Passed;
use super::provenance::Provenance;
use super::shadows::Shadows;
use super::syntax::{Instruction, Operand, Space, Statement, bits_of};
use crate::{Argument, Doubts};

/// The words that the call at `at` passes, as the stores just before it have them.
pub fn arguments(statements: &[Statement], at: usize) -> Vec<(Argument, Operand)> {
    let Some((_, names)) = statements[at].instruction().and_then(Instruction::call) else {
        return Vec::new();
    };
    let earlier = statements[..at]
        .iter()
        .rev()
        .filter(|statement| !matches!(statement, Statement::Directive(_)));
    let stores = earlier.map_while(|statement| {
        statement.instruction().filter(|store| {
            (store.mnemonic(), store.space()) == ("st", Space::Param) && store.guard.is_none()
        })
    });
    let words = stores
        .filter(|store| store.qualifiers().find_map(bits_of) == Some(64))
        .filter_map(|store| {
            let [Operand::Address(name, offset), values] = &store.operands[..] else {
                return None;
            };
            let (index, offset) = (
                names.iter().position(|other| other == &**name)?,
                usize::try_from(*offset).ok()?,
            );
            let lanes = values.elements().iter().enumerate();
            Some(lanes.map(move |(lane, value)| {
                (
                    Argument {
                        index,
                        offset: offset + 8 * lane,
                    },
                    value.clone(),
                )
            }))
        });
    words.flatten().collect()
}

pub fn doubts(caller: &str, statements: &[Statement], provenance: &Provenance) -> Vec<Passed> {
    let passed = |at: usize| {
        let (callee, _) = statements[at].instruction()?.call()?;
        let given = arguments(statements, at).into_iter();
        let doubts = given.map(|(_, value)| provenance.value(&value).doubts);
        Some(Passed {
            caller: caller.into(),
            callee: callee.to_string(),
            doubts: doubts.reduce(Doubts::or)?,
        })
    };
    (0..statements.len()).filter_map(passed).collect()
}

/// Gives each call the arguments for the parameters that its function has `gained`.
pub fn complete(
    statements: &mut [Statement],
    gained: &HashMap<&str, Vec<Extra>>,
    caller: &mut Shadows,
) {
    for at in 0..statements.len() {
        let given = arguments(statements, at);
        let Statement::Instruction(call) = &mut statements[at] else {
            continue;
        };
        let Some((Operand::Name(callee), _)) = call.call() else {
            continue;
        };
        let Some(extras) = gained.get(&**callee).filter(|extras| !extras.is_empty()) else {
            continue;
        };
        let extras = extras.iter().map(|extra| value_of(extra, &given, caller));
        match call.operands.last_mut() {
            Some(Operand::List(list)) => list.extend(extras),
            _ => call.operands.push(Operand::List(extras.collect())),
        }
    }
}

fn value_of(extra: &Extra, given: &[(Argument, Operand)], caller: &mut Shadows) -> Operand {
    let mut bounds = |wanted: &Argument| {
        let argument = given.iter().find(|argument| argument.0 == *wanted);
        argument.map_or(Bounds::UNKNOWN, |argument| caller.bounds(&argument.1))
    };
    match extra {
        Extra::Start(argument) => bounds(argument).start,
        Extra::Size(argument) => bounds(argument).size,
        Extra::Word(word) => caller.context.word(word.clone()),
    }
}
