"""Bugs inside the frameworks' pools. The argument names one; with `-fixed` added, it is the correct twin."""

import ctypes
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import cupy
import torch
import triton
import triton.language as tl

BUGS: dict[str, Callable[[bool], object]] = {}


def bug(function: Callable[[bool], object]) -> None:
    BUGS[function.__name__.replace("_", "-")] = function


@triton.jit
def copy_run(target, target_at, source, source_at, count):  # type: ignore[no-untyped-def]
    lanes = tl.arange(0, 512)
    values = tl.load(source + source_at + lanes, mask=lanes < count)
    tl.store(target + target_at + lanes, values, mask=lanes < count)


def ones(count: int = 256) -> torch.Tensor:
    return torch.ones(count, device="cuda")


class Address:
    """What Triton takes for a tensor. It does not keep the memory alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype, self.address = tensor.dtype, tensor.data_ptr()

    def data_ptr(self) -> int:
        return self.address


@bug
def underflow(wrong: bool) -> None:
    copy_run[(1,)](ones(), -2 if wrong else 0, ones(), 0, 256)


@bug
def far_write(wrong: bool) -> None:
    copy_run[(1,)](ones(), 100_000 if wrong else 0, ones(), 0, 256)


@bug
def read_past_end(wrong: bool) -> None:
    copy_run[(1,)](ones(512), 0, ones(), 0, 257 if wrong else 256)


@bug
def read_before_start(wrong: bool) -> None:
    copy_run[(1,)](ones(), 0, ones(), -2 if wrong else 0, 256)


@bug
def stale_address(wrong: bool) -> None:
    kept = ones()
    copy_run[(1,)](Address(ones() if wrong else kept), 0, kept, 0, 256)


def clear(address: int, size: int) -> None:
    ctypes.CDLL("libcuda.so.1").cuMemsetD8_v2(ctypes.c_uint64(address), 0, ctypes.c_size_t(size))


@bug
def long_fill(wrong: bool) -> None:
    tensor = ones(250)
    clear(tensor.data_ptr(), 1001 if wrong else 1000)


@bug
def stale_fill(wrong: bool) -> None:
    kept = ones()
    clear((ones() if wrong else kept).data_ptr(), 1024)


@bug
def cupy_long_fill(wrong: bool) -> None:
    array = ThreadPoolExecutor().submit(cupy.empty, 1000, cupy.uint8).result()
    array.data.memset(0, 1001 if wrong else 1000)


@bug
def cupy_stale_argument(wrong: bool) -> None:
    kernel = cupy.RawKernel('extern "C" __global__ void set(int *word) { *word = 1; }', "set")
    kept = cupy.empty(100)
    kernel((1,), (1,), (cupy.uint64((cupy.empty(100) if wrong else kept).data.ptr),))


@bug
def unrecorded_stream(wrong: bool) -> None:
    # cuDNN and cuBLAS make streams of their own.
    torch.nn.functional.conv1d(ones().view(1, 1, -1), ones(3).view(1, 1, -1)) @ ones(254)
    source, target, side = ones(), ones(), torch.cuda.Stream()
    torch.neg(source, out=target)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1_000_000_000)
        torch.neg(source, out=target)
    if not wrong:
        source.record_stream(side)
    del source
    ones()
    torch.cuda.synchronize()


def replay_after(change: Callable[[list[torch.Tensor]], object]) -> None:
    inputs, graph = [ones(1 << 22)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        inputs[0].neg_()
    change(inputs)
    inputs.append(ones(1 << 22))
    graph.replay()


@bug
def stale_graph(wrong: bool) -> None:
    replay_after(lambda inputs: wrong and inputs.clear())


@bug
def stale_graph_after_empty_cache(wrong: bool) -> None:
    replay_after(lambda inputs: (wrong and inputs.clear(), torch.cuda.empty_cache()))


@bug
def overflow_in_capture(wrong: bool) -> None:
    source, graph = ones(512), torch.cuda.CUDAGraph()
    copy_run[(1,)](ones(), 0, source, 0, 250)
    with torch.cuda.graph(graph):
        copy_run[(1,)](ones(250), 0, source, 0, 251 if wrong else 250)
    graph.replay()
    torch.cuda.synchronize()


name = sys.argv[1].removesuffix("-fixed")
BUGS[name](name == sys.argv[1])
torch.cuda.synchronize()
print("done")
