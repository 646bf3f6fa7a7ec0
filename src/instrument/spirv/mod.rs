//! SPIR-V, as Level Zero takes it.
//!
//! [`provenance`] follows each address back to its object, through calls and private memory, and once for each path of
//! calls. A [`plan`] says which accesses need a check, and [`emit`] copies the functions on the way to those. So no
//! bounds travel with pointers, each check has one stack of the user's, and the rest of an unoptimized kernel stays as it is.

mod access;
mod emit;
mod grammar;
mod lines;
mod link;
mod module;
mod plan;
mod provenance;
mod unwritten;

use std::collections::{BTreeMap, BTreeSet};

use devsan_spirv::Id;
use devsan_spirv::names::Op;
pub use devsan_spirv::{Binary, Entry, Linkage, Parameter};

pub use self::module::Module;
use self::plan::Plan;
use self::provenance::Provenance;
use crate::{Checked, Error, Form, Rewritten};

/// Drivers have room for 2 KiB of arguments or more.
pub const MOST_WORDS: usize = 128;

/// How a twin's last parameter brings its table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Passing {
    ByValue,
    /// For a launch that is recorded once, and may have other bounds at each run.
    ByAddress,
}

pub struct Request<'a> {
    pub kernel: &'a str,
    pub passing: Passing,
    /// That of the original. A compiler may choose another for the twin, which would change what sub-groups compute.
    pub sub_group_size: Option<u32>,
    /// The pattern of unwritten memory, if the twin is to look for that.
    pub unwritten: Option<u32>,
    /// Where the original has a variable, which the two must share.
    pub address_of: &'a dyn Fn(&str) -> Option<u64>,
}

fn unsupported<T>(what: &str) -> Result<T, Error> {
    Err(Error::Unsupported(what.into()))
}

impl Module {
    pub fn instrument(&self, request: &Request) -> Result<Rewritten<Vec<u8>>, Error> {
        let entry = self.entry(request.kernel).ok_or(Error::NoSuchKernel)?;
        let provenance = Provenance::of(self, entry)?;
        let plan = Plan::of(&provenance, entry, request.unwritten);
        if plan.checked.table.len() > MOST_WORDS {
            return unsupported("has too many pointers");
        }
        let mut binary =
            emit::twin(&provenance, &plan, entry, request.passing).ok_or_else(module::damaged)?;
        self.share_variables(&mut binary, &provenance.published, request)?;
        request
            .sub_group_size
            .inspect(|&size| binary.fix_sub_group_size(size, |_| true));
        let names = self.parameter_names(provenance.frames[0].function);
        Ok(Rewritten {
            code: binary.bytes(),
            checked: Checked {
                form: Form::Spirv,
                names,
                publishes_addresses: !provenance.published.is_empty(),
                ..plan.checked
            },
        })
    }

    fn parameter_names(&self, kernel: usize) -> BTreeMap<usize, String> {
        let parameters = self.instructions()[kernel + 1..]
            .iter()
            .take_while(|next| next.op() == Op::FunctionParameter);
        let name = |(index, parameter): (usize, &devsan_spirv::Instruction)| {
            let name = self.name_of(*parameter.operands.get(1)?)?;
            Some((
                index,
                name.strip_prefix(lines::CAPTURED)
                    .filter(|name| !name.starts_with(|c: char| c == '_' || c.is_numeric()))?
                    .into(),
            ))
        };
        parameters.enumerate().filter_map(name).collect()
    }

    /// A twin may have its own copy of a constant, unless the address of that matters.
    fn share_variables(
        &self,
        twin: &mut Binary,
        published: &BTreeSet<Id>,
        request: &Request,
    ) -> Result<(), Error> {
        if twin
            .linkage()
            .imports
            .iter()
            .any(|name| self.misfits.contains(name))
        {
            return unsupported("imports something with another type than its definition has");
        }
        let mut placed = Vec::new();
        for parts in twin.parts() {
            if let (Op::Variable, &[_, id, ..]) = parts
                && (self.is_mutable_variable(id) || published.contains(&id))
            {
                let mut names = self
                    .variables
                    .iter()
                    .filter(|variable| variable.id == id)
                    .flat_map(|variable| variable.names.iter().rev());
                match names.find_map(|name| (request.address_of)(name)) {
                    Some(address) => placed.push((id, address as usize)),
                    None => {
                        return unsupported(
                            "uses a variable whose address the driver does not tell",
                        );
                    }
                }
            }
        }
        twin.place(&placed);
        Ok(())
    }
}
