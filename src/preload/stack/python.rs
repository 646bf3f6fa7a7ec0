//! The Python lines that led to a call.
//!
//! Extensions and `ctypes` drop the GIL before they call a GPU, and taking it back inside a hook
//! could deadlock. But a thread's own frames stand still while it is in native code, and they keep
//! their code objects alive. So they are read directly, by CPython's layout for each version.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::Shortfall;
use super::module::Module;
use super::table::{Table, mix};
use crate::sys::weak;

// Absent unless the executable is a Python interpreter, or is linked to one.
weak!(THREAD_STATE = "PyGILState_GetThisThreadState": unsafe extern "C" fn() -> usize);
weak!(HOLDS_GIL = "PyGILState_Check": unsafe extern "C" fn() -> c_int);
weak!(IS_INITIALIZED = "Py_IsInitialized": unsafe extern "C" fn() -> c_int);
weak!(VERSION = "Py_GetVersion": unsafe extern "C" fn() -> *const c_char);
weak!(LINE_AT = "PyCode_Addr2Line": unsafe extern "C" fn(usize, c_int) -> c_int);
weak!(CODE_TYPE = "PyCode_Type": std::num::NonZeroUsize);
weak!(FREE_THREADED = "_Py_DecRefShared": std::num::NonZeroUsize);

/// Byte offsets into CPython's structures.
struct Layout {
    version: &'static str,
    /// The pointers to follow from the thread state to the innermost frame.
    top_frame: &'static [usize],
    frame_previous: usize,
    frame_code: usize,
    frame_position: Position,
    /// The function's name is the next field.
    code_file: usize,
    /// A number that no other code object has had, in the versions that keep one.
    code_version: Option<usize>,
    /// Where the characters of an ASCII string start, and of any other.
    text: (usize, usize),
}

/// How a frame says which instruction it is at.
enum Position {
    /// An `int` at this offset, in units of so many bytes.
    Index(usize, c_int),
    /// A pointer at this offset, into instructions at that offset of the code object.
    Pointer(usize, usize),
}

#[rustfmt::skip]
static LAYOUTS: [Layout; 6] = {
    use Position::{Index, Pointer};
    [
        Layout { version: "3.9.",  top_frame: &[24],    frame_previous: 24, frame_code: 32, frame_position: Index(104, 1),    code_file: 104, code_version: None,     text: (48, 72) },
        Layout { version: "3.10.", top_frame: &[24],    frame_previous: 24, frame_code: 32, frame_position: Index(96, 2),     code_file: 104, code_version: None,     text: (48, 72) },
        Layout { version: "3.11.", top_frame: &[56, 8], frame_previous: 48, frame_code: 32, frame_position: Pointer(56, 184), code_file: 112, code_version: None,     text: (48, 72) },
        Layout { version: "3.12.", top_frame: &[56, 0], frame_previous: 8,  frame_code: 0,  frame_position: Pointer(56, 192), code_file: 112, code_version: Some(92), text: (40, 56) },
        Layout { version: "3.13.", top_frame: &[72],    frame_previous: 8,  frame_code: 0,  frame_position: Pointer(56, 200), code_file: 112, code_version: Some(92), text: (40, 56) },
        Layout { version: "3.14.", top_frame: &[72],    frame_previous: 8,  frame_code: 0,  frame_position: Pointer(56, 208), code_file: 112, code_version: Some(92), text: (40, 56) },
    ]
};

const OBJECT_TYPE: usize = 8;
const TEXT_LENGTH: usize = 16;
const TEXT_HASH: usize = 24;
const TEXT_STATE: usize = 32;

#[derive(Debug)]
pub(crate) struct Line {
    pub function: String,
    pub file: String,
    pub number: u32,
    runner: Option<Runner>,
}

/// Beneath a test lie thirty frames of pytest. They say nothing, and differ under xdist.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Runner {
    /// Dropped from the outer end of a stack only, as a test may be called back through it.
    Pytest,
    /// Calls pytest's hooks, so the test is above it.
    Pluggy,
}

impl Runner {
    fn of(file: &str) -> Option<Self> {
        if file.contains("/_pytest/") || file.ends_with("/pytest_devsan.py") {
            return Some(Self::Pytest);
        }
        file.contains("/pluggy/").then_some(Self::Pluggy)
    }
}

/// An instruction whose line has been looked up. The names are there because a code object's
/// address is reused once it is freed.
struct Instruction {
    place: Place,
    names: [Box<[u8]>; 2],
    line: Option<&'static Line>,
}

static INSTRUCTIONS: Table<Instruction, { 1 << 16 }> = Table::new();
static LINES: Table<Line, { 1 << 16 }> = Table::new();

#[inline]
pub(super) fn is_present() -> bool {
    THREAD_STATE.is_some()
}

pub(super) fn is_free_threaded() -> bool {
    FREE_THREADED.is_some()
}

/// The calling thread's Python frames.
#[derive(Clone, Copy)]
pub(super) struct Frames {
    layout: &'static Layout,
    innermost: usize,
}

/// The code object that a frame is running, and the offset of its instruction.
type Place = (usize, c_int);

impl Frames {
    /// `None` if Python did not make the call.
    ///
    /// An interpreter that shuts down frees the frames of its daemon threads under their feet. So
    /// a thread without the GIL is looked at only if the caller knows that it `cannot_be_ending`.
    #[inline]
    pub fn of_this_thread(cannot_be_ending: impl FnOnce() -> bool) -> Option<Self> {
        // SAFETY: none of these functions needs the GIL. The layout is this version's, and what it
        // leads to is alive and constant, for the reasons given above.
        unsafe {
            if IS_INITIALIZED?() == 0 || !(cannot_be_ending() || HOLDS_GIL?() == 1) {
                return None;
            }
            let layout = layout()?;
            let follow =
                |object: usize, offset: &usize| (object != 0).then(|| field(object, *offset));
            let innermost = layout.top_frame.iter().try_fold(THREAD_STATE?(), follow)?;
            (innermost != 0).then_some(Self { layout, innermost })
        }
    }

    /// Innermost first, without the interpreter's own trampolines and frames that have not started.
    #[inline]
    fn places(self) -> impl Iterator<Item = Place> {
        // SAFETY: the frames are the calling thread's, and each names the one before it.
        let previous = move |frame| unsafe { field(frame, self.layout.frame_previous) };
        let previous = move |&frame: &usize| Some(previous(frame)).filter(|&frame| frame != 0);
        // SAFETY: each is a frame of the calling thread.
        let place = move |frame| unsafe { self.layout.place(frame) };
        std::iter::successors(Some(self.innermost), previous).filter_map(place)
    }

    /// A hash that stands for [`lines`](Self::lines), and takes far fewer loads.
    #[inline]
    pub fn key(self, depth: usize) -> u64 {
        // Each line may come with a frame that has none.
        self.places()
            .take(2 * depth)
            .fold(0, |key, (code, offset)| {
                // SAFETY: the frame holds its code object.
                let identity = unsafe { self.layout.identity(code) };
                mix(
                    key,
                    code ^ (offset as usize).rotate_right(16) ^ identity.rotate_left(24),
                )
            })
    }

    /// Innermost first.
    pub fn lines(self, depth: usize) -> Vec<&'static Line> {
        // SAFETY: each frame holds its code object.
        let lines = self
            .places()
            .filter_map(|place| unsafe { self.layout.line(place) });
        let mut lines: Vec<_> = lines
            .take_while(|line| line.runner != Some(Runner::Pluggy))
            .take(depth)
            .collect();
        while lines.pop_if(|line| line.runner.is_some()).is_some() {}
        lines
    }
}

/// Whether the calling thread holds the lock of a running interpreter.
pub(crate) fn is_running_python() -> bool {
    // SAFETY: neither function needs the lock.
    IS_INITIALIZED
        .zip(HOLDS_GIL)
        .is_some_and(|(is_up, holds)| unsafe { is_up() != 0 && holds() == 1 })
}

pub(super) fn is_interpreter(module: &Module) -> bool {
    LINE_AT.is_some_and(|function| module.contains(function as usize))
}

/// Whether a module only forwards Python's calls to native functions.
pub(super) fn is_ffi(module: &Module) -> bool {
    let forwarders = ["libffi", "_ctypes.", "_cffi_backend."];
    forwarders
        .iter()
        .any(|name| module.file_name().starts_with(name))
}

fn layout() -> Option<&'static Layout> {
    /// One more than an index into `LAYOUTS`, which may be past the end.
    static FOUND: AtomicUsize = AtomicUsize::new(0);
    if FOUND.load(Relaxed) == 0 {
        // SAFETY: returns a static string, and needs no GIL.
        let version = unsafe { CStr::from_ptr(VERSION?()) }.to_bytes();
        let fits = |layout: &Layout| {
            FREE_THREADED.is_none() && version.starts_with(layout.version.as_bytes())
        };
        FOUND.store(
            LAYOUTS.iter().position(fits).unwrap_or(LAYOUTS.len()) + 1,
            Relaxed,
        );
    }
    let layout = LAYOUTS.get(FOUND.load(Relaxed) - 1);
    if layout.is_none() {
        Shortfall::UnknownPython.note();
    }
    layout
}

/// # Safety
/// `object` must have a `T` at `offset`.
unsafe fn field<T>(object: usize, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { ((object + offset) as *const T).read() }
}

impl Layout {
    /// # Safety
    /// `frame` must be a frame of the calling thread.
    #[inline]
    unsafe fn place(&self, frame: usize) -> Option<Place> {
        // SAFETY: the frame holds its code object.
        unsafe {
            // From 3.14, the low bits are tags.
            let code = field::<usize>(frame, self.frame_code) & !3;
            if code == 0 || field::<usize>(code, OBJECT_TYPE) != CODE_TYPE?.get() {
                return None;
            }
            let offset = match self.frame_position {
                Position::Index(at, unit) => field::<c_int>(frame, at) * unit,
                Position::Pointer(at, start) => field::<usize>(frame, at)
                    .checked_sub(code + start)?
                    .try_into()
                    .ok()?,
            };
            Some((code, offset))
        }
    }

    /// Tells a code object from an earlier one at its address.
    ///
    /// # Safety
    /// `code` must be a live code object.
    #[inline]
    unsafe fn identity(&self, code: usize) -> usize {
        // SAFETY: a code object's version and names never change.
        unsafe {
            if let Some(at) = self.code_version {
                return field::<u32>(code, at) as usize;
            }
            let file = self
                .text(field(code, self.code_file))
                .map_or(&[][..], |file| file.bytes);
            let short = || {
                file.iter()
                    .fold(0, |sum, &byte| sum << 8 | usize::from(byte))
            };
            let end = file
                .last_chunk()
                .map_or_else(short, |&end| usize::from_ne_bytes(end))
                ^ file.len();
            // A function's name is interned, and so has its hash.
            end ^ field::<usize>(field(code, self.code_file + 8), TEXT_HASH)
        }
    }

    /// # Safety
    /// `place` must be in a live code object.
    unsafe fn line(&self, place: Place) -> Option<&'static Line> {
        // SAFETY: a code object's names and line table never change.
        unsafe {
            let name = |at| self.text(field(place.0, at));
            Instruction::line(place, name(self.code_file)?, name(self.code_file + 8)?)
        }
    }

    /// # Safety
    /// `string` must be a `str` object that outlives the result.
    unsafe fn text<'a>(&self, string: usize) -> Option<Text<'a>> {
        // SAFETY: a compact string's characters follow its header.
        unsafe {
            let state: u8 = field(string, TEXT_STATE);
            let (width, compact, ascii) = (
                usize::from(state >> 2 & 7),
                state & 32 != 0,
                state & 64 != 0,
            );
            let start = string + if ascii { self.text.0 } else { self.text.1 };
            let size = field::<usize>(string, TEXT_LENGTH) * width;
            compact.then(|| Text {
                bytes: std::slice::from_raw_parts(start as *const u8, size),
                width,
            })
        }
    }
}

impl Instruction {
    /// # Safety
    /// `place` must be a live code object with these names, and an offset in it.
    #[inline(never)]
    unsafe fn line(place: Place, file: Text, function: Text) -> Option<&'static Line> {
        if matches!(file.bytes, b"<shim>" | b"__init__") {
            return None;
        }
        let (names, line_at) = ([file.bytes, function.bytes], LINE_AT?);
        let matches = |known: &Self| {
            known.place == place && known.names.each_ref().map(|name| &**name) == names
        };
        let make = || Self {
            place,
            names: names.map(Box::from),
            // SAFETY: the caller's promise.
            line: Line::intern(function.decode(), file.decode(), unsafe {
                line_at(place.0, place.1)
            }),
        };
        let hash = mix(mix(0, place.0), place.1 as usize);
        INSTRUCTIONS.intern(hash, matches, make)?.value.line
    }
}

/// Code points of `width` bytes each.
struct Text<'a> {
    bytes: &'a [u8],
    width: usize,
}

impl Text<'_> {
    fn decode(&self) -> String {
        let point = |bytes: &[u8]| {
            bytes
                .iter()
                .rev()
                .fold(0, |sum, &byte| sum << 8 | u32::from(byte))
        };
        let character = |bytes| char::from_u32(point(bytes)).unwrap_or(char::REPLACEMENT_CHARACTER);
        self.bytes.chunks(self.width).map(character).collect()
    }
}

impl Line {
    /// One value for each line, however many instructions it has, so that its stacks are equal.
    fn intern(function: String, file: String, number: c_int) -> Option<&'static Self> {
        let number = number.try_into().ok()?;
        let hash = file
            .bytes()
            .fold(mix(0, number as usize), |hash, byte| mix(hash, byte.into()));
        let matches =
            |line: &Self| (line.number, &line.file, &line.function) == (number, &file, &function);
        let make = || Self {
            function: function.clone(),
            file: file.clone(),
            runner: Runner::of(&file),
            number,
        };
        Some(&LINES.intern(hash, matches, make)?.value)
    }
}
