"""`gc.testing.check_grad` passes right gradients and fails wrong ones."""

import numpy as np
import pytest

import graphc as gc
from graphc.ir.elementwise import TANH
from graphc.ir.sources import EFFECT
from graphc.tensors.operands import apply


def check(function, *inputs, **options):
    return gc.testing.check_grad(function, inputs, device="reference", **options)


def test_it_catches_a_rule_that_is_a_thousandth_off(monkeypatch, rng):
    x = rng.standard_normal(5)
    assert check(gc.tanh, x).ok
    monkeypatch.setattr(TANH, "gradient", lambda t, g, y, x: [g * (1 - y * y) * 1.001])
    assert not check(gc.tanh, x).ok


def test_it_names_the_input_with_one_wrong_element(rng):
    def leaky(a, b):
        return a * b.at[7, 3].set(gc.stop_gradient(b[7, 3]))

    (failure,) = check(leaky, *rng.standard_normal((2, 30, 30))).failures
    assert failure.startswith("input 1, order 1")


def test_it_catches_a_gradient_that_is_wrong_only_at_the_second_order(rng):
    def tangent_of_square(x):
        return gc.stop_gradient(x) * (2 * x - gc.stop_gradient(x))

    x = rng.standard_normal(4)
    assert check(tangent_of_square, x)
    assert str(check(tangent_of_square, x, order=2)).startswith("input 0, order 2")


def test_a_gradient_that_is_not_finite_fails():
    assert not check(lambda x: gc.where(x > 0, gc.sqrt(x), 0), [-1.0, 1.0])


def test_it_takes_integers_float32_and_unused_inputs(rng):
    assert check(lambda x, ids, *_: x[ids] ** 2, rng.random(3, "float32"), [0, 0, 2], [1.0], [1]).ok


def test_it_holds_draws_still_and_writes_no_state(rng):
    runs = gc.tensor(0)
    assert check(lambda x: apply(EFFECT, x * gc.random.normal(x.shape), runs, runs + 1), rng.random(4)).ok
    assert runs.numpy() == 0


def test_it_refuses_what_it_cannot_judge():
    with pytest.raises(gc.DTypeError, match="float64"):
        check(lambda x: x.astype("float32"), [1.0])
    with pytest.raises(gc.DTypeError, match="no input is a float"):
        check(gc.exp, [1])
    with pytest.raises(gc.UsageError, match="above 0"):
        check(gc.exp, [1.0], order=0)
    with pytest.raises(gc.UsageError, match="inputs is a list"):
        gc.testing.check_grad(gc.exp, np.ones(3))
