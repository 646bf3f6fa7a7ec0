//! What a kernel needs of its module, and how a copy of it in another module gets the same.

use std::collections::{BTreeMap, BTreeSet};

use super::body::Body;
use super::context::Context;
use super::module::{Function, Module, Variable};
use super::syntax::{Instruction, Operand, Space, Statement};
use crate::{Error, Word};

/// A longer chain of calls is taken for recursion, so that following it cannot overflow the host's stack.
const DEEPEST_CALL: usize = 100;

/// What the driver gives every module.
const BUILT_IN: [&str; 4] = ["vprintf", "__assertfail", "malloc", "free"];

/// How compilers name the constants that they make. Nothing writes one, so a copy does as well.
const LITERALS: [&str; 9] = [
    "$str",
    "__unnamed_",
    "__const_",
    "__cudart_",
    "_$_str",
    "assertMessage_",
    "assertFile_",
    "assertFunc_",
    "printfFormat_",
];

const ASKS_FOR_CONSTANTS: &str = "asks where constant memory is";

#[derive(Default)]
pub struct Needs<'m, 'a> {
    /// Each comes after those that it calls, so the kernel is the last.
    pub functions: Vec<(&'m Function<'a>, Body<'a>)>,
    pub built_in: BTreeMap<&'a str, &'m Function<'a>>,
    /// In the order of their declarations, which decides how shared memory is laid out.
    pub own_variables: BTreeMap<usize, &'m Variable<'a>>,
    /// The variables that stay in the original module.
    pub imports: BTreeSet<&'a str>,
}

fn unsupported<T>(what: impl Into<String>) -> Result<T, Error> {
    Err(Error::Unsupported(what.into()))
}

impl<'m, 'a> Needs<'m, 'a> {
    pub fn of(module: &'m Module<'a>, kernel: &'m Function<'a>) -> Result<Self, Error> {
        let mut needs = Self::default();
        needs.add_function(module, kernel, &mut Vec::new())?;
        let uses = |start: &str| {
            let mut all = needs
                .functions
                .iter()
                .flat_map(|(_, body)| body.instructions());
            all.any(|instruction| instruction.opcode.starts_with(start))
        };
        // The copy reads constant memory as global memory, and would get another answer.
        if uses("cvta.const") && uses("isspacep.global") {
            return unsupported(ASKS_FOR_CONSTANTS);
        }
        Ok(needs)
    }

    fn add_function(
        &mut self,
        module: &'m Module<'a>,
        function: &'m Function<'a>,
        callers: &mut Vec<&'a str>,
    ) -> Result<(), Error> {
        // The driver cannot size the stack for recursion, and a checked function's larger frames could overflow it.
        if callers.contains(&function.name) || callers.len() > DEEPEST_CALL {
            return unsupported("is recursive");
        }
        let Some(lexer) = function.body.clone() else {
            if !BUILT_IN.contains(&function.name) {
                return unsupported(format!(
                    "calls {}, which is in another module",
                    function.name
                ));
            }
            self.built_in.insert(function.name, function);
            return Ok(());
        };
        let body = Body::read(lexer)?;
        if body
            .declarations
            .iter()
            .chain(&body.statements)
            .any(declares_lasting_variable)
        {
            return unsupported("declares a constant or a global variable inside a function");
        }
        callers.push(function.name);
        for instruction in body.instructions() {
            if let Some(callee) = callee(module, instruction)?
                && self
                    .functions
                    .iter()
                    .all(|known| known.0.name != callee.name)
            {
                self.add_function(module, callee, callers)?;
            }
        }
        callers.pop();
        body.outer_names()
            .filter_map(|name| module.variables.get(name))
            .for_each(|variable| self.add_variable(variable));
        self.functions.push((function, body));
        Ok(())
    }

    fn add_variable(&mut self, variable: &'m Variable<'a>) {
        let is_literal = variable.is_initialized
            && LITERALS
                .iter()
                .any(|start| variable.name.starts_with(start));
        if is_literal || variable.space.is_window() {
            self.own_variables.insert(variable.at, variable);
        } else {
            self.imports.insert(variable.name);
        }
    }
}

/// The driver does not tell where the original has such a variable.
fn declares_lasting_variable(statement: &Statement) -> bool {
    matches!(statement, Statement::Directive(text) if text.starts_with(".const") || text.starts_with(".global"))
}

/// A function's address belongs to one module, so a kernel may only call functions by their names.
fn callee<'m, 'a>(
    module: &'m Module<'a>,
    instruction: &Instruction,
) -> Result<Option<&'m Function<'a>>, Error> {
    match instruction.call() {
        Some((Operand::Name(name), _))
            if let Some(function) = module
                .functions
                .get(&**name)
                .filter(|function| !function.is_kernel) =>
        {
            Ok(Some(function))
        }
        Some(_) => unsupported("calls a function through a pointer"),
        None => match instruction
            .operands
            .iter()
            .flat_map(Operand::names)
            .find(|name| module.functions.contains_key(&***name))
        {
            Some(name) => unsupported(format!("takes the address of {name}")),
            None => Ok(None),
        },
    }
}

/// The declaration of a variable that the checked module has a copy of.
pub fn declaration(variable: &Variable) -> String {
    match variable.space {
        Space::Const => variable.text.replacen(".const", ".global", 1),
        _ => variable.text.into(),
    }
}

/// Makes an instruction use the original module's variables. Constant memory belongs to one module, so it is read
/// at its global address.
pub fn bind(
    instruction: &mut Instruction,
    imports: &BTreeSet<&str>,
    context: &mut Context,
) -> Result<(), Error> {
    let is_narrow = instruction.results().any(|result| result.bits != 64)
        && !instruction
            .operands
            .iter()
            .any(|operand| matches!(operand, Operand::Address(..)));
    if instruction.space() == Space::Const {
        if is_narrow {
            return unsupported(ASKS_FOR_CONSTANTS);
        }
        instruction.opcode = instruction
            .opcode
            .replacen("ld.const", "ld.global.nc", 1)
            .replacen(".const", ".global", 1)
            .into();
    }
    for operand in &mut instruction.operands {
        let Some(name) = operand
            .names()
            .find(|name| imports.contains(&***name))
            .cloned()
        else {
            continue;
        };
        let address = context.word(Word::Variable(name.to_string()));
        match operand {
            Operand::Address(base, _) => **base = address,
            Operand::Name(_) if !is_narrow => *operand = address,
            _ => return unsupported(format!("uses {name} in a way that is not understood")),
        }
    }
    Ok(())
}
