//! What is known of each client. `docs/findings.md` and `docs/options.md` have the same in words.
//!
//! Version 2 fingerprints pass over these frames, so a new mark changes some that users have stored.

use devsan_shadow::Memory;

use super::Mark::{Function, Header, Module, Package};
use super::Switch::{Costly, CostlyByGpu, Harmless, InPython};
use super::{Client, Mark, Owns, Pool, Switch, python};

const fn client(marks: &'static [Mark], owns: Owns) -> Client {
    let pool = None;
    Client { marks, owns, pool }
}

impl Client {
    const fn with_pool(self, name: &'static str, switch: Switch) -> Self {
        let (rivals, companion, takes) = (&[], None, None);
        let pool = Some(Pool {
            name,
            switch,
            rivals,
            companion,
            takes,
        });
        Self { pool, ..self }
    }

    const fn unless(mut self, rivals: &'static [(&'static str, Option<&'static str>)]) -> Self {
        self.pool.as_mut().expect("a pool").rivals = rivals;
        self
    }

    const fn taking(mut self, takes: fn(Memory, u64) -> bool) -> Self {
        self.pool.as_mut().expect("a pool").takes = Some(takes);
        self
    }

    const fn and(mut self, name: &'static str, value: &'static str) -> Self {
        self.pool.as_mut().expect("a pool").companion = Some((name, value));
        self
    }
}

pub(super) const TRITON: &str = "-packages/triton/";
pub(super) const INDUCTOR: &str = "/torch/_inductor/";
pub(super) const NUMBA: &str = "-packages/numba";
pub(super) const CUPY: &str = "-packages/cupy/";

/// Parts of the paths of CUDA's own headers, as its installer, conda and its wheels lay them out.
pub(super) static TOOLKIT_HEADERS: &[&str] = &["-linux/include/", "-packages/nvidia/"];

/// How the mangled name of a kernel starts, and the index of the parameter.
pub(super) static ARRAYS_OF_POINTERS: &[(&str, u16)] = &[
    ("_ZN2at6native29vectorized_elementwise_kernel", 2),
    ("_ZN2at6native27unrolled_elementwise_kernel", 2),
];

/// How the file names start of the libraries that launch no kernels but their own.
#[rustfmt::skip]
pub(super) static STOCK_LIBRARIES: &[&str] = &[
    "libtorch_cuda", "libtorch_hip", "libtorch_xpu", "libcublas", "libcudnn", "libcufft", "libcurand",
    "libcusolver", "libcusparse", "libnccl", "librocblas", "libhipblaslt", "libMIOpen", "librocfft",
    "librccl",
];

/// Those that copy structures of their workspaces to the host half written. Unlike cuBLAS, they have no call that downloads for the user.
pub(super) static SOLVERS: &[Mark] = &[Module("libcusolver"), Module("libcusparse")];

/// How the names start of the functions that give another process a handle to a buffer.
#[rustfmt::skip]
pub(super) static EXPORTERS: &[&str] = &[
    "zeMemGetIpcHandle", "umfGetIPCHandle", "_ZN4sycl3_V13ext6oneapi12experimental10ipc_memory3get",
    "cuIpcGetMemHandle", "cudaIpcGetMemHandle", "hipIpcGetMemHandle", "hipMemGetHandleForAddressRange",
    "hsa_amd_ipc_memory_create", "hsa_amd_portable_export_dmabuf",
];

/// How the file names start of the libraries that export the buffers of messages. NCCL does without
/// that if it has to.
#[rustfmt::skip]
pub(super) static MESSAGING_LIBRARIES: &[&str] = &[
    "libmpi.", "libmpi-", "libmpi_", "libmpich", "libfabric", "libucp.", "libucp-", "libuct", "libccl.",
];

/// How the file names start of the runtimes that throw or abort when a driver's call fails.
pub(super) static STOPPING_RUNTIMES: &[&str] =
    &["libsycl", "libur_adapter", "libomptarget", "libgomp-plugin"];

/// And of the libraries that such a runtime's calls pass through.
pub(super) static GO_BETWEENS: &[&str] = &["libumf", "libstdc++", "libgcc_s", "libLLVM"];

/// How the names of CuPy's own kernels start. It launches the user's in the same way.
pub(super) const STOCK_KERNELS: &str = "cupy_";

#[rustfmt::skip]
const PYTORCHS_ARRAYS: Owns = Owns::Arrays(&[
    Function("at::cuda::get*"), Function("at::cuda::set*"), Function("at::CUDAGenerator*"), Function("at::XPUGenerator*"),
    Function("at::native::_cudnn_init_dropout_state*"), Package(INDUCTOR),
]);

/// Clients whose frames are in stored fingerprints. Reports pass over them as wrappers, and not as a vendor's.
#[rustfmt::skip]
pub(super) static WRAPPERS: &[Client] = &[
    // Each of its extension modules keeps one byte of host memory for good.
    client(&[Package("-packages/dpnp/")], Owns::Arrays(&[Function("__pyx_tp_new_5dpctl_6memory_7_memory_MemoryUSMHost*")])),
];

#[rustfmt::skip]
pub(super) static CLIENTS: &[Client] = &[
    // The system.
    client(&[
        Module("libc.so"), Module("libpthread"), Module("ld-linux"), Module("libstdc++"),
        Module("libc++"), Module("libasan"), Module("libtsan"), Module("libpython"),
        Function("_start"), Header("/include/c++/"), Header("/rustc/"),
        // libFuzzer calls a harness one way when it fuzzes, and another when it replays.
        Function("fuzzer::Fuzzer*"), Function("fuzzer::RunOneTest*"),
        Function("fuzzer::MinimizeCrashInput*"), Header("/libfuzzer-sys-"),
    ], Owns::Nothing),

    // Runtimes, and their own front ends. What one allocates beneath a hook is never recorded.
    client(&[Module("libze_")], Owns::Nothing),
    client(&[Module("libhsa-runtime64")], Owns::Nothing),
    client(&[Module("libamdhip64"), Header("/include/hip/")], Owns::Nothing),
    client(&[
        Module("libcuda.so"), Module("libcudart"), Header("/include/cuda_runtime"),
        Header("/thrust/"), Function("cudaMalloc*"), Function("cudaHost*"), Function("cudaFree*"),
        Function("cudaMem*"), Function("cudaLaunch*"), Function("cudaDevice*"), Function("cudaStream*"),
        Function("cudaEvent*"), Function("__cudart*"), Function("libcudart_static_*"),
        Function("cudaGraph*"), Header("/include/crt/"), Header("/nvtx3/"),
    ], Owns::Nothing),

    // What nvcc and hipcc generate for a launch.
    client(&[Function("__device_stub__*"), Function("__wrapper__device_stub*")], Owns::Nothing),

    // Libraries that keep workspaces and caches until the process ends.
    client(&[
        Module("libcublas"), Module("libcudnn"), Module("libcufft"), Module("libcurand"),
        Module("libcusolver"), Module("libcusparse"), Module("libnccl"), Module("libnvshmem"),
        Module("libcupti"), Module("librocblas"), Module("libhipblaslt"), Module("libMIOpen"),
        Module("librocfft"), Module("librccl"), Module("libamdocl64"), Module("libmkl_"),
        Module("libdnnl"), Module("libccl."), Module("libmpi."), Module("libmpich"),
        Module("libmpi_"), Module("libopen-pal"), Module("libucp."), Module("libuct"),
        Module("libfabric"),
    ], Owns::Everything),

    // SYCL. With its pool off each free is a blocking one, which the hook for that makes up for.
    // The value keeps a pool that takes no size. With none at all, `async_free` fails or hangs.
    client(&[Module("libur_adapter_level_zero")], Owns::Slabs)
        .with_pool("SYCL's pool", Harmless("UR_L0_USM_ALLOCATOR", "1;;0"))
        .unless(&[
            ("UR_L0_DISABLE_USM_ALLOCATOR", Some("1")), ("SYCL_PI_LEVEL_ZERO_DISABLE_USM_ALLOCATOR", Some("1")),
            ("SYCL_PI_LEVEL_ZERO_USM_ALLOCATOR", None),
        ])
        .taking(|memory, size| matches!((memory, size), (Memory::Device, ..=0x40_0000) | (Memory::Host, ..=0x20_0000))),
    client(&[Module("libsycl")], Owns::Beneath(&["sycl::_V1::detail::DeviceGlobalMapEntry::*"])),
    client(&[
        Module("libur_"), Module("libumf"), Module("libDPCTLSyclInterface"),
        Header("/include/sycl/"), Package("-packages/dpctl/"),
    ], Owns::Nothing),

    // OpenMP.
    client(&[Module("libomptarget.rtl.level")], Owns::Nothing)
        .with_pool("LLVM's Level Zero pool", Harmless("LIBOMPTARGET_LEVEL_ZERO_MEMORY_POOL", "0")),
    client(&[Module("libomptarget"), Module("libLLVMOffload")], Owns::Nothing)
        .with_pool("LLVM offload's pool", Harmless("LIBOMPTARGET_MEMORY_MANAGER_THRESHOLD", "0")),
    client(&[Module("libomp."), Module("libomp-")], Owns::Nothing),
    client(&[Module("libgomp."), Module("libgomp-")], Owns::Beneath(&[
        "GOMP_OFFLOAD_init_device", "GOMP_OFFLOAD_load_image", "GOMP_OFFLOAD_run",
        "GOMP_OFFLOAD_async_run",
    ])),

    // Frameworks.
    client(&[Module("libc10_xpu")], PYTORCHS_ARRAYS).with_pool("PyTorch's cache for Intel GPUs", Switch::Missing),
    client(&[Module("libc10_cuda"), Module("libc10_hip")], PYTORCHS_ARRAYS).with_pool("PyTorch's cache", Switch::PyTorch),
    client(&[
        Module("libc10."), Module("libc10_"), Module("libtorch."), Module("libtorch_cpu"),
        Module("libtorch_cuda"), Module("libtorch_hip"), Package("-packages/torch/"),
    ], PYTORCHS_ARRAYS),
    // Its arrays cannot be told from the constants that it keeps with compiled code.
    client(&[
        Module("xla_cuda_plugin"), Module("xla_rocm_plugin"), Package("-packages/jax/"),
        Package("-packages/jaxlib/"),
    ], Owns::Everything)
        // With CUDA, `platform` gives each array whole 2 MiB pages.
        .with_pool("JAX's pool", CostlyByGpu {
            name: "XLA_PYTHON_CLIENT_ALLOCATOR", nvidia: "cuda_async", other: "platform",
        })
        // Only the pool can lend a GPU more memory than it has.
        .unless(&[("XLA_PYTHON_CLIENT_ALLOCATOR", Some("platform")), ("TF_FORCE_UNIFIED_MEMORY", None)])
        .and("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
    client(&[
        Package(CUPY), Package("-packages/cupy_backends/"), Package(python::FILE),
    ], Owns::Arrays(&[Package("/cupy/cuda/cufft."), Package("/cupy/random/_generator.py")]))
        .with_pool("CuPy's pool", InPython("DEVSAN_CUPY_POOL")),
    client(&[Package("-packages/numba_cuda/"), Package("-packages/numba/cuda/")], Owns::Arrays(&[]))
        .with_pool("Numba's queue of frees", Costly("NUMBA_CUDA_MAX_PENDING_DEALLOCS_COUNT", "0")),
    client(&[Package("-packages/cuda/core/"), Package("-packages/cuda/bindings/")], Owns::WhatOutlivesScopes),
    client(&[Package(TRITON), Module("__triton_launcher")], Owns::Nothing),
];
