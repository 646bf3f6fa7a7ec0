//! The `pools` option. A pool hands out parts of its slabs, and devsan sees only the slabs.

use std::ffi::{CString, c_char, c_int};

use devsan_shadow::StackId;
use hashbrown::HashSet;

use super::table::CLIENTS;
use super::{Pool, Switch, client_of};
use crate::options::{self, Pools};
use crate::process::dlsym::{self, Address};
use crate::process::stack;
use crate::report::record::Frame;

/// Sets the variables that `pools` asks for, but for those that the user has set. Clients read
/// them when they start, so this comes before any GPU call.
pub fn turn_pools_off() {
    type Setenv = unsafe extern "C" fn(*const c_char, *const c_char, c_int) -> c_int;
    // The C library's: a shell has a `setenv` of its own, which does not work before its `main`.
    let Some(setenv) = dlsym::find(libc::RTLD_NEXT, c"setenv") else {
        return;
    };
    let text = |text| CString::new(text).expect("the table holds no NUL");
    for pool in CLIENTS.iter().filter_map(|client| client.pool.as_ref()) {
        if let (&Switch::Harmless(name, off), Pools::Auto | Pools::Off)
        | (&Switch::Costly(name, off), Pools::Off) = (&pool.switch, options::get().pools)
        {
            let (name, off) = (text(name), text(off));
            // SAFETY: that is the type of `setenv`, and both arguments are C strings.
            unsafe {
                std::mem::transmute::<Address, Setenv>(setenv)(name.as_ptr(), off.as_ptr(), 0)
            };
        }
    }
}

/// For each client that used the GPU with its pool on, a sentence on what that hides.
pub fn pools_left_on() -> Vec<String> {
    // By the stacks, as clients unload their plugins and many are loaded but never used.
    let stacks = (1..).map_while(|number| stack::get(StackId(number)));
    let modules = stacks.flat_map(|stack| stack.calls.iter().filter_map(|call| call.module));
    let mut seen = HashSet::new();
    let frames = modules
        .filter(|&module| seen.insert(std::ptr::from_ref(module)))
        .map(|module| Frame {
            module: Some(module.path.to_string_lossy().into_owned()),
            ..Frame::default()
        });
    let pools = frames.filter_map(|frame| client_of(&frame)?.pool.as_ref());
    let mut sentences: Vec<_> = pools.filter(|it| it.is_on()).map(Pool::hides).collect();
    sentences.sort();
    sentences.dedup();
    sentences
}

impl Pool {
    pub(super) fn is_on(&self) -> bool {
        match self.switch {
            Switch::Harmless(name, off) | Switch::Costly(name, off) => {
                std::env::var_os(name).is_none_or(|value| value != off)
            }
            Switch::InCode(_) => true,
        }
    }

    fn hides(&self) -> String {
        let cure = match self.switch {
            Switch::Harmless(name, off) | Switch::Costly(name, off) => {
                match std::env::var_os(name) {
                    Some(_) => format!("{name}={off} turns it off"),
                    None => "pools=off turns it off".into(),
                }
            }
            Switch::InCode(call) => format!("unless the program called {call}"),
        };
        format!(
            "{} hides leaks, overflows and stale uses of the buffers in it ({cure})",
            self.name
        )
    }
}
