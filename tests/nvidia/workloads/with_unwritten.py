"""Tensors that start out unwritten. With `wrong`, the marked lines read them."""

import sys

import torch
import triton
import triton.language as tl

WRONG = sys.argv[1] == "wrong"
new = torch.empty if WRONG else torch.zeros


@triton.jit
def accumulate(sums):  # type: ignore[no-untyped-def]
    tl.atomic_add(sums + tl.arange(0, 128), 1.0)  # ~ uninitialized-read


@triton.jit
def halves(source, target):  # type: ignore[no-untyped-def]
    i = tl.arange(0, 1024)
    values = tl.load(source + i)  # ~ uninitialized-read
    tl.store(target + i, values * 2)


@triton.jit
def replayed(counts):  # type: ignore[no-untyped-def]
    tl.atomic_add(counts + tl.arange(0, 128), 1)  # ~ uninitialized-read


torch.set_default_device("cuda")
torch.zeros(128)
sums = new(128)
accumulate[(4,)](sums)

source, target = new(1024, dtype=torch.half), torch.empty(1024, dtype=torch.half)
source[:1000] = 1
halves[(1,)](source, target)

replayed[(1,)](torch.zeros(128, dtype=torch.int32))
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    counts = new(128, dtype=torch.int32)
    replayed[(1,)](counts)
graph.replay()

tail = new(1000)
tail[:999] = 1
on_host = tail.cpu()  # ~ uninitialized-read

# The framework's own kernels are not checked, but their results show it.
keys = new(16, 8)
keys[:5] = 1
assert keys.sum().isnan().item() == WRONG
print(sums.tolist(), target.tolist(), counts.tolist(), on_host.tolist())
