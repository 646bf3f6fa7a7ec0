//! Builds the shared libraries that this crate carries: `libdevsan.so`, from the crate
//! `devsan-preload`, and for the command the simulated GPUs of `src/sim`.
//!
//! Cargo installs executables only, and the checker must not be compiled with the flags of the
//! program under test. So this script runs a second Cargo.

#[path = "src/build/glibc.rs"]
mod glibc;

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io, thread};

const LIBRARY: &str = "libdevsan.so";
/// Cargo's name for it.
const BUILT: &str = "libdevsan_preload.so";
/// The crates of this project that it is made of.
const PARTS: [&str; 5] = [
    "devsan-preload",
    "devsan-common",
    "devsan-instrument",
    "devsan-shadow",
    "devsan-spirv",
];
/// Each part of `src/sim`: its name, its root, its kind of crate and the file that is built.
const SIMULATORS: [[&str; 4]; 3] = [
    [
        "devsan_sim_ze",
        "ze/lib.rs",
        "cdylib",
        "libdevsan_sim_ze.so",
    ],
    [
        "devsan_sim_kfd",
        "kfd/lib.rs",
        "cdylib",
        "libdevsan_sim_kfd.so",
    ],
    [
        "devsan-sim-executor",
        "ze/executor/main.rs",
        "bin",
        "devsan-sim-executor",
    ],
];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if var("CARGO_CFG_TARGET_OS") != "linux" {
        return Err(io::Error::other("devsan runs on Linux only"));
    }

    let out_dir = PathBuf::from(var("OUT_DIR"));
    let (mut library, mut simulators) = Default::default();
    if !nothing_will_run() {
        // Much of the library's build keeps only one core busy.
        thread::scope(|scope| {
            let has_command = env::var_os("CARGO_FEATURE_CLI").is_some();
            let beside = has_command.then(|| scope.spawn(|| build_simulators(&out_dir)));
            library = build_library(&out_dir)?;
            if let Some(build) = beside {
                simulators = build.join().expect("it has said why it panicked")?;
            }
            io::Result::Ok(())
        })?;
    }
    export_digest("DEVSAN_LIBRARY_DIGEST", &library);
    export_digest("DEVSAN_SIMULATORS_DIGEST", &simulators);
    for ([.., file], simulator) in SIMULATORS.into_iter().zip(simulators) {
        fs::write(out_dir.join(file), simulator)?;
    }
    fs::write(out_dir.join(LIBRARY), library)
}

fn export_digest(variable: &str, contents: impl Hash) {
    let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(contents);
    println!("cargo::rustc-env={variable}={digest:016x}");
}

/// Clippy and docs.rs keep their results apart from real builds, and need no library.
fn nothing_will_run() -> bool {
    env::var("RUSTC_WORKSPACE_WRAPPER").is_ok_and(|wrapper| wrapper.ends_with("clippy-driver"))
        || env::var_os("DOCS_RS").is_some()
}

fn build_library(out_dir: &Path) -> io::Result<Vec<u8>> {
    for input in [
        "src/common",
        "src/instrument",
        "src/preload",
        "src/spirv",
        "shadow/src",
        "Cargo.toml",
        "Cargo.lock",
    ] {
        if Path::new(input).exists() {
            println!("cargo::rerun-if-changed={input}");
        }
    }

    let build = Build::lock(out_dir, "preload")?;
    let source = PathBuf::from(var("DEP_DEVSAN_PRELOAD_SOURCE"));
    let is_checkout = source.ends_with("src/preload");
    let workspace = if is_checkout {
        source.clone()
    } else {
        rejoin(&source, &build.folder)?
    };
    let cargo = |subcommand| build.cargo(&workspace, subcommand);

    // Cargo judges by the age of files, and would take another checkout's library for this one's.
    let (stamp, origin) = (
        build.folder.join("source"),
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
        .args(["--", &link, unwinder, glibc::LINK]))?;
    glibc::drop_new_versions(&build.read(BUILT)?).map_err(io::Error::other)
}

/// A folder with a manifest would be left out of this crate's package, so theirs is written here.
/// They are examples because a package can have only one library.
fn build_simulators(out_dir: &Path) -> io::Result<[Vec<u8>; 3]> {
    println!("cargo::rerun-if-changed=src/sim");
    let build = Build::lock(out_dir, "sim")?;
    let mut manifest = String::from(
        "package = { name = 'devsan-sim', edition = '2024' }
         workspace = {}
         dependencies.cl3 = '0.13'
         dependencies.libc = '0.2'
         dependencies.nanoserde = { version = '0.2', default-features = false, features = ['binary', 'std'] }
         profile.dev.debug = false
         profile.dev.strip = 'debuginfo'
         profile.release.opt-level = 1
        ",
    );
    let source = PathBuf::from(var("DEP_DEVSAN_PRELOAD_SOURCE"));
    manifest += &format!(
        "dependencies.devsan-spirv.path = '''{}'''\n",
        beside(&source, "devsan-spirv").display()
    );
    for [name, root, kind, _] in SIMULATORS {
        let root = std::path::absolute(format!("src/sim/{root}"))?;
        manifest += &format!(
            "[[example]]\nname = '{name}'\npath = '''{}'''\ncrate-type = ['{kind}']\n",
            root.display()
        );
    }
    fs::write(build.folder.join("Cargo.toml"), manifest)?;
    // It chooses the versions that have been downloaded already.
    if let Ok(versions) = fs::read("Cargo.lock") {
        fs::write(build.folder.join("Cargo.lock"), versions)?;
    }
    // Their threads outlive a `dlclose`.
    run(build
        .cargo(&build.folder, "build")
        .env("CARGO_ENCODED_RUSTFLAGS", "-Clink-arg=-Wl,-z,nodelete")
        .arg("--examples"))?;
    let [ze, kfd, executor] = SIMULATORS.map(|[.., file]| build.read(&format!("examples/{file}")));
    Ok([ze?, kfd?, executor?])
}

/// The target folder of a nested Cargo.
struct Build {
    folder: PathBuf,
    _lock: File,
}

impl Build {
    /// `OUT_DIR` is renamed whenever a feature or a dependency changes. A folder beside it keeps
    /// the nested build incremental; the lock is for the several builds that then share it.
    fn lock(out_dir: &Path, name: &str) -> io::Result<Self> {
        let builds = out_dir.ancestors().nth(2).unwrap_or(out_dir);
        let folder = builds.join(format!("devsan-{name}-{}", var("CARGO_PKG_VERSION")));
        fs::create_dir_all(&folder)?;
        let _lock = File::create(folder.join("lock"))?;
        // Some cluster file systems have no locks. Cargo goes on without them too.
        let _ = _lock.lock();
        Ok(Self { folder, _lock })
    }

    /// It has the profile and the target of the outer build.
    fn cargo(&self, workspace: &Path, subcommand: &str) -> Command {
        let (mut cargo, target) = (isolated_cargo(&self.folder), var("TARGET"));
        cargo.current_dir(workspace).arg(subcommand);
        cargo.args((var("PROFILE") == "release").then_some("--release"));
        cargo.args((target != var("HOST")).then(|| format!("--target={target}")));
        cargo
    }

    fn read(&self, built: &str) -> io::Result<Vec<u8>> {
        let file = Path::new(&var("PROFILE")).join(built);
        // A `build.target` in Cargo's configuration has the effect of `--target`.
        fs::read(self.folder.join(var("TARGET")).join(&file))
            .or_else(|_| fs::read(self.folder.join(&file)))
    }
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
    for part in &PARTS[1..] {
        symlink(beside(source, part), workspace.join("parts").join(part))?;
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

/// The folder of a part, given that of the first. It is `preload` in a checkout, and `devsan-preload-VERSION` elsewhere.
fn beside(source: &Path, part: &str) -> PathBuf {
    let folder = source.file_name().unwrap_or_default().to_string_lossy();
    source.with_file_name(folder.replace("preload", part.trim_start_matches("devsan-")))
}

fn run(cargo: &mut Command) -> io::Result<()> {
    if !cargo.status()?.success() {
        eprintln!("error: could not build the libraries that devsan carries");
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
