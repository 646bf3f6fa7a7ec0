//! Declaring a hook once for all routes: as a function that stands in for the runtime's, and as
//! a body that the tracing layer's callbacks can run.

use std::ffi::c_void;

use super::abi::Status;
use super::append::Append;
use super::tracer::{Callback, Phase};
use crate::checker::Call;
use crate::process::hook::Hook;

pub struct Calls {
    pub hooks: &'static [&'static Hook],
    pub traced: &'static [&'static Traced],
}

/// The arguments of a traced call: a pointer to each, in order.
pub type Arguments = *const *mut c_void;

/// Gives the result to pretend that the real call had, or `None` to have it made now.
pub type Pretend<'a> = &'a dyn Fn() -> Option<Status>;

pub struct Traced {
    pub name: &'static str,
    /// The name and size of each.
    pub arguments: &'static [(&'static str, usize)],
    pub phase: Phase,
    /// Runs the hook's body. A pretended call with other arguments stores those in `Arguments`,
    /// which must be this call's.
    pub run: unsafe fn(&Call, Arguments, Pretend) -> Reply,
    pub prologue: Callback,
    pub epilogue: Callback,
}

/// What the body of a hook gives.
pub enum Reply {
    Done(Status),
    /// A command that has been checked, and has yet to be appended.
    Append(Append),
}

impl From<Status> for Reply {
    #[inline]
    fn from(status: Status) -> Self {
        Self::Done(status)
    }
}

impl From<Append> for Reply {
    #[inline]
    fn from(append: Append) -> Self {
        Self::Append(append)
    }
}

impl Reply {
    #[inline(always)]
    pub fn complete(self, call: &Call, real: impl FnOnce() -> Status) -> Status {
        match self {
            Self::Done(status) => status,
            Self::Append(append) => append.complete(call, real),
        }
    }
}

/// Like [`hooks!`](crate::process::hook::hooks), for functions that return a [`Status`]. Each
/// starts with the [`Phase`] at which the tracer runs it.
macro_rules! calls {
    (
        $visibility:vis static $list:ident, exported = $exported:tt;
        $(
            $(#[doc = $doc:literal])*
            $phase:ident fn $($name:ident)|+ ($($argument:tt)*) =
                |$call:pat_param, $pass:pat_param, $next:pat_param| $body:expr;
        )*
    ) => {
        $visibility static $list: $crate::runtime::ze::calls::Calls = $crate::runtime::ze::calls::Calls {
            hooks: &[$($(&$name::HOOK,)+)*],
            traced: &[$($(&$name::TRACED,)+)*],
        };
        $($crate::runtime::ze::calls::calls! { @each [$($name)+] {
            $exported $phase ($($argument)*) = |$call, $pass, $next| $body
        } })*
    };
    (@each [$($name:ident)+] $rest:tt) => {
        $($crate::runtime::ze::calls::calls! { @one $name $rest })+
    };
    (@one $name:ident {
        $exported:tt $phase:ident ($($argument:ident: $type:ty),* $(,)?) =
            |$call:pat_param, $pass:pat_param, $next:pat_param| $body:expr
    }) => {
        /// For devsan's own calls, which go straight to the runtime.
        #[allow(non_snake_case, dead_code, clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $type),*) -> Status {
            // SAFETY: the caller vouches for the arguments.
            unsafe { $name::$name($($argument),*) }
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub mod $name {
            use $crate::runtime::ze::calls::{Arguments, Pretend, Reply, Traced};
            use $crate::runtime::ze::{LOADER, tracer};

            pub use self::$name::HOOK;
            use super::*;

            #[inline(always)]
            #[allow(unused_variables)]
            fn body(
                $call: &$crate::checker::Call,
                $pass: impl Fn() -> Status + Copy,
                $next: impl Fn($($type),*) -> Status + Copy,
                $($argument: $type),*
            ) -> Reply {
                $body.into()
            }

            $crate::process::hook::hooks! {
                static _ALONE in LOADER, exported = $exported;
                @$phase fn $name($($argument: $type),*) -> Status =
                    |call, pass, next| body(call, pass, next, $($argument),*).complete(call, pass);
            }

            pub static TRACED: Traced = Traced {
                name: stringify!($name),
                arguments: &[$((stringify!($argument), size_of::<$type>())),*],
                phase: tracer::Phase::$phase,
                run,
                prologue,
                epilogue,
            };

            unsafe fn run(call: &$crate::checker::Call, arguments: Arguments, pretend: Pretend) -> Reply {
                // SAFETY: the caller gives a pointer to each argument, and these are their types.
                let places = unsafe { arguments.cast::<[*mut std::ffi::c_void; [$(stringify!($argument)),*].len()]>().read() };
                let next = |$($argument: $type),*| {
                    let Some(status) = pretend() else {
                        // SAFETY: the arguments are the program's own, or stand for them.
                        return unsafe { $name($($argument),*) };
                    };
                    let mut places = places.into_iter();
                    // SAFETY: as above.
                    $(places.next().inspect(|at| unsafe { at.cast::<$type>().write($argument) });)*
                    status
                };
                let [$($argument),*] = places;
                // SAFETY: as above.
                $(let $argument = unsafe { $argument.cast::<$type>().read() };)*
                body(call, || next($($argument),*), next, $($argument),*)
            }

            unsafe extern "C" fn prologue(arguments: Arguments, _: Status, _: usize, carried: &mut tracer::Carried) {
                // SAFETY: the layer calls this with the arguments of this function.
                unsafe { tracer::prologue(&TRACED, arguments, carried) };
            }

            unsafe extern "C" fn epilogue(arguments: Arguments, status: Status, _: usize, carried: &mut tracer::Carried) {
                // SAFETY: as above.
                unsafe { tracer::epilogue(&TRACED, arguments, status, carried) };
            }
        }
    };
}
pub(super) use calls;

/// Declares calls that append a command: a list, these arguments, then the event to signal and
/// the events to wait for. The body checks the command and gives its [`Task`](super::append::Task).
macro_rules! appends {
    (
        $visibility:vis static $list:ident, exported = $exported:tt;
        $(
            $(#[doc = $doc:literal])*
            fn $($name:ident)|+ ($($argument:ident: $type:ty),* $(,)?) = |$call:pat_param| $task:expr;
        )*
    ) => {
        $crate::runtime::ze::calls::calls! { $visibility static $list, exported = $exported; $(
            Around fn $($name)|+ (
                list: Handle, $($argument: $type,)* signal: Handle, wait_count: u32, waits: In<Handle>
            ) = |$call, _, _| {
                // SAFETY: the program passes so many events.
                $crate::runtime::ze::append::Append::new(list, $task, signal, unsafe { waits.array(wait_count) })
            };
        )* }
    };
}
pub(super) use appends;
