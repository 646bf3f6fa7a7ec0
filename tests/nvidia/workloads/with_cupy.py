"""CuPy and the libraries below it. Unless the argument is "pooled", the pool is off, and a kernel
fills that many elements of a 1000-element array."""

import sys

import cupy

SOURCE = """extern "C" __global__ void fill_with_ones(float *values, int count) {
    if (threadIdx.x < count) values[threadIdx.x] = 1;
}"""

count = 1000
if sys.argv[1] != "pooled":
    cupy.cuda.set_allocator(None)
    count = int(sys.argv[1])

values = cupy.zeros(1000, cupy.float32)
cupy.RawKernel(SOURCE, "fill_with_ones")((1,), (1024,), (values, cupy.int32(count)))
matrix = cupy.random.default_rng(0).random((100, 100))
solution = cupy.linalg.solve(matrix @ matrix.T, cupy.asarray(list(range(100)), float))
print(values.get().sum(), cupy.sort(abs(cupy.fft.fft(solution))).get().tolist())
