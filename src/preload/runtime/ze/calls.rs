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
    pub traced: &'static [fn() -> Traced],
}

/// The arguments of a traced call: a pointer to each, in order.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Arguments(pub *const *mut c_void);

impl Arguments {
    /// Takes off the first.
    ///
    /// # Safety
    /// There must be one.
    pub unsafe fn next<T>(&mut self) -> *mut T {
        // SAFETY: the caller's promise.
        let place = unsafe { self.0.read() };
        self.0 = self.0.wrapping_add(1);
        place.cast()
    }
}

/// Gives the result to pretend that the real call had, or `None` to have it made now.
pub type Pretend<'a> = &'a dyn Fn() -> Option<Status>;

pub struct Traced {
    pub name: &'static &'static str,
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
            traced: &[$($($name::Body::traced,)+)*],
        };
        $($crate::runtime::ze::calls::calls! { @group [$($name)+] [$($name)+]
            $exported $phase ($($argument)*) = |$call, $pass, $next| $body
        })*
    };
    (
        @group [$first:ident $($others:ident)*] [$($name:ident)+] $exported:tt $phase:ident $arguments:tt =
            |$call:pat_param, $pass:pat_param, $next:pat_param| $body:expr
    ) => {
        $crate::runtime::ze::calls::calls! { @body [$first $($others)*] $exported $phase $arguments = |$call, $pass, $next| $body }
        $($crate::runtime::ze::calls::calls! { @traced $first $name $phase })+
    };
    (
        @body [$first:ident $($others:ident)*] $exported:tt $phase:ident ($($argument:ident: $type:ty),* $(,)?) =
            |$call:pat_param, $pass:pat_param, $next:pat_param| $body:expr
    ) => {
        $crate::process::hook::hooks! { @group $crate::runtime::ze::LOADER, ($exported), [$first $($others)*] [$first $($others)*] {
            [$phase] ($($argument: $type),*) -> Status =
                |call, pass, next| Self::reply(call, pass, next, $($argument),*).complete(call, pass)
        } }

        const _: () = {
            use $crate::checker::Call;
            use $crate::runtime::ze::calls::{Arguments, Pretend, Reply};

            impl $first::Body {
                const ARGUMENTS: &[(&str, usize)] = &[$((stringify!($argument), size_of::<$type>())),*];

                #[inline(always)]
                #[allow(unused_variables, clippy::too_many_arguments)]
                fn reply(
                    $call: &Call,
                    $pass: impl Fn() -> Status + Copy,
                    $next: impl Fn($($type),*) -> Status + Copy,
                    $($argument: $type),*
                ) -> Reply {
                    $body.into()
                }

                /// # Safety
                /// The arguments must be those of a call with these types.
                #[cold]
                unsafe fn run_traced(call: &Call, arguments: Arguments, pretend: Pretend) -> Reply {
                    let next = |$($argument: $type),*| {
                        let mut places = arguments;
                        // SAFETY: the caller's promise. The new arguments stand for the program's own.
                        unsafe {
                            let Some(status) = pretend() else { return $first($($argument),*) };
                            $(places.next::<$type>().write($argument);)*
                            status
                        }
                    };
                    let mut places = arguments;
                    // SAFETY: the caller's promise.
                    $(let $argument = unsafe { places.next::<$type>().read() };)*
                    let pass = || next($($argument),*);
                    Self::reply(call, pass, next, $($argument),*)
                }
            }
        };
    };
    (@traced $first:ident $name:ident $phase:ident) => {
        const _: () = {
            use $crate::runtime::ze::calls::{Arguments, Traced};
            use $crate::runtime::ze::tracer::{self, Carried, Phase};

            unsafe extern "C" fn prologue(arguments: Arguments, _: Status, _: usize, carried: &mut Carried) {
                // SAFETY: the layer calls this with the arguments of this function.
                unsafe { tracer::prologue(&$name::Body::traced(), arguments, carried) };
            }

            unsafe extern "C" fn epilogue(arguments: Arguments, status: Status, _: usize, carried: &mut Carried) {
                // SAFETY: the layer calls this with the arguments of this function.
                unsafe { tracer::epilogue(&$name::Body::traced(), arguments, status, carried) };
            }

            impl $name::Body {
                #[inline(never)]
                fn traced() -> Traced {
                    Traced {
                        name: &stringify!($name),
                        arguments: $first::Body::ARGUMENTS,
                        phase: Phase::$phase,
                        run: $first::Body::run_traced,
                        prologue,
                        epilogue,
                    }
                }
            }
        };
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
