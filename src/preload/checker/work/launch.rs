//! Kernels, and which of their arguments are taken for pointers.

use std::sync::OnceLock;

use devsan_shadow::{
    BufferRef, Finding, Kernel, KernelId, Located, Problem, Role, Span, StackId, Step, Use, Uses,
    Work,
};

use crate::checker::canaries::Reason;
use crate::checker::{Call, Checker, Counter};
use crate::clients;

const WORD: usize = size_of::<u64>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParamKind {
    /// One, or an array of nothing else.
    Pointer,
    /// A structure may have stale pointers in fields that are never read. So its words tie the
    /// kernel to buffers for the sake of later reports, and are never a finding themselves.
    Aggregate,
    /// The runtime knows only its size. One word is taken for a pointer, and more for a structure.
    Untyped,
}

/// One parameter of a kernel. Those that are known to hold no pointer are left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Param {
    pub index: u16,
    /// Among all the arguments, when they come as one block.
    pub offset: usize,
    pub size: usize,
    pub kind: ParamKind,
}

impl Param {
    #[inline]
    pub(in crate::checker) fn role(&self) -> Role {
        match (self.kind, self.size) {
            (ParamKind::Pointer, _) | (ParamKind::Untyped, WORD) => Role::Argument(self.index),
            _ => Role::Indirect,
        }
    }
}

#[inline]
pub(in crate::checker) fn words(argument: &[u8]) -> impl Iterator<Item = u64> {
    let (words, _) = argument.as_chunks::<WORD>();
    words.iter().map(|&word| u64::from_ne_bytes(word))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    pub name: KernelId,
    pub params: Vec<Param>,
    /// It may also follow pointers that devsan cannot see.
    pub anywhere: bool,
    pub launcher: Launcher,
}

/// For a framework's own kernel, the native frames that every launch of it starts with.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Launcher(OnceLock<Option<StackId>>);

impl Launcher {
    /// Returns whether the kernel is a framework's own. A first launch finds that out.
    #[inline]
    fn abridge_if_stock(&self, call: &Call) -> bool {
        let Some(&native) = self.0.get() else {
            let native = clients::stock_launcher(call.site().stack);
            let _ = self.0.set(native);
            return native.is_some();
        };
        native.inspect(|&native| call.abridge(native)).is_some()
    }
}

impl Checker {
    /// Hooks should keep the result with the kernel's handle.
    pub fn signature(&self, name: &str, mut params: Vec<Param>, anywhere: bool) -> Signature {
        params.retain(|param| param.size >= WORD);
        let array = clients::array_of_pointers(name);
        for param in params.iter_mut().filter(|param| Some(param.index) == array) {
            param.kind = ParamKind::Pointer;
        }
        let name = self.state().shadow.kernel(name);
        let name = name.unwrap_or_else(|last| {
            self.warn(
                "there are too many kernels to keep their names; reports leave new ones unnamed",
            );
            last
        });
        Signature {
            name,
            params,
            anywhere,
            launcher: Launcher::default(),
        }
    }

    /// Checks a launch before it is made, and returns it as a step. `read` gives the bytes of an
    /// argument, or none. A stale argument is reported but the launch goes ahead: its buffer is most
    /// likely in quarantine, where it does no harm.
    #[inline]
    pub fn launch<'a>(
        &self,
        call: &Call,
        signature: &Signature,
        read: impl Fn(&Param) -> &'a [u8],
    ) -> Step {
        self.sink.count(Counter::OtherCalls);
        let Signature { name, anywhere, .. } = *signature;
        let is_stock = signature.launcher.abridge_if_stock(call);
        let (bounds, mut uses) = (self.index.bounds(), Uses::new());
        for param in &signature.params {
            let role = param.role();
            for address in words(read(param)).filter(|word| bounds.contains(word)) {
                let used = match self.index.locate(Span::new(address, 1)) {
                    Located::Inside(buffer) if self.index.starts_at(buffer, address) => {
                        Some(Use { buffer, role })
                    }
                    Located::Inside(buffer) => Some(Use {
                        buffer,
                        role: role.within(),
                    }),
                    Located::Outside => None,
                    Located::Unsure => self.check_argument(call, name, role, address),
                };
                let is_repeat = |used: &Use| role == Role::Indirect && uses.last() == Some(used);
                let used = used.filter(|usage| !is_repeat(usage));
                if let Some(used) = used {
                    uses.push(used);
                }
            }
        }
        Step::Work(Work {
            site: call.site(),
            kernel: Some(Kernel {
                name,
                anywhere,
                is_stock,
            }),
            uses,
            downloads: None,
        })
    }

    /// A launch of which nothing is known, as a step. `name` is for reports.
    pub fn launch_unknown(&self, call: &Call, name: &str) -> Step {
        self.launch(call, &self.signature(name, Vec::new(), true), |_| &[])
    }

    /// Sees to it that a write anywhere in a freed buffer is found, from the next launch on.
    pub(in crate::checker) fn poison_whole(&self, buffer: BufferRef) {
        self.poison_freed_arrays();
        let state = self.state();
        let record = state
            .shadow
            .get(buffer)
            .filter(|_| state.shadow.is_poisoned_in_part(buffer));
        let attached = record.and_then(|record| state.devices.get(&record.device).cloned());
        drop(state);
        let Some(attached) = attached else { return };
        self.poll_blocks(&[buffer], None);
        if self
            .state()
            .shadow
            .get(buffer)
            .is_some_and(|record| record.busy_until().is_some())
        {
            self.poison_whole_in_order(&attached, buffer);
        } else {
            self.verify(&[buffer], Reason::default());
            self.state().shadow.poison_whole(buffer);
        }
    }

    #[cold]
    fn check_argument(
        &self,
        call: &Call,
        kernel: KernelId,
        role: Role,
        address: u64,
    ) -> Option<Use> {
        let stack = call.site().stack;
        let checked = {
            let shadow = &self.state().shadow;
            let takes_only_starts =
                || clients::takes_only_starts(&shadow.kernel_name(kernel), stack);
            shadow.check_argument(address, role, takes_only_starts)
        };
        let finding = match checked {
            Ok(used) => {
                let suspect = used.filter(|usage| self.state().shadow.is_suspect(usage));
                suspect.inspect(|usage| self.poison_whole(usage.buffer));
                return used;
            }
            Err(finding) if self.has_new_owner(&finding, true) => return None,
            Err(finding) => finding,
        };
        let kernel = {
            let shadow = &mut self.state().shadow;
            shadow.note_misuse(address);
            Some(shadow.kernel_name(kernel))
        };
        self.report(
            call,
            Finding {
                problem: Problem::StaleUse {
                    role,
                    len: None,
                    kernel,
                },
                ..*finding
            },
        );
        None
    }
}
