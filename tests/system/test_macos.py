"""As much of macOS as Linux can show: its branches run with Linux's own calls gone, and its code compiles."""

import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from graphc.backends.llvm import jit
from graphc.backends.llvm.host import host_for, this_host
from graphc.backends.llvm.printer import Printer
from graphc.backends.llvm.walker import walker

SCRIPT = """
import ctypes, mmap, os, pathlib, sys
import llvmlite.binding, numpy as np, platformdirs, safetensors

class OnlyWhatMacOSHas(ctypes.CDLL):
    def __getattr__(self, name):
        if name in ("getauxval", "syscall"):
            raise AttributeError(name)
        return super().__getattr__(name)

for module, prefixes in {
    mmap: ("MADV_HUGE", "MADV_NOHUGE", "MADV_DONTFORK", "MADV_REMOVE", "MAP_POPULATE", "MAP_STACK"),
    os: ("sched_getaffinity", "sched_setaffinity", "posix_f", "fdatasync", "memfd", "O_PATH", "O_TMPFILE"),
}.items():
    for name in [name for name in dir(module) if name.startswith(prefixes)]:
        delattr(module, name)
sys.platform, ctypes.CDLL = "darwin", OnlyWhatMacOSHas

import graphc as gc
from graphc.backends import disk_cache
from graphc.system import quotas

folder = quotas.ROOT = pathlib.Path(sys.argv[1])
weight = gc.tensor(np.ones((64, 1 << 14), "float32"))
gc.compile(gc.input("x", ("n", 64)) @ weight, threads=2).save(folder / "program")
program = gc.load(folder / "program")
assert (program(np.ones((600, 64))) == 64).all() and disk_cache.usage().entries
try:
    gc.compile(gc.arange(gc.dim("n")) * 2)(n=2**44)
except gc.LimitError as error:
    print(error)
"""


def test_a_large_program_is_saved_loaded_and_run_without_linuxs_own_calls(tmp_path):
    environment = os.environ | {"GRAPHC_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path], env=environment, text=True)
    assert printed.endswith("are available on this machine\n")


@pytest.mark.parametrize(
    ("triple", "cpu"), [("arm64-apple-darwin23.0.0", "apple-m1"), ("x86_64-apple-darwin23.0.0", "skylake")]
)
def test_the_walker_calls_only_the_c_library(triple, cpu):
    host = host_for(triple, cpu, "")
    assembly = jit.target_machine(host).emit_assembly(jit.parse(Printer(walker(host)).text, host))
    called = {words[1] for words in map(str.split, assembly.splitlines()) if words[:1] in (["bl"], ["callq"])}
    assert {name for name in called if name[0] != "*"} == {"_clock_gettime", "_sched_yield"}


@pytest.mark.parametrize(
    ("known", "instructions"), [(["DotProd"], ["sdot"]), (["DotProd", "BF16"], ["sdot", "bfdot"])]
)
def test_apples_dot_products_come_from_its_settings(monkeypatch, known, instructions):
    def sysctlbyname(name, value, *_):
        if name.decode().removeprefix("hw.optional.arm.FEAT_") in known:
            ctypes.cast(value, ctypes.POINTER(ctypes.c_int))[0] = 1

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr("llvmlite.binding.get_process_triple", lambda: "arm64-apple-darwin23.0.0")
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", lambda: SimpleNamespace(flatten=lambda: ""))
    assert [dots.instruction.split(".")[2] for dots in this_host.__wrapped__().dots] == instructions
