"""Native code: how it is linked into this process, the C functions that it calls, and drivers' libraries."""

from __future__ import annotations

import ctypes
import re
import sys
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Clock(NamedTuple):
    """`function(*arguments, address)` writes 64-bit integers there, which together are the time."""

    function: str
    arguments: tuple[int, ...]  # C ints
    nanoseconds: tuple[int, ...]  # the unit of each integer


class Linking(NamedTuple):
    """By llvmlite's names."""

    jit_link: bool
    code_model: str
    relocations: str


if sys.platform == "win32":
    YIELD = "SwitchToThread"
    CLOCK = Clock("QueryUnbiasedInterruptTime", (), (100,))
    # llvmlite has only the older linker here, which may put constants far from their code. This model is the
    # large one, which reaches them, in ELF objects, whose sections may lie in any order, unlike COFF's.
    LINKING = Linking(jit_link=False, code_model="jitdefault", relocations="static")
    CUDA_DRIVER = "nvcuda.dll"
else:
    YIELD = "sched_yield"  # lets another thread have the core; it takes no arguments
    _MONOTONIC_COARSE = 6  # Linux reads it without a system call or a hardware timer
    CLOCK = Clock(
        "clock_gettime", (_MONOTONIC_COARSE if sys.platform == "linux" else time.CLOCK_MONOTONIC,), (10**9, 1)
    )
    # JITLink places an object in one piece, so that short addresses reach all of it.
    LINKING = Linking(jit_link=True, code_model="small", relocations="pic")
    CUDA_DRIVER = "libcuda.so.1"


@cache
def _in_c_runtime(name: str) -> int | None:
    return ctypes.cast(getattr(ctypes.CDLL("ucrtbase"), name, None), ctypes.c_void_p).value  # type: ignore[arg-type]


def pinned_functions(llvm_ir: str) -> dict[str, int]:
    """The addresses of functions that a search of the process might find in the wrong library.

    A Windows process has several of `sin` and `pow`, and those of ntdll and msvcrt are less accurate.
    """
    names = re.findall(r"^declare \w+ @(\w+)\(", llvm_ir, re.MULTILINE) if sys.platform == "win32" else []
    return {name: address for name in names if (address := _in_c_runtime(name))}


def opencl_loader(extension: str) -> ctypes.CDLL:
    """The one that pyopencl's extension uses."""
    if sys.platform == "win32":  # it looks for no names in a library's dependencies
        in_the_wheel = Path(extension).parents[1].glob("pyopencl.libs/opencl*.dll")
        return ctypes.CDLL(str(next(in_the_wheel, "OpenCL.dll")))
    return ctypes.CDLL(extension)
