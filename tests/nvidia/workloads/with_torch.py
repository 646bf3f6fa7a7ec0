"""Trains a small network in the way that the argument names, and prints the exact losses."""

import os
import sys
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

ALLOCATORS = {
    "expandable": "expandable_segments:True",
    "stream-ordered": "backend:cudaMallocAsync",
}


def graphed(step: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
    static, graph, side = example.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(static)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        loss = step(static)

    def replay(batch: Tensor) -> Tensor:
        static.copy_(batch)
        graph.replay()
        return loss

    return replay


def train(mode: str) -> None:
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(2),
        nn.Linear(196, 64),
        nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True),
    ).cuda()
    compiled = {"compile": "default", "compile-graphs": "reduce-overhead"}.get(mode)
    forward = torch.compile(model, mode=compiled) if compiled else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images = torch.randn(48, 3, 16, 16)

    def step(batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = (forward(batch)[..., 0] - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    run = graphed(step, images[:8].cuda()) if mode == "graphs" else step
    workers = 2 if mode == "workers" else 0
    batches: Iterable[list[Tensor]]
    batches = DataLoader(TensorDataset(images), 8, num_workers=workers, pin_memory=True)
    for [batch] in batches:
        print(run(batch.cuda(non_blocking=True)).item().hex())
        torch.cuda.empty_cache()
    if compiled:
        print("graphs skipped:", torch._dynamo.utils.counters["inductor"]["cudagraph_skips"])


def double(_rank: int, held: list[Tensor]) -> None:
    held.pop().mul_(2)
    torch.cuda.synchronize()


def share() -> None:
    """Another process changes a tensor, which lies in the middle of a cached block, in place."""
    tensors = [torch.arange(1000, device="cuda") for _ in range(3)]
    torch.multiprocessing.spawn(double, ([tensors[1]],))
    print([tensor.sum().item() for tensor in tensors])


def limits() -> None:
    """The figures of the allocator, and its error for a full device."""
    kept = torch.ones(1 << 20, device="cuda")
    torch.ones(3 << 20, device="cuda")
    print(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())
    print(torch.cuda.memory_reserved() >= torch.cuda.memory_allocated())
    torch.cuda.reset_peak_memory_stats()
    print(torch.cuda.max_memory_allocated(), torch.cuda.memory_stats()["active_bytes.all.current"])
    try:
        torch.empty(1 << 40, device="cuda")
    except torch.OutOfMemoryError:
        print("out of memory")
    print(kept.sum().item())


def observed() -> None:
    """All that a program can learn of the cache, with each tensor's place in its segment."""
    torch.cuda.memory._record_memory_history(stacks="python")
    with torch.profiler.profile(profile_memory=True) as profile:
        train("graphs")
    print(sum(event.self_device_memory_usage > 0 for event in profile.events()))
    print(torch.cuda.memory_stats())
    snapshot = torch.cuda.memory._snapshot()
    blocks = (segment["blocks"] for segment in snapshot["segments"])
    print(sorted([(block["requested_size"], block["state"]) for block in each] for each in blocks))
    print([(entry["action"], entry["size"]) for entry in snapshot["device_traces"][0]])


if __name__ == "__main__":
    if sys.argv[1] in ALLOCATORS and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        # PyTorch reads it on import.
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ALLOCATORS[sys.argv[1]]
        os.execv(sys.executable, [sys.executable, *sys.argv])
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    if sys.argv[1] == "share":
        share()
    elif sys.argv[1] == "limits":
        limits()
    elif sys.argv[1] == "observed":
        observed()
    else:
        train(sys.argv[1])
