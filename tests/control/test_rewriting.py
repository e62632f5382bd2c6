"""Users' rules and autocast reach into bodies."""

import numpy as np
from numpy.testing import assert_allclose

import graphc as gc
from graphc.schedule.steps import Loop


def nested(exp, xs):
    def step(carry, x):
        inner = gc.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, exp(c[1]) / 4), (0, x))[1]
        return gc.cond(x.sum() > 0, lambda: carry + inner, lambda: exp(carry) / 4), exp(x)

    return gc.scan(step, exp(xs[0]), xs)


def test_a_rule_fires_in_nested_bodies_and_may_bring_in_a_leaf(device, rng):
    offset, xs, data = gc.tensor(np.float32(1.5)), gc.input("xs", ("n", 3)), rng.normal(size=(6, 3))
    shifted = gc.rule(op="exp", name="shifted")(lambda x: x + offset)
    program = gc.compile(nested(gc.exp, xs), device, rules=[shifted])
    assert "shifted x4" in program.explain()
    for value in (1.5, -2):
        offset.set(value)
        carry = data[0] + value
        for x in data:
            carry = carry + ((x + value) / 4 + value) / 4 if x.sum() > 0 else (carry + value) / 4
        for found, expected in zip(program(xs=data), (carry, data + value), strict=True):
            assert_allclose(found, expected, atol=1e-5)


def test_autocast_narrows_the_products_of_a_body_and_of_its_gradient(device, rng):
    weight, xs = gc.Parameter(rng.normal(size=(8, 8)).astype("float32") / 3), gc.input("xs", ("n", 2, 8))

    def results(product, cast=lambda loss: loss):
        loss = cast(gc.scan(lambda h, x: (gc.tanh(product(h) + x), None), xs[0], xs)[0].sum())
        return gc.compile([loss, gc.grad(loss, weight)], device)(xs=np.cos(np.arange(80)).reshape(5, 2, 8))

    by_hand = results(lambda h: (h.astype("bfloat16") @ weight.astype("bfloat16")).astype("float32"))
    automatic, wide = results(lambda h: h @ weight, gc.autocast), results(lambda h: h @ weight)
    for found, expected, other in zip(automatic, by_hand, wide):
        assert_allclose(found, expected, atol=1e-5)
        assert np.abs(found - other).max() > 1e-4


def test_check_grad_judges_a_scan(rng):
    def last(weight, xs):
        return gc.scan(lambda h, x: (gc.tanh(h @ weight + x), h), xs[0], xs)[1]

    def stopped(weight, xs):
        return gc.scan(lambda h, x: (gc.tanh(gc.stop_gradient(h) @ weight + x), h), xs[0], xs)[1]

    arguments = rng.normal(size=(3, 3)), rng.normal(size=(4, 3))
    assert gc.testing.check_grad(last, arguments, order=2)
    assert not gc.testing.check_grad(stopped, arguments)


def test_a_size_from_data_follows_the_rewritten_data(device):
    negated = gc.rule(op="tanh", name="negated")(lambda x: -x)
    x, data = gc.input("x", ("n", 3)), np.float32([[1, -2, -3], [-4, 5, -6]])
    picked = x[gc.tanh(x) > 0]
    sums = gc.scan(lambda c, row: (c, row[gc.tanh(row) > 0].sum()), 0, x)[1]
    outputs = [
        picked,
        picked[gc.tanh(picked + 3.5) > 0],
        gc.scan(lambda c, y: (c + y, c), 0.0, picked)[1],
        sums,
    ]
    found = gc.compile(outputs, device, rules=[negated])(x=data)
    assert [y.tolist() for y in found] == [[-2, -3, -4, -6], [-4, -6], [0, -2, -5, -9], [-5, -10]]


def test_autocast_narrows_a_trained_weight_before_the_loop(device):
    weight, xs = gc.Parameter(np.eye(8, dtype="float32")), gc.input("xs", ("n", 2, 8))
    loss = gc.autocast(gc.scan(lambda h, x: (gc.tanh(h @ weight + x), None), xs[0], xs)[0].sum())
    program = gc.compile(loss, device, updates={weight: weight - gc.grad(loss, weight)})
    loops = [step for step, _ in program._runner.compilation.plan.steps if isinstance(step, Loop)]
    weights = [x for loop in loops for x in loop.regions[0].arguments if x.shape == (8, 8)]
    assert len(loops) == 2 and {str(x.dtype) for x in weights} == {"bfloat16"}
