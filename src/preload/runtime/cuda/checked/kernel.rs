//! The program's own kernels, and how each gets its twin.

use std::ffi::{CStr, CString};
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Instant;

use devsan_instrument::Word;
use devsan_shadow::Shape;
use parking_lot::Mutex;

use super::image::{self, Image};
use super::lines;
use super::twin::{Compiled, Twin, keep_idle};
use crate::checker::{
    CheckedKernel, Code, Loaded, Mailbox, is_kernel_skipped, note_unchecked_kernel, output,
};
use crate::process::checker;
use crate::report::{kernels, sink};
use crate::runtime::cuda::abi::*;
use crate::runtime::cuda::context::{Context, Shared};
use crate::runtime::cuda::driver::*;
use crate::runtime::cuda::module::{cuKernelGetFunction, cuModuleGetGlobal_v2, cuModuleUnload};
use crate::sys::{Out, with_large_stack};

/// One of the program's own kernels.
pub struct OwnKernel {
    symbol: CString,
    image: Option<Weak<Image>>,
    /// For each context that it has been launched in.
    twins: Mutex<Vec<(Arc<Shared>, Stage)>>,
}

pub enum Choice {
    /// It has turned out to be a framework's, from a cache of compiled code.
    Stock,
    Original,
    Twin(Handle, Arc<CheckedKernel>),
}

enum Stage {
    /// The device has been busy whenever it was launched.
    Due {
        has_waited: bool,
    },
    Stock,
    Refused,
    Ready(Box<Twin>),
}

enum Failure {
    /// It may work another time.
    Busy,
    Stock,
    /// The user has asked for it, or the program is about to hear that its context is lost.
    Silent,
    /// The text completes "a kernel is not checked if".
    Because(String),
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        if status.is_fatal() {
            Self::Silent
        } else {
            Self::Because(format!(
                "the driver refuses its checked form (error {})",
                status.0
            ))
        }
    }
}

impl From<devsan_instrument::Error> for Failure {
    fn from(error: devsan_instrument::Error) -> Self {
        Self::Because(error.to_string())
    }
}

fn because<T>(why: &str) -> Result<T, Failure> {
    Err(Failure::Because(why.into()))
}

impl OwnKernel {
    pub fn new(symbol: &CStr, image: Option<&Arc<Image>>) -> Arc<Self> {
        Arc::new(Self {
            symbol: symbol.into(),
            image: image.map(Arc::downgrade),
            twins: Mutex::default(),
        })
    }

    /// What to run for a launch of `handle`, which is this kernel.
    #[inline]
    pub fn choose(&self, handle: Handle, context: &Context, shape: Shape) -> Choice {
        let mut twins = self.twins.lock();
        let position = twins
            .iter()
            .position(|twin| Arc::ptr_eq(&twin.0, &context.shared))
            .unwrap_or_else(|| {
                twins.retain(|twin| twin.0.is_alive());
                twins.push((context.shared.clone(), Stage::Due { has_waited: false }));
                twins.len() - 1
            });
        let stage = &mut twins[position].1;
        if let Stage::Due { has_waited } = *stage {
            *stage = self.next_stage(handle, context, has_waited);
        }
        match stage {
            Stage::Ready(twin) => {
                let function = twin.function_for(&self.symbol, context, shape);
                function.map_or(Choice::Original, |function| {
                    Choice::Twin(function, twin.kernel.clone())
                })
            }
            Stage::Stock => Choice::Stock,
            Stage::Due { .. } | Stage::Refused => Choice::Original,
        }
    }

    #[cold]
    fn next_stage(&self, handle: Handle, context: &Context, has_waited: bool) -> Stage {
        let made = with_large_stack(|| {
            context
                .shared
                .enter(|| self.make_twin(handle, context, has_waited))
        });
        match made.unwrap_or(Err(Failure::Silent)) {
            Ok(twin) => Stage::Ready(twin.into()),
            Err(Failure::Busy) => {
                sink::limit(format_args!(
                    "a kernel is not checked until it is launched on an idle GPU"
                ));
                sink::note(format_args!(
                    "kernel {} is not checked until it is launched on an idle GPU",
                    self.name()
                ));
                Stage::Due { has_waited: true }
            }
            Err(Failure::Stock) => Stage::Stock,
            Err(Failure::Silent) => Stage::Refused,
            Err(Failure::Because(why)) => {
                note_unchecked_kernel(&self.symbol.to_string_lossy(), &why);
                Stage::Refused
            }
        }
    }

    fn name(&self) -> String {
        kernels::demangled(&self.symbol.to_string_lossy())
    }

    fn make_twin(
        &self,
        handle: Handle,
        context: &Context,
        has_waited: bool,
    ) -> Result<Twin, Failure> {
        let name = self.name();
        if is_kernel_skipped(&self.symbol.to_string_lossy()) {
            return Err(Failure::Silent);
        }
        let Some(image) = self.image.as_ref().and_then(Weak::upgrade) else {
            return because(
                "devsan has not seen its code being loaded, as with a CUDA runtime before 12",
            );
        };
        let capability = |name| attribute(context.ordinal, name).unwrap_or_default() as u32;
        let capability = 10 * capability(DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
            + capability(DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
        let parsed = match image.parsed(capability) {
            None if image.is_frameworks => return Err(Failure::Stock),
            None => {
                return because(
                    "it has no PTX for this GPU, which compiling with -lineinfo would add",
                );
            }
            Some(parsed) => parsed,
        };
        // The launch would load the original, and wait for the device to do so, with no devsan too.
        let original = load_original(handle)?;
        let _idle = keep_idle(context, !has_waited).ok_or(Failure::Busy)?;
        let started = Instant::now();
        let rewritten = parsed.instrument(&self.symbol, None)?;
        let checked = &rewritten.checked;
        let Some(mailbox) = context.shared.mailbox() else {
            return because("the GPU cannot write to host memory");
        };
        if checked.records() > Mailbox::MOST_RECORDS {
            return because("it has too many accesses");
        }
        let variables = checked.table.iter().filter_map(|word| match word {
            Word::Variable(name) => {
                Some(address_of(original, name).map(|address| (name.clone(), address)))
            }
            _ => None,
        });
        let variables = variables.collect::<Result<_, _>>()?;
        let (loose, params) = (
            Compiled::load(&rewritten, &self.symbol)?,
            params_of(original),
        );
        if params_of(loose.function).split_last().map(|(_, rest)| rest) != Some(&params) {
            return because("its PTX has other parameters than its machine code");
        }
        let (count, seconds) = (checked.checks.len(), started.elapsed().as_secs_f64());
        sink::note(format_args!(
            "kernel {name} has {count} checks, which took {seconds:.2} s to add"
        ));
        let kernel = checker().adopt_kernel(Loaded {
            symbol: self.symbol.to_string_lossy().into(),
            checked: rewritten.checked,
            params,
            variables,
            lines: lines::table(&parsed),
            mailbox,
            directory: None,
        });
        Ok(Twin::new(parsed, original, kernel, loose))
    }

    pub fn unload(&self) {
        for (context, stage) in std::mem::take(&mut *self.twins.lock()) {
            if let Stage::Ready(twin) = stage {
                // SAFETY: the module is devsan's, and the program has no more use for its original.
                let unload = |variant: Compiled| _ = unsafe { cuModuleUnload(variant.module) };
                let _ = context.enter(|| twin.variants().for_each(unload));
            }
        }
    }
}

/// The `CUfunction` in the current context, of a `CUfunction` or a `CUkernel`.
fn load_original(handle: Handle) -> Result<Handle, Status> {
    // SAFETY: the driver refuses a handle of the other type.
    unsafe {
        let function = match output(|out| cuFuncGetModule(out, handle)) {
            Ok(_) => handle,
            Err(_) => output(|out| cuKernelGetFunction(out, handle))
                .inspect(|&function| image::note_function_of(handle, function))?,
        };
        cuFuncLoad(function).result().map(|()| function)
    }
}

fn address_of(function: Handle, variable: &str) -> Result<Pointer, Failure> {
    let name = CString::new(variable).unwrap_or_default();
    // SAFETY: the function is loaded, and the size may be null.
    let address = unsafe {
        let module = output(|out| cuFuncGetModule(out, function))?;
        output(|out| cuModuleGetGlobal_v2(out, Out::NULL, module, name.as_ptr() as Pointer))
    };
    address.or_else(|_| because("it uses a variable whose address the driver does not tell"))
}

fn params_of(function: Handle) -> Vec<Range<usize>> {
    let param = |index| {
        let mut offset = 0;
        // SAFETY: the function is loaded.
        let size = output(|size| unsafe {
            cuFuncGetParamInfo(function, index, Out::to(&mut offset), size)
        })
        .ok()?;
        Some(offset..offset + size)
    };
    (0..).map_while(param).collect()
}
