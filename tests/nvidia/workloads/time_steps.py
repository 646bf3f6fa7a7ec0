"""A worker for benchmarks.py: PyTorch training steps, and a small GPT's decoding."""

import os
import sys
import time
from collections.abc import Callable

import pynvml
import torch
import torchvision

SECONDS = 0.15
# Enough for devsan's quarantine to fill.
WARM_UP_SECONDS = 1.2
TOKENS = 512


def training(model: torch.nn.Module, *shape: int) -> Callable[[], None]:
    model.cuda()
    batch = torch.randn(shape, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def decoding() -> Callable[[], None]:
    """Each step makes one token, and the cache of keys and values grows with it."""
    import transformers

    config = transformers.GPT2Config(n_layer=6, n_head=6, n_embd=384)
    model = transformers.GPT2LMHeadModel(config).cuda().eval()
    token, cache = 0, None

    @torch.inference_mode()
    def step() -> None:
        nonlocal token, cache
        output = model(torch.tensor([[token]], device="cuda"), past_key_values=cache)
        token, cache = int(output.logits.argmax()), output.past_key_values
        if cache.get_seq_length() == TOKENS:
            cache = None

    return step


def seconds_each(step: Callable[[], None], seconds: float = SECONDS) -> float:
    torch.cuda.synchronize()
    start, count = time.perf_counter(), 0
    while count == 0 or time.perf_counter() - start < seconds:
        step()
        count += 1
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def device_bytes() -> int:
    """What the driver has given this process. Neither a cache nor a pool gives any back meanwhile."""
    pynvml.nvmlInit()
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return sum(it.usedGpuMemory for it in processes if it.pid == os.getpid())


def transformer() -> torch.nn.Module:
    return torch.nn.TransformerEncoder(
        torch.nn.TransformerEncoderLayer(512, 8, batch_first=True), 4
    )


STEPS: dict[str, Callable[[], Callable[[], None]]] = {
    "resnet-18": lambda: training(torchvision.models.resnet18(), 32, 3, 224, 224),
    "transformer": lambda: training(transformer(), 16, 256, 512),
    "gpt-decoding": decoding,
}


def main() -> None:
    step = STEPS[sys.argv[1]]()
    print(0, flush=True)
    for line in sys.stdin:
        if line.strip() == "memory":
            print(device_bytes(), flush=True)
        elif line.strip() == "warm-up":
            print(seconds_each(step, WARM_UP_SECONDS), flush=True)
        else:
            print(seconds_each(step), flush=True)


if __name__ == "__main__":
    main()
