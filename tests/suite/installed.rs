//! What a user does with nothing but the `devsan` command: `--simulate`, CMake and pkg-config.
//!
//! The tests here take the command that Cargo built. Those of `packages` make the public checks on
//! each kind of installation.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{self, Outcome, Run, repo};

/// Runs scripts in an empty folder and a bare environment, with one `devsan` on the `PATH`.
pub struct User {
    bin: PathBuf,
    pub home: tempfile::TempDir,
}

impl User {
    /// The runtimes and tools are Debian's.
    pub fn of(devsan: impl AsRef<Path>) -> Option<Self> {
        support::stack("ze-1.8").and(support::stack("hip-5"))?;
        support::tool("cmake").and(support::tool("pkg-config"))?;
        Some(Self {
            bin: devsan.as_ref().parent()?.into(),
            home: tempfile::tempdir().unwrap(),
        })
    }

    pub fn new() -> Option<Self> {
        Self::of(support::devsan().get_program())
    }

    /// `$repo` is there for source files.
    pub fn command(&self, script: &str) -> Command {
        let mut shell = Command::new("bash");
        shell.args(["-ec", script]).current_dir(&self.home);
        shell.env_clear().env("PATH", "/usr/bin:/bin");
        shell.env("HOME", self.home.path()).env("repo", repo(""));
        shell.prepend("PATH", &self.bin);
        shell
    }

    pub fn run(&self, script: &str) -> Outcome {
        self.command(script).run()
    }

    pub fn prepare(&self, script: &str) {
        self.run(script).assert_exit(0);
    }

    pub fn finds_bugs_with_no_gpu(&self) {
        self.prepare(r#"cc -g "$repo/docs/example.c" -o ze -lze_loader"#);
        self.prepare(r#"cc -g "$repo/fixtures/simulate/hsa.c" -o hsa -lhsa-runtime64"#);
        self.run("devsan run --simulate ze -- ./ze")
            .assert_finds(&["leak", "out-of-bounds-copy"])
            .assert_says(" in 1 process; ran on a simulated Level Zero GPU\n");
        self.run("devsan run --simulate amd -- ./hsa")
            .assert_finds(&["double-free", "leak", "out-of-bounds-copy"])
            .assert_says(" in 1 process; ran on a simulated AMD GPU\n");
    }

    fn configure(&self, flags: &str) -> Outcome {
        self.run(&format!(
            r#"cmake -S "$repo/fixtures/runners/cmake" -B build -DBUGS="$repo/fixtures/clients/bugs.c" {flags}"#
        ))
    }

    /// `hint` tells CMake where the package is.
    pub fn builds_with_cmake(&self, hint: &str) {
        self.configure(&format!(
            "{hint} -DWANTED=0.1 -DDEVSAN_FLAGS='--simulate ze'"
        ))
        .assert_exit(0);
        self.prepare("cmake --build build; build/with-devsan");
        self.run("build/with-headers").assert_exit(1);
        let tests = self.run("cd build; ctest --output-on-failure");
        let (log, failed) = tests
            .assert_exit(8)
            .stdout
            .split_once("tests FAILED")
            .unwrap();
        let failed = failed.lines().filter_map(|it| it.split_whitespace().nth(2));
        assert_eq!(
            Vec::from_iter(failed),
            ["leak", "overcopy", "script"],
            "{tests}"
        );
        assert_eq!(log.matches("devsan: 1 finding;").count(), 3, "{tests}");
    }

    pub fn builds_with_pkg_config(&self) {
        self.prepare(concat!(
            r#"export PKG_CONFIG_PATH=$(devsan config --pkg-config-dir)
            cc "$repo/fixtures/runners/cmake/active.c" $(pkg-config --cflags --libs devsan) -o active
            ./active
            pkg-config devsan --exact-version "#,
            env!("CARGO_PKG_VERSION")
        ));
    }
}

pub const CMAKE_HINT: &str = "-Ddevsan_DIR=$(devsan config --cmake-dir)";

/// The code blocks of a page that are in `language`.
pub fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = fs::read_to_string(repo(page)).unwrap();
    let fence = format!("```{language}\n");
    let rests = text.split(&fence).skip(1);
    rests
        .map(|it| it.split("```").next().unwrap().into())
        .collect()
}

/// The first of them that has `word`.
pub fn documented(page: &str, language: &str, word: &str) -> String {
    let block = blocks(page, language)
        .into_iter()
        .find(|it| it.contains(word));
    block.unwrap_or_else(|| panic!("no {word} in {page}"))
}

#[test]
fn both_simulated_gpus_show_bugs() {
    let Some(user) = User::new() else { return };
    user.finds_bugs_with_no_gpu();
    user.run("devsan inject --simulate ze -- ./ze")
        .assert_says("failed 2 allocation sites in turn")
        .assert_says("; ran on a simulated Level Zero GPU\n");
    user.run("devsan run --simulate cuda -- true")
        .assert_exit(2)
        .assert_says("ze, amd");
}

#[test]
fn a_missing_runtime_is_named_with_its_package() {
    let Some(user) = User::new() else { return };
    // An empty file hides the real library from the dynamic loader.
    for (gpu, library, package) in [
        ("ze", "libze_loader.so.1", "libze1"),
        ("amd", "libhsa-runtime64.so.1", "libhsa-runtime64-1"),
        ("amd", "libamdhip64.so.5", "libamdhip64-dev"),
    ] {
        user.prepare(&format!(
            "echo 'int main() {{}}' | cc -xc - -Wl,--no-as-needed -l:{library}
            mkdir {package}; touch {package}/{library}"
        ));
        let run = format!("devsan run --simulate {gpu} -- ./a.out");
        user.run(&format!("LD_LIBRARY_PATH={package} {run}"))
            .assert_exit(127)
            .assert_says(&format!("install the package {package} "));
        assert!(!user.run(&run).assert_clean().stderr.contains("install"));
    }
}

#[test]
fn hip_6_copies_on_each_family_of_gpu() {
    let Some((user, stack)) = User::new().zip(support::stack("hip-6")) else {
        return;
    };
    for model in ["9.4.2", "11.0.0"] {
        user.command("devsan run --simulate amd -- $case leak")
            .env("case", stack.compile("fixtures/runners/case.c", &[]))
            .env("LD_LIBRARY_PATH", stack.variable("LD_LIBRARY_PATH"))
            .env("HSA_OVERRIDE_GFX_VERSION", model)
            .run()
            .assert_finds(&["leak"]);
    }
}

#[test]
fn a_fuzzer_runs_on_either_gpu_with_the_launcher_or_without() {
    let Some((user, _)) = User::new().zip(support::tool("clang")) else {
        return;
    };
    for (gpu, stack) in [("ze", "ze-1.8"), ("amd", "rocr-5")] {
        user.prepare(&format!(
            r#"CC=clang "$repo/fixtures/cc" {stack} -fsanitize=fuzzer,address \
                "$repo/fixtures/fuzz/c/libfuzzer.c" $(devsan config --cflags --libs) -o harness"#
        ));
        for start in [
            format!("devsan run --simulate {gpu} --"),
            format!("env $(devsan config --simulate {gpu})"),
        ] {
            user.run(&format!(
                "ASAN_OPTIONS=symbolize=0:detect_leaks=0 {start} ./harness -seed=1 -runs=5000000 -max_len=16 -len_control=0"
            ))
            .assert_says("DEDUP_TOKEN: ")
            .assert_says("Test unit written to ./crash-");
        }
    }
}

#[test]
fn cmake_finds_the_package_if_it_is_new_enough() {
    let Some(user) = User::new() else { return };
    user.builds_with_cmake(CMAKE_HINT);
    user.configure("-DWANTED=999")
        .assert_exit(1)
        .assert_says(concat!("version: ", env!("CARGO_PKG_VERSION")));
}

#[test]
fn the_cmake_guide_runs_as_written_on_the_newest_cmake() {
    let Some((user, newest)) = User::new().zip(support::dependency("cmake/bin")) else {
        return;
    };
    let project = documented("docs/cmake.md", "cmake", "find_package");
    fs::write(user.home.path().join("CMakeLists.txt"), project).unwrap();
    user.prepare(r#"cp "$repo/docs/example.c" ."#);
    let mut commands = user.command(&documented("docs/cmake.md", "sh", "ctest"));
    let outcome = commands.prepend("PATH", newest).run();
    assert!(
        outcome
            .assert_exit(8)
            .stdout
            .contains("devsan: 2 findings;"),
        "{outcome}"
    );
    user.run(&documented("docs/cmake.md", "sh", "pkg-config"))
        .assert_exit(0);
}

#[test]
fn pkg_config_gives_the_flags() {
    let Some(user) = User::new() else { return };
    user.builds_with_pkg_config();
}
