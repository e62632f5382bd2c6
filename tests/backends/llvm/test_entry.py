"""Ctrl-C, exit and fork, while a thread is inside LLVM or a kernel."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
from llvmlite.binding import ffi

import graphc as gc


def python(script):
    """What it prints. It must end well, and with no complaint."""
    start = "import atexit, os, signal, sys, threading\n"
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", start + textwrap.dedent(script)],
        env=os.environ | {"GRAPHC_CACHE_MB": "0"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_ctrl_c_after_any_call_into_llvm_is_raised_and_the_next_compile_works(monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))
    call, left = ffi._lib_fn_wrapper.__call__, 0

    def interrupted(*arguments):
        nonlocal left
        result, left = call(*arguments), left - 1
        if left == 0:
            signal.raise_signal(signal.SIGINT)
        return result

    def total(size):
        return gc.compile(gc.arange(size).sum(), "cpu")()

    total(8100)
    monkeypatch.setattr(ffi._lib_fn_wrapper, "__call__", interrupted)
    total(8101)
    calls = -left
    assert calls > 5
    for number in range(1, min(calls, 12) + 1):
        size, left = 8101 + number, number
        with pytest.raises(KeyboardInterrupt):
            total(size)
        assert total(size) == size * (size - 1) // 2


COMPILE_FOR_EVER = """
    import graphc as gc
    from llvmlite.binding import TargetMachine

    inside, emit = threading.Event(), TargetMachine.emit_object

    def noted(*arguments):
        inside.set()
        try:
            return emit(*arguments)
        finally:
            inside.clear()

    def work():
        for width in range(20, 10**6):
            x = gc.input("x", ("n", width))
            for _ in range(10):
                x = gc.erf(gc.sin(x))
            gc.compile(x, "cpu")

    gc.compile(gc.arange(3) * 2, "cpu")
    TargetMachine.emit_object = noted
    threading.Thread(target=work, daemon=True).start()
    inside.wait()
"""


def test_exit_waits_for_a_daemon_thread_to_leave_llvm():
    """LLVM would crash, most times, once its globals had been destroyed under it."""
    last_words = """
    class Witness:
        def __del__(self, is_inside=inside.is_set, write=os.write):
            write(1, b"inside" if is_inside() else b"outside")

    sys.witness = Witness()
    """
    assert python(COMPILE_FOR_EVER + last_words) == ["outside"]


def test_an_exit_handler_can_wait_for_a_thread_that_compiles():
    script = """
    def finish():
        go.set()
        worker.join()

    atexit.register(finish)
    import graphc as gc

    go = threading.Event()
    worker = threading.Thread(target=lambda: go.wait() and print(gc.arange(8201).sum().item()), daemon=True)
    worker.start()
    """
    assert python(script) == [str(8201 * 8200 // 2)]


def test_exit_while_a_daemon_thread_runs_a_program():
    script = """
    import numpy as np, graphc as gc

    def work():
        x = gc.input("x", (700, 700))
        program = gc.compile(gc.tanh(x @ np.ones((700, 700), "float32")), "cpu", threads=3)
        while True:
            program(x=np.ones((700, 700), "float32"))
            running.set()

    running = threading.Event()
    threading.Thread(target=work, daemon=True).start()
    print(running.wait())
    """
    assert python(script) == ["True"]


def test_a_child_forked_while_another_thread_imports_the_back_end_can_compile_and_collect():
    script = """
    import gc as collector, time, graphc as gc
    from graphc.ir.graph import collector_paused

    def work():
        with collector_paused():
            gc.arange(5).sum().item()
            forked.wait()

    def note(event, arguments):
        if event == "import" and arguments[0] == "llvmlite.binding.ffi":
            importing.set()
            time.sleep(0.2)

    importing, forked = threading.Event(), threading.Event()
    sys.addaudithook(note)
    threading.Thread(target=work).start()
    importing.wait()
    if not (child := os.fork()):
        signal.alarm(60)
        print(gc.arange(4).sum().item(), collector.isenabled(), flush=True)
        os._exit(0)
    forked.set()
    os.waitpid(child, 0)
    """
    assert python(script) == ["6", "True"]
