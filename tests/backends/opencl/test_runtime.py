"""What stays on the device, what a run costs the host, and what is built when."""

import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import graphc as gc
from graphc import backends
from graphc.backends.opencl import executable, index_width, memory
from graphc.backends.opencl.build_processes import BuildProcesses, build_processes_for
from graphc.backends.opencl.compiler import Compiler, KernelSource
from graphc.backends.opencl.launcher import Step
from graphc.backends.opencl.nvidia import errata
from graphc.backends.opencl.plain import PlainLauncher
from graphc.backends.opencl.variants import Variants


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def counted(*arguments, **options):
        calls.append(arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.fixture
def layers(rng):
    """A program with a check, weights and intermediates; and the same in NumPy."""
    table, weight = rng.standard_normal((2, 8, 8), "float32")
    ids = gc.input("ids", ("n",), "int64")
    result = (gc.tensor(table)[ids] @ gc.tensor(weight)) @ gc.tensor(weight)
    return gc.compile(result, device="opencl"), lambda ids: table[ids] @ weight @ weight


def test_a_run_moves_only_its_inputs_and_outputs_and_waits_once(layers, monkeypatch):
    program, expected = layers
    program(ids=[1, 2])
    launcher = backends.open_device("opencl").launcher
    writes, reads = (count_calls(monkeypatch, launcher, name) for name in ("write", "read"))
    waits = count_calls(monkeypatch, memory.DeviceMemory, "wait")
    np.testing.assert_allclose(program(ids=[3, 7]), expected([3, 7]), atol=1e-4)
    assert (len(writes), len(reads), len(waits)) == (
        1,
        1,
        1,
    )  # the sizes with the ids; the result with the check


def test_a_new_size_builds_nothing(layers, monkeypatch):
    program, expected = layers
    builds = count_calls(monkeypatch, Compiler, "start")
    for count in (3, 0, 200, 1, 3):
        ids = np.arange(count) % 8
        np.testing.assert_allclose(program(ids=ids), expected(ids), atol=1e-4)
    assert not builds


@pytest.mark.parametrize("trouble", [None, "raise SystemExit(1)", "dies", "hangs"])
def test_other_processes_build_and_this_one_does_what_they_leave(trouble, monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))
    ready = "import pickle, sys, time; pickle.dump(None, sys.stdout.buffer); sys.stdout.flush(); "
    scripts = {"dies": ready + "pickle.load(sys.stdin.buffer)", "hangs": ready + "time.sleep(5)"}
    if trouble:
        monkeypatch.setattr("graphc.backends.opencl.build_processes._SCRIPT", scripts.get(trouble, trouble))
        monkeypatch.setattr("graphc.backends.opencl.compiler._PATIENCE", 0.2)
    device, compiles = backends.open_device("opencl"), count_calls(monkeypatch, Compiler, "compile")
    processes = BuildProcesses(device.name, device.launcher.name, 1)
    compiler = Compiler(device.context, device.hardware, device.launcher, processes)
    program = compiler.start([KernelSource("nothing", "kernel void nothing() {}")], following=2)
    while processes._threads[0].is_alive() and not (program.elsewhere.running() or program.elsewhere.done()):
        time.sleep(0.01)
    assert compiler.finish(program)("nothing") and compiler.cached(program.key)
    assert len(compiles) == bool(trouble)


def test_a_builder_that_cannot_have_our_launcher_builds_nothing():
    processes = BuildProcesses("opencl", "one that the driver refuses", 1)
    processes.expect(3)
    binary = processes.offer("kernel void nothing() {}", None)
    processes._threads[0].join()
    assert binary.cancel()


def test_an_application_that_embeds_python_is_not_started_as_a_builder(monkeypatch):
    monkeypatch.setattr("graphc.backends.opencl.build_processes.usable_cores", lambda: 4)
    gpu = SimpleNamespace(capability=(9, 0), memory_bytes=80 << 30)
    for path, count in (("/usr/bin/python3", 3), ("/usr/bin/uwsgi", 0), (None, 0)):
        monkeypatch.setattr("sys.executable", path)
        assert build_processes_for(gpu) == count


def test_a_launch_that_the_driver_refuses_is_an_error():
    device = backends.open_device("opencl")
    function = device.compiler.finish(
        device.compiler.start([KernelSource("huge", "kernel void huge(int record) {}")])
    )
    with pytest.raises(gc.DeviceError, match=r"INVALID_WORK|cuLaunchKernel"), device.memory.turn():
        device.launcher.replay([Step(function("huge"), 1 << 20, (), 0, True)]).enqueue([1])


def test_runs_reuse_their_buffers(layers):
    program, _ = layers
    device = backends.open_device("opencl")

    def bytes_after(runs):
        for _ in range(runs):
            program.realize(ids=[1, 2])
        with device.memory.turn():
            return sum(device.launcher.usage())

    assert 0 < bytes_after(20) >= bytes_after(200)


def test_sizes_that_make_the_same_calls_run_no_template(layers, monkeypatch):
    program, expected = layers
    program(ids=np.arange(40) % 8)
    worked_out = count_calls(monkeypatch, Variants, "_work_out")
    for count in range(41, 60):
        ids = np.arange(count) % 8
        np.testing.assert_allclose(program(ids=ids), expected(ids), atol=1e-4)
    assert len(worked_out) <= 2


@pytest.mark.parametrize("work", ["program(x=x)", "gc.compile(gc.ones(len(seen) + 1) * 2, 'opencl')()"])
def test_a_process_exits_while_a_daemon_thread_uses_the_device(python, work):
    script = f"""
        import threading, time
        program, x = gc.compile(gc.input("x", ("n",)) * 2, "opencl"), np.ones(1 << 20, "float32")
        seen = []
        def work():
            while True:
                seen.append(len({work}))
        threading.Thread(target=work, daemon=True).start()
        while len(seen) < 2:
            time.sleep(0.01)
        print("done")
    """
    assert python(script) == "done\n"


def test_threads_share_a_program_at_different_sizes(layers):
    program, expected = layers
    cases = [np.arange(count % 7 + 1) for count in range(60)]
    with ThreadPoolExecutor(4) as threads:
        for ids, result in zip(cases, threads.map(lambda ids: program(ids=ids), cases)):
            np.testing.assert_allclose(result, expected(ids), atol=1e-4)


def test_a_write_to_a_weight_reaches_the_next_run():
    weight = gc.tensor(np.ones(3, "float32"))
    program = gc.compile(weight * gc.input("x", (3,)), device="opencl")
    for value in (2, 3, 4):
        weight.set(np.full(3, value, "float32"))
        assert program(x=[1, 2, 3]).tolist() == [value, 2 * value, 3 * value]


def test_state_stays_on_the_device_and_survives_a_failed_check(monkeypatch):
    total, ids = gc.tensor(np.zeros(4, "float32")), gc.input("ids", (2, 4), "int64")
    table = gc.tensor(np.arange(4, dtype="float32"))
    step = gc.compile((), updates={total: total + table[ids[0]] + table[ids[1]]}, device="opencl")
    step(ids=[[0, 1, 2, 3]] * 2)
    downloads = count_calls(monkeypatch, memory.DeviceMemory, "download")
    for bad in ([[0, 0, 9, 0], [0] * 4], [[0] * 4, [0, 0, 9, 0]]):
        with pytest.raises(gc.IndexRangeError, match="index 9"):
            step(ids=bad)
    step(ids=[[1] * 4] * 2)
    assert not downloads
    assert total.numpy().tolist() == [2, 4, 6, 8]


def test_arrays_larger_than_the_pinned_memory_arrive_whole(altered, monkeypatch):
    monkeypatch.setattr(memory, "_PINNED_BYTES", 4096)
    altered()
    x, y = gc.input("x", ("n",), "int32"), gc.input("y", ("n",), "int32")
    program = gc.compile((x + y, x - y), device="opencl")
    for count in (100, 400, 700, 5000):
        values = np.arange(count)
        added, subtracted = program(x=3 * values, y=values[::-1])
        np.testing.assert_array_equal(
            [added, subtracted], [3 * values + values[::-1], 3 * values - values[::-1]]
        )


def test_a_profile_times_every_launch(layers):
    program, _ = layers
    kernels = program.profile(ids=[1, 2]).kernels
    assert len(kernels) == program.stats.kernels
    assert all(kernel.seconds > 0 for kernel in kernels)


def test_formulas_beyond_32_bits_are_exact():
    x = gc.input("x", ("n",), "int64")
    (n,) = x.shape
    program = gc.compile(x + n * n * n * n, device="opencl")
    for count in (3, 3000):
        assert program(x=np.zeros(count, "int64"))[-1] == count**4


def test_every_family_runs_with_64_bit_indices(altered, monkeypatch, rng):
    for module in (executable, index_width):
        monkeypatch.setattr(module, "NARROW_LIMIT", 1)
    altered()
    x = gc.tensor(rng.standard_normal((40, 8), "float32"))
    mixed = gc.cumsum(gc.attention(x, x, x) @ x.T, 0)
    result = gc.softmax(gc.sort(mixed.at[gc.tensor(np.array([1, 1]))].add(1.0)))
    assert gc.testing.nmse(result.numpy(device="reference"), result.numpy(device="opencl")) < 1e-9


@pytest.mark.parametrize("keeps_binaries", [False, True])
def test_binaries_are_cached_by_driver(altered, monkeypatch, tmp_path, keeps_binaries):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))

    def compilations(driver):
        altered(driver=driver, keeps_binaries=keeps_binaries)
        program = gc.compile(gc.input("x", (2,)) * 3, device="opencl")
        assert program(x=[1, 2]).tolist() == [3, 6]
        return program.stats.compilations

    assert [compilations(driver) for driver in ("old", "old", "new")] == [1, 0, 1]


def test_a_new_erratum_outdates_the_cached_binaries(altered, monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))

    def compilations():
        altered()
        return gc.compile(gc.input("x", (2,)) * 3, device="opencl").stats.compilations

    assert [compilations(), compilations()] == [1, 0]
    monkeypatch.setitem(errata.REPLACEMENTS, rb"no such instruction", b"")
    assert compilations() == 1


def test_a_driver_that_keeps_its_binaries_gets_source_though_the_gpu_is_nvidias():
    device = backends.open_device("opencl")
    hardware = dataclasses.replace(device.hardware, capability=(7, 0), keeps_binaries=True)
    compiler = Compiler(device.context, hardware, PlainLauncher(device.context, hardware), processes=None)
    source = "kernel void k0(global int *x) {\n  x[0] = 1;\n}"
    assert compiler.compile(source, None)[0] == source.encode()


def test_a_later_process_writes_no_kernel_of_a_large_graph(python, tmp_path):
    script = """
        from graphc.backends.opencl import compiler
        y = x = gc.input("x", ("n", 4))
        for step in range(60):
            y = gc.tanh(y - y.mean(-1, keepdims=True))
        program = gc.compile(y, "opencl")
        print(compiler.source_of.cache_info().misses > 0, program(x=np.eye(4)).tolist())
    """
    first, second = (python(script, GRAPHC_CACHE_DIR=str(tmp_path)).split(" ", 1) for _ in range(2))
    assert (first[0], second[0], second[1]) == ("True", "False", first[1])


def test_no_name_of_a_user_reaches_the_source():
    program = gc.compile(gc.input("secret */", ('secret"\n',)) + 1, device="opencl")
    assert "secret" not in program._runner.compilation.executable.source(0)
    assert program({"secret */": [1, 2]}).tolist() == [2, 3]
