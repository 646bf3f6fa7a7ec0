//! The integration tests that are more than one program: a module for each area.

mod arrays;
mod baseline;
mod cli;
mod cuda;
mod delivery;
mod inject;
#[allow(dead_code)]
#[path = "../../src/preload/runtime"]
mod runtime {
    pub mod cuda_like {
        pub mod abi;
    }
}
mod doctor;
mod frameworks;
mod fuzzing;
mod gate;
mod googletest;
mod hip;
mod host_heap;
mod hsa;
mod installed;
mod kernels;
mod launches;
mod layers;
mod library;
mod manual;
mod memory;
mod merging;
mod neighbours;
mod openmp;
mod packages;
mod page;
mod pytest;
mod reading;
mod release;
mod report;
mod rewriter;
mod runners;
mod sharing;
mod signals;
mod simulated;
mod stacks;
mod stress;
#[path = "../support/mod.rs"]
mod support;
mod sycl;
mod ze;
