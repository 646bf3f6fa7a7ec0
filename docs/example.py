import torch
import triton
import triton.language as tl


@triton.jit
def double(source, target, count, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(source + offsets, mask=offsets < count)
    tl.store(target + offsets, 2 * values)  # The mask is missing.


x = torch.ones(1000, device="cuda")
y = torch.empty_like(x)
double[(4,)](x, y, 1000, block=256)
print(y.sum().item())
