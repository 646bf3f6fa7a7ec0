//! The options of this process: those of the environment, and what the program has made of them.

use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

pub use devsan_common::options::*;

use crate::sys::{Lock, die};

/// The options that the program set last, if it has set any.
static CHANGED: AtomicPtr<Options> = AtomicPtr::new(std::ptr::null_mut());

/// The options of this process. Bad ones end it.
#[inline]
pub fn get() -> &'static Options {
    static OPTIONS: OnceLock<Options> = OnceLock::new();
    // SAFETY: only references that last for ever are stored there.
    if let Some(changed) = unsafe { CHANGED.load(Acquire).as_ref() } {
        return changed;
    }
    OPTIONS.get_or_init(|| {
        Options::from_environment().unwrap_or_else(|error| {
            let _ = writeln!(std::io::stderr(), "devsan: {error}");
            die(USAGE_EXIT.into())
        })
    })
}

/// Makes the relative paths of the environment absolute, since a child may start in another folder.
pub fn anchor_paths() {
    let Ok(mut text) = std::env::var(VARIABLE) else {
        return;
    };
    let given = text.len();
    for (name, path) in get().paths() {
        if let Some(value) = path.to_str().and_then(quote)
            && is_relative(&text, name)
        {
            text += &format!(":{name}={value}");
        }
    }
    if text.len() > given {
        crate::sys::set_variable(VARIABLE, text);
    }
}

/// Replaces the options by what `change`, which runs under a lock, makes of them.
pub fn change<E>(change: impl FnOnce(&Options) -> Result<Options, E>) -> Result<(), E> {
    /// Other threads may still be reading any of these.
    static EVER_SET: Lock<Vec<&'static Options>> = Lock::new(Vec::new());
    let mut ever_set = EVER_SET.lock();
    let new = change(get())?;
    let known = ever_set.iter().copied().find(|&old| *old == new);
    let new = known.unwrap_or_else(|| *ever_set.push_mut(Box::leak(Box::new(new))));
    CHANGED.store(std::ptr::from_ref(new).cast_mut(), Release);
    Ok(())
}
