//! The names of a kernel's parameters, which only its source has.

use devsan_common::report::record::Frame;
use devsan_common::report::source;
use devsan_shadow::BadAccess;

use super::kernels;

/// How far above an access its kernel may begin, in lines.
const LONGEST_KERNEL: u32 = 2000;

/// That of the argument which a bad access came from, if it is certain.
pub(super) fn name(access: &BadAccess) -> Option<String> {
    let (place, argument) = (access.source.last()?, access.argument?);
    let frame = Frame {
        file: Some(place.file.clone()),
        line: Some(place.line),
        ..Frame::default()
    };
    let lines = source::excerpt(&frame, LONGEST_KERNEL)
        .into_iter()
        .take_while(|line| line.0 <= place.line);
    let is_python = place.file.ends_with(".py");
    let code: Vec<_> = lines
        .map(|(_, text)| {
            text.split(if is_python { "#" } else { "//" })
                .next()
                .unwrap_or_default()
                .to_owned()
        })
        .collect();
    name_in(
        &code,
        is_python,
        &kernels::demangled(&access.kernel),
        argument,
    )
}

fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn names(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|character| !is_in_name(character))
        .filter(|name| !name.is_empty())
}

/// `code` ends with the line of the access.
fn name_in(
    code: &[String],
    is_python: bool,
    kernel: &str,
    (index, count): (usize, usize),
) -> Option<String> {
    let kernel = kernel.replace("(anonymous namespace)", "");
    let (kernel, text) = (
        names(kernel.split(['(', '<']).next()?).next_back()?,
        code.join(" "),
    );
    let list = text.rmatch_indices(kernel).find_map(|(at, _)| {
        text[at + kernel.len()..]
            .trim_start()
            .strip_prefix('(')
            .filter(|_| !text[..at].ends_with(is_in_name))
    })?;
    let mut depth = 0;
    let mut nest = |character| {
        depth += i32::from("(<[".contains(character)) - i32::from(")>]".contains(character));
        depth
    };
    let end = list.find(|character| nest(character) < 0)?;
    let declarations = list[..end].split(|character| nest(character) < 0 && character == ',');
    let name = if is_python {
        let passed: Vec<_> = declarations
            .filter(|text| !text.contains("constexpr"))
            .filter_map(|text| names(text).next())
            .collect();
        // Triton adds two of its own, and leaves out those that are `None` or 1.
        let is_on_line = |name: &&str| {
            count < passed.len() + 2
                && code
                    .last()
                    .is_some_and(|line| names(line).any(|other| other == *name))
        };
        passed
            .get(index)
            .copied()
            .filter(|name| count == passed.len() + 2 || is_on_line(name))?
    } else {
        let passed: Vec<_> = declarations
            .filter_map(|text| names(text.split(['=', '[']).next()?).next_back())
            .collect();
        passed
            .get(index)
            .copied()
            .filter(|_| count == passed.len())?
    };
    Some(name.into())
}

#[test]
fn a_parameter_is_named_only_if_the_count_or_the_line_bears_it_out() {
    let name = |code: &str, kernel, argument| {
        let code: Vec<_> = code.lines().map(String::from).collect();
        name_in(&code, code[0].starts_with("def"), kernel, argument).unwrap_or_default()
    };
    let cuda = "void rescale(int a) {}\nvoid scale (Pair<int, 2> in,\nfloat out[], int n = f(1, 2)) {\nmy_scale(out[n]);";
    let kernel = "void ops::(anonymous namespace)::scale<2>(Pair<int, 2>, float*, int)";
    assert_eq!(
        [(0, 3), (1, 3), (1, 4)].map(|argument| name(cuda, kernel, argument)),
        ["in", "out", ""]
    );
    let triton = "def add(x, B: tl.constexpr, bias, y,\nn,):\ntl.store(x + i, 0)";
    assert_eq!(
        [(2, 6), (0, 5), (1, 5), (0, 9)].map(|argument| name(triton, "add", argument)),
        ["y", "x", "", ""]
    );
}
