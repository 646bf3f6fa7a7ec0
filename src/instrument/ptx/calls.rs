//! Passes a function the bounds of its arguments, and the words of the table that it needs.

use super::context::{Bounds, Extra};
use super::shadows::Shadows;
use super::syntax::{Instruction, Operand, Space, Statement, bits_of};
use crate::Argument;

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

/// What a call with these `arguments` passes for each parameter that its function has gained.
pub fn extra_arguments(
    extras: &[Extra],
    arguments: &[(Argument, Operand)],
    caller: &mut Shadows,
) -> Vec<Operand> {
    let value = |extra: &Extra| {
        let mut bounds = |wanted: &Argument| {
            let given = arguments.iter().find(|argument| argument.0 == *wanted);
            given.map_or(Bounds::UNKNOWN, |argument| caller.bounds(&argument.1))
        };
        match extra {
            Extra::Start(argument) => bounds(argument).start,
            Extra::Size(argument) => bounds(argument).size,
            Extra::Word(word) => caller.context.word(word.clone()),
        }
    };
    extras.iter().map(value).collect()
}

pub fn append(call: &mut Instruction, extra: Vec<Operand>) {
    let has_list = call
        .call()
        .is_some_and(|(callee, _)| call.operands.last() != Some(callee));
    match call.operands.last_mut() {
        Some(Operand::List(arguments)) if has_list => arguments.extend(extra),
        _ if extra.is_empty() => {}
        _ => call.operands.push(Operand::List(extra)),
    }
}
