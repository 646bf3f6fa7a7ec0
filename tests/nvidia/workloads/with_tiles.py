"""Triton's kernels on tensors in PyTorch's cache. With `wrong`, the marked lines have bugs."""

import sys

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

WRONG = sys.argv[1] == "wrong"


@triton.jit
def weigh(x, weights, n):  # type: ignore[no-untyped-def]
    i = tl.arange(0, 1024)
    weight = tl.load(weights + i, mask=i < n)  # ~ out-of-bounds-read
    tl.store(x + i, tl.load(x + i) * weight, mask=i < 1000)


@triton.jit
def append(cache, slots):  # type: ignore[no-untyped-def]
    row = cache + tl.load(slots + tl.program_id(0)) * 128
    tl.store(row + tl.arange(0, 128), 1.0)  # ~ buffer-underflow


@triton.jit
def replayed(x, n):  # type: ignore[no-untyped-def]
    i = tl.arange(0, 1024)
    tl.atomic_add(x + i, 1.0, mask=i < n)  # ~ buffer-overflow


@triton.jit
def stale(address):  # type: ignore[no-untyped-def]
    tl.store(address.to(tl.pointer_type(tl.float32)), 1.0)  # ~ use-after-free


@triton.jit
def described(a, c):  # type: ignore[no-untyped-def]
    corner = [tl.program_id(0) * 64, 0]
    c.store(corner, a.load(corner) * 2)  # ~ buffer-overflow


@triton.jit
def unfused(x):  # type: ignore[no-untyped-def]
    i = tl.arange(0, 1024)
    product = tl.load(x + i) * 1.1
    tl.store(x + i, product + tl.load(x + 1023 - i, mask=product > 100, other=0.3))


@triton.jit
def far(x, offset):  # type: ignore[no-untyped-def]
    tl.store(x + offset * 1024, 1.0)  # ~ buffer-overflow


torch.manual_seed(0)
torch.set_default_device("cuda")
x, weights, counts = torch.randn(1024), torch.randn(1000), torch.zeros(1000)
weigh[(1,)](x, weights, 1000 + WRONG)
for fuses in [False, True]:
    unfused[(1,)](x, enable_fp_fusion=fuses)

before, rows = torch.zeros(4, 128), torch.zeros(4, 128)
append[(2,)](rows, torch.tensor([3, -1 if WRONG else 0]))

replayed[(1,)](counts, 1000)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    replayed[(1,)](counts, 1008 if WRONG else 992)
graph.replay()

scratch = torch.zeros(128)
address = scratch[4:].data_ptr()
if WRONG:
    del scratch
stale[(1,)](address)

a, c = torch.randn(200, 64, dtype=torch.half), torch.empty(200, 64, dtype=torch.half)
to = TensorDescriptor(c, [256 if WRONG else 200, 64], [64, 1], [64, 64])
described[(4,)](TensorDescriptor.from_tensor(a, [64, 64]), to)

print([tensor.tolist() for tensor in [x, rows, counts, c]])
far[(1,)](x, 1 << 34 if WRONG else 0)
torch.cuda.synchronize()
