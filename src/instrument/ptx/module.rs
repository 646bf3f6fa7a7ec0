//! Reads the outline of a module. A function's body is passed over until it is needed, as a module may have thousands.

use std::collections::HashMap;

use super::cubin::Cubin;
use super::image::Code;
use super::lex::{Lexer, Token, number, split_at_commas};
use super::syntax::{Space, bytes_of};
use crate::Error;

#[derive(Default)]
pub struct Module<'a> {
    /// The directives that name its version and its target.
    pub(super) header: Vec<String>,
    pub(super) is_for_debugger: bool,
    /// The pattern of unwritten memory, if its kernels are to look for that.
    pub unwritten: Option<u32>,
    /// See [`Cubin::fusions`].
    pub(super) fusions: HashMap<u32, Option<bool>>,
    pub(super) files: HashMap<i64, &'a str>,
    pub(super) variables: HashMap<&'a str, Variable<'a>>,
    pub(super) functions: HashMap<&'a str, Function<'a>>,
}

#[derive(Clone)]
pub(super) struct Variable<'a> {
    pub name: &'a str,
    pub space: Space,
    /// `None` for an array with no length.
    pub size: Option<u64>,
    pub is_initialized: bool,
    /// The whole declaration, without its semicolon.
    pub text: &'a str,
    /// Its first byte in the module.
    pub at: usize,
}

pub(super) struct Function<'a> {
    pub name: &'a str,
    pub is_kernel: bool,
    /// Its declaration as far as its name.
    pub head: &'a str,
    /// The name of each, and its declaration.
    pub parameters: Vec<(&'a str, &'a str)>,
    /// The directives after its parameters.
    pub tail: &'a str,
    /// Stands just after the opening brace.
    pub body: Option<Lexer<'a>>,
}

impl<'a> Module<'a> {
    pub fn parse(source: &'a str) -> Result<Self, Error> {
        let (mut module, mut lexer) = (Self::default(), Lexer::new(source));
        while let Some(first) = lexer.next() {
            module
                .read_item(first, &mut lexer)
                .ok_or(Error::Unreadable(first.line))?;
        }
        Ok(module)
    }

    /// [Parses](Self::parse) the text, and learns from its cubin how the original rounds.
    pub fn of(code: &'a Code) -> Result<Self, Error> {
        let module = Self::parse(&code.text)?;
        let target = module.header.iter().find_map(|line| {
            line.strip_prefix(".target sm_")?
                .split(|digit: char| !digit.is_ascii_digit())
                .next()?
                .parse()
                .ok()
        });
        let cubin = code
            .cubin
            .as_deref()
            .filter(|_| target >= Some(70_u32))
            .and_then(Cubin::parse);
        Ok(Self {
            fusions: cubin.map(|cubin| cubin.fusions()).unwrap_or_default(),
            ..module
        })
    }

    pub fn kernels(&self) -> impl Iterator<Item = &'a str> {
        let kernels = self
            .functions
            .values()
            .filter(|function| function.is_kernel && function.body.is_some());
        kernels.map(|kernel| kernel.name)
    }

    /// Claims no newer a version than this, which is the newest that a driver takes. Compilers name their own
    /// version, although most code needs nothing new.
    pub fn limit_version(&mut self, newest: (u32, u32)) {
        let version = |line: &str| {
            let (major, minor) = line.strip_prefix(".version ")?.split_once('.')?;
            major.parse().ok().zip(minor.parse().ok())
        };
        for line in self
            .header
            .iter_mut()
            .filter(|line| version(line) > Some(newest))
        {
            *line = format!(".version {}.{}", newest.0, newest.1);
        }
    }

    fn read_item(&mut self, first: Token<'a>, lexer: &mut Lexer<'a>) -> Option<()> {
        match first.text {
            ".version" | ".target" | ".address_size" => {
                let mut words: Vec<_> = lexer
                    .rest_of_line()
                    .iter()
                    .filter(|token| token.is_word())
                    .map(|word| word.text)
                    .collect();
                // The assembler wants debug sections with it, and those describe code that is left out.
                self.is_for_debugger |= words.extract_if(.., |word| *word == "debug").count() > 0;
                self.header
                    .push(format!("{} {}", first.text, words.join(", ")));
            }
            ".file" => {
                let [index, path, ..] = lexer.rest_of_line()[..] else {
                    return None;
                };
                self.files
                    .insert(number(index.text)?, path.text.trim_matches('"'));
            }
            _ => self.read_declaration(first, lexer)?,
        }
        Some(())
    }

    fn read_declaration(&mut self, first: Token<'a>, lexer: &mut Lexer<'a>) -> Option<()> {
        let (mut tokens, mut is_initialized) = (vec![first], false);
        let body = loop {
            let token = lexer.next()?;
            match token.text {
                // A kernel's own `.pragma` ends with a semicolon too.
                ";" if tokens.len() < 3 || tokens[tokens.len() - 2].text != ".pragma" => {
                    break None;
                }
                "{" if !is_initialized => break Some(lexer.clone()),
                _ => is_initialized |= token.text == "=",
            }
            tokens.push(token);
        };
        if body.is_some() {
            skip_braces(lexer)?;
        }
        if let Some(at) = tokens
            .iter()
            .position(|token| [".entry", ".func"].contains(&token.text))
        {
            let function = Function::read(&tokens, at, lexer, body)?;
            if self
                .functions
                .get(function.name)
                .is_none_or(|known| known.body.is_none())
            {
                self.functions.insert(function.name, function);
            }
        } else if let Some(variable) = Variable::read(&tokens, lexer).filter(|_| body.is_none()) {
            self.variables.insert(variable.name, variable);
        }
        Some(())
    }
}

fn skip_braces(lexer: &mut Lexer) -> Option<()> {
    let mut depth = 1;
    while depth > 0 {
        match lexer.next()?.text {
            "{" => depth += 1,
            "}" => depth -= 1,
            _ => {}
        }
    }
    Some(())
}

/// The parts of the directives among these tokens, without their dots.
pub(super) fn qualifiers<'a>(tokens: &[Token<'a>]) -> impl Iterator<Item = &'a str> + Clone {
    tokens
        .iter()
        .filter_map(|token| token.text.strip_prefix('.'))
        .flat_map(|text| text.split('.'))
}

pub(super) fn is_name(token: &Token) -> bool {
    token.is_word()
        && !token
            .text
            .starts_with(|first: char| first == '.' || first.is_ascii_digit())
}

impl<'a> Variable<'a> {
    /// `None` for any other directive, and for one that declares several.
    pub fn read(tokens: &[Token<'a>], lexer: &Lexer<'a>) -> Option<Self> {
        let declarator = tokens.split(|token| token.text == "=").next()?;
        let (directives, rest) = declarator.split_at(declarator.iter().position(is_name)?);
        let mut size = Some(bytes_of(qualifiers(directives))?);
        for dimension in rest[1..].split_inclusive(|token| token.text == "]") {
            size = match dimension {
                [open, length, _] if open.text == "[" => {
                    size.and_then(|size| size.checked_mul(number(length.text)? as u64))
                }
                [open, _] if open.text == "[" => None,
                _ => return None,
            };
        }
        Some(Self {
            name: rest[0].text,
            space: qualifiers(directives).find_map(Space::named)?,
            size,
            is_initialized: declarator.len() < tokens.len(),
            text: lexer.text_of(tokens),
            at: tokens[0].at,
        })
    }
}

impl<'a> Function<'a> {
    /// Triton alone says both how many threads a block has and that its pointers are to global memory.
    pub fn is_tritons(&self) -> bool {
        self.tail.contains(".reqntid")
            && self
                .parameters
                .last()
                .is_some_and(|(_, declaration)| declaration.contains(".ptr .global"))
    }

    /// How many pointers there is room for in its parameters.
    pub fn words(&self) -> usize {
        let size = |&(_, declaration): &(_, &'a str)| {
            let lexer = Lexer::new(declaration);
            Variable::read(&Vec::from_iter(lexer.clone()), &lexer)?.size
        };
        self.parameters
            .iter()
            .filter_map(size)
            .fold(0, |words, size| words.saturating_add(size as usize / 8))
    }

    /// `keyword` is where `.entry` or `.func` is among the tokens.
    fn read(
        tokens: &[Token<'a>],
        keyword: usize,
        lexer: &Lexer<'a>,
        body: Option<Lexer<'a>>,
    ) -> Option<Self> {
        // The results come before the name, in parentheses.
        let mut depth = 0;
        let is_own_name = |token: &Token| {
            depth += i32::from(token.text == "(") - i32::from(token.text == ")");
            depth == 0 && is_name(token)
        };
        let (head, rest) =
            tokens.split_at(keyword + tokens[keyword..].iter().position(is_own_name)? + 1);
        let (list, tail) = match rest {
            [open, rest @ ..] if open.text == "(" => {
                let close = rest.iter().position(|token| token.text == ")")?;
                (&rest[..close], &rest[close + 1..])
            }
            _ => (&[][..], rest),
        };
        let parameter = |tokens: &[Token<'a>]| {
            Some((
                tokens.iter().find(|token| is_name(token))?.text,
                lexer.text_of(tokens),
            ))
        };
        Some(Self {
            name: head.last()?.text,
            is_kernel: tokens[keyword].text == ".entry",
            head: lexer.text_of(head),
            parameters: split_at_commas(list)
                .map(parameter)
                .collect::<Option<_>>()?,
            tail: lexer.text_of(tail),
            body,
        })
    }
}
