//! Each way to install devsan with Cargo gives one that works outside the checkout.
//!
//! These rebuild the crate in the checkout's own `target` folder, where its dependencies are built
//! already, so they run apart from the other tests:
//!
//! ```sh
//! cargo test --test suite -- --ignored --test-threads=1 packages
//! ```

use std::path::Path;
use std::time::Duration;

use crate::cli::Shell;
use crate::installed::{CMAKE_HINT, User, documented};
use crate::support::{self, Run};

/// Far above what a build takes.
const BUILD_TIME: Duration = Duration::from_secs(900);

fn target() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap()
}

/// Runs `script`, and has the launcher that it leaves at `installed` find a bug with no usable home,
/// and others on the GPUs that it carries.
fn install(shell: &Shell, script: &str, installed: &str) -> User {
    let mut bash = std::process::Command::new("bash");
    bash.args(["-euc", script])
        .current_dir(&shell.folder)
        .env("repo", support::repo(".").canonicalize().unwrap());
    assert!(
        bash.env("CARGO_TARGET_DIR", target())
            .status()
            .unwrap()
            .success()
    );
    let homeless =
        "env -u DEVSAN_CACHE_DIR -u XDG_CACHE_HOME -u XDG_RUNTIME_DIR HOME=/proc/none TMPDIR=$PWD";
    shell
        .run(&format!("{homeless} {installed} run -- $bugs overcopy"))
        .assert_finds(&["out-of-bounds-copy"]);
    let user = User::of(shell.folder.path().join(installed)).expect("fixtures/setup has run");
    user.finds_bugs_with_no_gpu();
    user
}

#[test]
#[ignore = "rebuilds the crate; see this module's comment"]
fn as_the_readme_begins() {
    let Some(shell) = Shell::new() else { return };
    // Only Cargo works in the checkout, and it is spared the release build.
    let setting = r#"cargo() { (cd "$repo" && command cargo "$@" --debug); }
        export CARGO_INSTALL_ROOT=$PWD/root DEVSAN_CACHE_DIR=$PWD/cache PATH=$PWD/root/bin:$PATH
        mkdir docs && cp "$repo/docs/example.c" docs"#;
    let commands = documented("README.md", "sh", "cargo install");
    std::process::Command::new("bash")
        .args(["-ec", &format!("{setting}\n{commands}")])
        .current_dir(&shell.folder)
        .env("repo", support::repo(".").canonicalize().unwrap())
        .env("CARGO_TARGET_DIR", target())
        .env_remove("DEVSAN_OPTIONS")
        .run_for(BUILD_TIME)
        .assert_finds(&["leak", "out-of-bounds-copy"])
        .assert_says("docs/example.c:29")
        .assert_says("; ran on a simulated Level Zero GPU\n");
}

#[test]
#[ignore = "rebuilds the crate; see this module's comment"]
fn cargo_install_from_git() {
    let Some(shell) = Shell::new() else { return };
    // Cargo keeps a clone for each address, so this one stays the same from run to run.
    let script =
        r#"cargo install --quiet --debug --locked --git "file://$repo" --root root devsan"#;
    let user = install(&shell, script, "root/bin/devsan");
    user.builds_with_cmake(CMAKE_HINT);
    user.builds_with_pkg_config();
}

#[test]
#[ignore = "rebuilds the crate; see this module's comment"]
fn verified_cargo_package() {
    let Some(shell) = Shell::new() else { return };
    let script = r#"
        # Cargo never unpacks a version twice from one registry, and stages this one in its target
        # folder. So that has to be a new folder, with the old builds in it.
        mkdir target && ln -s "$CARGO_TARGET_DIR/debug" target && CARGO_TARGET_DIR=$PWD/target
        cargo package --quiet --locked --allow-dirty --manifest-path "$repo/Cargo.toml" -p devsan-shadow -p devsan-spirv -p devsan-instrument -p devsan-common \
            -p devsan-preload -p devsan
        cp "$CARGO_TARGET_DIR/debug/devsan" ."#;
    install(&shell, script, "./devsan");
}
