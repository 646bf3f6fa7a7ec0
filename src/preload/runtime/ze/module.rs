//! Modules, and their variables.

use devsan_shadow::{DeviceId, Family, Span};

use super::abi::{Desc, Handle, ModuleDesc, Opaque, Status};
use super::calls::calls;
use super::{API, checked, device};
use crate::checker::{Call, Code};
use crate::process::checker;
use crate::sys::{In, Lock, Map, Out, Text, map};

const FAMILY: Family = Family(&"zeModuleDestroy");

static MODULES: Lock<Map<Handle, DeviceId>> = Lock::new(map());

calls! { pub static CALLS, exported = true;
    After fn zeModuleCreate(context: Handle, gpu: Handle, desc: Desc<ModuleDesc>, out: Out<Handle>, log: Opaque) =
        |call, pass, _| checker().with_memory(pass).on_success(|| {
            let device = device::attach(context, gpu);
            MODULES.lock().insert(out.value(), device);
            checked::module::created(call, out.value(), (context, gpu), desc);
        });
    After fn zeModuleDynamicLink(count: u32, modules: In<Handle>, log: Opaque) =
        // SAFETY: the driver has just read so many.
        |_, pass, _| pass().on_success(|| checked::module::linked(unsafe { modules.array(count) }));
    After fn zeModuleGetGlobalPointer(module: Handle, name: Text, size: Out<u64>, out: Out<u64>) =
        |call, pass, _| pass().on_success(|| adopt(call, module, name));
    Before fn zeModuleDestroy(module: Handle) = |_, pass, _| {
        MODULES.lock().remove(&module);
        checked::module::destroy(module);
        checker().unload(API.id(module));
        pass()
    };
}

fn adopt(call: &Call, module: Handle, name: Text) {
    // The program may have asked for only one of the two.
    let Span { mut start, mut len } = Span::default();
    // SAFETY: the driver has just accepted the module and the name.
    let status =
        unsafe { zeModuleGetGlobalPointer(module, name, Out::to(&mut len), Out::to(&mut start)) };
    let device = MODULES.lock().get(&module).copied();
    if let Some(device) = device.filter(|_| status.is_ok()) {
        checker().adopt_global(call, device, API.id(module), FAMILY, Span::new(start, len));
    }
}
