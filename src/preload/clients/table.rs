//! What is known of each client. `docs/support.md` has the same in words.

use super::Mark::{Function, Header, Module, Package};
use super::Switch::{Costly, CostlyByGpu, Harmless, InCode};
use super::{Client, Mark, Owns, Pool, Switch};

const fn client(marks: &'static [Mark], owns: Owns) -> Client {
    let pool = None;
    Client { marks, owns, pool }
}

impl Client {
    const fn with_pool(self, name: &'static str, switch: Switch) -> Self {
        let pool = Some(Pool { name, switch });
        Self { pool, ..self }
    }
}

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
        Function("cudaGraph*"), Header("/include/crt/"),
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
    client(&[Module("libur_adapter_level_zero")], Owns::Slabs)
        .with_pool("SYCL's pool", Harmless("UR_L0_DISABLE_USM_ALLOCATOR", "1")),
    client(&[
        Module("libur_"), Module("libumf"), Module("libsycl"), Module("libDPCTLSyclInterface"),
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

    // Frameworks. Python does not promise to free its objects at exit, with a pool or without.
    client(&[
        Module("libc10."), Module("libc10_"), Module("libtorch."), Module("libtorch_cpu"),
        Module("libtorch_cuda"), Module("libtorch_hip"), Package("-packages/torch/"),
    ], Owns::Everything)
        .with_pool("PyTorch's cache", Costly("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")),
    client(&[
        Module("xla_cuda_plugin"), Module("xla_rocm_plugin"), Package("-packages/jax/"),
        Package("-packages/jaxlib/"),
    ], Owns::Everything)
        // With CUDA, `platform` gives each array whole 2 MiB pages.
        .with_pool("JAX's pool", CostlyByGpu {
            name: "XLA_PYTHON_CLIENT_ALLOCATOR", nvidia: "cuda_async", other: "platform",
        }),
    client(&[Package("-packages/cupy/"), Package("-packages/cupy_backends/")], Owns::Everything)
        .with_pool("CuPy's pool", InCode("cupy.cuda.set_allocator(None)")),
    client(&[Package("-packages/triton/")], Owns::Nothing),
];
