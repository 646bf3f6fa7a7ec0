//! Each way to install devsan gives one that works outside the checkout.
//!
//! These rebuild the crate in the checkout's own `target` folder, where its dependencies are built
//! already, so they run apart from the other tests:
//!
//! ```sh
//! cargo test --test suite -- --ignored --test-threads=1 packages
//! ```

use std::path::Path;

use crate::cli::Shell;
use crate::support::{self, Run};

/// Runs `script`, and has the launcher that it leaves at `installed` find a bug with no usable home.
fn install(shell: &Shell, script: &str, installed: &str) {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let mut bash = std::process::Command::new("bash");
    bash.args(["-euc", script])
        .current_dir(&shell.folder)
        .env("repo", support::repo(".").canonicalize().unwrap());
    assert!(
        bash.env("CARGO_TARGET_DIR", target)
            .status()
            .unwrap()
            .success()
    );
    let homeless =
        "env -u DEVSAN_CACHE_DIR -u XDG_CACHE_HOME -u XDG_RUNTIME_DIR HOME=/proc/none TMPDIR=$PWD";
    shell
        .run(&format!("{homeless} {installed} run -- $bugs overcopy"))
        .assert_finds(&["out-of-bounds-copy"]);
}

#[test]
#[ignore = "rebuilds the crate; see this module's comment"]
fn cargo_install_from_git() {
    let Some(shell) = Shell::new() else { return };
    // Cargo keeps a clone for each address, so this one stays the same from run to run.
    let script =
        r#"cargo install --quiet --debug --locked --git "file://$repo" --root root devsan"#;
    install(&shell, script, "root/bin/devsan");
}

#[test]
#[ignore = "rebuilds the crate; see this module's comment"]
fn verified_cargo_package() {
    let Some(shell) = Shell::new() else { return };
    let script = r#"
        # Cargo never unpacks a version twice from one registry, and stages this one in its target
        # folder. So that has to be a new folder, with the old builds in it.
        mkdir target && ln -s "$CARGO_TARGET_DIR/debug" target && CARGO_TARGET_DIR=$PWD/target
        cargo package --quiet --locked --allow-dirty --manifest-path "$repo/Cargo.toml" -p devsan-shadow -p devsan-common \
            -p devsan-preload -p devsan
        cp "$CARGO_TARGET_DIR/debug/devsan" ."#;
    install(&shell, script, "./devsan");
}

#[test]
#[ignore = "rebuilds the crate; see this module's comment"]
fn a_wheel_with_the_launcher_and_the_plugin() {
    let Some(shell) = Shell::new() else { return };
    let Some(tools) = support::dependency("tools/bin") else {
        return;
    };
    let Some(pytest) = support::dependency("runners/bin/pytest") else {
        return;
    };
    let script = format!(
        r#"out=$PWD; (cd "$repo" && {0}/maturin build --quiet --profile dev --out "$out")
        {0}/pip install --quiet --no-index --target site devsan-*.whl"#,
        tools.display()
    );
    install(&shell, &script, "site/bin/devsan");

    let test = "def test_checked():\n    assert 'libdevsan.so' in open('/proc/self/maps').read()\n";
    shell.write("test_it.py", test);
    let mut command = shell.command(&format!(
        "PATH=$PWD/site/bin:$PATH {} --devsan test_it.py",
        pytest.display()
    ));
    command
        .env("PYTHONPATH", shell.folder.path().join("site"))
        .run()
        .assert_exit(0);
}
