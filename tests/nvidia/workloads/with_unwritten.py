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


def top_rows(dtype: torch.dtype = torch.float) -> torch.Tensor:
    keys = new(16, 8, dtype=dtype)
    keys[:5] = 1
    return keys


top_rows().sum(dim=1)  # ~ uninitialized-read
top_rows(torch.half).t().amax(dim=1)  # ~ uninitialized-read
top_rows(torch.double)[:6].std()  # ~ uninitialized-read
torch.ones(16, 8).add_(top_rows())  # ~ uninitialized-read
torch.mul(top_rows(torch.bfloat16), 2)  # ~ uninitialized-read
torch.eq(top_rows(torch.half), torch.ones(16, 8).half())  # ~ uninitialized-read

# None of these computes with what is unwritten.
keys, columns = torch.empty(16, 8), torch.empty(16, 8)
keys[:5], columns[:, :3] = 1, 1
is_kept = torch.arange(16).unsqueeze(1).expand(16, 8).contiguous() < 5
assert keys[:5].sum() == (keys[:5] * 1).sum() == keys.where(is_kept, 0).sum() == 40
assert keys.bfloat16()[:5].sum() == 40 and columns[:, :3].sum(dim=0).sum() == 48

# The framework's other kernels are not checked, but their results show it.
assert top_rows().exp().isnan().any().item() == WRONG
print(sums.tolist(), target.tolist(), counts.tolist(), on_host.tolist())
