//! `devsan config`.

use std::ffi::OsString;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, io};

use super::simulate::Gpu;
use super::{cannot, print};
use crate::embed;

type Files<'a> = [(&'a str, &'a [u8])];

const HEADERS: &Files = &[
    ("devsan.h", include_bytes!("../api/devsan.h")),
    (
        "devsan_gtest.h",
        include_bytes!("../integrations/devsan_gtest.h"),
    ),
];

const CMAKE_PACKAGE: &Files = &[
    (
        "devsan-config.cmake",
        include_bytes!("../integrations/devsan-config.cmake"),
    ),
    (
        "devsan-config-version.cmake",
        include_bytes!("../integrations/devsan-config-version.cmake"),
    ),
];

/// Print what a compiler, a build system or a fuzzer needs to know
///
/// For example: cc harness.c $(devsan config --cflags --libs) -lze_loader
#[derive(clap::Args)]
#[group(required = true)]
pub(super) struct Args {
    /// The compiler's flags, which find devsan.h
    #[arg(long)]
    cflags: bool,
    /// The linker's flags, which link libdevsan.so
    #[arg(long)]
    libs: bool,
    /// The folder that find_package(devsan) needs as devsan_DIR
    #[arg(long, exclusive = true)]
    cmake_dir: bool,
    /// The folder of devsan.pc, for PKG_CONFIG_PATH
    #[arg(long, exclusive = true)]
    pkg_config_dir: bool,
    /// The VARIABLE=VALUE that puts a program on a simulated GPU, for env or export
    #[arg(long, exclusive = true, value_name = "GPU")]
    simulate: Option<Gpu>,
}

impl Args {
    pub fn execute(self) -> io::Result<u8> {
        let library = embed::library_path()?;
        let folder = library.parent().unwrap_or(&library);
        let line = if let Some(gpu) = self.simulate {
            let (name, value) = gpu.variable()?;
            [name.into(), value].join("=".as_ref())
        } else if self.cmake_dir {
            cmake_package(folder)?.into()
        } else if self.pkg_config_dir {
            pkg_config_package(folder)?.into()
        } else {
            let cflags = self.cflags.then(|| cflags(folder)).transpose()?;
            let libs = self.libs.then(|| libs(folder));
            Vec::from_iter(cflags.into_iter().chain(libs)).join(" ".as_ref())
        };
        print(&[line.as_bytes(), b"\n"].concat())
    }
}

fn cflags(folder: &Path) -> io::Result<OsString> {
    Ok(flag("-I", &install(folder.join("include"), HEADERS)?))
}

fn libs(folder: &Path) -> OsString {
    // A linker that drops unneeded libraries would drop ours if only weak symbols name it,
    // and the runtime after it if ours defines every function that the program calls.
    let flags = [
        "-Wl,--no-as-needed".into(),
        flag("-L", folder),
        flag("-Wl,-rpath,", folder),
        "-ldevsan".into(),
    ];
    flags.join(" ".as_ref())
}

fn flag(start: &str, path: &Path) -> OsString {
    OsString::from_iter([start.as_ref(), path.as_os_str()])
}

/// Makes a prefix like the one that the wheel installs: the package, and this command in `bin`.
fn cmake_package(folder: &Path) -> io::Result<PathBuf> {
    let command = env::current_exe()?;
    let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one((&command, CMAKE_PACKAGE));
    let prefix = folder.join(format!("prefix-{digest:016x}"));
    let link = prefix.join("bin/devsan");
    match embed::make_parent(&link).and_then(|()| symlink(command, &link)) {
        Err(why) if why.kind() != io::ErrorKind::AlreadyExists => Err(cannot("write", &link)(why)),
        _ => install(prefix.join("share/cmake/devsan"), CMAKE_PACKAGE),
    }
}

fn pkg_config_package(folder: &Path) -> io::Result<PathBuf> {
    let (cflags, libs) = (cflags(folder)?, libs(folder));
    let lines: [(&str, &[u8]); 5] = [
        ("Name: ", b"devsan"),
        ("Description: ", env!("CARGO_PKG_DESCRIPTION").as_bytes()),
        ("Version: ", env!("CARGO_PKG_VERSION").as_bytes()),
        ("Cflags: ", cflags.as_bytes()),
        ("Libs: ", libs.as_bytes()),
    ];
    let text = lines.map(|(key, value)| [key.as_bytes(), value, b"\n"].concat());
    install(folder.join("pkgconfig"), &[("devsan.pc", &text.concat())])
}

fn install(folder: PathBuf, files: &Files) -> io::Result<PathBuf> {
    files
        .iter()
        .try_for_each(|(name, text)| embed::install(&folder.join(name), text))
        .map_err(cannot("write to", &folder))?;
    Ok(folder)
}
