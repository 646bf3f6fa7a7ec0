//! Hooks: what stands in for a runtime's function, by whichever route the program reaches it.

use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

use super::dlsym::{self, Address};
use super::library::{Cached, Symbol};
use super::{reentry, sanitizers};
use crate::report::sink;

/// What a function returns when it is absent from the runtime, or devsan failed inside it.
pub trait Fallback {
    const FALLBACK: Self;
}

macro_rules! fallbacks {
    ($($type:ty = $value:expr),*) => {$(
        impl Fallback for $type {
            const FALLBACK: Self = $value;
        }
    )*};
}
fallbacks!(() = (), u32 = 0, u64 = 0, i64 = 0, *mut c_void = std::ptr::null_mut());

pub struct Hook {
    /// The runtime's own function.
    pub symbol: Symbol,
    /// That, or the wrapper of a library that was preloaded after us.
    next: Cached,
    entry: fn() -> *mut c_void,
}

impl Hook {
    pub const fn new(symbol: Symbol, entry: fn() -> *mut c_void) -> Self {
        Self {
            symbol,
            next: Cached::new(),
            entry,
        }
    }

    pub fn name(&self) -> &'static CStr {
        self.symbol.name
    }

    /// The address of the stand-in.
    pub fn entry(&self) -> Address {
        NonNull::new((self.entry)()).expect("a function has an address")
    }

    /// For a function that a runtime hands out in a table or by name: returns what to hand out in
    /// its place. Calls that are nested in a hook go to `original` from now on, and so do all calls
    /// if the runtime does not export the name.
    pub fn adopt(&self, original: *mut c_void) -> *mut c_void {
        let Some(original) = NonNull::new(original) else {
            return original;
        };
        if original != self.entry() {
            self.symbol.address.set(original);
        }
        self.entry().as_ptr()
    }

    /// Where a call from the program goes on to. A later preload may come back here by `dlsym`,
    /// which is why nested calls skip it.
    #[inline]
    pub fn next(&self) -> Option<Address> {
        self.next.get(|| {
            // This also pins the runtime.
            let own = self.symbol.address();
            let next = dlsym::find(libc::RTLD_NEXT, self.name());
            if next.is_some() && next != self.symbol.exported() {
                next
            } else {
                own
            }
        })
    }
}

/// Runs devsan's own code on behalf of the program: started, inside the re-entry guard, and with
/// no panic getting out.
#[inline(always)]
pub fn guarded<T>(body: impl FnOnce() -> T) -> Option<T> {
    super::start();
    sanitizers::unobserved(|| {
        reentry::inside(|| {
            catch_unwind(AssertUnwindSafe(body))
                .map_err(|_| apologize())
                .ok()
        })
    })
}

#[cold]
fn apologize() {
    let _ =
        catch_unwind(|| sink::warn("a call failed by a bug in devsan itself; please report it"));
}

/// Declares a list of hooks.
///
/// ```text
/// hooks! { pub static HOOKS in LOADER, exported = true;
///     fn zeMemFree(context: Handle, address: u64) -> Status =
///         |call, pass, next| free(call, context, address, |base| next(context, base));
///     fn cuMemcpy | cuMemcpy_ptds(to: u64, from: u64, size: u64) -> Status = |call, pass, _| ...;
/// }
/// ```
///
/// The body sees the arguments, the [`Call`](super::Call), a closure that passes the call on as
/// it is, and one that passes it on with other arguments. It runs once for each call of the
/// program: a hook that is reached from beneath another goes straight to the runtime, so devsan's
/// own code calls a hooked function by its plain name.
///
/// Hooks that are not `exported` are only reached by `dlsym` and [`Hook::adopt`]. Those of
/// a list with `nested = true` also run beneath other hooks, as one that counts references must.
macro_rules! hooks {
    (
        $visibility:vis static $list:ident in $library:path, exported = $exported:tt
        $(, nested = $nested:tt)?;
        $(
            $(#[doc = $doc:literal])*
            fn $($name:ident)|+ ($($argument:tt)*) -> $result:ty =
                |$call:pat_param, $pass:pat_param, $next:pat_param| $body:expr;
        )*
    ) => {
        $crate::process::hook::hooks! { @list $visibility $list $library, ($exported $($nested)?);
            $([$($name)+] { ($($argument)*) -> $result = |$call, $pass, $next| $body })*
        }
    };
    (@list $visibility:vis $list:ident $library:path, $flags:tt; $([$($name:ident)+] $rest:tt)*) => {
        $visibility static $list: &[&$crate::process::hook::Hook] = &[$($(&$name::HOOK,)+)*];
        $($($crate::process::hook::hooks! { @one $library, $flags, $name $rest })+)*
    };
    (@one $library:path, ($exported:tt $($nested:tt)?), $name:ident {
        ($($argument:ident: $type:ty),* $(,)?) -> $result:ty =
            |$call:pat_param, $pass:pat_param, $next:pat_param| $body:expr
    }) => {
        #[allow(non_snake_case)]
        pub mod $name {
            use super::*;

            pub static HOOK: $crate::process::hook::Hook = $crate::process::hook::Hook::new(
                $crate::process::library::Symbol::new(&$library, concat!(stringify!($name), "\0")),
                || super::$name as *mut std::ffi::c_void,
            );
        }

        #[cfg_attr($exported, unsafe(no_mangle))]
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            use $crate::process::{Call, dlsym::Address, hook, reentry};
            type Function = unsafe extern "C" fn($($type),*) -> $result;
            let fallback = <$result as hook::Fallback>::FALLBACK;
            let call_at = |address, $($argument: $type),*| {
                // SAFETY: the type is the one in the runtime's header, and the arguments are the
                // program's own or stand for them.
                unsafe { std::mem::transmute::<Address, Function>(address)($($argument),*) }
            };
            if reentry::is_inside() $(&& !$nested)? {
                let own = $name::HOOK.symbol.address().or_else(|| $name::HOOK.next());
                return own.map_or(fallback, |own| call_at(own, $($argument),*));
            }
            let checked = hook::guarded(|| {
                let Some(target) = $name::HOOK.next() else { return fallback };
                let $call = &Call::new(stringify!($name));
                let $pass = || call_at(target, $($argument),*);
                let $next = |$($argument: $type),*| call_at(target, $($argument),*);
                $body
            });
            checked.unwrap_or(fallback)
        }
    };
}
pub(crate) use hooks;
