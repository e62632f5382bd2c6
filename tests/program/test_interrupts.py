"""Ctrl-C ends a long run between kernels, and a step's updates are all made or none."""

import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import graphc as gc
from graphc.backends import open_device

LAYERS = 100


def send(number):
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident, number)
    else:
        signal.raise_signal(number)  # Windows' Ctrl-C, too, arrives on another thread


@contextmanager
def signal_soon(number=signal.SIGINT, seconds=0.05):
    timer = threading.Timer(seconds, send, (number,))
    timer.start()
    try:
        yield
    finally:
        timer.join()


def long_chain(x):
    """Work that grows with the square of `n`: seconds of it at 5,000, in kernels that take far less."""
    for _ in range(LAYERS):
        x = gc.sin(x[:, None] + x).mean(1)
    return x


def test_ctrl_c_stops_a_long_run_and_no_update_is_made(compiled_device):
    x, count = gc.input("x", ("n",)), gc.tensor(np.zeros(3, "float32"))
    y = long_chain(x).sum()
    step = gc.compile(y, compiled_device, updates={count: count + y + 1})
    step(x=np.zeros(2))
    is_gpu = compiled_device == "opencl" and open_device(compiled_device).hardware.is_gpu
    with pytest.raises(KeyboardInterrupt), signal_soon():
        step(x=np.zeros(100_000 if is_gpu else 5000))
    assert count.tolist() == [1, 1, 1]
    assert step(x=np.zeros(7)) == 0
    assert count.tolist() == [2, 2, 2]


def test_ctrl_c_stops_a_run_without_updates_inside_the_walk():
    program = gc.compile(long_chain(gc.input("x", ("n",))))
    pool = program._runner.compilation.executable.pool
    calls, walk = [], pool.walk
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt), signal_soon():
        patch.setattr(pool, "walk", lambda table, bases: (calls.append(bases), walk(table, bases))[1])
        program(x=np.zeros(5000))
    assert 0 < calls[0][2] < program.stats.kernels  # the launch at which it stopped


def test_a_run_goes_on_after_a_handler_that_does_not_raise():
    x, total, seen = gc.input("x", ("n",)), gc.tensor(0.0), []
    y = long_chain(x).sum()
    step, data = gc.compile(y, updates={total: total + y}, threads=1), np.linspace(0, 1, 1200)
    handler = signal.signal(signal.SIGTERM, lambda *_: seen.append(total.item()))
    try:
        with signal_soon(signal.SIGTERM, 0.02):
            result = step(x=data)
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert seen in ([0], [result]) and total.item() == result == step(x=data)


def test_ctrl_c_waits_once_state_has_been_written():
    x, early, late = gc.input("x", ("n",)), gc.tensor(np.zeros(3, "float32")), gc.tensor(0.0)
    first = early.at[0].set(1)
    step = gc.compile((), updates={early: first, late: late + 1 + long_chain(x * first[0]).sum()}, threads=1)
    assert step._runner.compilation.plan.launches[0].writes_state
    with pytest.raises(KeyboardInterrupt), signal_soon(seconds=0.02):
        step(x=np.zeros(1200))
    assert early.tolist()[0] == late.item() == 1


@pytest.mark.linux
def test_ctrl_c_at_any_moment_leaves_steps_whole(rng):
    leaves = [gc.tensor(np.zeros((2, 2), "int64")) for _ in range(6)]
    step = gc.compile((), updates={leaf: (leaf.T if at % 2 else leaf) + 1 for at, leaf in enumerate(leaves)})
    reader = gc.compile(gc.stack([leaf * 2 for leaf in leaves]))
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for seconds in rng.uniform(1e-5, 1e-3, 300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, seconds)
                while True:
                    step()
            assert len(np.unique(reader())) == 1
    finally:
        signal.signal(signal.SIGALRM, handler)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    other = threading.Thread(target=step, daemon=True)  # no lock is left held
    other.start()
    other.join(20)
    assert not other.is_alive()
