"""For `pytest --devsan --devsan-arrays`: the tests that are named for a bug fail, and no other."""

import cupy
import pytest
import torch

LEFT_BEHIND: list[object] = []


def test_workspaces_are_no_leaks():
    matrix = torch.ones(64, 64, device="cuda")
    layers = torch.nn.LSTM(64, 8, 2, dropout=0.5).cuda()
    layers(torch.addmm(matrix[0], matrix, matrix @ matrix))[0].sum().backward()
    torch.fft.fft(matrix).sum().item()
    matrix.to("cpu", non_blocking=True).pin_memory()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        matrix.uniform_()
    graph.replay()
    cupy.fft.fft(cupy.random.random(10007) @ cupy.ones((10007, 1031))).get()


@pytest.mark.parametrize(
    "ones", [lambda n: torch.ones(n, device="cuda"), cupy.ones], ids=["torch", "cupy"]
)
def test_bug_leak(ones):
    LEFT_BEHIND.append(ones(100))


def test_bug_fault():
    kernel = cupy.ElementwiseKernel("raw T values", "T far", "far = values[i + 100000]")
    tensors = [torch.ones(100, device="cuda") for _ in range(2)]
    kernel(cupy.from_dlpack(tensors[0]), cupy.from_dlpack(tensors[1]))
    torch.cuda.synchronize()


def test_after_the_fault():
    assert torch.ones(1, device="cuda").item() == 1
