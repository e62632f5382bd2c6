"""Seeded random graphs against NumPy, each at several sizes from one compile.

`python -m tests.property` is the long mode. Here too `GRAPHC_TEST_GRAPHS=2000:500` runs 2,000 from seed 500.
"""

import functools
import os

import numpy as np
import pytest

import graphc as gc
from tests.backends.nvidia.emulator import emulated
from tests.property import bounded, control_steps
from tests.property.bounded import is_float, mismatch
from tests.property.gradients import gradient
from tests.property.graphs import STEPS, RandomGraph
from tests.property.layers import LAYERS

# How many graphs run by default, optimized and not. An OpenCL build is slow.
QUICK = {"reference": (100, 25), "cpu": (70, 15), "opencl": (10, 2)}
graph_of = functools.lru_cache(maxsize=200)(RandomGraph)


def cases():
    count, _, first = os.environ.get("GRAPHC_TEST_GRAPHS", "").partition(":")
    runs = [
        (int(first or 0) + at, device, optimize)
        for device, quick in QUICK.items()
        for optimize, default in zip((True, False), quick)
        for at in range(int(count or default))
    ]
    return [
        pytest.param(seed, device, optimize, id=f"{device}-{'optimized' if optimize else 'plain'}-{seed}")
        for seed, device, optimize in sorted(runs)
    ]


@pytest.mark.parametrize(("seed", "device", "optimize"), cases())
def test_a_random_graph_equals_numpy(seed, device, optimize):
    (graph_of(seed, True) if device == "opencl" else graph_of(seed)).check(device, optimize)


def test_the_quick_graphs_take_every_kind_of_step():
    graphs = [graph_of(seed) for seed in range(100)]
    assert {step for graph in graphs for step in graph.steps_taken} == {*STEPS, *control_steps.STEPS, *LAYERS}
    assert sum(bool(graph.updates) for graph in graphs) > 10
    assert {0, 1, 17, 33, 70} <= {
        size for graph in graphs for sizes in graph.sizes for size in sizes.values()
    }


def slopes_checked(seed):
    """Few graphs are smooth and all float64 by chance, so these start as float64 and take more gradients."""
    graph = RandomGraph(seed, dtype="float64")
    with np.errstate(all="ignore"):
        for value in [value for value in graph.values if value.operands][:3]:
            graph._attempt(gradient, graph, value)
    return graph.slopes_checked


def test_gradients_of_random_graphs_equal_finite_differences():
    assert sum(map(slopes_checked, range(60))) >= 20


def test_gradients_through_loops_and_branches_equal_finite_differences():
    checked = 0
    for graph in (RandomGraph(seed, dtype="float64") for seed in range(3, 120, 4)):
        graph.slopes_checked = 0
        with np.errstate(all="ignore"):
            for value in control_steps.results_in(graph)[:2]:
                graph._attempt(gradient, graph, value)
        checked += graph.slopes_checked
    assert checked >= 5


def test_finite_differences_notice_gradients_that_are_one_percent_off(monkeypatch):
    monkeypatch.setattr(gc, "grad", lambda *arguments, grad=gc.grad: grad(*arguments) * 1.01)
    with pytest.raises(AssertionError, match="the slope is"):
        list(map(slopes_checked, range(60)))


def test_the_bounds_are_tight_enough_to_notice_one_wrong_element(rng):
    runs = [run for seed in range(100) for value in graph_of(seed).outputs for run in value.runs]
    noticed = []
    for run in (run for run in runs if run.value.size and is_float(run.dtype)):
        wrong, at = run.value.copy(), rng.integers(run.value.size)
        assert mismatch(run, wrong) is None
        off_by = 0.2 if run.dtype.itemsize == 2 else 0.002
        with np.errstate(all="ignore"):
            wrong.flat[at] = run.magnitude.flat[at] * (1 + off_by) + off_by
        noticed.append(mismatch(run, wrong) is not None)
    assert np.mean(noticed) > 0.9


def test_the_bounds_of_a_softmax_allow_for_all_that_its_scores_may_be():
    scores = bounded.Bounded(np.float32([70, 0]), np.full(2, 3.0))
    weights = np.exp([0, -65.0])
    assert mismatch(bounded.softmax(scores, (0,)), weights.astype("float32")) is None


def test_the_bounds_of_a_gradient_allow_for_the_16_bit_weights_of_tensor_cores():
    """Their rounding moves one result of this graph's attention across the kink of a `relu`."""
    with emulated("wgmma"):
        RandomGraph(6520902, has_tensor_cores=True).check("opencl", True)
        with pytest.raises(AssertionError, match="elements of bfloat16"):
            RandomGraph(6520902).check("opencl", True)


def test_a_nan_that_rounding_decides_stays_unjudged():
    nearly_zero = bounded.Bounded(np.zeros(1), np.full(1, 1e-9))
    with np.errstate(all="ignore"):
        result = bounded.divide(nearly_zero, nearly_zero)
        for _ in range(3):
            result = bounded.pointwise(np.negative, result)
    assert mismatch(result, np.full(1, -1.0)) is None
