//! Hooks: what stands in for a runtime's function, by whichever route the program reaches it.
//!
//! | the client | the route |
//! |---|---|
//! | links the runtime | the exported symbol |
//! | uses `dlopen` and `dlsym` | a `dlsym` stub; `dlopen` is not wrapped, as that would lose the caller's `RUNPATH` |
//! | asks the runtime for a table or an address | the hook is put in the answer |
//! | is opened with `RTLD_DEEPBIND`, on Level Zero | the loader's tracing layer |
//! | loads devsan after it has started | the imports of the loaded modules are bound again |
//!
//! A hook turns thread cancellation off while it works, and moves to a spare stack if the thread's is
//! nearly full. The program's own waits happen before that, so a signal handler can jump out of them.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use super::caller::Program;
use super::{contained, exit, reentry};
use crate::checker::Call;
use crate::stack::Registers;
use crate::sys::library::{self, Address, Cached, Fallback, Symbol};
use crate::sys::{Callback, with_stack_for_a_hook};

pub struct Hook {
    /// The runtime's own function.
    pub symbol: Symbol,
    /// That, or the wrapper of a library that was preloaded after us.
    next: Cached,
    entry: fn() -> *mut c_void,
    /// Of its result, and then of each parameter.
    #[cfg(test)]
    pub sizes: &'static [usize],
}

/// How a hook is entered. [`hooks!`] explains both.
#[derive(Clone, Copy)]
pub struct HookFlags {
    pub nested: bool,
    pub kind: HookKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HookKind {
    Plain,
    Wait,
    Allocating,
    Freeing,
}

/// What a hooked function returns. News of a GPU's fault may come with any call after it.
pub trait Watched: Fallback + Copy {
    /// Reports the fault that this tells of, and gives the result for the program.
    #[inline]
    fn watched(self, _call: &Call) -> Self {
        self
    }
}

impl Watched for () {}
impl Watched for u32 {}
impl Watched for u64 {}
impl Watched for i64 {}
impl Watched for *mut c_void {}

/// Makes a call, given the address of the function.
pub type RealCall<'a, R> = Callback<'a, Address, R>;

/// The body of a hook, as a [`Callback`] is, but for any lifetime of its argument.
pub struct Body<'a, R>(Callback<'a, Serving<'static, R>, R>);

impl<'a, R> Body<'a, R> {
    #[inline(always)]
    pub fn of(closure: &'a impl Fn(&Serving<R>) -> R) -> Self {
        Self(Callback::to(closure))
    }

    #[inline(always)]
    fn call(&self, serving: &Serving<R>) -> R {
        // SAFETY: `of` has seen that the closure takes any lifetime.
        self.0.call(unsafe { &*std::ptr::from_ref(serving).cast() })
    }
}

/// What the body of a hook works with.
pub struct Serving<'a, R> {
    pub call: Call<'a>,
    target: Address,
    /// The result of a wait, which has been made already.
    waited: Option<R>,
    /// The result of the latest call that was passed on.
    passed: Cell<Option<R>>,
}

impl<R: Fallback + Copy> Serving<'_, R> {
    #[inline(never)]
    pub fn pass_on(&self, real_call: RealCall<R>) -> R {
        let result = reentry::in_runtime(|| real_call.call(&self.target));
        self.passed.set(Some(result));
        result
    }

    /// The result for the program after a panic in the body.
    #[cold]
    fn recover(&self, kind: HookKind, unchanged: RealCall<R>, body: Body<R>) -> R {
        let pass = || reentry::in_devsan(|| self.pass_on(unchanged));
        match (kind, self.waited.or(self.passed.get())) {
            // What was passed on asked for a padded block, whose address is of no use to the program.
            (HookKind::Allocating, _) => pass(),
            // The body may have an address to translate, and it now leaves most of its checks out.
            (HookKind::Plain | HookKind::Wait, None) => {
                contained(|| with_stack_for_a_hook(|| body.call(self)))
                    .or(self.passed.get())
                    .unwrap_or_else(pass)
            }
            // The runtime does not know the program's address, so the block stays allocated.
            (HookKind::Freeing, None) => R::DONE,
            (_, Some(result)) => result,
        }
    }

    /// This has one type for all hooks, so that what takes it is compiled once.
    #[inline(always)]
    pub fn pass<'a>(&'a self, unchanged: RealCall<'a, R>) -> impl Fn() -> R + Copy + 'a {
        move || self.waited.unwrap_or_else(|| self.pass_on(unchanged))
    }
}

impl Hook {
    pub const fn new(symbol: Symbol, entry: fn() -> *mut c_void, _sizes: &'static [usize]) -> Self {
        Self {
            symbol,
            next: Cached::new(),
            entry,
            #[cfg(test)]
            sizes: _sizes,
        }
    }

    /// What every hook does around its body. `entry` is of the function that the program called, and
    /// lies in its frame.
    #[inline(never)]
    pub fn serve<R: Watched>(
        &'static self,
        entry: &Registers,
        flags: HookFlags,
        unchanged: RealCall<R>,
        body: Body<R>,
    ) -> R {
        if !flags.nested && reentry::is_nested_at(std::ptr::from_ref(entry).addr()) {
            let own = self.symbol.address().or_else(|| self.next());
            return own.map_or(R::FALLBACK, |own| unchanged.call(&own));
        }
        exit::wait_while_closing();
        let Some(target) = self.next.known().or_else(|| contained(|| self.next())?) else {
            return R::FALLBACK;
        };
        let program = Program {
            entry: Some(entry),
            is_interrupting_a_wait: reentry::is_waiting(),
        };
        let call = Call::new(&self.symbol.name, &program, super::now());
        let waited =
            (flags.kind == HookKind::Wait).then(|| reentry::waiting(|| unchanged.call(&target)));
        let serving = Serving {
            call,
            target,
            waited,
            passed: Cell::new(None),
        };
        let checked =
            contained(|| with_stack_for_a_hook(|| body.call(&serving).watched(&serving.call)));
        checked.unwrap_or_else(|| serving.recover(flags.kind, unchanged, body))
    }

    pub fn name(&self) -> &'static CStr {
        self.symbol.c_name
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

    /// [Adopts](Self::adopt) a function that the runtime's export may be unable to reach. All calls go to
    /// `original` from now on.
    pub fn take_over(&self, original: *mut c_void) -> *mut c_void {
        if let Some(original) = NonNull::new(original).filter(|&original| original != self.entry())
        {
            self.next.set(original);
        }
        self.adopt(original)
    }

    /// Where a call from the program goes on to. A later preload may come back here by `dlsym`,
    /// which is why nested calls skip it.
    #[cold]
    fn next(&self) -> Option<Address> {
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
/// If a body panics, the program still gets the runtime's result. A hook that is `@Allocating` or
/// `@Freeing` says so, because it passes on other addresses and sizes than the program's.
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
        $($crate::process::hook::hooks! { @group $library, $flags, [$($name)+] [$($name)+] $rest })*
    };
    (@kind Wait) => { $crate::process::hook::HookKind::Wait };
    (@kind Allocating) => { $crate::process::hook::HookKind::Allocating };
    (@kind Freeing) => { $crate::process::hook::HookKind::Freeing };
    (@kind $($other:ident)?) => { $crate::process::hook::HookKind::Plain };
    // The names share one body, which is kept with the first.
    (@group $library:path, ($exported:tt $($nested:tt)?), [$first:ident $($others:ident)*] [$($name:ident)+] {
        [$($kind:ident)?] $arguments:tt -> $result:ty = |$call:pat_param, $pass:pat_param, $next:pat_param| $body:expr
    }) => {
        $($crate::process::hook::hooks! { @entry $library, $exported, $first, $name $arguments -> $result })+
        $crate::process::hook::hooks! { @body $first $arguments -> $result, |$call, $pass, $next| $body,
            $crate::process::hook::HookFlags {
                nested: false $(|| $nested)?,
                kind: $crate::process::hook::hooks!(@kind $($kind)?),
            }
        }
    };
    (@entry $library:path, $exported:tt, $first:ident, $name:ident ($($argument:ident: $type:ty),* $(,)?) -> $result:ty) => {
        #[allow(non_snake_case, unused_imports)]
        pub mod $name {
            use super::*;

            pub static HOOK: $crate::process::hook::Hook = $crate::process::hook::Hook::new(
                $crate::sys::library::Symbol::new(&$library, concat!(stringify!($name), "\0")),
                || super::$name as *mut std::ffi::c_void,
                &[size_of::<$result>(), $(size_of::<$type>()),*],
            );

            #[allow(dead_code)]
            pub struct Body;
        }

        #[cfg_attr($exported, unsafe(no_mangle))]
        // It is by its own frame that it tells where it was called from.
        #[inline(never)]
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            let entry = $crate::stack::Registers::here();
            $first::Body::run(&$name::HOOK, &entry, $($argument),*)
        }
    };
    (
        @body $first:ident ($($argument:ident: $type:ty),* $(,)?) -> $result:ty,
        |$call:pat_param, $pass:pat_param, $next:pat_param| $body:expr, $flags:expr
    ) => {
        impl $first::Body {
            #[inline(always)]
            #[allow(clippy::too_many_arguments)]
            fn run(hook: &'static $crate::process::hook::Hook, entry: &$crate::stack::Registers, $($argument: $type),*) -> $result {
                use $crate::process::hook::Serving;
                use $crate::sys::{Callback, library::Address};
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                let call_at = |address: &Address, $($argument: $type),*| {
                    // SAFETY: the type is the one in the runtime's header, and the arguments are the
                    // program's own or stand for them.
                    unsafe { std::mem::transmute::<Address, Function>(*address)($($argument),*) }
                };
                let unchanged = move |address: &Address| call_at(address, $($argument),*);
                let unchanged = Callback::to(&unchanged);
                let body = move |serving: &Serving<$result>| {
                    let $call = &serving.call;
                    let $pass = serving.pass(unchanged);
                    let $next = |$($argument: $type),*| {
                        serving.pass_on(Callback::to(&|address: &Address| call_at(address, $($argument),*)))
                    };
                    $body
                };
                hook.serve(entry, $flags, unchanged, $crate::process::hook::Body::of(&body))
            }
        }
    };
}
pub(crate) use hooks;
