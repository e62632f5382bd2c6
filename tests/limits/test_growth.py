"""Costs grow in proportion to the graph. They are counted, in Python calls and in steps of kernels' loops."""

import cProfile
import pstats

import numpy as np
import pytest

import graphc as gc
from graphc.schedule.kernels import extent
from graphc.symbolic import nominal, product

WIDTH = 8


def repeated(step, first, steps):
    for i in range(steps):
        first = step(first, i)
    return first


def gradient_of_squares(x, parts):
    return gc.grad(sum(part * part for part in parts).sum(), x)


def one_norm_again_and_again(x, steps):
    norm = gc.nn.BatchNorm1d(WIDTH)
    return repeated(lambda y, _: gc.tanh(norm(y)), x[:2], steps)


def gradient_of_weights_alone(x, steps):
    w = gc.Parameter(np.eye(WIDTH, dtype="float32"))
    y = repeated(lambda y, _: gc.tanh(y @ w), gc.tensor(np.ones((2, WIDTH), "float32")), steps)
    return gc.grad((y * x[0]).sum(), w)


GRAPHS = {
    "the gradient of slices": lambda x, steps: gradient_of_squares(x, (x[i] for i in range(steps))),
    "the gradient of gathers": lambda x, steps: gradient_of_squares(x, (x[[i]] for i in range(steps))),
    "writes from the row before": lambda x, steps: repeated(lambda y, i: y.at[i].set(-y[i - 1]), x, steps),
    "additions to rows": lambda x, steps: repeated(lambda y, i: y.at[i].add(i + 0.5), x, steps),
    "a stack": lambda x, steps: gc.stack([gc.tanh(x[i]) for i in range(steps)]),
    "a shared layer with state": one_norm_again_and_again,
    "work on weights": gradient_of_weights_alone,
}


def plans_of(build, steps):
    compilation = gc.compile(build(gc.input("x", (steps, WIDTH)), steps), "reference")._runner.compilation
    return [compilation.plan, *(step.plan for step, _ in compilation._preparations)]


def costs(build, steps):
    with cProfile.Profile() as profile:
        kernels = [launch.kernel for plan in plans_of(build, steps) for launch in plan.launches]
    work = sum(nominal(product(map(extent, kernel.axis_groups.values()))) for kernel in kernels)
    return np.array([pstats.Stats(profile).total_calls, work])


@pytest.mark.parametrize("build", GRAPHS.values(), ids=GRAPHS)
def test_four_times_the_steps_cost_under_five_times_as_much(build):
    assert all(costs(build, 160) < 5 * costs(build, 40))


def test_a_write_from_its_own_base_is_in_place_and_sees_the_old_values(device, rng):
    expected = rng.normal(size=(12, WIDTH)).astype("float32")
    state = gc.tensor(expected)
    program = gc.compile((), device, updates={state: state.at[1:4].set(state[:3] * 2).at[[0, 2]].add(1)})
    program()
    expected[1:4] = expected[:3] * 2
    expected[[0, 2]] += 1
    np.testing.assert_array_equal(state.numpy(), expected)
    assert program.peak_memory() < expected.nbytes


def test_thousands_of_slices_of_a_dynamic_axis():
    y = repeated(lambda y, _: y[1:], gc.input("x", ("n",)), 2000)
    program = gc.compile(y)
    assert [program(x=np.arange(size)).tolist() for size in (5, 2002)] == [[], [2000, 2001]]
