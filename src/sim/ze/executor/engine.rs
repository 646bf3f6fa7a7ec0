//! The OpenCL engine. Each error completes "a kernel is skipped if".

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cl3::error_codes::error_text;
use cl3::types::{cl_command_queue, cl_context, cl_device_id, cl_int, cl_kernel, cl_program};
use cl3::{command_queue, context, device, event, kernel, platform, program};

use crate::wire::{Argument, Shape};
use crate::{faults, pocl};

const NO_ENGINE: &str = "there is no OpenCL CPU engine that takes SPIR-V; install the package pocl or intel-opencl-rt \
    (conda-forge), and activate its environment or set OCL_ICD_VENDORS to its etc/OpenCL/vendors";

/// An object of the engine's.
#[derive(Clone, Copy)]
struct Shared<T>(T);

// SAFETY: every call of OpenCL may be made from any thread, but for setting a kernel's arguments, which is locked.
unsafe impl<T> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Shared<T> {}

pub struct Engine {
    device: Shared<cl_device_id>,
    context: Shared<cl_context>,
    pub is_pocl: bool,
}

pub struct Queue {
    engine: &'static Engine,
    queue: cl_command_queue,
}

pub struct Program {
    modules: Vec<Vec<u8>>,
    built: OnceLock<Result<Shared<cl_program>, String>>,
    kernels: Mutex<HashMap<String, Shared<cl_kernel>>>,
}

pub struct Launch {
    pub program: Arc<Program>,
    pub kernel: String,
    pub arguments: Vec<Argument>,
    pub shape: Shape,
}

fn refuses(what: &str) -> impl Fn(cl_int) -> String {
    move |code| format!("the OpenCL engine refuses {what} ({})", error_text(code))
}

impl Engine {
    pub fn find() -> Result<Self, String> {
        let takes_spirv = |&cpu: &cl_device_id| {
            device::get_device_info(cpu, device::CL_DEVICE_IL_VERSION)
                .is_ok_and(|versions| String::from(versions).contains("SPIR-V"))
        };
        let platforms = platform::get_platform_ids().unwrap_or_default().into_iter();
        let is_pocl = |&cpu: &cl_device_id| {
            device::get_device_info(cpu, device::CL_DEVICE_VERSION)
                .is_ok_and(|version| String::from(version).contains("PoCL"))
        };
        let cpus = platforms.flat_map(|platform| {
            device::get_device_ids(platform, device::CL_DEVICE_TYPE_CPU).unwrap_or_default()
        });
        // PoCL cannot run every kernel, so any other engine comes first.
        let device = cpus
            .filter(takes_spirv)
            .min_by_key(is_pocl)
            .ok_or(NO_ENGINE)?;
        let context = context::create_context(&[device], null(), None, null_mut())
            .map_err(refuses("to start"))?;
        Ok(Self {
            device: Shared(device),
            context: Shared(context),
            is_pocl: is_pocl(&device),
        })
    }

    pub fn queue(&'static self) -> Result<Queue, String> {
        // SAFETY: the device is the context's, and no properties are given.
        let queue = unsafe {
            command_queue::create_command_queue_with_properties(
                self.context.0,
                self.device.0,
                null(),
            )
        };
        Ok(Queue {
            engine: self,
            queue: queue.map_err(refuses("to make a queue"))?,
        })
    }

    fn build(&self, modules: &[Vec<u8>]) -> Result<Shared<cl_program>, String> {
        let (context, devices) = (self.context.0, [self.device.0]);
        let create = |module: &Vec<u8>| {
            let module = if self.is_pocl {
                &pocl::prepare(module)?
            } else {
                module
            };
            program::create_program_with_il(context, module).map_err(refuses("its module"))
        };
        let parts = modules.iter().map(create).collect::<Result<Vec<_>, _>>()?;
        if let [only] = parts[..] {
            program::build_program(only, &devices, c"", None, null_mut())
                .map_err(|code| self.explain(only, code))?;
            return Ok(Shared(only));
        }
        for &part in &parts {
            program::compile_program(part, &devices, c"", &[], &[], None, null_mut())
                .map_err(|code| self.explain(part, code))?;
        }
        // SAFETY: all parts have been compiled in this context, and nothing uses them after the link.
        unsafe {
            let linked = program::link_program(context, &devices, c"", &parts, None, null_mut());
            parts
                .into_iter()
                .for_each(|part| _ = program::release_program(part));
            linked.map(Shared).map_err(refuses("to link its modules"))
        }
    }

    /// Takes the telling line from the log of a build that has failed.
    fn explain(&self, failed: cl_program, code: cl_int) -> String {
        let log =
            program::get_program_build_info(failed, self.device.0, program::CL_PROGRAM_BUILD_LOG)
                .map(String::from)
                .unwrap_or_default();
        let is_telling = |line: &&str| {
            !line.contains("remark")
                && ["error", "cannot", "invalid", "unknown"]
                    .iter()
                    .any(|word| line.to_lowercase().contains(word))
        };
        let line = log
            .lines()
            .find(is_telling)
            .or(log.lines().last())
            .unwrap_or(error_text(code));
        format!(
            "the OpenCL engine cannot build its module: {:.300}",
            line.trim()
        )
    }
}

impl Program {
    pub fn new(modules: Vec<Vec<u8>>) -> Self {
        Self {
            modules,
            built: OnceLock::new(),
            kernels: Mutex::default(),
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let kernels = self
            .kernels
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner);
        // SAFETY: each launch holds its program, so none is running.
        unsafe {
            kernels
                .values()
                .for_each(|made| _ = kernel::release_kernel(made.0));
            self.built
                .get()
                .into_iter()
                .flatten()
                .for_each(|built| _ = program::release_program(built.0));
        }
    }
}

impl Queue {
    /// Returns when the kernel has finished.
    pub fn run(
        &self,
        Launch {
            program,
            kernel: name,
            arguments,
            shape,
        }: &Launch,
    ) -> Result<(), String> {
        let built = program
            .built
            .get_or_init(|| self.engine.build(&program.modules))
            .clone()?;
        let mut kernels = program
            .kernels
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if !kernels.contains_key(name) {
            let made = kernel::create_kernel(built.0, &CString::new(&**name).unwrap_or_default());
            kernels.insert(name.clone(), Shared(made.map_err(refuses("its name"))?));
        }
        let made = kernels[name].0;
        if shape.groups.contains(&0) {
            return Ok(());
        }
        let [groups, local, offset] = [shape.groups, shape.group_size, shape.offset]
            .map(|sides| sides.map(|side| side as usize));
        let global: [usize; 3] = std::array::from_fn(|axis| groups[axis] * local[axis]);
        faults::catch();
        // SAFETY: each value has the size that is given with it, and each array has three sides. What the kernel does
        // with its pointers is what this process is there to find out.
        let done = unsafe {
            for (index, argument) in (0..).zip(arguments) {
                let set = match argument {
                    Argument::Pointer(address) => {
                        kernel::set_kernel_arg_svm_pointer(made, index, *address as _)
                    }
                    Argument::Local(size) => {
                        kernel::set_kernel_arg(made, index, (*size).max(1), null())
                    }
                    Argument::Value(bytes) => {
                        kernel::set_kernel_arg(made, index, bytes.len(), bytes.as_ptr().cast())
                    }
                };
                set.map_err(refuses("one of its arguments"))?;
            }
            command_queue::enqueue_nd_range_kernel(
                self.queue,
                made,
                3,
                offset.as_ptr(),
                global.as_ptr(),
                local.as_ptr(),
                0,
                null(),
            )
        };
        drop(kernels);
        let done = done.map_err(refuses("its launch"))?;
        let outcome = event::wait_for_events(&[done]);
        // SAFETY: nothing else has the event.
        let _ = unsafe { event::release_event(done) };
        outcome.map_err(refuses("to finish its launch"))
    }
}
