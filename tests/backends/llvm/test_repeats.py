"""A call like the last two takes a native shortcut, which must notice all that differs."""

import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import graphc as gc
from graphc.runtime.runner import Runner

X = np.arange(12, dtype="float32").reshape(3, 4)


class Subclass(np.ndarray):
    pass


def misaligned(x):
    copy = np.ndarray(x.shape, x.dtype, np.empty(x.nbytes + 1, "uint8"), 1)
    copy[...] = x
    return copy


def warmed(program, *values):
    for _ in range(3):
        program(*values)
    return program


@pytest.fixture
def difference():
    a, b = (gc.input(name, ("m", "n")) for name in "ab")
    return warmed(gc.compile(a - 2 * b, "cpu"), X, X)


def test_a_like_call_takes_no_ordinary_run(difference, monkeypatch):
    monkeypatch.delattr(Runner, "run")
    first, second = difference(X + 1, X), difference(a=X, b=X + 1)
    np.testing.assert_array_equal(first, 1 - X)
    np.testing.assert_array_equal(second, -X - 2)


@pytest.mark.parametrize(
    "other",
    [
        X.tolist(),
        X.astype("float16"),
        X.astype(">f4"),
        X.view(Subclass),
        np.asfortranarray(X),
        np.repeat(X, 2, 1)[:, ::2],
        misaligned(X),
        gc.tensor(X),
    ],
    ids=["list", "float16", "big-endian", "subclass", "column-major", "strided", "misaligned", "tensor"],
)
def test_an_input_of_another_kind_is_converted(difference, other):
    np.testing.assert_array_equal(difference(X + 1, other), 1 - X)


@pytest.mark.parametrize("shape", [(4, 3), (3, 2), (12,), (3, 4, 1), ()])
def test_an_input_of_another_shape_is_refused(difference, shape):
    with pytest.raises(gc.ShapeError):
        difference(X, np.ones(shape, "float32"))


def test_inputs_are_found_by_name(difference):
    np.testing.assert_array_equal(difference(b=X, a=X + 1), 1 - X)
    with pytest.raises(gc.UsageError, match="no value for the input 'b'"):
        warmed(difference, X, X)(a=X)


def test_a_jitted_function_may_get_fewer_arguments():
    total = warmed(gc.jit(lambda *terms: sum(terms) * 2), X, X)
    np.testing.assert_array_equal(total(X), 2 * X)


def test_no_reference_is_kept_or_dropped(difference):
    before = [sys.getrefcount(x) for x in (X, X.dtype, True, None)]
    for _ in range(2000):
        difference(X, X)
    after = [sys.getrefcount(x) for x in (X, X.dtype, True, None)]
    np.testing.assert_allclose(after, before, atol=100)


def test_threads_keep_their_own_results(difference):
    wrong = []

    def work(shift):
        wrong.extend(at for at in range(2000) if (difference(X + shift, X) != shift - X).any())

    threads = [threading.Thread(target=work, args=(shift,)) for shift in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_a_signal_is_heard_between_kernels(monkeypatch):
    y = gc.input("x", ("n", 1024))
    weight = gc.tensor(np.eye(1024, dtype="float32"))
    for _ in range(60):
        y = y @ weight
    ones = np.ones((1024, 1024), "float32")
    program = warmed(gc.compile(y, "cpu", threads=1), ones)
    monkeypatch.delattr(Runner, "run")
    np.testing.assert_array_equal(program(ones), ones)
    timer = threading.Timer(0.02, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt) as caught:
        timer.start()
        program(ones)
    assert caught.traceback[-1].name == "wake"


def test_python_may_exit_while_a_daemon_thread_is_in_a_call():
    code = """
import threading, numpy as np, graphc as gc
program, x = gc.compile(gc.exp(gc.input("x", ("n",))), "cpu"), np.ones(100_000, "float32")
calls = threading.Semaphore(0)
def forever():
    while True:
        program(x)
        calls.release()
threading.Thread(target=forever, daemon=True).start()
for _ in range(10):
    calls.acquire()
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
