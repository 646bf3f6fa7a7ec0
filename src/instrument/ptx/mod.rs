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
mod cubin;
mod doubts;
mod emit;
mod flow;
mod fusion;
mod image;
mod lex;
mod link;
mod loops;
mod module;
mod provenance;
mod shadows;
mod sites;
mod syntax;
mod unwritten;

use std::collections::{BTreeSet, HashMap};

use self::body::Body;
use self::checks::Placer;
use self::context::{Context, Extra};
pub use self::cubin::Cubin;
pub use self::image::{Code, code_in, size_of_image};
use self::link::Needs;
pub use self::module::Module;
use self::module::{Function, Variable};
use self::provenance::Provenance;
use self::shadows::Shadows;
use self::syntax::{Commas, Space, Statement};
use crate::{Checked, Error, Rewritten};

/// The hardware's registers that keep their values while a thread runs.
const FIXED: [&str; 5] = ["%tid.", "%ntid.", "%ctaid.", "%nctaid.", "%laneid"];

/// Each buffer that a pointer from memory may lead into costs a comparison at each such load.
const MOST_SEARCHED: usize = 8;

struct Rewriter<'m, 'a> {
    module: &'m Module<'a>,
    imports: BTreeSet<&'a str>,
    buffers: usize,
    /// The module's shared arrays that the kernel uses.
    shared: Vec<&'m Variable<'a>>,
    /// A bulk copy has no order with earlier stores, so the pattern could overwrite its data.
    may_mark_shared: bool,
    /// The parameters that each function so far has gained.
    gained: HashMap<&'a str, Vec<Extra>>,
    passed: Vec<doubts::Passed>,
    checked: Checked,
}

impl Module<'_> {
    /// `registers` limits those of each thread, unless the kernel has a limit of its own. The checks take more
    /// of them, which a large block or a cooperative grid may not have. A tight limit is slower than none.
    pub fn instrument(
        &self,
        kernel: &str,
        registers: Option<u32>,
    ) -> Result<Rewritten<String>, Error> {
        let kernel = self
            .functions
            .get(kernel)
            .filter(|function| function.is_kernel && function.body.is_some());
        let kernel = kernel.ok_or(Error::NoSuchKernel)?;
        let needs = Needs::of(self, kernel)?;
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

        let mut rewriter = Rewriter {
            module: self,
            shared: needs
                .own_variables
                .values()
                .copied()
                .filter(|variable| variable.space == Space::Shared)
                .collect(),
            may_mark_shared: !needs
                .functions
                .iter()
                .flat_map(|(_, body)| body.instructions())
                .any(|instruction| instruction.has("bulk")),
            imports: needs.imports,
            buffers: kernel.words().min(MOST_SEARCHED),
            gained: HashMap::new(),
            passed: Vec::new(),
            checked: Checked::default(),
        };
        for (function, body) in needs.functions {
            let (parameters, statements) = rewriter.rewrite(function, body)?;
            let may_limit = function.is_kernel && !function.tail.contains(".maxnreg");
            lines.push(signature(function, parameters));
            lines.extend(
                registers
                    .filter(|_| may_limit)
                    .map(|most| format!(".maxnreg {most}")),
            );
            lines.push("{".into());
            lines.extend(statements.iter().map(Statement::to_string));
            lines.push("}".into());
        }
        doubts::hand_down(rewriter.passed, &mut rewriter.checked);
        let checked = Checked {
            is_unoptimized: self.is_for_debugger,
            has_plain_pointers: kernel.is_tritons(),
            ..rewriter.checked
        };
        Ok(Rewritten {
            code: lines.join("\n") + "\n",
            checked,
        })
    }
}

fn signature(function: &Function, gained: Vec<String>) -> String {
    let parameters: Vec<_> = function
        .parameters
        .iter()
        .map(|parameter| parameter.1.into())
        .chain(gained)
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

impl<'a> Rewriter<'_, 'a> {
    /// Returns the declarations of the parameters that a function gains, and its new body.
    fn rewrite(
        &mut self,
        function: &Function<'a>,
        body: Body,
    ) -> Result<(Vec<String>, Vec<Statement>), Error> {
        let provenance = Provenance::of(self.module, function, &body);
        self.passed
            .extend(calls::doubts(function.name, &body.statements, &provenance));
        let addresses = body
            .instructions()
            .flat_map(access::accesses)
            .flatten()
            .map(|access| access.base);
        let arguments =
            (0..body.statements.len()).flat_map(|at| calls::arguments(&body.statements, at));
        let pointers = addresses
            .chain(arguments.map(|argument| argument.1))
            .collect();

        let exempt = unwritten::library_arrays(&body);

        let mut context = Context::new(function.is_kernel);
        let mut shadows = Shadows {
            provenance: &provenance,
            context: &mut context,
            checked: &mut self.checked,
            buffers: self.buffers,
        };
        let mut statements = shadows.maintain(
            fusion::preserve(body.statements, &self.module.fusions),
            pointers,
        );
        calls::complete(&mut statements, &self.gained, &mut shadows);

        let is_constant = |name: &str| {
            provenance.is_symbol(name) || FIXED.iter().any(|start| name.starts_with(start))
        };
        let mut placer = Placer {
            shadows,
            function: function.name,
            files: &self.module.files,
            mentions: &body.mentions,
            is_constant: &is_constant,
            moved: HashMap::new(),
        };
        let mut statements = placer.place(&statements);
        if let Some(pattern) = self.module.unwritten {
            let shared = self.shared.iter().copied().filter(|_| function.is_kernel);
            let arrays = body
                .variables
                .iter()
                .chain(shared)
                .filter(|array| !exempt.contains(&array.name));
            let marks_shared = function.is_kernel && self.may_mark_shared && !function.is_tritons();
            unwritten::mark(
                arrays.filter(|array| array.space == Space::Local || marks_shared),
                pattern,
                &mut placer.shadows.context.code,
            );
            statements = placer.test_loads(statements, pattern, &exempt);
        }

        let mut statements = [std::mem::take(&mut context.prologue), statements].concat();
        for statement in &mut statements {
            if let Statement::Instruction(instruction) = statement {
                link::bind(instruction, &self.imports, &mut context)?;
            }
        }
        self.gained.insert(function.name, context.extras.clone());
        let (parameters, start) = context.finish(&mut self.checked);
        Ok((parameters, [body.declarations, start, statements].concat()))
    }
}
