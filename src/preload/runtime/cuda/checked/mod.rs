//! The program's own kernels, with their accesses checked.
//!
//! A program loads its [`image`]s as it would without devsan, and all its queries go to those. At a [`kernel`]'s first
//! launch its PTX is rewritten and loaded as a [`twin`], which then runs in its place.

pub mod descriptor;
pub mod graph;
pub mod image;
pub mod kernel;
mod lines;
pub mod nvrtc;
pub mod twin;

use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;

use devsan_shadow::Shape;
use smallvec::SmallVec;

use self::image::Provenance;
use self::kernel::{Choice, OwnKernel};
use super::abi::*;
use super::context::Context;
use crate::checker::{Call, CheckedLaunch, Param, ParamKind, Table};
use crate::clients;
use crate::process::checker;
use crate::runtime::cuda_like::arguments::{self, Each, Extra};
use crate::sys::In;

/// A launch as the program asks for it.
#[derive(Clone, Copy)]
pub struct Launch<'call> {
    /// A `CUfunction` or a `CUkernel`.
    pub function: Handle,
    pub shape: Shape,
    pub each: Each<'call>,
    pub extra: Extra<'call>,
}

/// What runs in place of a launch.
pub enum Substitute {
    /// The kernel is not the program's own, or the launch is not to be checked.
    None,
    /// It should be checked, and cannot be.
    Unchecked,
    Twin(Handle, Arc<[CheckedLaunch; 1]>),
}

/// `None` if the kernel comes precompiled with a library or a framework.
pub fn own_kernel(call: &Call, handle: Handle, symbol: &CStr) -> Option<Arc<OwnKernel>> {
    match image::provenance_of(handle) {
        Provenance::Stock => None,
        Provenance::Own(image) => Some(image.kernel(symbol)),
        Provenance::Unseen
            if clients::is_stock_kernel(&symbol.to_string_lossy(), call.site().stack) =>
        {
            None
        }
        Provenance::Unseen => Some(OwnKernel::new(symbol, None)),
    }
}

pub fn shape([x, y, z, columns, rows, layers, shared_bytes]: [u32; 7]) -> Shape {
    Shape {
        grid: [x, y, z],
        block: [columns, rows, layers],
        shared_bytes,
    }
}

impl Launch<'_> {
    /// # Safety
    /// The arguments must be those of a launch of `kernel`.
    #[inline]
    pub unsafe fn substitute(
        self,
        call: &Call,
        kernel: &OwnKernel,
        context: &Context,
        is_replayed: bool,
    ) -> Substitute {
        let (function, checked) = match kernel.choose(self.function, context, self.shape) {
            Choice::Stock => return Substitute::None,
            // The driver refuses arguments that come both ways.
            Choice::Twin(function, checked) if self.each.is_null() || self.extra.is_null() => {
                (function, checked)
            }
            _ => return Substitute::Unchecked,
        };
        // SAFETY: the caller's promise, and a twin has the parameters of its original.
        let read = unsafe { arguments::reader(self.each, self.extra) };
        let read = |index: usize, bytes: &Range<usize>| {
            read(&Param {
                index: index as u16,
                offset: bytes.start,
                size: bytes.len(),
                kind: ParamKind::Untyped,
            })
        };
        let launch = checker().bind(call, checked, (self.shape, is_replayed), read);
        launch.map_or(Substitute::Unchecked, |launch| {
            Substitute::Twin(function, launch)
        })
    }
}

/// Calls `give` with a pointer to each argument of a twin.
#[inline]
pub fn with_arguments<T>(launch: &CheckedLaunch, give: impl FnOnce(&[In<u8>]) -> T) -> T {
    let (mut table, mut each) = (Table::new(), SmallVec::<[_; 32]>::new());
    launch.fill(&mut table);
    for argument in launch.arguments() {
        each.push(In::to_all(argument));
    }
    // SAFETY: words are bytes.
    each.push(unsafe { In::to_all(&table).cast() });
    give(&each)
}
