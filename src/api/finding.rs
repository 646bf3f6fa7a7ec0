//! Findings, as the Rust API gives them.

use std::fmt;

use devsan_common::report::record;
use devsan_common::report::text::{Style, headline};

macro_rules! kinds {
    ($($(#[doc = $doc:literal])* $kind:ident $(= $number:literal)?,)*) => {
        /// What went wrong. It is displayed as reports and suppression files spell it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Kind {
            $($(#[doc = $doc])* $kind $(= $number)?,)*
            /// A kind that only a newer, preloaded checker knows.
            Other = 11,
        }

        impl Kind {
            fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => devsan_shadow::Kind::$kind.name(),)*
                    Self::Other => "other",
                }
            }

            fn named(name: &str) -> Self {
                let known = devsan_shadow::Kind::ALL.into_iter().find(|it| it.name() == name);
                match known {
                    $(Some(devsan_shadow::Kind::$kind) => Self::$kind,)*
                    None => Self::Other,
                }
            }
        }
    };
}

kinds! {
    /// A buffer was live when its scope, pool or context ended.
    Leak,
    /// A buffer was freed twice.
    DoubleFree,
    /// A free named no buffer's start, the wrong context, or a buffer of another family.
    BadFree,
    /// A copy or fill left its buffer.
    OutOfBoundsCopy,
    /// A freed buffer was named in a call, or used by a kernel.
    UseAfterFree,
    /// A buffer was used after its context or runtime ended.
    UseAfterShutdown,
    /// The source and destination of a copy share bytes.
    CopyOverlap,
    /// Something was written past the end of a buffer, an array or a variable.
    BufferOverflow,
    /// Something was written before the start of one.
    BufferUnderflow,
    /// A buffer was freed while work that uses it was unfinished.
    FreeInFlight,
    /// The GPU faulted.
    DeviceFault,
    /// A copy, fill or launch used a buffer of another context.
    WrongContext = 12,
    /// A copy, fill or kernel went through a null pointer.
    InvalidPointer = 13,
    /// A kernel read outside a buffer, an array or a variable.
    OutOfBoundsRead = 14,
    /// A kernel, or a copy to the host, read memory that nothing had written.
    UninitializedRead = 15,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// One bug. It is displayed as its whole report.
#[derive(Clone)]
pub struct Finding(record::Finding);

impl Finding {
    pub(super) fn new(record: record::Finding) -> Self {
        Self(record)
    }

    /// What went wrong.
    #[must_use]
    pub fn kind(&self) -> Kind {
        Kind::named(&self.0.kind)
    }

    /// The sentence that follows the report's first line.
    #[must_use]
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The address that the report is about, or 0.
    #[must_use]
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// For a leak, the bytes of all the buffers from its stack.
    #[must_use]
    pub fn leaked_bytes(&self) -> Option<u64> {
        self.0.leaked_bytes
    }

    /// The place that the report's `SUMMARY` names: the first frame that is no vendor's.
    #[must_use]
    pub fn site(&self) -> Option<Site<'_>> {
        self.0.site().map(|frame| Site {
            function: frame.function.as_deref(),
            file: frame.file.as_deref(),
            line: frame.line,
        })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            Style::PLAIN
                .finding(std::process::id(), &self.0, &[])
                .trim_end(),
        )
    }
}

impl fmt::Debug for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Finding").field(&headline(&self.0)).finish()
    }
}

/// A place in a program, as far as its symbols and debug information tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Site<'a> {
    /// The function's name, demangled.
    pub function: Option<&'a str>,
    /// The path of the source file.
    pub file: Option<&'a str>,
    /// Counted from 1.
    pub line: Option<u32>,
}
