"""A Triton kernel fills as many elements of a 1000-element tensor as the argument says."""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def fill_with_ones(values, count, block: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.arange(0, block)
    tl.store(values + offsets, 1.0, mask=offsets < count)


tensor = torch.zeros(1000, device="cuda")
fill_with_ones[(1,)](tensor, int(sys.argv[1]), 1024)
print(tensor.sum().item())
