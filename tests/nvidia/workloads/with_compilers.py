"""Kernels that NVRTC and NVVM compile as the program runs. With `wrong`, the marked line has a bug."""

import sys

import numpy
import torch
from numba import cuda

# Numba still asks for this name, which NumPy 2.5 has dropped.
vars(numpy).setdefault("row_stack", numpy.vstack)


@cuda.jit
def shift(values, step):  # type: ignore[no-untyped-def]
    values[cuda.grid(1)] = values[cuda.grid(1) + step]  # ~ out-of-bounds-read


values = torch.arange(64.0, device="cuda")
shift[1, 32](cuda.as_cuda_array(values), 33 if sys.argv[1] == "wrong" else 32)
SOURCE = "template <class T> T triple(T x) { return 3 * x; }"
print(torch.cuda.jiterator._create_jit_fn(SOURCE)(values).tolist())
