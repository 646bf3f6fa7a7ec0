"""A Numba kernel fills as many elements of a 1000-element array as the argument says. That array and
a buffer of cuda-python's are alive at exit."""

import sys

import numpy
from cuda.core import Device
from numba import cuda

# Numba still asks for this name, which NumPy 2.5 has dropped.
vars(numpy).setdefault("row_stack", numpy.vstack)


@cuda.jit
def fill_with_ones(values, count):  # type: ignore[no-untyped-def]
    if cuda.grid(1) < count:
        values[cuda.grid(1)] = 1


values = cuda.to_device(numpy.zeros(1000, numpy.float32))
fill_with_ones[1, 1024](values, int(sys.argv[1]))
print(values.copy_to_host().sum())
device = Device()
device.set_current()
buffer = device.allocate(1000, stream=device.default_stream)
