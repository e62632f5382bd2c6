import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc
from graphc.schedule import plan


def test_threads_share_a_program_each_at_its_own_size(device, rng):
    weight = rng.normal(size=(32, 32)).astype("float32")
    x = gc.input("x", ("rows", 32))
    program = gc.compile(gc.tanh(x @ weight) @ weight, device)
    batches = [rng.normal(size=(rows, 32)).astype("float32") for rows in rng.integers(300, size=64)]
    with ThreadPoolExecutor(8) as pool:
        for batch, found in zip(batches, pool.map(lambda batch: program(x=batch), batches)):
            assert_allclose(found, np.tanh(batch @ weight) @ weight, atol=1e-4)


def test_calls_that_update_one_leaf_take_turns(device):
    count = gc.tensor(np.zeros(1000, "int64"))
    programs = [gc.compile(count[-1], device, updates={count: count + 1}) for _ in range(2)]
    with ThreadPoolExecutor(8) as pool:
        tickets = sorted(pool.map(lambda turn: int(programs[turn % 2]()), range(200)))
    assert tickets == list(range(200))
    assert_array_equal(count.numpy(), np.full(1000, 200))


def test_any_thread_count_gives_the_same_bits(rng):
    x = gc.input("x", (3, "seq", 64))
    hidden = gc.layer_norm(gc.attention(x, x, x) @ rng.normal(size=(64, 200)).astype("float32"))
    outputs, data = [hidden, hidden.sum(), hidden.sum(1)], rng.normal(size=(3, 301, 64))
    expected = gc.compile(outputs, "cpu", threads=1)(x=data)
    for threads in (2, 3, 7):
        for found, alone in zip(gc.compile(outputs, "cpu", threads=threads)(x=data), expected):
            assert found.tobytes() == alone.tobytes()


def in_a_forked_child(function):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.linux
def test_a_child_forked_while_other_threads_run_and_compile_can_do_both(rng):
    x, data, done = gc.input("x", (300, 300)), rng.normal(size=(300, 300)), threading.Event()
    program = gc.compile(x @ x, threads=3)
    expected = program(x=data)

    def run_and_compile(size):
        assert_array_equal(program(x=data), expected)
        assert (gc.arange(size) * 2).sum().item() == size * (size - 1)

    def keep_busy():
        for size in itertools.takewhile(lambda _: not done.is_set(), itertools.count(10)):
            run_and_compile(size)

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            for size in range(1000, 1006):
                in_a_forked_child(lambda size=size: run_and_compile(size))
        finally:
            done.set()
    busy.result()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.linux
def test_a_child_forked_in_the_middle_of_another_threads_scheduling_can_compile(monkeypatch):
    inside, forked, schedule = threading.Event(), threading.Event(), plan._schedule

    def stalled(*arguments):
        monkeypatch.undo()
        inside.set()
        forked.wait()
        return schedule(*arguments)

    monkeypatch.setattr(plan, "_schedule", stalled)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gc.compile, gc.arange(4321) * 3)
        assert inside.wait(60)
        try:
            in_a_forked_child(lambda: gc.compile(gc.arange(4322) * 3))
        finally:
            forked.set()


@pytest.mark.linux
def test_idle_workers_sleep():
    x = gc.input("x", (500, 500))
    gc.compile(x @ x, threads=3)(x=np.ones((500, 500)))
    workers = [thread for thread in threading.enumerate() if thread.name.startswith("graphc-")]
    clocks = [time.pthread_getcpuclockid(worker.ident) for worker in workers]
    assert len(clocks) >= 2
    before = sum(map(time.clock_gettime, clocks))
    time.sleep(0.5)
    assert sum(map(time.clock_gettime, clocks)) - before < 0.05
