//! Splits PTX into tokens, and leaves out its comments.

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    /// A word with its dots, a quoted string, or any one other character.
    pub text: &'a str,
    /// Its first byte in the source.
    pub at: usize,
    pub line: u32,
}

impl Token<'_> {
    pub fn end(&self) -> usize {
        self.at + self.text.len()
    }

    pub fn is_word(&self) -> bool {
        self.text.bytes().next().is_some_and(is_in_word)
    }
}

#[derive(Clone)]
pub struct Lexer<'a> {
    pub source: &'a str,
    at: usize,
    pub line: u32,
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%' | b'.')
}

impl<'a> Lexer<'a> {
    pub fn new(source: &'a str) -> Self {
        Self {
            source,
            at: 0,
            line: 1,
        }
    }

    pub fn peek(&self) -> Option<Token<'a>> {
        self.clone().next()
    }

    /// The tokens that are left on this line, for the directives that end with theirs.
    pub fn rest_of_line(&mut self) -> Vec<Token<'a>> {
        let line = self.line;
        std::iter::from_fn(|| {
            self.peek()
                .filter(|next| next.line == line)
                .and_then(|_| self.next())
        })
        .collect()
    }

    /// The source from the first of these tokens to the last.
    pub fn text_of(&self, tokens: &[Token]) -> &'a str {
        tokens
            .first()
            .zip(tokens.last())
            .map_or("", |(first, last)| &self.source[first.at..last.end()])
    }
}

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        loop {
            let rest = &self.source[self.at..];
            let through = |skip: usize, end: &str| {
                rest[skip..]
                    .find(end)
                    .map_or(rest.len(), |at| skip + at + end.len())
            };
            let (len, is_token) = match rest.as_bytes() {
                [] => return None,
                [b'/', b'/', ..] => (through(2, "\n"), false),
                [b'/', b'*', ..] => (through(2, "*/"), false),
                [byte, ..] if byte.is_ascii_whitespace() => (1, false),
                [b'"', ..] => (through(1, "\""), true),
                bytes @ [first, ..] if is_in_word(*first) => (word_len(bytes), true),
                _ => (rest.ceil_char_boundary(1), true),
            };
            let token = Token {
                text: &rest[..len],
                at: self.at,
                line: self.line,
            };
            self.at += len;
            if is_token {
                return Some(token);
            }
            self.line += token.text.bytes().filter(|&byte| byte == b'\n').count() as u32;
        }
    }
}

/// Two colons join the parts of a qualifier, as in `shared::cta`. One ends a label.
fn word_len(bytes: &[u8]) -> usize {
    let mut len = 0;
    loop {
        len += match bytes[len..] {
            [b':', b':', ..] => 2,
            [byte, ..] if is_in_word(byte) => 1,
            _ => return len,
        };
    }
}

/// An integer, in two's complement.
pub fn number(text: &str) -> Option<i64> {
    let (digits, radix) = match text.strip_suffix('U').unwrap_or(text).split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (digits, 16),
        Some(("0b" | "0B", digits)) => (digits, 2),
        _ => (
            text.trim_end_matches('U'),
            if text.starts_with('0') { 8 } else { 10 },
        ),
    };
    u64::from_str_radix(digits, radix)
        .ok()
        .map(|value| value as i64)
}

/// Splits tokens at the commas that no bracket encloses.
pub fn split_at_commas<'t, 'a>(tokens: &'t [Token<'a>]) -> impl Iterator<Item = &'t [Token<'a>]> {
    let mut depth = 0;
    let is_separator = move |token: &Token| {
        match token.text {
            "(" | "[" | "{" => depth += 1,
            ")" | "]" | "}" => depth -= 1,
            _ => {}
        }
        depth == 0 && token.text == ","
    };
    tokens.split(is_separator).filter(|part| !part.is_empty())
}
