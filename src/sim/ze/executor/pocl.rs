//! The faults of PoCL 7.1 that a module has to get past.

use std::collections::HashSet;
use std::mem;

use devsan_spirv::names::{MemoryAccess, Op, StorageClass};
use devsan_spirv::{Binary, Id, Instruction};

/// PoCL runs an operation of a sub-group as a barrier of the whole work-group, and computes garbage if some sub-groups leave it out.
pub const NO_DIVERGENCE: &str = "its sub-groups may take different paths, which PoCL cannot do; install the package intel-opencl-rt (conda-forge)";

/// The module as PoCL is to get it. An error completes "a kernel is skipped if".
pub fn prepare(bytes: &[u8]) -> Result<Vec<u8>, String> {
    let mut modules = Binary::read_all(bytes).ok_or("its module is damaged")?;
    if modules.iter().any(passes_events) {
        return Err("its module passes events to functions, at which PoCL would crash; compile it with -O1 or more".into());
    }
    modules
        .iter_mut()
        .filter(|module| synchronizes(module))
        .for_each(keep_variables_private);
    Ok(modules.iter().flat_map(Binary::bytes).collect())
}

/// Whether a function takes or returns the event of a copy, or the address of a private one.
fn passes_events(module: &Binary) -> bool {
    let mut events = Vec::new();
    module.parts().any(|parts| {
        match parts {
            (Op::TypeEvent, &[id]) => events.push(id),
            (Op::TypePointer, &[id, class, to])
                if class == StorageClass::Function as u32 && events.contains(&to) =>
            {
                events.push(id)
            }
            (Op::TypeFunction, [_, kinds @ ..]) => {
                return kinds.iter().any(|kind| events.contains(kind));
            }
            _ => {}
        }
        false
    })
}

/// Whether a work-item may have to wait for others, which on a CPU it also does in an operation of its group or sub-group.
fn synchronizes(module: &Binary) -> bool {
    let is_collective = |op: Op| {
        ["Barrier", "Group", "Subgroup"]
            .iter()
            .any(|word| format!("{op:?}").contains(word))
    };
    let ops = HashSet::<Op>::from_iter(module.parts().map(|(op, _)| op));
    ops.into_iter().any(is_collective)
}

/// PoCL's method `cbs` gives each work-item its own copy of a variable only if the variable is named on both sides of a barrier.
/// One that is reached there through a pointer is shared, which gives wrong results. So each function names its variables as it
/// begins and as it returns, in a copy that has no effect and that the optimizer must keep.
fn keep_variables_private(module: &mut Binary) {
    let mention = |&variable: &Id| {
        Instruction::new(
            Op::CopyMemory,
            &[variable, variable, MemoryAccess::VOLATILE.bits()],
        )
    };
    let (mut variables, mut mentioned) = (Vec::new(), 0);
    for instruction in mem::take(&mut module.instructions) {
        match instruction.parts() {
            (Op::Function, _) => (variables, mentioned) = (Vec::new(), 0),
            (Op::Variable, &[_, id, class, ..]) if class == StorageClass::Function as u32 => {
                variables.push(id)
            }
            (Op::Line | Op::NoLine, _) => {}
            (Op::Return | Op::ReturnValue, _) => {
                module.instructions.extend(variables.iter().map(mention))
            }
            _ => {
                module
                    .instructions
                    .extend(variables[mentioned..].iter().map(mention));
                mentioned = variables.len();
            }
        }
        module.instructions.push(instruction);
    }
}
