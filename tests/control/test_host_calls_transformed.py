"""Host calls and prints under `jit`, `vmap` and the derivatives of functions."""

import numpy as np
import pytest

import graphc as gc

LA, show = gc.linalg, gc.debug.print


def value(x):
    return x.numpy(device="reference")


@pytest.mark.parametrize(
    "function",
    [
        lambda a: LA.solve(a, a[0] ** 2),
        lambda a: LA.cholesky(a @ a.T),
        lambda a: LA.svd(a[:2]).Vh[:2] ** 2,
        lambda a: LA.qr(a).R * gc.stack(LA.slogdet(a)).sum(),
        lambda a: LA.pinv(a[:2]) * LA.det(a),
    ],
)
def test_mapped_tangents_match_finite_differences(function, rng):
    xs, steps = rng.normal(size=(2, 2, 3, 3))
    found = gc.vmap(lambda x, step: gc.jvp(function, (x,), (step,))[1])(gc.tensor(xs), gc.tensor(steps))
    above, below = ([value(function(gc.tensor(x))) for x in xs + h * steps] for h in (1e-6, -1e-6))
    np.testing.assert_allclose(value(found), np.subtract(above, below) / 2e-6, rtol=1e-5, atol=1e-7)


def test_an_example_neither_fails_nor_prints_on_the_side_that_it_does_not_take(capsys):
    def inverse(a):
        show("inverting {}", a[0, 0])
        return gc.debug.check_nans(LA.inv(a) * (a / a))

    found = gc.vmap(lambda a: gc.cond(a[0, 0] != 0, inverse, lambda a: a, a))(
        gc.tensor([[[2.0]], [[0]], [[4]]])
    )
    assert value(found).ravel().tolist() == [0.5, 0, 0.25]
    assert capsys.readouterr().out == "inverting 2.0\ninverting 4.0\n"


def cube(x):
    show("x is {}", x)
    return gc.scan(lambda y, _: (show("y is {}", y) * x, None), x, length=2)[0]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (cube, 8),
        (gc.grad(gc.grad(cube)), 12),
        (gc.grad(gc.remat(cube)), 12),
        (gc.jacobian(cube), 12),
        (lambda x: gc.jvp(gc.grad(cube), (x,), (1.0,))[1], 12),
        (lambda x: gc.vjp(cube, x)[1](1.0)[0], 12),
        (lambda x: gc.vmap(gc.grad(cube))(x[None])[0], 12),
    ],
)
def test_a_statement_prints_once_in_each_call(function, expected, capsys):
    compiled = gc.jit(function, device="reference")
    assert [compiled(np.array(2.0)) for _ in range(3)] == [expected] * 3
    assert capsys.readouterr().out == "x is 2.0\ny is 2.0\ny is 4.0\n" * 3


def test_a_custom_gradient_prints_in_each_round_back(capsys):
    def backward(_, g):
        show("{}", g)
        return (2 * g,)

    double = gc.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), backward)
    gradient = gc.grad(lambda x: gc.scan(lambda y, _: (double(y), None), x, length=2)[0])(gc.tensor(1.0))
    assert value(gradient) == 4
    assert capsys.readouterr().out == "1.0\n2.0\n"


def test_a_nan_check_under_jit():
    root = gc.jit(lambda x: gc.debug.check_nans(gc.sqrt(x)), device="reference")
    assert root(np.array([4.0])) == 2
    with pytest.raises(gc.NaNError, match="sqrt made a NaN"):
        root(np.array([-4.0]))
