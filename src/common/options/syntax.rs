//! How option text divides into pairs. It follows `ASAN_OPTIONS`.

const QUOTES: [char; 2] = ['"', '\''];

fn is_separator(c: char) -> bool {
    c == ':' || c == ',' || c.is_whitespace()
}

/// Each key with its value, if it has one. Callers stop at the first error.
pub fn pairs(mut text: &str) -> impl Iterator<Item = Result<(&str, Option<&str>), String>> {
    std::iter::from_fn(move || {
        let rest = std::mem::take(&mut text).trim_start_matches(is_separator);
        if rest.is_empty() {
            return None;
        }
        let (key, rest) = until(rest, |c| c == '=' || is_separator(c));
        let Some(rest) = rest.strip_prefix('=') else {
            text = rest;
            return Some(Ok((key, None)));
        };
        let value;
        (value, text) = match rest.chars().next().filter(|c| QUOTES.contains(c)) {
            None => until(rest, is_separator),
            Some(quote) => match rest[1..].split_once(quote) {
                Some(parts) => parts,
                None => return Some(Err(format!("the value of '{key}' has no closing {quote}"))),
            },
        };
        Some(Ok((key, Some(value))))
    })
}

fn until(text: &str, end: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(end).unwrap_or(text.len()))
}

/// `value` as it must be written in option text. There is no way to write one that needs quoting
/// and holds both kinds of quote.
pub fn quote(value: &str) -> Option<String> {
    if !value.contains(is_separator) && !value.starts_with(QUOTES) {
        return Some(value.into());
    }
    QUOTES
        .iter()
        .find(|&&quote| !value.contains(quote))
        .map(|q| format!("{q}{value}{q}"))
}
