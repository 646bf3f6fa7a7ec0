//! The program's own kernels, and launching their twins.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use devsan_instrument::spirv::{Parameter, Passing};
use devsan_shadow::{Shape, Step};
use parking_lot::Mutex;

use super::Launch;
use super::lists::{self, Next};
use super::memory::{self, Slot};
use super::module::{self, Module, Twin};
use crate::checker::{Call, CheckedLaunch, Code, Table, note_unchecked_kernel, output};
use crate::process::checker;
use crate::runtime::ze::abi::{self, Grid, Handle, KernelDesc, Status, Tagged};
use crate::runtime::ze::append::{Append, Task};
use crate::runtime::ze::calls::Reply;
use crate::runtime::ze::launch::{
    zeKernelCreate, zeKernelDestroy, zeKernelSetArgumentValue, zeKernelSetGlobalOffsetExp,
    zeKernelSetGroupSize, zeKernelSetIndirectAccess,
};
use crate::runtime::ze::objects::{self, Kind};
use crate::runtime::ze::{graph, tracer};
use crate::sys::In;

const TOO_LARGE: &str = "its checked form cannot take the launch";

pub struct OwnKernel {
    handle: Handle,
    symbol: CString,
    module: Arc<Module>,
    settings: Mutex<Settings>,
    /// Kernels from its twins' modules. A launch has one to itself, as an append may block until another has been made.
    idle: Mutex<Vec<(Passing, Handle)>>,
}

/// A kernel that has been created from a twin's module, while a launch has it.
struct Instance<'a> {
    owner: &'a OwnKernel,
    passing: Passing,
    handle: Handle,
}

impl Drop for Instance<'_> {
    fn drop(&mut self) {
        self.owner.idle.lock().push((self.passing, self.handle));
    }
}

/// A launch whose twin is ready to be appended.
struct Prepared<'a> {
    instance: Instance<'a>,
    given: Given,
    launch: CheckedLaunch,
    slot: Option<Slot>,
    /// The bytes of its last argument.
    last: Vec<u8>,
}

/// What stays with a kernel from one launch to the next.
#[derive(Clone, Default)]
pub struct Settings {
    /// The size of each, and its bytes unless they were null.
    arguments: Vec<Option<(u64, Vec<u8>)>>,
    pub group: Option<[u32; 3]>,
    pub offset: Option<[u32; 3]>,
    pub indirect_access: u32,
}

/// All that decides the bounds of a launch.
#[derive(Clone)]
pub struct Given {
    twin: Arc<Twin>,
    pub settings: Settings,
    pub grid: [u32; 3],
}

impl Settings {
    pub fn set(&mut self, index: usize, size: u64, bytes: &[u8]) {
        self.arguments
            .resize(self.arguments.len().max(index + 1), None);
        self.arguments[index] = Some((size, bytes.into()));
    }

    /// # Safety
    /// There must be a value for each parameter. That of a local array is its size.
    unsafe fn set_all(&mut self, parameters: &[Parameter], (group, values): (Grid, In<In<u8>>)) {
        self.group = Some(group.sides());
        // SAFETY: the caller's promise.
        let values = unsafe { values.array(parameters.len()) };
        for ((index, &parameter), value) in parameters.iter().enumerate().zip(values) {
            // SAFETY: as above.
            match (parameter, unsafe { value.array(parameter.size()) }) {
                (Parameter::Local, size) => {
                    self.set(index, size.try_into().map_or(0, u64::from_ne_bytes), &[])
                }
                (_, bytes) => self.set(index, parameter.size() as u64, bytes),
            }
        }
    }

    /// Gives a kernel these, and then the `table` of a twin. A twin may have no room for so large a group.
    fn apply(&self, kernel: Handle, table: Option<&[u8]>) -> Result<(), Status> {
        // SAFETY: the kernel is being launched by this thread, and each value has its size.
        unsafe {
            zeKernelSetIndirectAccess(kernel, self.indirect_access).result()?;
            self.offset.map_or(Ok(()), |[x, y, z]| {
                zeKernelSetGlobalOffsetExp(kernel, x, y, z).result()
            })?;
            self.group.map_or(Ok(()), |[x, y, z]| {
                zeKernelSetGroupSize(kernel, x, y, z).result()
            })?;
            let arguments = self
                .arguments
                .iter()
                .flatten()
                .map(|(size, bytes)| (*size, &bytes[..]));
            for (index, (size, bytes)) in
                (0..).zip(arguments.chain(table.map(|table| (table.len() as u64, table))))
            {
                zeKernelSetArgumentValue(
                    kernel,
                    index,
                    size,
                    if bytes.is_empty() {
                        In::NULL
                    } else {
                        In::to_all(bytes)
                    },
                )
                .result()?;
            }
        }
        Ok(())
    }
}

impl Given {
    /// `None` if an argument has not been set, which is for the driver to say.
    pub fn bind(&self, call: &Call) -> Option<(CheckedLaunch, Table)> {
        let Self {
            twin,
            settings,
            grid,
        } = self;
        let (mut bytes, mut shared_bytes) = (Vec::new(), 0_u32);
        for (index, &parameter) in twin.parameters.iter().enumerate() {
            let ((size, value), end) = (
                settings.arguments.get(index)?.as_ref()?,
                bytes.len() + parameter.size(),
            );
            if parameter == Parameter::Local {
                bytes.extend(size.to_ne_bytes());
                shared_bytes = shared_bytes.saturating_add(*size as u32);
            }
            bytes.extend(value);
            bytes.resize(end, 0);
        }
        let shape = Shape {
            grid: *grid,
            block: settings.group.unwrap_or(twin.group.map(|side| side.max(1))),
            shared_bytes,
        };
        let bound = checker().bind(call, twin.kernel.clone(), (shape, false), |_, range| {
            &bytes[range.clone()]
        })?;
        let ([launch], mut table) = (Arc::unwrap_or_clone(bound), Table::new());
        launch.fill(&mut table);
        // The kernel takes just so many words, and at least one.
        table.truncate((table.len() - 1).max(1));
        Some((launch, table))
    }
}

impl OwnKernel {
    pub fn new(handle: Handle, module: Handle, symbol: &CStr) -> Option<Arc<Self>> {
        let (module, (settings, idle)) = (module::find(module)?, Default::default());
        Some(Arc::new(Self {
            handle,
            symbol: symbol.into(),
            module,
            settings,
            idle,
        }))
    }

    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.settings.lock());
    }

    /// Before the driver destroys the original.
    pub fn destroy(&self) {
        for (_, twin) in std::mem::take(&mut *self.idle.lock()) {
            // SAFETY: the kernel is devsan's, and the program has no more use for its original.
            unsafe { zeKernelDestroy(twin) };
        }
    }

    fn instance(&self, twin: &Twin, passing: Passing) -> Option<Instance<'_>> {
        let idle = self
            .idle
            .lock()
            .extract_if(.., |idle| idle.0 == passing)
            .next();
        let desc = Tagged::new(
            abi::KERNEL_DESC,
            KernelDesc {
                flags: 0,
                name: self.symbol.as_ptr().addr(),
            },
        );
        // SAFETY: the twin's module lasts as long as the original's.
        let create = || output(|out| unsafe { zeKernelCreate(twin.module, In::to(&desc), out) });
        let handle = idle
            .map_or_else(create, |idle| Ok(idle.1))
            .inspect_err(|&status| self.refuse(module::refusal(status)));
        Some(Instance {
            owner: self,
            passing,
            handle: handle.ok()?,
        })
    }

    fn refuse(&self, why: &str) {
        note_unchecked_kernel(&self.symbol.to_string_lossy(), why);
    }

    /// How a twin would get its table on this list, if one can run there.
    fn passing_for(&self, list: Handle, next: Next) -> Option<Passing> {
        let why = match (objects::list(list)?.kind, next) {
            _ if !tracer::can_refuse() => "only the tracing layer sees its launch",
            (_, Next::Exchangeable) => "a mutable list may exchange it for another",
            (Kind::Regular, _) => return Some(Passing::ByAddress),
            _ if graph::is_capturing() => "it is launched while a graph is being captured",
            _ => return Some(Passing::ByValue),
        };
        self.refuse(why);
        None
    }

    fn prepare(&self, call: &Call, asked: Launch, next: Next) -> Option<Prepared<'_>> {
        let mut settings = self.settings.lock().clone();
        // What a launch brings stays with its kernel. Without a twin, the sizes of the values are not known.
        if asked.brought.is_some() {
            self.settings.lock().arguments.clear();
        }
        let passing = self.passing_for(asked.list, next)?;
        let twin = self.module.twin(self.handle, &self.symbol, passing)?;
        if let Some(brought) = asked.brought {
            // SAFETY: they are this launch's.
            unsafe { settings.set_all(&twin.parameters, brought) };
            settings.apply(self.handle, None).ok()?;
            *self.settings.lock() = settings.clone();
        }
        let instance = self.instance(&twin, passing)?;
        let given = Given {
            twin,
            settings,
            grid: asked.grid.map_or([0; 3], Grid::sides),
        };
        let (launch, table) = given.bind(call)?;
        let slot = match passing {
            Passing::ByValue => None,
            Passing::ByAddress => Some(memory::of(self.module.context, self.module.gpu).slot()?),
        };
        slot.as_ref().inspect(|slot| slot.write(&table));
        let words = slot
            .as_ref()
            .map_or(&table[..], |slot| std::slice::from_ref(&slot.address));
        let last = Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes()));
        given
            .settings
            .apply(instance.handle, Some(&last))
            .inspect_err(|_| self.refuse(TOO_LARGE))
            .ok()?;
        Some(Prepared {
            instance,
            given,
            launch,
            slot,
            last,
        })
    }

    /// `append` makes the command for a task. `original` appends it as it is, and `other` with another kernel and other values.
    pub fn launch(
        &self,
        call: &Call,
        asked: Launch,
        (step, append): (Step, impl Fn(Task) -> Append),
        original: impl Fn() -> Status,
        other: impl Fn(Handle, In<In<u8>>) -> Status,
    ) -> Reply {
        let next = lists::take_next(asked.list);
        let Some(Prepared {
            instance,
            given,
            launch,
            slot,
            last,
        }) = self.prepare(call, asked, next)
        else {
            lists::count_unchecked(asked.list);
            return append(step.into()).into();
        };
        // SAFETY: a launch that brings values has one for each parameter.
        let values = asked.brought.map_or(&[][..], |(_, values)| unsafe {
            values.array(given.twin.parameters.len())
        });
        let values = [values, &[In::to_all(&last)]].concat();
        let (task, mut has_run) = (
            if slot.is_some() {
                step.into()
            } else {
                Task::Checked(step, Arc::new([launch]))
            },
            false,
        );
        let status = append(task).complete(call, || {
            let status = other(instance.handle, In::to_all(&values));
            // A synchronous list has run the kernel that loses a device.
            has_run = status.is_ok() || status.0 == abi::DEVICE_LOST;
            if has_run { status } else { original() }
        });
        match slot {
            Some(slot) if has_run => lists::add(call, asked.list, next, given, slot),
            None if has_run => checker().count_launches(1, 0),
            _ if status.is_ok() => {
                self.refuse(TOO_LARGE);
                lists::count_unchecked(asked.list);
            }
            _ => {}
        }
        status.into()
    }
}
