//! Reads the body of a function.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::lex::{Lexer, Token, number, split_at_commas};
use super::module::{Variable, is_name, qualifiers};
use super::syntax::{Instruction, Location, Operand, Register, Statement, bits_of};
use crate::Error;

#[derive(Default)]
pub struct Body<'a> {
    /// The directives before all else.
    pub declarations: Vec<Statement>,
    /// Those that they declare.
    pub variables: Vec<Variable<'a>>,
    pub statements: Vec<Statement>,
    /// How many times each name is used.
    pub mentions: HashMap<Rc<str>, usize>,
}

#[derive(Default)]
struct Scope<'a> {
    number: u32,
    /// The bits of each register, by its name.
    single: HashMap<&'a str, u32>,
    /// The same by the prefix of a numbered run, with its length.
    numbered: HashMap<&'a str, (u32, i64)>,
}

struct Reader<'a> {
    lexer: Lexer<'a>,
    body: Body<'a>,
    scopes: Vec<Scope<'a>>,
    scopes_opened: u32,
    location: Option<Rc<Location>>,
    /// The latest at each file, line and column, which is what `inlined_at` means.
    locations: HashMap<[i64; 3], Rc<Location>>,
}

impl<'a> Body<'a> {
    /// `lexer` stands just after the opening brace.
    pub fn read(lexer: Lexer<'a>) -> Result<Self, Error> {
        let mut reader = Reader {
            lexer,
            body: Self::default(),
            scopes: vec![Scope::default()],
            scopes_opened: 0,
            location: None,
            locations: HashMap::new(),
        };
        while !reader.scopes.is_empty() {
            reader
                .statement()
                .ok_or(Error::Unreadable(reader.lexer.line))?;
        }
        let mut body = reader.body;
        body.statements.pop();
        // Debug information has labels of its own, which would cut the blocks short.
        let mentions = &body.mentions;
        body.statements.retain(|statement| !matches!(statement, Statement::Label(name) if !mentions.contains_key(name)));
        Ok(body)
    }

    pub fn instructions(&self) -> impl Iterator<Item = &Instruction> {
        self.statements.iter().filter_map(Statement::instruction)
    }

    /// The names that may be symbols of the module.
    pub fn outer_names(&self) -> impl Iterator<Item = &str> {
        let own: HashSet<_> = self
            .variables
            .iter()
            .map(|variable| variable.name)
            .collect();
        self.mentions
            .keys()
            .map(|name| &**name)
            .filter(move |name| !own.contains(name))
    }
}

impl<'a> Reader<'a> {
    fn statement(&mut self) -> Option<()> {
        let first = self.lexer.next()?;
        let statement = match first.text {
            "{" => {
                self.scopes_opened += 1;
                self.scopes.push(Scope {
                    number: self.scopes_opened,
                    ..Scope::default()
                });
                Statement::Open
            }
            "}" => self.scopes.pop().map(|_| Statement::Close)?,
            ";" => return Some(()),
            ".loc" => return self.location(),
            name if self.lexer.peek()?.text == ":" => {
                self.lexer.next().map(|_| Statement::Label(name.into()))?
            }
            _ => {
                let rest = self.lexer.by_ref().take_while(|token| token.text != ";");
                let tokens: Vec<_> = std::iter::once(first).chain(rest).collect();
                if first.text.starts_with('.') {
                    return self.directive(&tokens);
                }
                Statement::Instruction(self.instruction(&tokens)?)
            }
        };
        self.body.statements.push(statement);
        Some(())
    }

    fn location(&mut self) -> Option<()> {
        let tokens = self.lexer.rest_of_line();
        let position = |at: usize| {
            let [file, line, column] = tokens
                .get(at..)?
                .first_chunk()?
                .map(|token| number(token.text));
            Some([file?, line?, column?])
        };
        let located = |[file, line, _]: [i64; 3], inlined_at| {
            Rc::new(Location {
                file,
                line: line as u32,
                inlined_at,
            })
        };
        let call = tokens
            .iter()
            .position(|token| token.text == "inlined_at")
            .and_then(|at| position(at + 1));
        let call = call.map(|call| {
            self.locations
                .get(&call)
                .cloned()
                .unwrap_or_else(|| located(call, None))
        });
        let location = located(position(0)?, call);
        self.locations.insert(position(0)?, location.clone());
        self.location = Some(location);
        Some(())
    }

    fn directive(&mut self, tokens: &[Token<'a>]) -> Option<()> {
        match qualifiers(tokens).next()? {
            "reg" => self.declare_registers(tokens)?,
            "branchtargets" => tokens
                .iter()
                .filter(|token| is_name(token))
                .for_each(|label| self.mention(&label.text.into())),
            _ => {}
        }
        let directive = Statement::Directive(self.lexer.text_of(tokens).into());
        let variable = Variable::read(tokens, &self.lexer);
        // A build for a debugger has a label before its variables.
        if self
            .body
            .statements
            .iter()
            .all(|statement| matches!(statement, Statement::Label(_)) && variable.is_some())
        {
            self.body.variables.extend(variable);
            self.body.declarations.push(directive);
        } else {
            self.body.statements.push(directive);
        }
        Some(())
    }

    fn declare_registers(&mut self, tokens: &[Token<'a>]) -> Option<()> {
        let (directives, names) = tokens.split_at(tokens.iter().position(is_name)?);
        let is_vector = qualifiers(directives).any(|part| part.starts_with('v'));
        let bits = qualifiers(directives)
            .find_map(bits_of)
            .filter(|_| !is_vector)
            .unwrap_or(0);
        let scope = self.scopes.last_mut()?;
        for declarator in split_at_commas(names) {
            match declarator {
                [name] => _ = scope.single.insert(name.text, bits),
                [prefix, _, count, _] => {
                    _ = scope
                        .numbered
                        .insert(prefix.text, (bits, number(count.text)?))
                }
                _ => return None,
            }
        }
        Some(())
    }

    fn instruction(&mut self, tokens: &[Token<'a>]) -> Option<Instruction> {
        let guard_len = match tokens {
            [at, not, ..] if at.text == "@" => 2 + usize::from(not.text == "!"),
            _ => 0,
        };
        let (guard, [opcode, operands @ ..]) = tokens.split_at_checked(guard_len)? else {
            return None;
        };
        let guard = match guard {
            [_, predicate @ ..] => Some(
                Some(self.simple_operand(predicate)?).filter(|guard| guard.register().is_some())?,
            ),
            [] => None,
        };
        let operands: Vec<_> = split_at_commas(operands)
            .map(|tokens| self.operand(tokens))
            .collect();
        operands
            .iter()
            .flat_map(Operand::names)
            .for_each(|name| self.mention(name));
        let (line, location) = (opcode.line, self.location.clone());
        is_name(opcode).then(|| Instruction {
            guard,
            opcode: opcode.text.into(),
            operands,
            line,
            location,
        })
    }

    fn mention(&mut self, name: &Rc<str>) {
        *self.body.mentions.entry(name.clone()).or_default() += 1;
    }

    fn operand(&self, tokens: &[Token<'a>]) -> Operand {
        let list = |tokens| {
            split_at_commas(tokens)
                .map(|part| self.simple_operand(part))
                .collect::<Option<_>>()
        };
        let understood = match tokens {
            [open, inner @ .., close] => match (open.text, close.text) {
                ("[", "]") => self.address(inner),
                ("{", "}") => list(inner).map(Operand::Vector),
                ("(", ")") => list(inner).map(Operand::List),
                _ => self.simple_operand(tokens),
            },
            _ => self.simple_operand(tokens),
        };
        understood.unwrap_or_else(|| {
            let words = tokens
                .iter()
                .filter(|token| is_name(token))
                .map(|token| self.word(token.text));
            Operand::Other(self.lexer.text_of(tokens).into(), words.collect())
        })
    }

    fn address(&self, tokens: &[Token<'a>]) -> Option<Operand> {
        let (base, offset) = tokens.split_at_checked(1)?;
        let offset = match offset {
            [] => Operand::Number(0),
            [plus, offset @ ..] if plus.text == "+" => self.simple_operand(offset)?,
            _ => return None,
        };
        let Operand::Number(offset) = offset else {
            return None;
        };
        Some(Operand::Address(self.simple_operand(base)?.into(), offset))
    }

    fn simple_operand(&self, tokens: &[Token<'a>]) -> Option<Operand> {
        match tokens {
            [word] if is_name(word) => Some(self.word(word.text)),
            [word] => number(word.text).map(Operand::Number),
            [minus, word] if minus.text == "-" => {
                Some(Operand::Number(number(word.text)?.wrapping_neg()))
            }
            [not, word] if not.text == "!" => self.register(word.text).map(Operand::Not),
            _ => None,
        }
    }

    fn word(&self, name: &str) -> Operand {
        self.register(name)
            .map_or_else(|| Operand::name(name), Operand::Register)
    }

    fn register(&self, name: &str) -> Option<Register> {
        let (prefix, index) = name.split_at(
            name.trim_end_matches(|last: char| last.is_ascii_digit())
                .len(),
        );
        self.scopes.iter().rev().find_map(|scope| {
            let numbered = || {
                scope
                    .numbered
                    .get(prefix)
                    .filter(|run| index.parse().is_ok_and(|index: i64| index < run.1))
            };
            let bits = scope
                .single
                .get(name)
                .copied()
                .or_else(|| Some(numbered()?.0))?;
            Some(Register {
                name: name.into(),
                scope: scope.number,
                bits,
            })
        })
    }
}
