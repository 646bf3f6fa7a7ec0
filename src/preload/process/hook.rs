//! Hooks: what stands in for a runtime's function, by whichever route the program reaches it.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use crate::sys::library::{self, Address, Cached, Symbol};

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
            let next = library::next(self.name());
            if next.is_some() && next != self.symbol.exported() {
                next
            } else {
                own
            }
        })
    }
}

/// Declares a list of hooks.
///
/// ```text
/// hooks! { pub static HOOKS in LOADER, exported = true;
///     fn zeMemFree(context: Handle, address: u64) -> Status =
///         |call, pass, next| free(call, context, address, |base| next(context, base));
///     @Wait fn zeEventHostSynchronize(event: Handle, timeout: u64) -> Status = |call, pass, _| ...;
///     fn cuMemcpy | cuMemcpy_ptds(to: u64, from: u64, size: u64) -> Status = |call, pass, _| ...;
/// }
/// ```
///
/// The body sees the arguments, the [`Call`](crate::checker::Call), a closure that passes the call
/// on as it is, and one that passes it on with other arguments. It runs once for each call of the
/// program: a hook that is reached from beneath another goes straight to the runtime, so devsan's
/// own code calls a hooked function by its plain name.
///
/// A `@Wait` is made before its body runs, where `pass` gives its result. Nothing of devsan's is in
/// the way meanwhile, so the thread can be cancelled in it.
///
/// Hooks that are not `exported` are only reached by `dlsym` and [`Hook::adopt`]. Those of
/// a list with `nested = true` also run beneath other hooks, as one that counts references must.
macro_rules! hooks {
    (
        $visibility:vis static $list:ident in $library:path, exported = $exported:tt
        $(, nested = $nested:tt)?;
        $(
            $(#[doc = $doc:literal])*
            $(@$kind:ident)? fn $($name:ident)|+ ($($argument:tt)*) -> $result:ty =
                |$call:pat_param, $pass:pat_param, $next:pat_param| $body:expr;
        )*
    ) => {
        $crate::process::hook::hooks! { @list $visibility $list $library, ($exported $($nested)?);
            $([$($name)+] { [$($kind)?] ($($argument)*) -> $result = |$call, $pass, $next| $body })*
        }
    };
    (@list $visibility:vis $list:ident $library:path, $flags:tt; $([$($name:ident)+] $rest:tt)*) => {
        $visibility static $list: &[&$crate::process::hook::Hook] = &[$($(&$name::HOOK,)+)*];
        $($($crate::process::hook::hooks! { @one $library, $flags, $name $rest })+)*
    };
    (@waits Wait) => { true };
    (@waits $($other:ident)?) => { false };
    (@one $library:path, ($exported:tt $($nested:tt)?), $name:ident {
        [$($kind:ident)?] ($($argument:ident: $type:ty),* $(,)?) -> $result:ty =
            |$call:pat_param, $pass:pat_param, $next:pat_param| $body:expr
    }) => {
        #[allow(non_snake_case)]
        pub mod $name {
            use super::*;

            pub static HOOK: $crate::process::hook::Hook = $crate::process::hook::Hook::new(
                $crate::sys::library::Symbol::new(&$library, concat!(stringify!($name), "\0")),
                || super::$name as *mut std::ffi::c_void,
            );
        }

        #[cfg_attr($exported, unsafe(no_mangle))]
        // It is by its own frame that it tells where it was called from.
        #[inline(never)]
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            use $crate::process::{self, reentry};
            use $crate::sys::library::{Address, Fallback};
            type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
            let fallback = <$result as Fallback>::FALLBACK;
            let call_at = |address, $($argument: $type),*| {
                // SAFETY: the type is the one in the runtime's header, and the arguments are the
                // program's own or stand for them.
                unsafe { std::mem::transmute::<Address, Function>(address)($($argument),*) }
            };
            if $(!$nested &&)? reentry::is_nested() {
                let own = $name::HOOK.symbol.address().or_else(|| $name::HOOK.next());
                return own.map_or(fallback, |own| call_at(own, $($argument),*));
            }
            process::exit::wait_while_closing();
            let call = process::call(stringify!($name));
            let mut waited = None;
            if $crate::process::hook::hooks!(@waits $($kind)?) {
                let Some(Some(target)) = process::guarded(|| $name::HOOK.next()) else { return fallback };
                waited = Some(reentry::waiting(|| call_at(target, $($argument),*)));
            }
            let checked = process::guarded(|| $crate::sys::with_room_for_a_hook(|| {
                let Some(target) = $name::HOOK.next() else { return fallback };
                let next = |$($argument: $type),*| reentry::in_runtime(|| call_at(target, $($argument),*));
                let $call = &call;
                let $pass = || waited.unwrap_or_else(|| next($($argument),*));
                let $next = next;
                $body
            }));
            checked.or(waited).unwrap_or(fallback)
        }
    };
}
pub(crate) use hooks;
