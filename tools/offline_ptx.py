"""OpenCL C to PTX with clang, and on to machine code with ptxas, where there is no NVIDIA driver.

The driver's own front end is another LLVM, so the registers that it needs may differ a little.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from graphc.backends.opencl.nvidia.errata import without_misassembled
from graphc.backends.opencl.nvidia.hopper import for_sm_90a

_BUILTINS = """\
#define get_local_id(axis) __nvvm_read_ptx_sreg_tid_x()
#define get_group_id(axis) __nvvm_read_ptx_sreg_ctaid_x()
#define get_num_groups(axis) __nvvm_read_ptx_sreg_nctaid_x()
#define barrier(flags) __syncthreads()
#define native_recip(x) ({ float y; __asm__("rcp.approx.f32 %0,%1;" : "=f"(y) : "f"(x)); y; })
#define vload_half(at, p) ({ float y; __asm__("cvt.f32.f16 %0,%1;" : "=f"(y) : "h"(*(ushort *)(p))); y; })
#define vstore_half_rte(x, at, p) __asm__("cvt.rn.f16.f32 %0,%1;" : "=h"(*(ushort *)(p)) : "f"(x))
"""
_INSTRUCTIONS = "".join(
    f"#define {name}(x, ...) __builtin_choose_expr(sizeof(x) == 4, "
    f"__builtin_{name}f(x, ##__VA_ARGS__), __builtin_{name}(x, ##__VA_ARGS__))\n"
    for name in ("fma", "fabs", "fmax", "fmin", "sqrt", "floor", "ceil", "rint")
)


class Usage(NamedTuple):
    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    warnings: list[str]


def _run(command: list[str], text: str = "") -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[:4000]}")
    return done


def _clang(source: str, *options: str) -> str:
    clang = shutil.which("clang-15") or "clang"
    target = "-x cl -cl-std=CL1.2 -target nvptx64-nvidia-nvcl -march=sm_80 -w -DON_NVIDIA"
    return _run([clang, *target.split(), *options, "-"], _BUILTINS + _INSTRUCTIONS + source).stdout


def check(source: str) -> None:
    """Its syntax, its types and the operands of its assembly, in a fraction of the time that PTX takes."""
    _clang(source, "-fsyntax-only")


def to_ptx(source: str, optimize: bool = True) -> str:
    """For sm_90a. Calls into the maths library stay calls."""
    ptx = _clang(source, "-O3" if optimize else "-O0", "-S", "-o", "-")
    ptx = re.sub(r"\.version .*\n\.target \w+", ".version 8.5\n.target sm_90", ptx)
    # clang drops the size of a work-group, which decides how many registers a thread may have.
    for size, name in re.findall(r"reqd_work_group_size\((\d+), 1, 1\)\)\)\s*void (\w+)", source):
        ptx = re.sub(rf"\.entry {name}\([^)]*\)\n", rf"\g<0>.reqntid {size}, 1, 1\n", ptx)
    return for_sm_90a(ptx.encode()).decode()


def assemble(ptx: str) -> list[Usage]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernels.ptx")).write_bytes(without_misassembled(ptx.encode()))
        unlinked = ["--compile-only"] if ".extern .func" in ptx else []
        log = _run(["ptxas", "-arch=sm_90a", "-v", *unlinked, "-o", os.devnull, str(path)]).stderr
    usages = []
    for name, report in re.findall(r"entry function '(\w+)'(.*?)(?=entry function|\Z)", log, re.DOTALL):
        registers, spilled, shared = (
            int(found[1]) if (found := re.search(rf"(\d+) {unit}", report)) else 0
            for unit in ("registers", "bytes spill stores", "bytes smem")
        )
        warnings = re.findall(rf"(?:Performance Loss:|warning *:) *(.*'{name}'.*)", log)
        usages.append(Usage(name, registers, spilled, shared, warnings))
    return sorted(usages)
