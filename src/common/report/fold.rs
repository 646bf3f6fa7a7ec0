//! What makes a stack short enough to take in at a glance. The stored form keeps everything.

use std::borrow::Cow;
use std::ops::Range;

use super::record::Frame;

/// A name of at most this many bytes is left as it is.
const LONG_NAME: usize = 80;
/// So is a list of at most this many, with its brackets, in a longer name.
const LONG_LIST: usize = 16;

/// One line of a folded stack, by the indices of its frames.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Row {
    Frame(usize),
    /// Two or more frames in a row that are not the user's.
    Folded(Range<usize>),
}

/// Folds each run of frames that are not the user's. The function that the user's innermost frame
/// called stays, as it says what that line did. A stack with nothing of the user's stays whole.
pub fn rows(frames: &[Frame]) -> Vec<Row> {
    let first_own = frames.iter().position(Frame::is_own);
    let is_shown =
        |index: usize| first_own.is_none_or(|it| it == index + 1) || frames[index].is_own();
    let mut rows = Vec::new();
    let mut start = 0;
    while start < frames.len() {
        let hidden = (start..frames.len()).take_while(|&index| !is_shown(index));
        let end = start + hidden.count().max(1);
        rows.push(match end - start {
            1 => Row::Frame(start),
            _ => Row::Folded(start..end),
        });
        start = end;
    }
    rows
}

/// Where folded frames are: `libc10.so, libtorch.so and 2 more`.
pub fn places(frames: &[Frame]) -> String {
    const NAMED: usize = 3;
    let mut names = Vec::new();
    for frame in frames {
        let (module, file) = (frame.module.as_deref(), frame.file.as_deref());
        let is_library = module.is_some_and(|path| path.contains(".so"));
        let path = module.filter(|_| is_library).or(file).or(module);
        let name = path.and_then(|it| it.rsplit('/').next()).unwrap_or("?");
        if !names.contains(&name) {
            names.push(name);
        }
    }
    match names.split_at_checked(NAMED) {
        Some((named, rest @ [_, ..])) => format!("{} and {} more", named.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// A function's name with `<...>` for long template arguments and, if it is still long, `(...)`
/// for its parameters.
pub fn short_name(name: &str) -> Cow<'_, str> {
    let mut name = Cow::from(name);
    for (open, close) in [('<', '>'), ('(', ')')] {
        if name.len() > LONG_NAME {
            name = elide(&name, open, close).into();
        }
    }
    name
}

/// Empties the long lists that follow a name. `<T as Trait>` and `(anonymous namespace)` follow none.
fn elide(name: &str, open: char, close: char) -> String {
    let mut short = String::new();
    let (mut depth, mut start, mut copied) = (0_usize, 0, 0);
    for (at, c) in name.char_indices() {
        let before = &name[..at];
        if c == open && !is_in_operator(before, c) {
            if depth > 0 {
                depth += 1;
            } else if before.ends_with(|c: char| c.is_alphanumeric() || "_>)]".contains(c)) {
                (depth, start) = (1, at);
            }
        } else if c == close && depth > 0 && !is_in_operator(before, c) {
            depth -= 1;
            if depth == 0 && at - start >= LONG_LIST {
                short.extend([&name[copied..=start], "..."]);
                copied = at;
            }
        }
    }
    short + &name[copied..]
}

/// Whether `c` belongs to `operator<<`, `->` or the like, and so is no bracket.
fn is_in_operator(before: &str, c: char) -> bool {
    matches!(c, '<' | '>')
        && (before.ends_with('-') || before.trim_end_matches([c, '<', '=']).ends_with("operator"))
}

#[cfg(test)]
mod tests {
    use super::Row::{Folded, Frame as Shown};
    use super::*;

    #[test]
    fn runs_of_foreign_frames_fold() {
        let fold = |stack: &str| {
            let frame = |c| Frame {
                vendor: c == 'v',
                wrapper: c == 'w',
                ..Frame::default()
            };
            rows(&stack.chars().map(frame).collect::<Vec<_>>())
        };
        assert_eq!(
            fold("vvvwUvUwv"),
            [
                Folded(0..3),
                Shown(3),
                Shown(4),
                Shown(5),
                Shown(6),
                Folded(7..9)
            ]
        );
        assert_eq!(fold("vvv"), [Shown(0), Shown(1), Shown(2)]);
        assert_eq!(fold(""), []);
    }

    #[test]
    fn long_names_lose_their_lists_and_nothing_else() {
        let long = "std::map<std::string, std::vector<float>>, void (*)(int), ".repeat(2);
        for (name, expected) in [
            (
                "f<std::vector<float, Alloc>>(int)",
                "f<std::vector<float, Alloc>>(int)",
            ),
            (
                "void Box<float>::get<@>(int)",
                "void Box<float>::get<...>(int)",
            ),
            ("Log<@>::operator<<(int)", "Log<...>::operator<<(int)"),
            ("Ptr<@>::operator->()", "Ptr<...>::operator->()"),
            (
                "(anonymous namespace)::f(@) const",
                "(anonymous namespace)::f(...) const",
            ),
            (
                "<a::Vec<fn() -> @> as core::Drop>::drop",
                "<a::Vec<...> as core::Drop>::drop",
            ),
        ] {
            let list = if name.contains("(@") {
                "unsigned long, ".repeat(6)
            } else {
                long.clone()
            };
            assert_eq!(short_name(&name.replace('@', &list)), expected);
        }
        let cut_off = format!("é<{}", "é".repeat(90));
        assert_eq!(short_name(&cut_off), cut_off);
    }
}
