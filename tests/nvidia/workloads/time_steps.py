"""A worker for benchmarks.py: PyTorch training steps, and a small GPT's decoding."""

import sys
import time
from collections.abc import Callable

import torch
import torchvision
import transformers

SECONDS = 0.15
FIRST = 40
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


def seconds_each(step: Callable[[], None], at_least: int) -> float:
    torch.cuda.synchronize()
    start, count = time.perf_counter(), 0
    while count < at_least or time.perf_counter() - start < SECONDS:
        step()
        count += 1
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def main() -> None:
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
    steps = {
        "resnet-18": training(torchvision.models.resnet18(), 32, 3, 224, 224),
        "transformer": training(torch.nn.TransformerEncoder(layer, 4), 16, 256, 512),
        "gpt-decoding": decoding(),
    }
    print(0, flush=True)
    for line in sys.stdin:
        name = line.strip().removeprefix(f"first-{FIRST}-")
        print(seconds_each(steps[name], FIRST if line.startswith("first") else 1), flush=True)


main()
