//! What the program in this process needs of its GPU.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Precedes the name of each GPU in a fat binary.
const TARGET: &[u8] = b"-amdgcn-amd-amdhsa--gfx";
/// Large libraries that have no kernels of the program's.
const TOOLS: [&str; 5] = ["libamd", "libhsa", "libLLVM", "libclang", "libdevsan"];
/// gfx900. Older GPUs have other queues.
const OLDEST_TARGET: u32 = 90_000;

/// The files of code that are loaded, the executable first.
pub struct Modules(Vec<PathBuf>);

impl Modules {
    pub fn list() -> Self {
        let maps = fs::read("/proc/thread-self/maps").unwrap_or_default();
        let code = |line: &[u8]| {
            let (start, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
            start
                .contains(&b'x')
                .then(|| OsStr::from_bytes(path).into())
        };
        Self(maps.split(|&byte| byte == b'\n').filter_map(code).collect())
    }

    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|path| is_named(path, name))
    }

    /// The model of GPU that the user has told ROCr to assume, or else the one that suits the program.
    pub fn target(&self) -> u32 {
        let assumed = env::var("HSA_OVERRIDE_GFX_VERSION").ok().and_then(|text| {
            let add = |number, part: &str| Some(100 * number + u32::from(part.parse::<u8>().ok()?));
            text.splitn(3, '.').try_fold(0, add)
        });
        assumed
            .or_else(|| self.compiled_target())
            .unwrap_or(OLDEST_TARGET)
    }

    /// HIP 5 writes to VRAM from the host, and so does any HIP on the GPUs from gfx940 to gfx950.
    pub fn writes_to_vram(&self, target: u32) -> bool {
        self.has("libamdhip64.so.5")
            || self.has("libamdhip64") && (90_400..100_000).contains(&target)
    }

    /// HIP aborts on a GPU that the program's kernels were not compiled for. This is the oldest of
    /// those in the first module that has kernels, as the runtime is the most likely to know it.
    fn compiled_target(&self) -> Option<u32> {
        self.has("libamdhip64").then_some(())?;
        let is_tool = |path: &Path| TOOLS.iter().any(|name| is_named(path, name));
        let mut programs = self.0.iter().filter(|path| !is_tool(path));
        programs.find_map(|path| oldest_target(&fs::read(path).ok()?))
    }
}

fn is_named(path: &Path, start: &str) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.as_bytes().starts_with(start.as_bytes())
}

fn oldest_target(file: &[u8]) -> Option<u32> {
    let names = std::iter::successors(after_target(file), |rest| after_target(rest));
    let versions = names.filter_map(version);
    versions.filter(|&it| it >= OLDEST_TARGET).min()
}

fn after_target(bytes: &[u8]) -> Option<&[u8]> {
    let (start, needle) = (bytes.as_ptr(), TARGET.as_ptr());
    // SAFETY: each pointer goes with the length of its slice.
    let found = unsafe { libc::memmem(start.cast(), bytes.len(), needle.cast(), TARGET.len()) };
    bytes.get(found.addr().checked_sub(start.addr())? + TARGET.len()..)
}

/// The driver's number for a name: 90010 for `90a`, and 100300 for `1030`.
fn version(name: &[u8]) -> Option<u32> {
    let digits = name.iter().map_while(|&byte| char::from(byte).to_digit(16));
    let (major, minor, step) = match Vec::from_iter(digits.take(5))[..] {
        [major, minor, step] => (major, minor, step),
        [tens, ones, minor, step] => (10 * tens + ones, minor, step),
        _ => return None,
    };
    Some(10_000 * major + 100 * minor + step)
}
