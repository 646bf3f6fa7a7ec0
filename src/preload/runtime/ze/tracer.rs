//! The route of `ze_route=tracer`: callbacks of the loader's tracing layer, which also sees the
//! calls that no preloaded symbol does. A call that another route has taken is not checked again.
//!
//! A prologue can rewrite a call's arguments and an epilogue its outputs, but neither can skip it
//! or change its result. So where a hook makes another call than the program's, or none, the
//! program's is turned into a decoy with the right result.

use std::cell::Cell;
use std::ffi::{CString, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use devsan_shadow::Time;
use libloading::os::unix::Library;

use super::abi::{self, DeviceDesc, Handle, HostDesc, Opaque, Status, Tagged, TracerDesc};
use super::append::Append;
use super::calls::{Arguments, Pretend, Reply, Traced};
use super::memory::{self, zeMemAllocHost, zeMemFree};
use super::objects::{self, Appending};
use super::{CORE, unchecked};
use crate::checker::{Call, Code, Free, NOWHERE, output};
use crate::options::{self, ZeRoute};
use crate::process::hook::Watched;
use crate::process::{self, contained, reentry};
use crate::report::sink;
use crate::sys::{self, In, Out, library};

/// When the body of a hook runs, in a call that the tracing layer makes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// In the prologue, taking success for granted.
    Before,
    /// In the epilogue, with the call's result.
    After,
    /// In the epilogue of a call that may block.
    Wait,
    /// In the prologue to rewrite the arguments, and in the epilogue to rewrite the outputs.
    Twice,
    /// The prologue checks a command, and the epilogue notes it.
    Around,
    /// The prologue allocates. The call itself gets one byte, which the epilogue frees.
    Allocating,
    /// The prologue frees. If the block goes into quarantine, the call itself frees one byte.
    Freeing,
}

pub type Callback = unsafe extern "C" fn(Arguments, Status, usize, &mut Carried);

/// The word that the layer keeps from a prologue to its epilogue. It starts as zero.
pub type Carried = Option<Box<Prepared>>;

#[derive(Default)]
pub struct Prepared {
    began: Time,
    /// The arguments that were rewritten, each with its own value.
    replaced: Vec<(*mut u64, u64)>,
    append: Option<(Append, Option<Appending>)>,
    allocated: Option<u64>,
}

thread_local! {
    static TRACING: Cell<bool> = const { Cell::new(false) };
}

/// Whether the call that is being served can still be left unmade.
pub fn can_refuse() -> bool {
    !TRACING.get()
}

pub fn is_chosen() -> bool {
    options::get().ze_route == ZeRoute::Tracer
}

/// Does nothing the second time.
pub fn start() {
    static STARTED: AtomicBool = AtomicBool::new(false);
    if is_chosen() && !STARTED.swap(true, Relaxed) && register().is_none() {
        sink::warn(
            "ze_route=tracer needs Level Zero's libze_tracing_layer.so.1, which could not be used",
        );
    }
}

/// Goes to the layer itself, which the loader will find loaded. The loader's `zelTracerCreate`
/// would need `zeInit`, and that must be left to the program.
fn register() -> Option<()> {
    #[derive(Default)]
    #[repr(C)]
    struct Table {
        create: Option<unsafe extern "C" fn(&Tagged<TracerDesc>, &mut Handle) -> Status>,
        others: [Opaque; 3],
        enable: Option<unsafe extern "C" fn(Handle, u8) -> Status>,
        later_additions: [Opaque; 16],
    }
    type GetTable = unsafe extern "C" fn(u32, &mut Table) -> Status;
    type Register = unsafe extern "C" fn(Handle, u32, Callback) -> Status;
    const VERSION_1_0: u32 = 1 << 16;

    let flags = libc::RTLD_LAZY | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
    // SAFETY: the user asked for the layer, and the types are those of its headers.
    unsafe {
        let layer = Library::open(Some("libze_tracing_layer.so.1"), flags)
            .ok()?
            .into_raw();
        let find = |name: String| {
            library::find(layer, &CString::new(name).ok()?).map(|address| address.as_ptr())
        };
        let (mut table, mut tracer) = (Table::default(), 0);
        let get_table = std::mem::transmute::<*mut c_void, GetTable>(find(
            "zelGetTracerApiProcAddrTable".into(),
        )?);
        get_table(VERSION_1_0, &mut table).result().ok()?;
        table.create?(
            &Tagged::new(abi::TRACER_DESC, TracerDesc { data: 0 }),
            &mut tracer,
        )
        .result()
        .ok()?;
        for traced in CORE
            .iter()
            .flat_map(|calls| calls.traced)
            .map(|describe| describe())
        {
            // An older layer lacks the newer calls, and so does its loader.
            let Some(register) = find(format!("zelTracer{}RegisterCallback", &traced.name[2..]))
            else {
                continue;
            };
            let register = std::mem::transmute::<*mut c_void, Register>(register);
            register(tracer, abi::PROLOGUE, traced.prologue)
                .result()
                .ok()?;
            register(tracer, abi::EPILOGUE, traced.epilogue)
                .result()
                .ok()?;
        }
        sys::set_variable("ZE_ENABLE_TRACING_LAYER", "1");
        table.enable?(tracer, 1).result().ok()
    }
}

/// # Safety
/// The arguments must be those that the layer gave for this call.
pub unsafe fn prologue(traced: &Traced, arguments: Arguments, carried: &mut Carried) {
    serve(traced, arguments, process::now(), |serving| {
        *carried = Some(Box::new(serving.prepare()))
    });
}

/// # Safety
/// The arguments must be those that the layer gave for this call.
pub unsafe fn epilogue(
    traced: &Traced,
    arguments: Arguments,
    status: Status,
    carried: &mut Carried,
) {
    // There is nothing from a prologue that left the call alone.
    if let Some(prepared) = carried.take() {
        serve(traced, arguments, prepared.began, |serving| {
            serving.conclude(status, *prepared);
            status.watched(serving.call);
        });
    }
}

#[inline(never)]
fn serve(traced: &Traced, arguments: Arguments, began: Time, work: impl FnOnce(Serving)) {
    if !reentry::is_nested() {
        unchecked::note_call();
        TRACING.set(true);
        contained(|| {
            work(Serving {
                traced,
                arguments,
                call: &process::call(traced.name).since(began),
            })
        });
        TRACING.set(false);
    }
}

struct Serving<'a> {
    traced: &'a Traced,
    arguments: Arguments,
    call: &'a Call<'a>,
}

// Descriptors that ask for nothing special.
static PLAIN_DEVICE: Tagged<DeviceDesc> = Tagged::new(
    abi::DEVICE_DESC,
    DeviceDesc {
        flags: 0,
        ordinal: 0,
    },
);
static PLAIN_HOST: Tagged<HostDesc> = Tagged::new(abi::HOST_DESC, HostDesc { flags: 0 });

impl Serving<'_> {
    fn run(&self, pretend: Pretend) -> Reply {
        // SAFETY: the layer gave these arguments to this call's callback.
        unsafe { (self.traced.run)(self.call, self.arguments, pretend) }
    }

    fn succeeds(&self, pretend: Pretend) -> bool {
        matches!(self.run(pretend), Reply::Done(Status::SUCCESS))
    }

    /// Where the argument of this name is, if it is a word.
    fn place(&self, name: &str) -> Option<*mut u64> {
        let index = self
            .traced
            .arguments
            .iter()
            .position(|&argument| argument == (name, size_of::<u64>()))?;
        // SAFETY: there is a pointer for each argument.
        Some(unsafe { self.arguments.0.add(index).read() }.cast())
    }

    fn word(&self, name: &str) -> u64 {
        // SAFETY: the argument is a word, and lives until the call returns.
        self.place(name).map_or(0, |place| unsafe { place.read() })
    }

    fn out(&self) -> Out<'_, u64> {
        // SAFETY: every allocation call has an argument of this name and type.
        self.place("out").map_or(Out::NULL, |place| unsafe {
            place.cast::<Out<u64>>().read()
        })
    }

    fn prepare(&self) -> Prepared {
        let mut prepared = Prepared {
            began: process::now(),
            ..Prepared::default()
        };
        let reached_driver = Cell::new(false);
        let driver_answers = |answer| {
            reached_driver.set(true);
            answer
        };
        let mut replace = |name, value| {
            // SAFETY: the argument is a word, which a prologue may rewrite.
            prepared.replaced.extend(
                self.place(name)
                    .map(|place| (place, unsafe { place.replace(value) })),
            );
        };
        match self.traced.phase {
            Phase::After | Phase::Wait => {}
            Phase::Before => drop(self.run(&|| Some(Status::SUCCESS))),
            Phase::Twice => {
                replace("address", self.word("address"));
                self.run(&|| Some(Status(abi::NOT_READY)));
            }
            Phase::Around => match self.run(&|| None) {
                Reply::Append(append) if append.is_refused() => replace("size", 0),
                Reply::Append(append) => {
                    prepared.append = Some((
                        append,
                        objects::begin_append(self.word("list")).map(|appending| appending.1),
                    ));
                }
                Reply::Done(_) => {}
            },
            Phase::Allocating if self.succeeds(&|| driver_answers(None)) => {
                replace("size", 1);
                replace("align", 0);
                replace("on_device", (&raw const PLAIN_DEVICE) as u64);
                replace("on_host", (&raw const PLAIN_HOST) as u64);
                prepared.allocated = self.out().get();
            }
            // What the driver has refused it will refuse again. An injected failure needs a reason.
            Phase::Allocating if reached_driver.get() => {}
            Phase::Allocating => replace("size", i64::MAX as u64),
            Phase::Freeing => {
                replace("address", self.word("address"));
                let accepted = self.succeeds(&|| driver_answers(Some(Status::SUCCESS)));
                if !reached_driver.get() {
                    replace(
                        "address",
                        accepted
                            .then(|| self.one_byte())
                            .flatten()
                            .unwrap_or(NOWHERE),
                    );
                }
            }
        }
        prepared
    }

    fn one_byte(&self) -> Option<u64> {
        // SAFETY: a free in this context has just been accepted.
        output(|out| unsafe {
            zeMemAllocHost(self.word("context"), In::to(&PLAIN_HOST), 1, 0, out)
        })
        .ok()
    }

    fn conclude(
        &self,
        status: Status,
        Prepared {
            replaced,
            append,
            allocated,
            ..
        }: Prepared,
    ) {
        // The program's own tracers come after this one, and should see the program's own call.
        for (place, value) in replaced.into_iter().rev() {
            // SAFETY: the call has not returned, so its arguments are still there.
            unsafe { place.write(value) };
        }
        if matches!(self.traced.phase, Phase::After | Phase::Wait | Phase::Twice) {
            self.run(&|| Some(status));
        }
        if let Some((append, _appending)) = append {
            append.complete(self.call, || status);
        }
        if let Some(buffer) = allocated {
            let context = self.word("context");
            // SAFETY: the byte is the decoy's, and the buffer one that the program will never see.
            unsafe {
                if status.is_ok() {
                    zeMemFree(context, self.out().value());
                    self.out().set(buffer);
                } else {
                    let request = Free::new(buffer, &[memory::FAMILY]);
                    memory::free(self.call, context, request, |base| zeMemFree(context, base));
                }
            }
        }
    }
}
