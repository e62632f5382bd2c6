"""Enqueueing kernels without events. pyopencl asks for one with each, which costs NVIDIA's GPUs 2 µs."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from functools import lru_cache

import pyopencl as cl

from graphc.backends.opencl.arguments import Step

# Looked up through pyopencl's extension, so that it is that of the loader which pyopencl uses.
_enqueue = ctypes.CDLL(cl._cl.__file__).clEnqueueNDRangeKernel
_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_uint
_enqueue.argtypes = [_POINTER, _POINTER, _COUNT, _POINTER, _POINTER, _POINTER, _COUNT, _POINTER, _POINTER]


@lru_cache(maxsize=4096)
def _in_c(sizes: tuple[int]) -> ctypes.Array[ctypes.c_size_t]:
    return (ctypes.c_size_t * 1)(*sizes)


def enqueue(queue: cl.CommandQueue, steps: Iterable[Step]) -> None:
    handle = queue.int_ptr
    for function, grid, group in steps:
        if _enqueue(handle, function.int_ptr, 1, None, _in_c(grid), _in_c(group), 0, None, None):
            cl.enqueue_nd_range_kernel(queue, function, grid, group)  # for pyopencl's error
