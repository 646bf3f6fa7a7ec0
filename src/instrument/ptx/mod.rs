//! NVIDIA's PTX.
//!
//! The checked kernel goes in a module of its own, beside the untouched original. So only the kernels that run are
//! compiled again, and the original is there for every query, and for any launch that cannot be changed.

mod access;
mod block;
mod body;
mod builder;
mod calls;
mod checks;
mod context;
mod emit;
mod flow;
mod lex;
mod link;
mod loops;
mod module;
mod provenance;
mod shadows;
mod syntax;

use std::collections::BTreeSet;

use self::body::Body;
use self::checks::Placer;
use self::context::{Context, Extra};
use self::link::Needs;
use self::module::Function;
pub use self::module::Module;
use self::provenance::Provenance;
use self::shadows::Shadows;
use self::syntax::{Commas, Operand, Statement};
use crate::{Checked, Error};

/// The hardware's registers that keep their values while a thread runs.
const FIXED: [&str; 5] = ["%tid.", "%ntid.", "%ctaid.", "%nctaid.", "%laneid"];

/// A function that is being rewritten.
struct Rewrite<'m, 'a> {
    function: &'m Function<'a>,
    body: Body<'a>,
    provenance: Provenance,
    context: Context,
}

impl Module<'_> {
    /// `registers` limits those of each thread, unless the kernel has a limit of its own. Without one the assembler
    /// is lavish with them in the code that stores records, and fewer threads can run at once.
    pub fn instrument(&self, kernel: &str, registers: Option<u32>) -> Result<Checked, Error> {
        let kernel = self
            .functions
            .get(kernel)
            .filter(|function| function.is_kernel && function.body.is_some());
        let needs = Needs::of(self, kernel.ok_or(Error::NoSuchKernel)?)?;
        let mut checked = Checked {
            is_unoptimized: self.is_for_debugger,
            ..Checked::default()
        };
        let functions = needs.functions.into_iter().map(|(function, body)| {
            Rewrite::new(self, function, body, &needs.imports, &mut checked)
        });
        let mut functions = functions.collect::<Result<Vec<_>, _>>()?;
        complete_calls(&mut functions, &mut checked);

        let mut lines = self.header.clone();
        lines.extend(
            needs
                .built_in
                .values()
                .map(|function| signature(function, Vec::new()) + ";"),
        );
        lines.extend(
            needs
                .own_variables
                .values()
                .map(|variable| link::declaration(variable) + ";"),
        );
        let mut definitions = Vec::new();
        for Rewrite {
            function,
            body,
            context,
            ..
        } in functions
        {
            let (extra, prologue) = context.finish(&mut checked);
            let mut signature = signature(function, extra);
            let may_limit = function.is_kernel && !function.tail.contains(".maxnreg");
            signature.extend(
                registers
                    .filter(|_| may_limit)
                    .map(|most| format!("\n.maxnreg {most}")),
            );
            lines.extend((!function.is_kernel).then(|| format!("{signature};")));
            let statements = body
                .declarations
                .iter()
                .chain(&prologue)
                .chain(&body.statements)
                .map(Statement::to_string);
            definitions.extend(
                [signature, "{".into()]
                    .into_iter()
                    .chain(statements)
                    .chain(["}".into()]),
            );
        }
        checked.code = lines
            .iter()
            .chain(&definitions)
            .flat_map(|line| [line, "\n"])
            .collect();
        Ok(checked)
    }
}

fn signature(function: &Function, extra: Vec<String>) -> String {
    let parameters: Vec<_> = function
        .parameters
        .iter()
        .map(|parameter| parameter.1.into())
        .chain(extra)
        .collect();
    format!(
        "{}({})\n{}",
        function.head,
        Commas(&parameters),
        function.tail
    )
    .trim_end()
    .into()
}

impl<'m, 'a> Rewrite<'m, 'a> {
    /// Does all but the calls.
    fn new(
        module: &Module,
        function: &'m Function<'a>,
        mut body: Body<'a>,
        imports: &BTreeSet<&str>,
        checked: &mut Checked,
    ) -> Result<Self, Error> {
        let (provenance, mut context) = (
            Provenance::of(module, function, &body),
            Context::new(function.is_kernel),
        );
        let addresses = body
            .instructions()
            .flat_map(access::accesses)
            .flatten()
            .map(|access| access.base);
        let arguments =
            (0..body.statements.len()).flat_map(|at| calls::arguments(&body.statements, at));
        let wanted = addresses
            .chain(arguments.map(|argument| argument.1))
            .collect();
        let mut shadows = Shadows {
            provenance: &provenance,
            context: &mut context,
            checked,
        };
        let statements = shadows.maintain(std::mem::take(&mut body.statements), wanted);

        let is_constant = |name: &str| {
            provenance.is_symbol(name) || FIXED.iter().any(|start| name.starts_with(start))
        };
        let mut placer = Placer {
            shadows,
            function: function.name,
            files: &module.files,
            mentions: &body.mentions,
            is_constant: &is_constant,
            is_tritons: checks::is_tritons(&body.mentions),
        };
        body.statements = placer.place(&statements);
        let mut own = Self {
            function,
            body,
            provenance,
            context,
        };
        own.bind(imports, checked)?;
        Ok(own)
    }

    fn bind(&mut self, imports: &BTreeSet<&str>, checked: &mut Checked) -> Result<(), Error> {
        // The address of an array that is only passed on must be in the prologue by now.
        for at in 0..self.body.statements.len() {
            for (_, value) in calls::arguments(&self.body.statements, at) {
                self.shadows(checked).bounds(&value);
            }
        }
        let mut prologue = std::mem::take(&mut self.context.prologue);
        for statement in prologue.iter_mut().chain(&mut self.body.statements) {
            if let Statement::Instruction(instruction) = statement {
                link::bind(instruction, imports, &mut self.context)?;
            }
        }
        self.context.prologue = prologue;
        Ok(())
    }

    fn shadows<'s>(&'s mut self, checked: &'s mut Checked) -> Shadows<'s> {
        Shadows {
            provenance: &self.provenance,
            context: &mut self.context,
            checked,
        }
    }
}

/// Gives each call the arguments that its function has gained.
fn complete_calls(functions: &mut [Rewrite], checked: &mut Checked) {
    let mut calls = Vec::new();
    for (caller, rewrite) in functions.iter().enumerate() {
        for (at, statement) in rewrite.body.statements.iter().enumerate() {
            if let Some((Operand::Name(name), _)) =
                statement.instruction().and_then(syntax::Instruction::call)
                && let Some(callee) = functions
                    .iter()
                    .position(|other| other.function.name == &**name)
            {
                calls.push((caller, at, callee));
            }
        }
    }
    let mut pass = |functions: &mut [Rewrite], (caller, at, callee): (usize, usize, usize)| {
        let (extras, caller): (Vec<Extra>, _) = (
            functions[callee].context.extras.clone(),
            &mut functions[caller],
        );
        let arguments = calls::arguments(&caller.body.statements, at);
        calls::extra_arguments(&extras, &arguments, &mut caller.shadows(checked))
    };
    // A function gains the words that its callees need, and may be one of those itself.
    let gained = |functions: &[Rewrite]| {
        functions
            .iter()
            .map(|function| function.context.extras.len())
            .sum::<usize>()
    };
    let arguments = loop {
        let before = gained(functions);
        let arguments: Vec<_> = calls.iter().map(|&call| pass(functions, call)).collect();
        if gained(functions) == before {
            break arguments;
        }
    };
    for ((caller, at, _), extra) in calls.into_iter().zip(arguments) {
        if let Statement::Instruction(call) = &mut functions[caller].body.statements[at] {
            calls::append(call, extra);
        }
    }
}
