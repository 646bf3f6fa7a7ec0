//! What keeps the dynamic loader from preloading a library into a program.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, ptr};

use object::elf::{DT_NEEDED, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{FileKind, LittleEndian, ReadCache};

/// Why `program` cannot be checked, with the cure; `None` if it can.
pub(super) fn obstacle(program: &OsStr) -> io::Result<Option<String>> {
    obstacle_by(program, |_, _| Ok(None))
}

/// The same, after the program's own loader has tried to load `library` into it.
pub(super) fn proven_obstacle(program: &OsStr, library: &Path) -> io::Result<Option<String>> {
    obstacle_by(program, |loader, program| refusal(loader, program, library))
}

/// `ask` is given the loader and the executable, if nothing else is in the way.
fn obstacle_by(
    program: &OsStr,
    ask: impl Fn(&Path, &Path) -> io::Result<Option<String>>,
) -> io::Result<Option<String>> {
    let mut path = find(program);
    // The kernel follows four scripts at most.
    for _ in 0..5 {
        let file = open(&path).map_err(super::cannot("read", &path))?;
        let mut head = Vec::new();
        (&file).take(256).read_to_end(&mut head)?;
        if let Some(interpreter) = interpreter_of_script(&head) {
            path = interpreter;
            continue;
        }
        let reason = match privilege(&file, &path)? {
            Some(privilege) => Some(format!(
                "{privilege}, so the loader ignores LD_PRELOAD; check a plain copy of it, or link it with \
                 `devsan config --libs`"
            )),
            None => match loader_of(&file)? {
                Loader::At(loader) => ask(&loader, &path)?,
                Loader::Unfit(why) => Some(why.into()),
                Loader::Unknown => None,
            },
        };
        return Ok(reason.map(|reason| format!("{} {reason}", path.display())));
    }
    Ok(None)
}

/// The APIs that devsan does not check, among the libraries that `program` itself links.
pub(super) fn unchecked_apis(program: &OsStr) -> Vec<&'static str> {
    let linked = || {
        let image = &ReadCache::new(open(&find(program)).ok()?);
        let header = FileHeader64::<LittleEndian>::parse(image).ok()?;
        let sections = header.sections(LittleEndian, image).ok()?;
        let table = sections.dynamic_table(LittleEndian, image).ok()?;
        let needed = table.iter().filter(|entry| entry.tag == DT_NEEDED);
        let names = needed.filter_map(|entry| table.string(entry).ok());
        Some(names.filter_map(devsan_common::unchecked::api_of).collect())
    };
    linked().unwrap_or_default()
}

fn open(path: &Path) -> io::Result<File> {
    // Opening a pipe would block.
    if path.metadata()?.is_file() {
        File::open(path)
    } else {
        Err(io::Error::other("not a regular file"))
    }
}

/// As `execvp` would.
fn find(program: &OsStr) -> PathBuf {
    let folders = env::var_os("PATH").filter(|_| !program.as_bytes().contains(&b'/'));
    let mut candidates = folders
        .iter()
        .flat_map(env::split_paths)
        .map(|folder| folder.join(program));
    candidates
        .find(|path| {
            path.metadata()
                .is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
        })
        .unwrap_or_else(|| program.into())
}

fn interpreter_of_script(head: &[u8]) -> Option<PathBuf> {
    let word = head
        .strip_prefix(b"#!")?
        .trim_ascii_start()
        .split(u8::is_ascii_whitespace)
        .next()?;
    Some(OsStr::from_bytes(word).into())
}

/// What would raise this user's rights.
fn privilege(file: &File, path: &Path) -> io::Result<Option<&'static str>> {
    let (status, path) = (file.metadata()?, CString::new(path.as_os_str().as_bytes())?);
    // SAFETY: both strings end in NUL, and with a size of zero nothing is written.
    let (user, group, capabilities) = unsafe {
        let size = libc::getxattr(
            path.as_ptr(),
            c"security.capability".as_ptr(),
            ptr::null_mut(),
            0,
        );
        (libc::getuid(), libc::getgid(), size > 0)
    };
    Ok(
        if status.mode() & libc::S_ISUID != 0 && status.uid() != user {
            Some("is setuid")
        } else if status.mode() & libc::S_ISGID != 0 && status.gid() != group {
            Some("is setgid")
        } else {
            (capabilities && user != 0).then_some("has file capabilities")
        },
    )
}

enum Loader {
    At(PathBuf),
    Unfit(&'static str),
    /// The file is no executable of a kind that devsan knows.
    Unknown,
}

fn loader_of(file: &File) -> io::Result<Loader> {
    let image = &ReadCache::new(file);
    Ok(match FileKind::parse(image) {
        Ok(FileKind::Elf32) => {
            Loader::Unfit("is a 32-bit program, and libdevsan.so is a 64-bit library; rebuild it")
        }
        Ok(FileKind::Elf64) => {
            let segments = FileHeader64::<LittleEndian>::parse(image)
                .and_then(|header| header.program_headers(LittleEndian, image))
                .map_err(io::Error::other)?;
            match segments
                .iter()
                .find_map(|it| it.interpreter(LittleEndian, image).ok()?)
            {
                Some(path) => Loader::At(OsStr::from_bytes(path).into()),
                None => Loader::Unfit(
                    "is statically linked, so no loader reads LD_PRELOAD; link it dynamically",
                ),
            }
        }
        _ => Loader::Unknown,
    })
}

/// Has `loader` load the program with `library` and bind every symbol, as `ldd -r` does. Neither's code runs.
fn refusal(loader: &Path, program: &Path, library: &Path) -> io::Result<Option<String>> {
    let (program, name) = (std::path::absolute(program)?, library.to_string_lossy());
    // Any other loader would ignore the variables below, and run the program.
    let verified = Command::new(loader).arg("--verify").arg(&program).output();
    if !verified.is_ok_and(|output| output.status.success()) {
        return Ok(Some(format!(
            "needs the loader {}, which is missing or is not glibc's",
            loader.display()
        )));
    }
    let output = Command::new(loader)
        .arg(&program)
        .envs(["LD_TRACE_LOADED_OBJECTS", "LD_BIND_NOW", "LD_WARN"].map(|name| (name, "1")))
        .env("LD_PRELOAD", library)
        .output()?;
    let said = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
    // A library that has been loaded is listed with its address. Any other line about it is a complaint.
    let (listed, complaints): (Vec<_>, Vec<_>) = said
        .lines()
        .filter(|line| line.contains(&*name))
        .partition(|line| line.trim_start().starts_with(&format!("{name} (0x")));
    let complaint = complaints.first().copied();
    let complaint = complaint.or(listed
        .is_empty()
        .then(|| said.lines().next().unwrap_or("it says nothing")));
    Ok(complaint.map(|it| {
        let need = if it.contains("GLIBC_") {
            ", which needs glibc 2.28 or later"
        } else {
            ""
        };
        format!("cannot load libdevsan.so{need}: {}", it.trim())
    }))
}
