//! The library's modules import only from those beneath them.

use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

/// From the top down.
const LAYERS: [&str; 11] = [
    "api",
    "interpose",
    "allocators",
    "runtime",
    "process",
    "checker",
    "report",
    "clients",
    "stack",
    "options",
    "sys",
];

fn sources(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|it| sources(it.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|it| it != "rs") => Vec::new(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

#[test]
fn imports_point_only_down() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/preload");
    let path = Regex::new(r"crate::(\w+|\{[^;]*\})").unwrap();
    let comment = Regex::new(r"(?m)^\s*//.*").unwrap();
    let mut upward = Vec::new();
    for (depth, layer) in LAYERS.iter().enumerate() {
        for file in sources(root.join(layer)) {
            let text = fs::read_to_string(&file).unwrap();
            for import in path.captures_iter(&comment.replace_all(&text, "")) {
                let mut words = import[1].split(|c: char| !c.is_alphanumeric() && c != '_');
                if words.any(|word| LAYERS[..depth].contains(&word)) {
                    upward.push(format!("{}: {}", file.display(), &import[0]));
                }
            }
        }
    }
    assert_eq!(upward, [""; 0]);
}
