"""The walker and its workers, on hand-made tables whose kernels are Python functions."""

import ctypes
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from graphc.backends.llvm import abi, jit
from graphc.backends.llvm.entry import enters_llvm
from graphc.backends.llvm.host import host_for
from graphc.backends.llvm.pool import the_pool
from graphc.backends.llvm.printer import Printer
from graphc.backends.llvm.stealing import worker
from graphc.backends.llvm.walker import walker
from graphc.ir.graph import NO_FAULT

WORDS, INTEGER = ctypes.POINTER(ctypes.c_int64), ctypes.c_int64
ARENA, SCRATCH = 1 << 20, 4096  # never read


class Run:
    """Each launch's one argument is its own number."""

    def __init__(self, tasks, threads=1, first_write=None, checks=(), during=lambda call: None):
        def kernel(arguments, bases, task, scratch, previous):
            thread = (scratch - ARENA) / SCRATCH
            call = SimpleNamespace(launch=arguments[0], task=task, thread=thread, previous=previous)
            during(call)
            self.calls.append(call)

        self.calls, self.threads, count = [], threads, len(tasks)
        self.kernel = ctypes.CFUNCTYPE(None, WORDS, WORDS, INTEGER, INTEGER, INTEGER)(kernel)
        first_write = count if first_write is None else first_write
        table = [*abi.Header(the_pool().state, first_write, len(checks), threads, SCRATCH)]
        for launch, launch_tasks in enumerate(tasks):
            distance = abi.row_offset(count) + launch - len(table)
            table += abi.Row(ctypes.cast(self.kernel, ctypes.c_void_p).value, launch_tasks, distance)
        self.table, self.bases = (
            np.array([*table, *range(count)]),
            np.array([0] * abi.FIRST_CHECK + [*checks]),
        )
        self.bases[[abi.ARENA, abi.END_LAUNCH]] = ARENA, count

    def walk(self):
        """Whether it paused, and which launches have run so far."""
        the_pool().wake(self.threads)
        paused = the_pool().walk(self.table.ctypes.data, self.bases.ctypes.data)
        return paused, sorted({call.launch for call in self.calls})


@pytest.mark.parametrize("threads", [1, 2, 5, 12])
def test_every_task_runs_once_and_launches_do_not_overlap(threads):
    tasks = [3, 0, 1, 100, 2, 37]
    run = Run(tasks, threads, during=lambda call: time.sleep(0))
    while run.walk()[0]:
        pass
    order = [(call.launch, call.task) for call in run.calls]
    assert sorted(order) == [(launch, task) for launch, count in enumerate(tasks) for task in range(count)]
    assert order == sorted(order, key=lambda pair: pair[0])
    last_on_scratch = {}
    for call in run.calls:
        assert call.thread in range(threads)
        assert call.previous in (-1, last_on_scratch.get((call.launch, call.thread)))
        last_on_scratch[call.launch, call.thread] = call.task


def test_a_slow_threads_tasks_are_stolen_from_the_back():
    both_began, stolen = threading.Barrier(2), threading.Event()

    def during(call):
        if call.task in (0, 4):
            both_began.wait(60)
        if call.task == 0:
            stolen.wait(60)
        if call.task == 1:
            stolen.set()

    run = Run([8], threads=2, during=during)
    run.walk()
    stealers = [(call.task, call.previous) for call in run.calls if call.thread == 1]
    assert stealers == [(4, -1), (5, 4), (6, 5), (7, 6), (3, -1), (2, 3), (1, 2)]


def test_a_run_that_finds_the_pool_taken_works_alone():
    inner = Run([6], threads=2)
    Run([1], threads=2, during=lambda call: inner.walk()).walk()
    assert [(call.task, call.thread) for call in inner.calls] == [(task, 0) for task in range(6)]


@pytest.mark.parametrize(
    ("checks", "launches"), [([NO_FAULT] * 2, [0, 1, 2]), ([NO_FAULT, 0], [0]), ([-7, NO_FAULT], [0])]
)
def test_a_failed_check_stops_it_before_state_is_written(checks, launches):
    run = Run([1, 1, 1], first_write=1, checks=checks)
    while run.walk()[0]:
        pass
    assert [call.launch for call in run.calls] == launches


def test_a_long_run_pauses_until_state_is_written_and_never_after():
    run = Run([1] * 4, first_write=2, during=lambda call: time.sleep(0.12))
    assert [run.walk() for _ in range(3)] == [(1, [0]), (1, [0, 1]), (0, [0, 1, 2, 3])]


@pytest.mark.parametrize("write", [walker, worker])
def test_it_compiles_for_arm(write):
    host = host_for("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")

    @enters_llvm
    def assembly():
        return jit.target_machine(host).emit_assembly(jit.parse(Printer(write(host)).text, host))

    assert {"yield", "casal"} <= set(assembly().split())
