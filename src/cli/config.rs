//! `devsan config`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io};

use super::{cannot, print};
use crate::embed;

const HEADERS: &[(&str, &[u8])] = &[
    ("devsan.h", include_bytes!("../api/devsan.h")),
    (
        "devsan_gtest.h",
        include_bytes!("../integrations/devsan_gtest.h"),
    ),
];

/// Print the flags that build a program with the checker in it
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
}

impl Args {
    pub fn execute(self) -> io::Result<u8> {
        let library = embed::library_path()?;
        let folder = library.parent().unwrap_or(&library);
        let mut flags = Vec::new();
        if self.cflags {
            let include = folder.join("include");
            install_headers(&include).map_err(cannot("write to", &include))?;
            flags.push(flag("-I", &include));
        }
        if self.libs {
            // A linker that drops unneeded libraries would drop ours if only weak symbols name it,
            // and the runtime after it if ours defines every function that the program calls.
            flags.push("-Wl,--no-as-needed".into());
            flags.extend([flag("-L", folder), flag("-Wl,-rpath,", folder)]);
            flags.push("-ldevsan".into());
        }
        print(&[flags.join(" ".as_ref()).as_bytes(), b"\n"].concat())
    }
}

fn flag(start: &str, path: &Path) -> OsString {
    OsString::from_iter([start.as_ref(), path.as_os_str()])
}

fn install_headers(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    HEADERS
        .iter()
        .try_for_each(|(name, text)| embed::install(&folder.join(name), text))
}
