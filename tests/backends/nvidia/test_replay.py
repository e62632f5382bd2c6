"""Whole programs through the CUDA launcher, on the emulated driver."""

import numpy as np
import pytest

import graphc as gc
from graphc.backends.opencl.compiler import source_of
from graphc.symbolic import Evaluator
from tests.backends.nvidia.emulator import emulated


@pytest.fixture
def driver():
    with emulated(forced=False) as device:
        yield device.emulated_driver


def test_a_graph_is_replayed_with_new_sizes_and_buffers(driver, rng):
    first, second = (rng.standard_normal((64, 64)).astype("float16") / 8 for _ in range(2))
    x = gc.input("x", ("m", 64), "float16")
    program = gc.compile(gc.softmax(gc.relu(x @ gc.tensor(first)) @ gc.tensor(second)), "opencl")
    for rows in (40, 40, 33, 600, 520, 1, 40):
        values = rng.standard_normal((rows, 64)).astype("float16")
        weights = np.exp(np.maximum(values.astype(float) @ first, 0) @ second)
        assert gc.testing.nmse(weights / weights.sum(1, keepdims=True), program(x=values)) < 1e-5
    driver.calls.clear()
    program(x=values)
    assert driver.calls.count("cuGraphLaunch") == driver.calls.count("cuStreamSynchronize") == 1
    assert not {"cuLaunchKernel", "cuGraphExecKernelNodeSetParams_v2"} & set(driver.calls)


def test_a_replay_writes_no_state_after_a_failed_check(driver):
    counts = gc.tensor(np.zeros(5, "float32"))
    program = gc.compile((), "opencl", updates={counts: counts.at[gc.input("ids", (2,), "int64")].add(1)})
    for ids in ([0, 1], [1, 2], [2, 2]):
        program(ids=np.array(ids))
    with pytest.raises(gc.IndexRangeError):
        program(ids=np.array([0, 5]))
    assert "cuGraphLaunch" in driver.calls
    np.testing.assert_array_equal(counts.numpy(), [1, 2, 3, 0, 0])


def test_results_that_the_user_keeps_are_not_overwritten(driver):
    program = gc.compile(gc.input("x", (30_000,)) * 2, "opencl")
    results = [program(x=np.full(30_000, at, "float32")) for at in range(7)]
    assert [set(result.tolist()) for result in results] == [{2 * at} for at in range(7)]


def test_a_small_run_keeps_its_route_until_something_moves(driver):
    weight, total = gc.tensor(np.float32(2)), gc.tensor(np.float32(0))
    x, y = gc.input("x", ("n",)), gc.input("y", ("n",))
    program = gc.compile(gc.softmax(x * weight).cumsum(0) - y, "opencl", updates={total: total + 1})
    hungry = gc.compile(gc.softmax(x).cumsum(0), "opencl")

    def check(count, factor=2, place=lambda values: values):
        first, second = np.linspace(0, 1, count, dtype="float32"), np.arange(count, dtype="float32")
        weights = np.exp(first * factor)
        expected = np.cumsum(weights / weights.sum()) - second
        for values in [{"y": second, "x": place(first)}] + [{"x": place(first), "y": second}] * 3:
            np.testing.assert_allclose(program(values), expected, 1e-5, 1e-5)
        return program._runner._last_sized

    assert check(40)._routed is not None
    for count in (41, 33, 3000, 129, 0, 40):
        check(count)
    hungry(x=np.ones(100_000, "float32"))  # which moves the arena
    check(40)
    check(40, place=lambda values: gc.tensor(values).realize(device="opencl"))
    weight.set(3)
    check(40, factor=3)
    assert total.item() == 40


def test_small_sizes_are_spared_the_questions_that_large_ones_are_asked(rng):
    with emulated(units=32, forced=False):
        weight = gc.tensor(rng.standard_normal((64, 64)), "float16")
        program = gc.compile(gc.input("x", ("m", 64), "float16") @ weight.T, "opencl")
    variants = program._runner.compilation.executable.narrow
    variants.at(Evaluator({"m": 100_000}))
    small = variants.at(Evaluator({"m": 17}))
    variants._work_out = None
    assert all(variants.at(Evaluator({"m": m})) is small for m in range(18, 64))


def test_a_large_gemv_waits_for_the_cache_that_tiles_have_taken():
    with emulated(units=32, forced=False):
        small, large = (gc.input(name, (n, 2048), "float16") for name, n in (("a", 2048), ("b", 2048)))
        rows = (gc.input("x", (512, 2048), "float16") @ small.T).sum(0, keepdims=True)
        program = gc.compile(rows @ large.T @ small.T, "opencl")
    steps = program._runner.compilation.executable.narrow.at(Evaluator({})).steps
    assert [step.may_overlap for step in steps] == [*[True] * (len(steps) - 2), False, True]


def test_rows_that_straddle_cache_lines_get_the_largest_tiles():
    with emulated(units=132, forced=False):
        x, weight = gc.input("x", ("m", 3000), "float16"), gc.input("w", (1000, 3000), "float16")
        variants = gc.compile(x @ weight.T, "opencl")._runner.compilation.executable.narrow
    assert "m64n192" in source_of(variants.at(Evaluator({"m": 5001})).calls[0][-1].stage).text
