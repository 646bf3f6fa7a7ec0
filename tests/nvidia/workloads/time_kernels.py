"""A worker for benchmarks.py: the kernels of fixtures/kernels, by the GPU's own clock."""

import sys
from collections.abc import Callable
from pathlib import Path

import cupy
import numpy
import torch

sys.path.append(str(Path(__file__).resolve().parents[3] / "fixtures/kernels"))
import tiles

torch.set_default_device("cuda")
module = cupy.RawModule(path=sys.argv[1])
n, side = 1 << 25, 2048
x, y, z = (torch.randn(n) for _ in range(3))
a, b, c, d = (torch.randn(4096 * 4096, dtype=torch.half) for _ in range(4))
indices = torch.randint(1 << 20, (n,), dtype=torch.int32)
starts = torch.arange((1 << 20) + 1, dtype=torch.int32) * 32
rows, counts = torch.randperm(1 << 16, dtype=torch.int32), torch.zeros(256, dtype=torch.int32)
sparse = (1 << 20, starts.data_ptr(), indices.data_ptr(), x.data_ptr())
Shape = tuple[int, ...]


def nvcc(name: str, grid: Shape, block: Shape, *values: object) -> Callable[[], object]:
    def argument(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return numpy.uint64(value.data_ptr())
        return numpy.array([value], "u8,u8,u8,u8") if value is sparse else numpy.int32(value)

    kernel, arguments = module.get_function(name), tuple(map(argument, values))
    return lambda: kernel(grid, block, arguments, shared_mem=1024 * (name == "block_sums"))


line = (n // 256,), (256,)
LAUNCHES = {
    name: nvcc(name, *rest)
    for name, *rest in [
        ("saxpy", *line, x, y, n),
        ("strided_copy", (4096,), (256,), x, y, n // 4),
        ("stencil", (128, 512), (32, 8), x, y, 4096),
        ("naive_product", (side // 16,) * 2, (16, 16), x, z, y, side),
        ("tiled_product", (side // 32,) * 2, (32, 32), x, z, y, side),
        ("transpose", (128, 128), (32, 8), x, y, 4096),
        ("block_sums", *line, x, y, n),
        ("histogram", (2048,), (256,), indices, counts, n),
        ("sparse_product", (4096,), (256,), sparse, z, y),
        ("attraction", (256,), (256,), x, y, 1 << 14),
        ("convolve", *line, x, y, n),
        ("waves", *line, x, y, n),
    ]
} | {
    "triton_add": lambda: tiles.add[(n // 1024,)](x, z, y, n),
    "triton_softmax": lambda: tiles.softmax[(8192,)](x, y, 4096),
    "triton_gather": lambda: tiles.gather[(1 << 16,)](x, rows, y),
    "triton_product": lambda: tiles.product[(32, 32)](a, b, c, 4096),
    "triton_attention": lambda: tiles.attention[(64, 16)](a, b, d, c, 4096),
}


def seconds(launch: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    launch()
    # The host queues the launches meanwhile, so that its own time does not count.
    torch.cuda._sleep(1_000_000)
    start.record()
    for _ in range(3):
        launch()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 3e3


print(0, flush=True)
for work in sys.stdin:
    print(seconds(LAUNCHES[work.strip()]), flush=True)
