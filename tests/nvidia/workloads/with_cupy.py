"""CuPy and the libraries below it. A kernel fills as many elements of a 1000-element array as the
argument says."""

import sys

import cupy

SOURCE = """extern "C" __global__ void fill_with_ones(float *values, int count) {
    if (threadIdx.x < count) values[threadIdx.x] = 1;
}"""

count = int(sys.argv[1])
values = cupy.zeros(1000, cupy.float32)
cupy.RawKernel(SOURCE, "fill_with_ones")((1,), (1024,), (values, cupy.int32(count)))
matrix = cupy.random.default_rng(0).random((100, 100))
solution = cupy.linalg.solve(matrix @ matrix.T, cupy.asarray(list(range(100)), float))
print(values.get().sum(), cupy.sort(abs(cupy.fft.fft(solution))).get().tolist())

with cupy.cuda.Stream(non_blocking=True) as stream:
    older = cupy.arange(100) * 2
    stream.begin_capture()
    older = older * 2
    stream.end_capture().launch()
    print(older.sum().item())

try:
    cupy.empty(1 << 42)
except cupy.cuda.memory.OutOfMemoryError:
    print("out of memory")
