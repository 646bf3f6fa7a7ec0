//! The program's modules, and the twins that are built from them.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use devsan_instrument::spirv::{self, Binary, Linkage, Parameter, Passing, Request};
use devsan_instrument::{Error, Rewritten, Word};
use parking_lot::Mutex;

use super::memory;
use crate::checker::{
    Call, CheckedKernel, Loaded, Mailbox, is_kernel_skipped, note_unchecked_kernel, output,
};
use crate::clients;
use crate::process::checker;
use crate::report::{kernels, sink};
use crate::runtime::simulator;
use crate::runtime::ze::abi::{
    self, Constants, Desc, Handle, ModuleDesc, Opaque, ProgramDesc, Status, Tagged,
};
use crate::runtime::ze::driver;
use crate::runtime::ze::module::{zeModuleCreate, zeModuleDestroy, zeModuleGetGlobalPointer};
use crate::sys::{In, Lock, Map, Out, Text, map, with_large_stack};

pub struct Module {
    handle: Handle,
    pub context: Handle,
    pub gpu: Handle,
    /// SPIR-V with its specialization constants in place. Empty for machine code.
    code: Vec<u8>,
    flags: Vec<u8>,
    libraries: Mutex<Vec<Weak<Module>>>,
    read: OnceLock<Result<spirv::Module, Error>>,
    twins: Mutex<Twins>,
}

/// `None` for a kernel that has to run as it is.
type Twins = BTreeMap<(CString, Passing), Option<Arc<Twin>>>;

pub struct Twin {
    pub module: Handle,
    pub kernel: Arc<CheckedKernel>,
    /// Those of the original.
    pub parameters: Vec<Parameter>,
    /// Zeroes, unless it requires one.
    pub group: [u32; 3],
}

static MODULES: Lock<Map<Handle, Arc<Module>>> = Lock::new(map());

pub fn find(handle: Handle) -> Option<Arc<Module>> {
    MODULES.lock().get(&handle).cloned()
}

/// # Safety
/// There must be so many of `T` at `address`, unless that is null.
unsafe fn array<'a, T>(address: Opaque, count: impl TryInto<usize>) -> &'a [T] {
    // SAFETY: the caller's promise.
    unsafe { In::from_raw(address as *const T).array(count) }
}

/// # Safety
/// `constants` must be null, or those of this code.
unsafe fn specialized(code: &[u8], constants: Opaque) -> Vec<u8> {
    // SAFETY: the caller's promise, and each value has the size of its constant.
    unsafe {
        let [
            Constants {
                count: count @ 1..,
                numbers,
                values,
            },
        ] = *array(constants, 1)
        else {
            return code.into();
        };
        let (numbers, values) = (array::<u32>(numbers, count), array::<Opaque>(values, count));
        let value_of = |number, size| {
            Some(
                array::<u8>(
                    *values.get(numbers.iter().rposition(|&given| given == number)?)?,
                    size,
                )
                .into(),
            )
        };
        let mut parts = Binary::read_all(code).unwrap_or_default();
        parts.iter_mut().for_each(|part| part.specialize(value_of));
        parts.iter().flat_map(Binary::bytes).collect()
    }
}

/// The driver has just made a module from `desc`.
pub fn created(
    call: &Call,
    handle: Handle,
    (context, gpu): (Handle, Handle),
    desc: Desc<ModuleDesc>,
) {
    let Some(fields) = desc
        .fields()
        .filter(|_| super::is_on() && !clients::is_stock_call(call.site().stack))
    else {
        return;
    };
    let several = desc.extensions().find(|link| link.0 == abi::PROGRAM_DESC);
    // SAFETY: the driver has just read all of this.
    let (code, flags) = unsafe {
        let (code, flags) =
            match several.and_then(|(_, link)| link.cast::<Tagged<ProgramDesc>>().fields()) {
                _ if fields.format != abi::SPIRV => (Vec::new(), 0),
                None => (
                    specialized(array(fields.input, fields.size), fields.constants),
                    fields.flags,
                ),
                Some(ProgramDesc {
                    count,
                    sizes,
                    inputs,
                    flags,
                    constants,
                }) => {
                    let constants = array::<Opaque>(constants, count)
                        .iter()
                        .copied()
                        .chain(std::iter::repeat(0));
                    let inputs = array::<Opaque>(inputs, count)
                        .iter()
                        .zip(array::<u64>(sizes, count))
                        .zip(constants);
                    let code = inputs.flat_map(|((&input, &size), constants)| {
                        specialized(array(input, size), constants)
                    });
                    (
                        code.collect(),
                        array::<Opaque>(flags, count)
                            .first()
                            .copied()
                            .filter(|&flags| flags != 0)
                            .unwrap_or(fields.flags),
                    )
                }
            };
        (
            code,
            Text::from_raw(flags as *const _)
                .get()
                .unwrap_or_default()
                .to_bytes()
                .into(),
        )
    };
    let (libraries, read, twins) = Default::default();
    MODULES.lock().insert(
        handle,
        Arc::new(Module {
            handle,
            context,
            gpu,
            code,
            flags,
            libraries,
            read,
            twins,
        }),
    );
}

pub fn linked(handles: &[Handle]) {
    let modules = Vec::from_iter(handles.iter().copied().filter_map(find));
    for module in &modules {
        module.libraries.lock().extend(
            modules
                .iter()
                .filter(|other| other.handle != module.handle)
                .map(Arc::downgrade),
        );
    }
}

/// Before the driver destroys the original.
pub fn destroy(handle: Handle) {
    let module = MODULES.lock().remove(&handle);
    for twin in module.into_iter().flat_map(|module| {
        std::mem::take(&mut *module.twins.lock())
            .into_values()
            .flatten()
    }) {
        // SAFETY: the module is devsan's, and the program has no more use for its original.
        unsafe { zeModuleDestroy(twin.module) };
    }
}

pub fn forget_all(context: Handle) {
    MODULES.lock().retain(|_, module| module.context != context);
}

impl Module {
    /// `original` is the kernel of this name.
    pub fn twin(&self, original: Handle, symbol: &CStr, passing: Passing) -> Option<Arc<Twin>> {
        let make = || {
            let name = symbol.to_string_lossy();
            (!is_kernel_skipped(&name)).then_some(())?;
            let made = with_large_stack(|| self.build(original, &name, passing));
            made.inspect_err(|why| note_unchecked_kernel(&name, why))
                .ok()
                .map(Arc::new)
        };
        self.twins
            .lock()
            .entry((symbol.into(), passing))
            .or_insert_with(make)
            .clone()
    }

    fn libraries(&self) -> Vec<Arc<Self>> {
        self.libraries
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    fn read(&self) -> Result<spirv::Module, Error> {
        let parts_of = |module: &Self| Binary::read_all(&module.code).unwrap_or_default();
        let (mut parts, offered) = (
            parts_of(self),
            Vec::from_iter(
                self.libraries()
                    .iter()
                    .flat_map(|library| parts_of(library)),
            ),
        );
        let [own, others] =
            [&parts, &offered].map(|parts| Vec::from_iter(parts.iter().map(Binary::linkage)));
        let needed = Linkage::needed(&Vec::from_iter(&own), &Vec::from_iter(&others));
        parts.extend(needed.into_iter().map(|index| offered[index].clone()));
        spirv::Module::new(parts)
    }

    fn address_of(&self, variable: &str) -> Option<u64> {
        let name = CString::new(variable).ok()?;
        let mut modules = [self.handle]
            .into_iter()
            .chain(self.libraries().into_iter().map(|library| library.handle));
        modules.find_map(|module| {
            // SAFETY: a module's libraries last as long as it is used.
            output(|out| unsafe {
                zeModuleGetGlobalPointer(module, Text::of(&name), Out::to(&mut 0), out)
            })
            .ok()
        })
    }

    /// The error completes "a kernel is not checked if".
    fn build(&self, original: Handle, symbol: &str, passing: Passing) -> Result<Twin, String> {
        if self.code.is_empty() {
            return Err(
                "its module is machine code, from a cache or compiled ahead of time".into(),
            );
        }
        let (started, read) = (
            Instant::now(),
            self.read
                .get_or_init(|| self.read())
                .as_ref()
                .map_err(Error::to_string)?,
        );
        let (entry, properties) = (
            read.entry(symbol).ok_or(Error::NoSuchKernel.to_string())?,
            driver::properties_of(original).unwrap_or_default(),
        );
        if properties.arguments as usize != entry.parameters.len() {
            return Err("the driver counts other parameters than its code has".into());
        }
        let sub_group_size = Some(properties.sub_group).filter(|size| matches!(size, 8 | 16 | 32));
        let request = Request {
            kernel: symbol,
            passing,
            sub_group_size,
            unwritten: checker().sought_pattern().map(|pattern| pattern.0),
            address_of: &|variable| self.address_of(variable),
        };
        let Rewritten { code, checked } = read
            .instrument(&request)
            .map_err(|error| error.to_string())?;
        if checked.records() > Mailbox::MOST_RECORDS {
            return Err("it has too many accesses".into());
        }
        let (memory, no_room) = (
            memory::of(self.context, self.gpu),
            "there is no host memory for its records",
        );
        let mailbox = memory.mailbox().ok_or(no_room)?;
        let directory = checked
            .table
            .contains(&Word::Directory)
            .then(|| memory.directory().ok_or(no_room))
            .transpose()?;
        let module = self.create(&code).map_err(refusal)?;
        if checked.publishes_addresses {
            checker().allow_unknown_addresses();
        }
        let (count, seconds) = (checked.checks.len(), started.elapsed().as_secs_f64());
        sink::note(format_args!(
            "kernel {} has {count} checks, which took {seconds:.2} s to add",
            kernels::name(symbol)
        ));
        let loaded = Loaded {
            symbol: symbol.into(),
            checked,
            params: ranges(&entry.parameters),
            variables: Default::default(),
            lines: None,
            mailbox,
            directory,
        };
        Ok(Twin {
            module,
            kernel: checker().adopt_kernel(loaded),
            parameters: entry.parameters.clone(),
            group: entry.group_size,
        })
    }

    fn create(&self, code: &[u8]) -> Result<Handle, Status> {
        // The simulated GPU would otherwise build it at its launch, when it is too late to run the original.
        let eager: &[u8] = if simulator::is_beneath_level_zero() {
            b" -devsan-build-now"
        } else {
            b""
        };
        let flags = CString::new([&self.flags, eager].concat()).unwrap_or_default();
        let desc = ModuleDesc {
            format: abi::SPIRV,
            size: code.len() as u64,
            input: code.as_ptr().addr(),
            flags: flags.as_ptr().addr(),
            constants: 0,
        };
        // SAFETY: a launch in this context is being made, and the description outlives the call.
        output(|out| unsafe {
            zeModuleCreate(
                self.context,
                self.gpu,
                In::to(&Tagged::new(abi::MODULE_DESC, desc)),
                out,
                0,
            )
        })
    }
}

/// Completes "a kernel is not checked if".
pub fn refusal(status: Status) -> &'static str {
    if status.0 == abi::DEVICE_LOST {
        "its device has been lost"
    } else {
        "the driver refuses its checked form"
    }
}

/// The bytes of each parameter, if they follow each other.
fn ranges(parameters: &[Parameter]) -> Vec<Range<usize>> {
    let next = |end: &mut usize, parameter: &Parameter| {
        Some(std::mem::replace(end, *end + parameter.size())..*end)
    };
    parameters.iter().scan(0, next).collect()
}
