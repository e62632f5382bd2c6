"""Whole programs through the CUDA launcher, on the emulated driver."""

import numpy as np
import pytest

import graphc as gc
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
