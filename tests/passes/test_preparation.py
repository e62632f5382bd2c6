"""Work on weights is compiled once and done once, however many values it gives."""

import numpy as np
import pytest

import graphc as gc

STEPS = 30


def preparations(program):
    return [step.plan for step, _ in program._runner.compilation._preparations]


def launch_count(program):
    return program.stats.kernels + sum(len(plan.launches) for plan in preparations(program))


def gradient_of_steps(y, w, last=1):
    for _ in range(STEPS):
        y = gc.tanh(y @ w)
    return gc.grad((y * last).sum(), w)


@pytest.fixture
def values(rng):
    return rng.normal(size=(4, 8)).astype("float32"), rng.normal(size=(8, 8)).astype("float32") / 3


def test_data_in_a_tensor_costs_what_an_input_does(values):
    y, w = values[0], gc.Parameter(values[1])
    fed, held = (gc.compile(gradient_of_steps(start, w)) for start in (gc.input("y", y.shape), gc.tensor(y)))
    assert launch_count(held) == launch_count(fed)
    np.testing.assert_array_equal(held(), fed(y=y))


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_prepared_values_share_their_steps(device, values):
    y, w, last = gc.tensor(values[0]), gc.Parameter(values[1]), gc.input("last", (4, 8))
    gradient = gradient_of_steps(y, w, last)
    program, plain = gc.compile(gradient, device), gc.compile(gradient, "reference", optimize=False)
    assert len(preparations(program)) == 1
    assert launch_count(program) <= 5 * STEPS
    for scale in (1, 0.9):
        w.set(values[1] * scale)
        assert gc.testing.nmse(plain(last=values[0]), program(last=values[0])) < 1e-8


def test_the_slices_of_a_stacked_weight_are_packed_by_one_kernel(values, rng):
    stacked = rng.normal(size=(STEPS, 8, 8)).astype("float32") / 3
    y, expected, w = gc.input("y", (4, 8)), values[0], gc.Parameter(stacked)
    for step in range(STEPS):
        y, expected = gc.tanh(y @ w[step]), np.tanh(expected @ stacked[step])
    program = gc.compile(y)
    (plan,) = preparations(program)
    assert len({launch.kernel for launch in plan.launches}) == 1
    np.testing.assert_allclose(program(y=values[0]), expected, atol=1e-5)


def test_a_product_of_weights_is_still_merged_once(values):
    y, w, low_rank = gc.tensor(values[0]), gc.Parameter(values[1]), gc.Parameter(values[0])
    program = gc.compile(y @ (w + low_rank.T @ low_rank))
    assert program.stats.kernels == 1
    np.testing.assert_allclose(program(), values[0] @ (values[1] + values[0].T @ values[0]), atol=1e-4)
