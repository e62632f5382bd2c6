"""What cannot fit is refused with the numbers, and what was used is given back."""

import ctypes
import functools
import gc as collector
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc.backends import disk_cache, host_memory, open_device
from graphc.backends.llvm import jit
from graphc.backends.llvm.allocator import ALLOCATOR
from graphc.backends.sweeper import SWEEPER
from graphc.system import quotas

MIB = 1 << 20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives the process a made-up /proc and /sys, with these files."""

    def lay_out(files):
        plenty = {
            "proc/meminfo": "MemTotal: 99000000 kB\nMemAvailable: 90000000 kB\n",
            "proc/self/cgroup": "",
        }
        for name, text in (plenty | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        monkeypatch.setattr(quotas, "ROOT", tmp_path)
        monkeypatch.setattr(host_memory._ledger, "room", 0)
        for release in host_memory.releasers:
            release()

    return lay_out


NEARLY_FULL = {"proc/meminfo": "MemTotal: 99000000 kB\nMemAvailable:   65536 kB\n"}
LIMITS = {
    "on this machine": NEARLY_FULL,
    "under the control group's limit of 104,857,600": {
        "proc/self/cgroup": "0::/pod/job\n",
        "sys/fs/cgroup/pod/job/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": 100 * MIB,
        "sys/fs/cgroup/pod/memory.current": 50 * MIB,
        "sys/fs/cgroup/pod/memory.stat": f"anon 5\ninactive_file {10 * MIB}\nactive_file {4 * MIB}\n",
    },
    "under the control group's limit of 67,108,864": {
        "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/not/mounted\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 64 * MIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": MIB,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 7\ntotal_inactive_file {MIB}\n",
    },
}


@pytest.mark.parametrize("where", LIMITS)
def test_the_tightest_limit_counts(machine, where):
    machine(LIMITS[where])
    assert host_memory.available() == (32 * MIB, where)


def test_a_run_that_needs_more_than_is_available_is_refused(machine, device):
    x = gc.input("x", ("n",))
    program = gc.compile(x[:, None] + x, device)
    machine(NEARLY_FULL)
    with pytest.raises(
        gc.LimitError, match=r"at n = 4096 needs [\d,]{10,} bytes, but 33,554,432 are available"
    ):
        program(x=np.ones(4096))
    assert program(x=[1, 2]).tolist() == [[2, 3], [3, 4]]


def test_weights_that_cannot_be_prepared_are_refused(machine):
    program = gc.compile(gc.input("x", (1, 4096)) @ gc.tensor(np.zeros((4096, 4096), "float32")))
    machine(NEARLY_FULL)
    with pytest.raises(gc.LimitError, match="needs 67,1"):
        program(x=np.ones((1, 4096)))


def test_a_run_beyond_this_machine_is_refused(device):
    program = gc.compile(gc.arange(gc.dim("n")).cumsum(0)[-1:], device)
    with pytest.raises(gc.LimitError, match=r"at n = 17592186044416 needs [\d,]{19,} bytes"):
        program(n=2**44)


def test_an_input_that_is_too_large_to_copy_is_refused():
    program = gc.compile(gc.input("x", ("n",)).sum())
    with pytest.raises(gc.LimitError, match="copy of input 'x' needs 70,368,744,177,664 bytes"):
        program(x=np.broadcast_to(1.0, 2**44))


def test_a_limit_on_addresses_is_a_limit_error():
    script = """
import resource, graphc as gc
program = gc.compile(gc.arange(gc.dim("n")), threads=1)
taken = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (taken + 2**26, -1))
program(n=2**24)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "LimitError: the run at n = 16777216 needs 134,2" in run.stderr


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda n: gc.ones((n, n)).sum(), r"shape \(1099511627776, 1099511627776\) overflows 64 bits at n ="),
        (lambda n: gc.ones((n, n, n - 2**40 + n // 2**41)), "overflows 64 bits"),
        (lambda n: gc.zeros((), "int64") + n * n, r"n \* n = 1,208,925,819,614,629,174,706,176 overflows"),
        (lambda n: gc.ones((2**40, 2**40)).sum() + n, "overflows 64 bits"),
    ],
)
def test_sizes_that_overflow_are_refused(device, build, message):
    with pytest.raises(gc.LimitError, match=message):
        build(gc.dim("n")).numpy(device=device, dims={"n": 2**40})


def test_requirements_are_checked_before_weights_are_prepared():
    weight = gc.tensor(np.ones(10, "float32"))
    y = gc.exp(weight.reshape(gc.dim("n")).reshape(10**11)[-4:]) + gc.input("x", (4,))
    with pytest.raises(gc.ShapeError):
        gc.compile(y)(x=np.ones(4), n=10)


def test_a_result_keeps_its_block_for_as_long_as_any_view_lives():
    program = gc.compile(gc.input("x", ()) + gc.zeros(300_000))
    first = program(x=1)
    address, view = first.ctypes.data, first[5:]
    del first
    assert (program(x=2) == 2).all() and (view == 1).all()
    del view
    assert program(x=3).ctypes.data == address


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_small_runs_do_not_keep_a_large_arena(device):
    def held():
        if device == "cpu":
            return sum(block.nbytes for block in ALLOCATOR.idle_arenas + ALLOCATOR.idle_results)
        return sum(open_device(device).memory.capacities)

    program = gc.compile(gc.arange(gc.dim("n")).cumsum(0)[-1], device)
    program(n=4 * MIB)
    assert held() >= 32 * MIB
    for _ in range(3):
        SWEEPER.sweep()
        assert program(n=4) == 6
    assert held() < 16 * MIB


def in_a_new_process(test):
    """After thousands of other tests, a process's size changes by megabytes on its own."""

    @functools.wraps(test)
    def run(**arguments):
        script = f"from tests.limits.test_memory import *; {test.__name__}.__wrapped__(**{arguments!r})"
        subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)

    return run


def resident_bytes():
    collector.collect()
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(("device", "runs"), [("cpu", 10_000), ("opencl", 1000)])
@in_a_new_process
def test_runs_at_ever_new_sizes_keep_memory_flat(device, runs):
    total = gc.tensor(np.zeros(4, "int64"))
    step = gc.compile(total.sum(), device, updates={total: total + gc.dim("k")})
    for k in range(1500):
        step(k=k)
    resident, objects = resident_bytes(), sys.getallocatedblocks()
    for k in range(1500, 1500 + runs):
        step(k=k)
    assert resident_bytes() - resident < 2 * MIB
    assert sys.getallocatedblocks() - objects < runs / 4
    assert total.tolist() == [sum(range(1500 + runs))] * 4


@in_a_new_process
def test_a_dropped_program_lets_go_of_its_weights(device):
    def compile_run_and_drop():
        weight = gc.tensor(np.ones((512, 512), "float32"))
        assert gc.compile(gc.input("x", (1, 512)) @ weight, device)(x=np.ones((1, 512)))[0, 0] == 512

    for _ in range(5):
        compile_run_and_drop()
    before = resident_bytes()
    for _ in range(50):
        compile_run_and_drop()
    assert resident_bytes() - before < 15 * MIB


@in_a_new_process
def test_a_dropped_weight_gives_back_its_pages_and_leaves_its_neighbours_whole():
    arrays = [host_memory.lasting(5 * MIB + 12, "a weight").view("float32") for _ in range(3)]
    for number in range(3):
        arrays[number][:] = number + 1
    before, view = resident_bytes(), arrays[2][7:]
    del arrays[1:]
    assert before - resident_bytes() > 3 * MIB  # the system's count lags
    assert (arrays[0] == 1).all() and (view == 3).all()


def test_ctrl_c_while_a_weight_takes_its_pages_costs_no_later_weight_its_values(monkeypatch):
    when_freed = host_memory.when_freed

    def interrupted(*arguments):
        when_freed(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as traceback:
        patch.setattr(host_memory, "when_freed", interrupted)
        host_memory.lasting(MIB, "a weight")
    weight = host_memory.lasting(MIB, "a weight")
    weight[:] = 1
    del traceback  # a notebook keeps the last one, and so the first array
    collector.collect()
    assert weight.all()


def test_locked_pages_are_dropped_without_complaint(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", (complaints := []).append)
    memory = host_memory.Pages(100).take(100)
    assert ctypes.CDLL(None).mlock(ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(100)) == 0
    del memory
    assert not complaints


@in_a_new_process
def test_dropped_programs_leave_no_formulas_behind():
    """Each has sizes of its own, and so formulas. They are scheduled, but become no native code."""

    def objects_after(widths):
        for width in widths:
            y = gc.input("x", ("n", width)).T.reshape(-1) * width
            assert gc.compile(y, "reference").stats.kernels == 1
        while collector.collect():  # a formula goes a round after those that are made from it
            pass
        return sys.getallocatedblocks()

    before = objects_after(range(1000, 1400))
    assert objects_after(range(1400, 1600)) - before < 200 * 5


@in_a_new_process
def test_unloaded_code_leaves_nothing_behind():
    program = gc.compile(gc.input("x", ("n",)) * 2 + 1, "cpu")
    text = program.explain(source=0)

    def load_and_drop(times):
        for _ in range(times):
            jit.Library(text, disk_cache.key_for(text), ["kernel"], {})

    load_and_drop(150)
    before = resident_bytes()
    load_and_drop(600)
    assert resident_bytes() - before < 2 * MIB
    assert program(x=[1, 2]).tolist() == [3, 5]
