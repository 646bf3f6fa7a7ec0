//! What `.ci/release` builds works outside the checkout, on the oldest glibc that it promises.
//!
//! ```sh
//! .ci/release && cargo test --test suite -- --include-ignored release::
//! ```

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::cli::Shell;
use crate::installed::{User, documented};
use crate::support::{self, Run, repo};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Defines `age GLIBC FILE`, which has an executable run on that glibc, with conda-forge's Level Zero loader.
fn with_old_glibc(script: &str) -> Option<String> {
    support::tool("patchelf").and(support::dependency("glibc-2.17"))?;
    let deps = support::dependency("glibc")?.join("..");
    Some(format!(
        r#"deps={}
        age() {{
            local lib=$deps/$1/x86_64-conda-linux-gnu/sysroot/lib64
            patchelf --set-interpreter "$lib/ld-linux-x86-64.so.2" "$2"
            patchelf --force-rpath --set-rpath "$lib:$deps/level-zero/lib" "$2"
        }}
        old_cc() {{ DEPS=$deps "$repo/fixtures/old-glibc/cc" "$@"; }}
        {script}"#,
        deps.display()
    ))
}

/// The newest version of glibc's that these files ask for, as the number after `2.`.
fn newest_glibc(user: &User, files: &str) -> u32 {
    let outcome = user.run(&format!("objdump -pT {files}"));
    let versions = outcome.assert_exit(0).stdout.split("GLIBC_2.").skip(1);
    let minor = |rest: &str| {
        rest.split(|it: char| !it.is_ascii_digit())
            .next()?
            .parse()
            .ok()
    };
    versions.filter_map(minor).max().unwrap()
}

#[test]
fn however_it_is_built_the_library_loads_on_glibc_2_28_and_doctor_tells_where_it_does_not() {
    let script = with_old_glibc(
        r#"echo '#include <gnu/libc-version.h>
        #include <stdio.h>
        int main(void) { puts(gnu_get_libc_version()); }' | old_cc -xc - -o old
        cp old older; cp old foreign
        age glibc old; age glibc-2.17 older; patchelf --set-interpreter /lib/none foreign"#,
    );
    let Some((user, script)) = User::new().zip(script) else {
        return;
    };
    user.prepare(&script);
    assert!(newest_glibc(&user, "$(devsan lib-path)") <= 28);
    let ran = user.run("LD_BIND_NOW=1 devsan run --strict -- ./old");
    assert_eq!(ran.assert_clean().stdout, "2.28\n");
    for (program, code, verdict) in [
        ("old", 0, "ok: ./old can be checked"),
        (
            "older",
            1,
            "FAILED: ./older cannot load libdevsan.so, which needs glibc 2.28 or later: ",
        ),
        (
            "foreign",
            1,
            "FAILED: ./foreign needs the loader /lib/none, ",
        ),
    ] {
        let outcome = user.run(&format!("devsan doctor --simulate ze ./{program}"));
        let said = &outcome.assert_exit(code).stdout;
        assert!(
            said.contains(verdict) && !said.contains("\n2."),
            "{outcome}"
        );
    }
}

/// Runs the README's command that has `word` on the files of `dist/`. It must leave the command in `.local/bin`.
fn installed(home: &Path, word: &str) -> Option<User> {
    let tools = support::dependency("tools/bin")?;
    let block = documented("README.md", "sh", word);
    let command = block.lines().find(|line| line.contains(word)).unwrap();
    let script = format!(
        "cp {}/* . && sha256sum -c SHA256SUMS && {command}",
        repo("dist").display()
    );
    Command::new("bash")
        .args(["-ec", &script])
        .current_dir(home)
        .envs([("HOME", home), ("PIP_PREFIX", &home.join(".local"))])
        .envs([("PIP_NO_INDEX", "1"), ("PATH", "/usr/bin:/bin")])
        .prepend("PATH", tools)
        .run()
        .assert_exit(0);
    let user = User::of(home.join(".local/bin/devsan"))?;
    user.finds_bugs_with_no_gpu();
    user.builds_with_cmake("");
    let carried =
        "$(type -P devsan) $(find .cache/devsan -type f -name '*devsan[._-]*' ! -name '*.*[hce]')";
    assert!(newest_glibc(&user, carried) <= 28);

    user.prepare(&with_old_glibc(
        r#"old_cc -g "$repo/docs/example.c" -idirafter /usr/include "$deps/level-zero/lib/libze_loader.so.1" -o old
        cp "$(type -P devsan)" old-devsan
        age glibc old; age glibc old-devsan"#,
    )?);
    for flags in ["", "--strict"] {
        user.run(&format!(
            "LD_BIND_NOW=1 ./old-devsan run --simulate ze {flags} -- ./old"
        ))
        .assert_finds(&["leak", "out-of-bounds-copy"])
        .assert_says("docs/example.c:29");
    }
    Some(user)
}

#[test]
#[ignore = "needs dist/; see this module's comment"]
fn the_archive() {
    let home = tempfile::tempdir().unwrap();
    let Some(user) = installed(home.path(), ".tar.gz") else {
        return;
    };
    let read = |file: &str| fs::read_to_string(home.path().join(".local").join(file)).unwrap();
    assert!(read("include/devsan.h").contains("devsan_scope_begin"));
    assert!(read("share/man/man1/devsan-run.1").contains(r"\-\-detect\-uninitialized"));
    for script in [
        "bash-completion/completions/devsan",
        "zsh/site-functions/_devsan",
    ] {
        assert!(read(&format!("share/{script}")).contains("--kernel-checks"));
    }

    // Only the tests' own library can be made to panic, which unwinds without the help of a newer glibc.
    let library = support::lib_path().display();
    user.run(&format!(
        "env $(devsan config --simulate ze) LD_PRELOAD={library} DEVSAN_PANIC_AT=3 ./old"
    ))
    .assert_says("a bug of its own");
}

#[test]
#[ignore = "needs dist/; see this module's comment"]
fn the_wheel() {
    let home = tempfile::tempdir().unwrap();
    let (Some(shell), Some(pytest), Some(_)) = (
        Shell::new(),
        support::dependency("runners/bin/pytest"),
        installed(home.path(), ".whl"),
    ) else {
        return;
    };
    let test = "def test_checked():\n    assert 'libdevsan.so' in open('/proc/self/maps').read()\n";
    shell.write("test_it.py", test);
    let (prefix, pytest) = (home.path().join(".local"), pytest.display());
    let script = format!(
        "PATH={0}/bin:$PATH PYTHONPATH=$(echo {0}/lib/*/site-packages) {pytest} --devsan test_it.py",
        prefix.display()
    );
    shell.run(&script).assert_exit(0);
}

/// The scripts of its two steps, in the environment that GitHub documents.
#[test]
#[ignore = "needs dist/; see this module's comment"]
fn the_action_installs_a_release_and_runs_a_command_under_it() {
    let Some(user) = User::of("/nowhere/devsan") else {
        return;
    };
    let action = include_str!("../../action.yml");
    let steps = action
        .lines()
        .filter_map(|line| line.strip_prefix("      run: "));
    let steps = Vec::from_iter(steps);
    let [install, run] = steps[..] else {
        panic!("{action}")
    };
    let release = format!("owner/name/releases/download/v{VERSION}");
    user.prepare(&format!(
        r#"mkdir -p {release}; cp "$repo"/dist/* {release}; cc "$repo/docs/example.c" -o example -lze_loader"#
    ));
    let script = format!(
        r#"export GITHUB_ACTION_PATH=$repo GITHUB_SERVER_URL=file://$PWD GITHUB_PATH=$PWD/path RUNNER_TEMP=$PWD/temp
        REPOSITORY=owner/name VERSION= DEVSAN_ACTION_FLAGS=$'--simulate ze\n--junit "a b.xml"\n'
        DEVSAN_ACTION_RUN=$'echo "it is here"\n./example'
        {}
        PATH=$(<path):$PATH
        {run}"#,
        install.trim_matches('\'')
    );
    user.run(&script)
        .assert_finds(&["leak", "out-of-bounds-copy"]);
    user.prepare(&format!(
        "test -s 'a b.xml'; echo >>$(echo {release}/*linux.tar.gz)"
    ));
    user.run(&script).assert_exit(1).assert_says("FAILED");
}
