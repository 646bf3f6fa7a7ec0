//! The manual's links lead somewhere, and the commands of the README and the recipes run as written.
//! The README's first commands install devsan, so `packages` has those.

use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

use crate::frameworks;
use crate::installed::{User, blocks, documented};
use crate::support::{self, Outcome, Run, repo};

const RECIPES: &str = "docs/recipes.md";

/// A page without its code blocks.
fn prose(page: &Path) -> String {
    let text = fs::read_to_string(page).unwrap();
    text.split("```").step_by(2).collect()
}

/// The anchors that GitHub gives to a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let title = heading.trim_start_matches('#').trim().to_lowercase();
        let is_kept = |it: &char| it.is_alphanumeric() || "-_".contains(*it);
        title.replace(' ', "-").chars().filter(is_kept).collect()
    };
    let text = prose(page);
    let headings = text.lines().filter(|line| line.starts_with('#'));
    headings.map(anchor).collect()
}

fn pages() -> impl Iterator<Item = PathBuf> {
    let files = fs::read_dir(repo("docs")).unwrap();
    let files = files.map(|it| it.unwrap().path());
    files.filter(|it| it.extension().is_some_and(|it| it == "md"))
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let link = Regex::new(r"\]\(([^)#:\s]*)(?:#([^)\s]*))?\)").unwrap();
    let mut broken = Vec::new();
    for page in pages().chain(
        [
            "README.md",
            "CONTRIBUTING.md",
            "CHANGELOG.md",
            "fixtures/README.md",
        ]
        .map(repo),
    ) {
        for link in link.captures_iter(&prose(&page)) {
            let target = match &link[1] {
                "" => page.clone(),
                path => page.with_file_name(path),
            };
            let is_heading = |name: &str| anchors(&target).iter().any(|it| it == name);
            if !(target.exists() && link.get(2).is_none_or(|it| is_heading(it.as_str()))) {
                broken.push(format!("{}: {}", page.display(), &link[0]));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_links_every_page() {
    let readme = prose(&repo("README.md"));
    for page in pages() {
        let link = format!("](docs/{})", page.file_name().unwrap().display());
        assert!(readme.contains(&link), "no {link}");
    }
}

#[test]
fn the_page_on_python_shows_its_example() {
    assert_eq!(
        blocks("docs/python.md", "python")[0],
        include_str!("../../docs/example.py")
    );
}

#[test]
fn the_readme_checks_your_program_in_each_way() {
    let Some(user) = User::new() else { return };
    let blocks = blocks("README.md", "sh");
    let commands = blocks.iter().flat_map(|it| it.lines());
    let commands = Vec::from_iter(commands.filter(|it| it.contains("./your-program")));
    assert!(commands.iter().any(|it| it.contains("--strict")));
    user.run(r#"cc -g "$repo/docs/example.c" -o your-program -lze_loader"#)
        .assert_exit(0);
    for command in commands {
        user.run(&format!("export $(devsan config --simulate ze)\n{command}"))
            .assert_finds(&["leak", "out-of-bounds-copy"]);
    }
}

#[test]
fn the_page_on_sycl_finds_its_bug_as_written() {
    let (Some(user), Some(compiler), Some(loader)) = (
        User::new(),
        support::dependency("dpcpp"),
        support::dependency("level-zero/lib"),
    ) else {
        return;
    };
    user.prepare(r#"cp "$repo/docs/example.cpp" ."#);
    // The page has both packages in one environment.
    let commands = documented("docs/sycl.md", "sh", "icpx")
        .replace("/lib\n", &format!("/lib:{}\n", loader.display()));
    let outcome = user
        .command(&commands)
        .env("CONDA_PREFIX", &compiler)
        .prepend("PATH", compiler.join("bin"))
        .run();
    for line in documented("docs/sycl.md", "text", "ERROR")
        .lines()
        .filter(|line| !line.contains('#'))
    {
        outcome.assert_exit(23).assert_says(line);
    }
}

/// Runs each of a recipe's `N` commands on the simulated CUDA driver. `./app` is built from the first of
/// `app` and gets the others as arguments, and `train.py` is `script`, over the stand-ins for Python's frameworks.
fn follow<const N: usize>(recipe: &str, app: &[&str], script: &str) -> Option<[Outcome; N]> {
    let (gpu, python) = (support::stack("cuda")?, support::dependency("runners/bin")?);
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("train.py"), script).unwrap();
    if let Some(source) = app.first() {
        std::os::unix::fs::symlink(gpu.compile(source, &[]), folder.path().join("app")).unwrap();
    }
    let page = fs::read_to_string(repo(RECIPES)).unwrap();
    let section = page.split("\n## ").find(|it| it.starts_with(recipe));
    let commands = section.unwrap().lines();
    let commands = Vec::from_iter(commands.filter(|it| it.starts_with("devsan run")));
    let launcher = frameworks::launcher(gpu, &[]);
    let run = |command: &str| {
        let mut shell = gpu.command("bash");
        shell.envs(
            launcher
                .get_envs()
                .filter_map(|(key, value)| Some((key, value?))),
        );
        shell.env("PATH", "/usr/bin:/bin").prepend("PATH", &python);
        shell.prepend("PATH", Path::new(launcher.get_program()).parent().unwrap());
        let arguments = app.get(1..).unwrap_or_default().join(" ");
        shell.args(["-c", &format!("{command} {arguments}")]);
        shell.current_dir(&folder).run()
    };
    Some(<[&str; N]>::try_from(commands).unwrap().map(run))
}

#[test]
fn the_recipe_for_a_leak() {
    let Some([all, lost]) = follow("A leak", &["fixtures/clients/cuda/cache.c"], "") else {
        return;
    };
    all.assert_finds(&["leak"])
        .assert_says("in load_weights")
        .assert_says("in make_table");
    lost.assert_finds(&["leak"]).assert_says("in load_weights");
    assert!(!lost.stderr.contains("make_table"), "{lost}");
}

#[test]
fn the_recipe_for_an_illegal_address() {
    let follow = |app| follow("An illegal address", app, "");
    let checked = follow(&["fixtures/fail/cuda/kernel-read.c"]);
    // This one launches on a busy GPU, so its kernel is not checked.
    let unchecked = follow(&["fixtures/clients/cuda/fault.c", "stream"]);
    let (Some([plain, ..]), Some([_, traced, narrowed])): (Option<[_; 3]>, _) =
        (checked, unchecked)
    else {
        return;
    };
    plain.assert_finds(&["out-of-bounds-read"]);
    traced
        .assert_finds(&["device-fault"])
        .assert_says("in kernel peek, block (3,0,0), thread (37,0,0):")
        .assert_says("peek.cu:12");
    narrowed
        .assert_finds(&["device-fault"])
        .assert_says("kernel peek");
}

#[test]
fn the_recipe_for_a_corrupted_tensor() {
    let follow = |size| {
        let script = format!(
            "import torch, cupy, triton\na = cupy.empty(1024)\ntriton.fill(a.address, {size})"
        );
        follow("A corrupted tensor", &[], &script)
    };
    // The stand-in's kernel is a library's. `tests/nvidia` has the first command find a real Triton kernel's bug.
    let Some([plain, suspected, certain, strict]) = follow(1028) else {
        return;
    };
    plain.assert_says("hides an overflow by a kernel that is not checked");
    for (outcome, kind, text) in [
        (suspected, "buffer-overflow", "kernel fill probably wrote 4"),
        (certain, "buffer-overflow", "kernel fill wrote 4"),
        (strict, "device-fault", "kernel fill"),
    ] {
        assert!(outcome.kinds().contains(kind), "{outcome}");
        outcome.assert_says(text).assert_says("train.py:3");
    }
    for twin in follow(1024).unwrap() {
        twin.assert_clean();
    }
}

#[test]
fn the_recipe_for_gdb() {
    let app = ["fixtures/fail/double-free.c"];
    let Some([outcome]) = support::tool("gdb").and_then(|_| follow("Stopping in gdb", &app, ""))
    else {
        return;
    };
    let stopped = outcome
        .assert_finds(&["double-free"])
        .stdout
        .split_once("SIGABRT");
    let is_guilty = |(_, backtrace): (_, &str)| backtrace.contains("double-free.c:9");
    assert!(stopped.is_some_and(is_guilty), "{outcome}");
}
