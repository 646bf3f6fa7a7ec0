//! Every option, declared once. The parser, the launcher's flags and the help text all come from
//! the list below.

pub mod sensitivity;
mod syntax;
mod value;

use std::collections::BTreeSet;
use std::fmt;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

pub use self::syntax::quote;
use self::value::{Alignment, Bounded, Value, choices};

pub const VARIABLE: &str = "DEVSAN_OPTIONS";

/// The exit code for a bad flag, option or suppression file.
pub const USAGE_EXIT: u8 = 2;

/// What `strict` stands for.
const STRICT: [(&str, &str); 4] = [
    ("kernel_checks", "on"),
    ("pools", "off"),
    ("guard_pages", "back"),
    ("host_heap", "1"),
];

macro_rules! options {
    ($([$heading:literal] $($(#[doc = $help:literal])+ $name:ident: $type:ty $(as $range:ty)? = $default:literal;)+)*) => {
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct Options {
            $($($(#[doc = $help])+ pub $name: $type,)+)*
            /// The names of those that have been set.
            given: BTreeSet<&'static str>,
        }

        impl Default for Options {
            fn default() -> Self {
                Self { $($($name: <$type>::parse($default).expect("a valid default"),)+)* given: BTreeSet::new() }
            }
        }

        pub const DECLARED: &[Declared] = &[$($(Declared {
            heading: $heading,
            name: stringify!($name),
            default: $default,
            help: concat!($($help),+).trim_ascii(),
            placeholder: <$type>::PLACEHOLDER,
            set: |options, text| {
                $(<$range>::check(text)?;)?
                options.$name = <$type>::parse(text)?;
                Ok(())
            },
            show: |options| options.$name.show(),
        },)+)*];
    };
}

options! {
    ["What to check"]
    /// Check as much as can be: kernel_checks=on, pools=off, guard_pages=back and host_heap=1. An
    /// option that you give yourself wins.
    strict: bool = "0";
    /// Report reads of device memory that nothing has written, by checked kernels and by copies to the host.
    detect_uninitialized: bool = "0";
    /// Check each access of the program's own kernels. auto is on for CUDA and for a simulated GPU.
    kernel_checks: KernelChecks = "auto";
    /// Comma-separated patterns of kernels to leave as they are.
    skip_kernels: String = "";
    /// Know each array inside the pools of PyTorch and CuPy, and inside those that NVTX announces.
    track_arrays: bool = "1";
    /// Which memory pools of client libraries to turn off: those where that changes nothing else,
    /// all known ones, or none.
    pools: Pools = "auto";
    /// Know the blocks of the program's malloc and new, so that the host's end of a copy is checked
    /// too, and a leak says whether it is lost.
    host_heap: bool = "0";
    /// Also report a free when the host has not waited for the buffer's last use, even if that
    /// work happens to have finished.
    require_wait: bool = "0";
    /// Fill new buffers with NaNs, so that reads of unwritten memory show in results.
    nan_fill: bool = "0";
    /// Make the Nth allocation, counted from 1, fail as out of memory.
    fail_alloc: Option<NonZeroU64> = "";
    /// How Level Zero calls are caught: by their symbols, or by the loader's tracing layer, which
    /// also reaches RTLD_DEEPBIND plugins.
    ze_route: ZeRoute = "symbols";

    ["Leaks"]
    /// Report buffers that are live when their context, their runtime or the process ends.
    detect_leaks: bool = "1";
    /// Which leaks to report: all, or only the lost, to which the program has no pointer left. lost
    /// turns host_heap on.
    leaks: Leaks = "all";
    /// Hold back the leaks of a test or other scope until exit, so that a cache which is freed in
    /// the end fails nothing.
    defer_leaks: bool = "0";
    /// Report the arrays of PyTorch and CuPy that a test or other scope leaves behind, and under
    /// pools=off those of Numba.
    array_leaks: bool = "0";

    ["Redzones and guard pages"]
    /// When redzones are read: at each free, also at each wait, or also after each launch.
    check_at: CheckAt = "free";
    /// The least number of guarded bytes on each side of a buffer.
    redzone: u64 as Bounded<{ 1 << 30 }> = "4096";
    /// Put a redzone before each buffer. Without it a buffer keeps the driver's base address, which
    /// processes that import it unchecked need.
    front_redzone: bool = "1";
    /// The most MiB that redzones may add on each GPU, with the driver's rounding, if not a sixteenth
    /// of its memory. Buffers beyond that get only the redzone that costs nothing.
    padding_mb: Option<u64> = "";
    /// MiB of freed memory to hold back from reuse, for each device. Under pools=off it grows with
    /// the work unless it is given.
    quarantine_mb: u64 as Bounded<{ 1 << 30 }> = "256";
    /// KiB to poison at the start of each freed buffer, so that a late write shows.
    poison_kb: u64 as Bounded<{ 1 << 20 }> = "64";
    /// End each device buffer at an unmapped page (back), or start it at one (front), so that a
    /// kernel that reads or writes there faults.
    guard_pages: GuardPages = "off";
    /// The alignment of buffers with guard pages, if not the one that the runtime promises. A
    /// smaller one makes shorter overruns fault.
    guard_align: Option<u64> as Alignment = "";
    /// The most MiB that guard pages may add on each device, if not a quarter of its memory.
    /// Buffers beyond that get redzones.
    guard_mb: Option<u64> = "";
    /// Trace a CUDA fault to its kernel, thread and source line, by a small core dump. The error may
    /// then reach the program one wait late.
    trace_faults: bool = "0";

    ["When to fail"]
    /// A file of rules, one kind:pattern a line, for findings to leave out.
    suppressions: Option<PathBuf> = "";
    /// Fail a run in which no device call was checked.
    require_device: bool = "0";
    /// Stop at the first finding.
    halt_on_error: bool = "0";
    /// Stop at the first finding by abort(), for debuggers and fuzzers.
    abort_on_error: bool = "0";
    /// The exit code of a run that had a finding.
    exitcode: u8 = "23";

    ["Reports"]
    /// A folder in which each process writes its findings as JSON Lines, as they occur.
    report_dir: Option<PathBuf> = "";
    /// Write text reports to PATH.PID instead of standard error.
    log_path: Option<PathBuf> = "";
    /// Record where the memory goes, and close with each device's peak and who held it.
    memory: bool = "0";
    /// The most frames to keep of each stack.
    stack_depth: usize as Bounded<256> = "64";
    /// Comma-separated patterns of your own wrappers, which a report's summary passes over.
    skip_frames: String = "";
    /// Print every frame and whole names, instead of folding the frames that are not yours.
    full_stacks: bool = "0";
    /// Print file names without everything up to and including this text.
    strip_path_prefix: String = "";
    /// When to colour reports.
    color: Color = "auto";
    /// From 1, also say what devsan itself is doing.
    verbosity: u8 = "0";
    /// List these options.
    help: bool = "0";
}

choices! {
    CheckAt { Free = "free", Sync = "sync", Launch = "launch" }
    GuardPages { Off = "off", Back = "back", Front = "front" }
    KernelChecks { Auto = "auto", On = "on", Off = "off" }
    Leaks { All = "all", Lost = "lost" }
    Pools { Auto = "auto", Off = "off", Keep = "keep" }
    ZeRoute { Symbols = "symbols", Tracer = "tracer" }
    Color { Auto = "auto", Always = "always", Never = "never" }
}

pub struct Declared {
    /// Of its group in `--help`.
    pub heading: &'static str,
    pub name: &'static str,
    pub default: &'static str,
    pub help: &'static str,
    /// Stands for the value in help text: `BOOL`, `N`, `PATH`, `TEXT`, or the choices.
    pub placeholder: &'static str,
    set: fn(&mut Options, &str) -> Result<(), String>,
    show: fn(&Options) -> String,
}

/// Says what is wrong and, where there is one, the nearest valid spelling.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

impl Options {
    /// The defaults, with `DEVSAN_OPTIONS` applied.
    pub fn from_environment() -> Result<Self, Error> {
        let mut options = Self::default();
        let text = std::env::var_os(VARIABLE).unwrap_or_default();
        let applied = match text.to_str() {
            Some(text) => options.apply(text),
            None => Err(Error("the text is not UTF-8".into())),
        };
        applied
            .map(|()| options)
            .map_err(|error| Error(format!("{VARIABLE}: {error}")))
    }

    /// Applies `key=value` pairs. Of two for one key, the later wins.
    pub fn apply(&mut self, text: &str) -> Result<(), Error> {
        syntax::pairs(text).try_for_each(|pair| match pair.map_err(Error)? {
            (key, Some(value)) => self.set(key, value),
            (key, None) => {
                let Declared {
                    name, placeholder, ..
                } = declared(key)?;
                Err(Error(format!(
                    "option '{name}' needs a value: {name}={placeholder}"
                )))
            }
        })
    }

    /// [Applies](Self::apply) `text`, but a key that `overriding` has keeps its value.
    pub fn apply_beneath(&mut self, text: &str, overriding: &str) -> Result<(), Error> {
        self.clone().apply(text)?;
        let is_overridden = |key: &str| {
            let mut others = syntax::pairs(overriding).flatten();
            others.any(|(other, _)| other.eq_ignore_ascii_case(key))
        };
        syntax::pairs(text)
            .flatten()
            .filter(|(key, _)| !is_overridden(key))
            .try_for_each(|(key, value)| self.set(key, value.unwrap_or_default()))
    }

    pub fn checks_kernels(&self) -> bool {
        self.kernel_checks != KernelChecks::Off
    }

    pub fn knows_host_heap(&self) -> bool {
        self.host_heap || self.leaks == Leaks::Lost
    }

    /// The options that name a file or a folder, with their absolute paths.
    pub fn paths(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        let all = [
            ("suppressions", &self.suppressions),
            ("report_dir", &self.report_dir),
            ("log_path", &self.log_path),
        ];
        all.into_iter()
            .filter_map(|(name, path)| Some((name, path.as_deref()?)))
    }

    pub fn set(&mut self, key: &str, value: &str) -> Result<(), Error> {
        let Declared { name, set, .. } = declared(key)?;
        set(self, value)
            .map_err(|why| Error(format!("bad value '{value}' for '{name}': {why}")))?;
        self.given.insert(name);
        for (name, value) in STRICT.into_iter().filter(|_| *name == "strict") {
            let Declared { set, default, .. } = declared(name)?;
            if !self.is_given(name) {
                set(self, if self.strict { value } else { default }).map_err(Error)?;
            }
        }
        Ok(())
    }

    pub fn is_given(&self, name: &str) -> bool {
        self.given.contains(name)
    }
}

fn declared(key: &str) -> Result<&'static Declared, Error> {
    DECLARED
        .iter()
        .find(|option| option.name.eq_ignore_ascii_case(key))
        .ok_or_else(|| {
            let nearest = nearest(key, DECLARED.iter().map(|option| option.name));
            Error(format!(
                "unknown option '{key}'; the nearest is '{nearest}'"
            ))
        })
}

/// Whether the value that `text` gives the option `name` in the end is a relative path.
pub fn is_relative(text: &str, name: &str) -> bool {
    let pairs = syntax::pairs(text).flatten();
    let last = pairs
        .filter(|(key, _)| key.eq_ignore_ascii_case(name))
        .last();
    last.and_then(|(_, value)| value)
        .is_some_and(|value| Path::new(value).is_relative())
}

/// The valid spelling that is most like `typed`.
pub fn nearest<'a>(typed: &str, valid: impl IntoIterator<Item = &'a str>) -> &'a str {
    let typed = typed.to_lowercase();
    let likeness = |word| strsim::jaro_winkler(&typed, word);
    valid
        .into_iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .unwrap_or_default()
}

/// What `help=1` prints.
pub fn help() -> String {
    let describe = |Declared {
                        name,
                        default,
                        help,
                        placeholder,
                        ..
                    }: &Declared| match *default {
        "" => format!("  {name}={placeholder}\n      {help}\n"),
        _ => format!("  {name}={placeholder} (default {default})\n      {help}\n"),
    };
    format!(
        "Options for {VARIABLE}:\n{}",
        DECLARED.iter().map(describe).collect::<String>()
    )
}

#[cfg(test)]
mod tests;
