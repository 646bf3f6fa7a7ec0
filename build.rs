//! Builds `libdevsan.so` from the crate `devsan-preload`, so that `src/embed.rs` can carry it.
//!
//! Cargo installs executables only, and the checker must not be compiled with the flags of the
//! program under test. So this script runs a second Cargo.

use std::env;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

const LIBRARY: &str = "libdevsan.so";
/// Cargo's name for it.
const BUILT: &str = "libdevsan_preload.so";
/// The crates of this project that it is made of.
const PARTS: [&str; 3] = ["devsan-preload", "devsan-common", "devsan-shadow"];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if var("CARGO_CFG_TARGET_OS") != "linux" {
        return Err(io::Error::other("devsan runs on Linux only"));
    }

    let out_dir = PathBuf::from(var("OUT_DIR"));
    let library = if nothing_will_run() {
        Vec::new()
    } else {
        build_library(&out_dir)?
    };
    let mut digest = DefaultHasher::new();
    digest.write(&library);
    println!(
        "cargo::rustc-env=DEVSAN_LIBRARY_DIGEST={:016x}",
        digest.finish()
    );
    fs::write(out_dir.join(LIBRARY), library)
}

/// Clippy and docs.rs keep their results apart from real builds, and need no library.
fn nothing_will_run() -> bool {
    env::var("RUSTC_WORKSPACE_WRAPPER").is_ok_and(|wrapper| wrapper.ends_with("clippy-driver"))
        || env::var_os("DOCS_RS").is_some()
}

fn build_library(out_dir: &Path) -> io::Result<Vec<u8>> {
    for input in [
        "src/common",
        "src/preload",
        "shadow/src",
        "Cargo.toml",
        "Cargo.lock",
    ] {
        if Path::new(input).exists() {
            println!("cargo::rerun-if-changed={input}");
        }
    }

    // `OUT_DIR` is renamed whenever a feature or a dependency changes. A folder beside it keeps
    // the nested build incremental; the lock is for the several builds that then share it.
    let builds = out_dir.ancestors().nth(2).unwrap_or(out_dir);
    let target_dir = builds.join(format!("devsan-preload-{}", var("CARGO_PKG_VERSION")));
    fs::create_dir_all(&target_dir)?;
    let lock = File::create(target_dir.join("lock"))?;
    // Some cluster file systems have no locks. Cargo goes on without them too.
    let _ = lock.lock();

    let source = PathBuf::from(var("DEP_DEVSAN_PRELOAD_SOURCE"));
    let is_checkout = source.ends_with("src/preload");
    let workspace = if is_checkout {
        source.clone()
    } else {
        rejoin(&source, &target_dir)?
    };
    let (target, profile) = (var("TARGET"), var("PROFILE"));
    let cargo = |subcommand| {
        let mut cargo = isolated_cargo(&target_dir);
        cargo.current_dir(&workspace).arg(subcommand);
        cargo.args((profile == "release").then_some("--release"));
        cargo.args((target != var("HOST")).then(|| format!("--target={target}")));
        cargo
    };

    // Cargo judges by the age of files, and would take another checkout's library for this one's.
    let (stamp, origin) = (
        target_dir.join("source"),
        source.as_os_str().as_encoded_bytes(),
    );
    if fs::read(&stamp).is_ok_and(|last| last != origin) {
        run(cargo("clean").args(PARTS.map(|part| format!("--package={part}"))))?;
    }
    fs::write(stamp, origin)?;

    // The name makes a linked and a preloaded copy one library. It can never be unloaded, as
    // runtimes keep pointers into it, and it means its own hooks when it takes their addresses.
    let link = format!("-Clink-arg=-Wl,-soname,{LIBRARY},-z,nodelete,-Bsymbolic-functions");
    // Every process pays for loading it, GPU or not. So it has a hidden unwinder of its own
    // instead of libgcc_s, and is released as one unit, which leaves fewer constants to relocate.
    let unwinder = "-Clink-arg=-Wl,--push-state,--whole-archive,-l:libgcc_eh.a,--pop-state";
    run(cargo("rustc")
        .env("CARGO_PROFILE_RELEASE_LTO", "fat")
        .env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "1")
        .args([
            "--config",
            "profile.release.package.devsan-shadow.opt-level=2",
        ])
        .args(["--lib", "--crate-type=cdylib"])
        .args(["--", &link, unwinder]))?;

    // A `build.target` in Cargo's configuration has the effect of `--target`.
    fs::read(target_dir.join(&target).join(&profile).join(BUILT))
        .or_else(|_| fs::read(target_dir.join(&profile).join(BUILT)))
}

/// The registry may not have this version of the parts yet, as when a package is being verified.
/// So this makes a workspace of links, which takes each part from beside `source`.
fn rejoin(source: &Path, target_dir: &Path) -> io::Result<PathBuf> {
    let workspace = target_dir.join("workspace");
    if workspace.exists() {
        fs::remove_dir_all(&workspace)?;
    }
    fs::create_dir(&workspace)?;
    let mut manifest = fs::read_to_string(source.join("Cargo.toml"))?;
    manifest += "\n[workspace]\nexclude = ['parts']\n[patch.crates-io]\n";
    fs::create_dir(workspace.join("parts"))?;
    let folder = source.file_name().unwrap_or_default().to_string_lossy();
    for part in &PARTS[1..] {
        let beside = source.with_file_name(folder.replace(PARTS[0], part));
        symlink(beside, workspace.join("parts").join(part))?;
        manifest += &format!("{part}.path = 'parts/{part}'\n");
    }
    for entry in fs::read_dir(source)? {
        let (from, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        let to = workspace.join(&name);
        match name.to_str() {
            Some("Cargo.toml") => fs::write(to, &manifest)?,
            Some("Cargo.lock") => fs::write(to, fs::read(from)?)?,
            _ => symlink(from, to)?,
        }
    }
    Ok(workspace)
}

fn run(cargo: &mut Command) -> io::Result<()> {
    if !cargo.status()?.success() {
        eprintln!("error: could not build {LIBRARY}");
        std::process::exit(1);
    }
    Ok(())
}

/// A Cargo that inherits no instrumentation, features or folders from the outer build.
fn isolated_cargo(target_dir: &Path) -> Command {
    let mut cargo = Command::new(var("CARGO"));
    for (name, _) in env::vars_os() {
        let outer = [
            "CARGO_FEATURE_",
            "CARGO_CFG_",
            "CARGO_BUILD_TARGET",
            "CARGO_LLVM_COV",
        ];
        if outer
            .iter()
            .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        {
            cargo.env_remove(name);
        }
    }
    cargo
        .env("CARGO_TARGET_DIR", target_dir)
        .env("CARGO_BUILD_BUILD_DIR", target_dir)
        // Set but empty, these override Cargo's configuration files as well.
        .env("CARGO_ENCODED_RUSTFLAGS", "")
        .env("RUSTC_WORKSPACE_WRAPPER", "")
        // Hooks catch their own panics.
        .env("CARGO_PROFILE_DEV_PANIC", "unwind")
        .env("CARGO_PROFILE_RELEASE_PANIC", "unwind")
        .stdout(io::stderr());
    cargo
}

fn var(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("Cargo sets {name}"))
}
