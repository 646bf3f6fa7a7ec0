//! The frames that a version 1 fingerprint passes over. Users have stored those fingerprints, so these
//! lists never change, whatever devsan learns of other libraries.

use super::record::Frame;

/// How the file names of modules start.
#[rustfmt::skip]
const MODULES: &[&str] = &[
    "ld-linux", "libDPCTLSyclInterface", "libLLVMOffload", "libMIOpen", "libamdhip64", "libasan",
    "libc++", "libc.so", "libc10.", "libc10_", "libcublas", "libcuda.so", "libcudart", "libcudnn",
    "libcufft", "libcupti", "libcurand", "libcusolver", "libcusparse", "libgomp-", "libgomp.",
    "libhipblaslt", "libhsa-runtime64", "libnccl", "libnvshmem", "libomp-", "libomp.",
    "libomptarget", "libpthread", "libpython", "librccl", "librocblas", "librocfft", "libstdc++",
    "libsycl", "libtorch.", "libtorch_cpu", "libtorch_cuda", "libtorch_hip", "libtsan", "libumf",
    "libur_", "libur_adapter_level_zero", "libze_", "xla_cuda_plugin", "xla_rocm_plugin",
];

/// Parts of the path of a module, or of a source file that has no module.
#[rustfmt::skip]
const PACKAGES: &[&str] = &[
    "-packages/cupy/", "-packages/cupy_backends/", "-packages/dpctl/", "-packages/jax/",
    "-packages/jaxlib/", "-packages/torch/", "-packages/triton/", "<devsan>",
];

/// Parts of the path of a source file.
#[rustfmt::skip]
const HEADERS: &[&str] = &[
    "/include/c++/", "/include/crt/", "/include/cuda_runtime", "/include/hip/", "/include/sycl/",
    "/libfuzzer-sys-", "/rustc/", "/thrust/",
];

/// How the names of functions start. `_start` has to match whole.
#[rustfmt::skip]
const FUNCTIONS: &[&str] = &[
    "__cudart", "__device_stub__", "__wrapper__device_stub", "cudaDevice",
    "cudaEvent", "cudaFree", "cudaGraph", "cudaHost", "cudaLaunch", "cudaMalloc", "cudaMem",
    "cudaStream", "fuzzer::Fuzzer", "fuzzer::MinimizeCrashInput", "fuzzer::RunOneTest",
    "libcudart_static_",
];

pub(super) fn contains(frame: &Frame) -> bool {
    let (module, file) = (frame.module.as_deref(), frame.file.as_deref());
    let name = module
        .and_then(|path| path.rsplit('/').next())
        .unwrap_or_default();
    let function = frame.function.as_deref().unwrap_or_default();
    MODULES.iter().any(|start| name.starts_with(start))
        || PACKAGES
            .iter()
            .any(|part| module.or(file).unwrap_or_default().contains(part))
        || HEADERS
            .iter()
            .any(|part| file.unwrap_or_default().contains(part))
        || FUNCTIONS.iter().any(|start| function.starts_with(start))
        || function == "_start"
}
