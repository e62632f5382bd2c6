"""The transforms with each other and with loops, against PyTorch's and plain Python."""

import dataclasses

import numpy as np
import pytest
import torch

import graphc as gc
from tests.slow import WITH_SLOW_CASES


def assert_close(found, expected):
    gc.tree_map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5), found, expected)


def recurrence(w, xs):
    def step(h, x):
        h = gc.cond(x[0] > 0, lambda: gc.tanh(h @ w + x), lambda: h * x)
        return h, h.sum()

    last, sums = gc.scan(step, gc.ones(w.shape[0], w.dtype), xs, reverse=True)
    return (last**2).sum() + gc.sin(sums).sum()


def their_recurrence(w, xs):
    h, total = torch.ones(len(w), dtype=w.dtype), 0
    for x in xs.flip(0):
        h = torch.where(x[0] > 0, torch.tanh(h @ w + x), h * x)
        total = total + h.sum().sin()
    return (h**2).sum() + total


def compositions(lib, jacobian, f):
    grad, vmap = lib.grad, lib.vmap

    def along_ones(g):
        return lambda w, xs: lib.jvp(lambda w: g(w, xs), (w,), (w * 0 + 1,))[1]

    return {
        "per-sample gradients": vmap(grad(f), (None, 0)),
        "gradient of a batch": grad(lambda w, xs: vmap(f, (None, 0))(w, xs).sum(), 1),
        "batches of both": lambda w, xs: vmap(vmap(f, (None, 0)), (0, None))(w[None] * xs[:, :1, :1], xs),
        "forward over reverse": lambda w, xs: along_ones(grad(f))(w, xs[0]),
        "reverse over forward": lambda w, xs: grad(along_ones(f))(w, xs[0]),
        "forward twice, batched": vmap(along_ones(along_ones(f)), (None, 0)),
        "hessian": lambda w, xs: jacobian(jacobian(f))(w, xs[1]),
    }


@pytest.mark.parametrize(
    ("device", "name"),
    [
        (device, name)
        for device in ("reference", "cpu", "opencl")
        for name in compositions(gc, gc.jacobian, recurrence)
        # A transform gives the same graph for every device.
        if device != "opencl" or name == "per-sample gradients" or WITH_SLOW_CASES
    ],
)
def test_they_nest_around_loops_at_any_size(name, device, rng):
    ours = gc.jit(compositions(gc, gc.jacobian, recurrence)[name], device=device)
    theirs = compositions(torch.func, torch.func.jacrev, their_recurrence)[name]
    for batch, steps, width in [(3, 4, 2), (2, 5, 3)]:
        w, xs = rng.standard_normal((width, width)), rng.standard_normal((batch, steps, width))
        assert_close(ours(w, xs), theirs(torch.tensor(w), torch.tensor(xs)).numpy())
    assert len(ours.traces) == 1


def test_they_work_inside_a_loops_body():
    def descend(x, _):
        return x - 0.25 * gc.vmap(gc.grad(lambda y: gc.jit(lambda z: z**2)(y)))(x), None

    assert_close(gc.scan(descend, gc.tensor([8.0, 16]), length=3)[0].numpy(), np.array([1, 2]))


def test_an_inner_derivative_is_not_confused_with_an_outer_one():
    assert gc.grad(lambda x: x * gc.grad(lambda y: x + y)(x))(3.0).item() == 1
    assert gc.jvp(lambda x: x * gc.jvp(lambda y: x + y, (x,), (1,))[1], (3.0,), (1,))[1].item() == 1


def root(a, **bound):
    return gc.while_loop(lambda x: abs(x * x - a) > 1e-6 * a, lambda x: (x + a / x) / 2, a, **bound)


def test_a_while_loop_runs_for_each_example_and_has_a_tangent_with_no_bound(device):
    a = np.array([1.5, 4, 900], "float32")
    found = gc.jit(gc.vmap(lambda a: gc.jvp(root, (a,), (1,))), device=device)(a)
    assert_close(found, (a**0.5, 0.5 * a**-0.5))
    assert_close(gc.jit(gc.grad(lambda a: gc.vmap(lambda x: root(x, max_steps=12))(a).sum()))(a), found[1])


def test_an_example_cannot_fail_or_loop_on_the_side_that_it_does_not_take():
    table = gc.tensor([10, 20])

    def looked_up(at):
        return gc.cond(
            at < 2, lambda: table[at] + gc.while_loop(lambda n: n != 2, lambda n: n + 1, at), lambda: -1
        )

    assert gc.jit(gc.vmap(looked_up))(np.array([1, 7, 0])).tolist() == [22, -1, 12]
    with pytest.raises(gc.IndexRangeError, match=r"test_transforms\.py"):
        gc.vmap(lambda at: table[at])(np.array([1, 7])).numpy()


@pytest.mark.parametrize("axes", [(0, 0, 0), (None, 0, None), (0, None, None), (None, None, 0)])
def test_indices_may_differ_between_examples(axes, rng):
    def function(table, at, values):
        return table[:, at], table.at[:, at].add(values), table.at[1, at].set(values[0]), gc.sort(table)

    batches = rng.standard_normal((4, 2, 5)), rng.integers(5, size=(4, 3)), rng.standard_normal((4, 2, 3))
    given = [x[0] if axis is None else x for x, axis in zip(batches, axes)]
    rows = ([gc.tensor(x if axis is None else x[at]) for x, axis in zip(given, axes)] for at in range(4))
    expected = gc.retrieve(*map(gc.stack, zip(*(function(*row) for row in rows))), device="reference")
    assert_close(gc.jit(gc.vmap(function, axes))(*given), expected)


@dataclasses.dataclass(frozen=True)
class Point:
    x: object
    y: object


def test_axes_are_given_for_the_top_of_a_tree():
    def function(point, scale, *, shift):
        return {"moved": Point(point.x * scale + shift, point.y), "scale": scale}

    mapped = gc.vmap(function, (Point(1, None), None), {"moved": -1, "scale": None})
    found = gc.jit(mapped)(Point(np.ones((2, 3)), np.zeros(4)), 2.0, shift=np.arange(3.0))
    assert_close(found, {"moved": Point(np.array([[2, 3, 4]] * 2), np.zeros((4, 3))), "scale": 2})


def test_each_example_has_its_own_draws_but_shares_those_from_outside():
    outside = gc.random.uniform()
    own, shared = gc.retrieve(*gc.vmap(lambda: (gc.random.uniform(), outside), axis_size=50)())
    assert (len(set(own)), len(set(shared))) == (50, 1)


@pytest.mark.parametrize(
    ("call", "error", "complaint"),
    [
        (lambda x: gc.vmap(gc.maximum)(x, x[:2]), gc.ShapeError, r"3 in args\[0\], 2 in args\[1\]"),
        (lambda x: gc.vmap(gc.maximum)(x, 1.0), gc.ShapeError, r"args\[1\] has no axis"),
        (lambda x: gc.vmap(gc.maximum, (0,))(x, x), gc.UsageError, "in_axes is a tuple of 1"),
        (lambda x: gc.vmap(gc.exp, None)(x), gc.UsageError, "needs an argument with an axis"),
        (lambda x: gc.vmap(gc.exp, 0, None)(x), gc.ShapeError, "out_axes has None"),
        (lambda x: gc.vmap(lambda y: y[y > 0].sum())(x), gc.ShapeError, "may differ between the examples"),
        (lambda x: gc.vmap(gc.nn.BatchNorm1d(1))(x[..., None]), gc.UsageError, "statistics"),
        (lambda x: gc.grad(gc.exp)(x), gc.ShapeError, "must be a scalar"),
        (lambda x: gc.grad(gc.exp)(3), gc.DTypeError, "the argument, which is int64"),
        (lambda x: gc.grad(gc.sum, 1)(x), gc.UsageError, "argnums is 1"),
        (lambda x: gc.grad(lambda y: (y.sum(), y))(x), gc.UsageError, "use has_aux"),
        (lambda x: gc.grad(gc.sum, has_aux=True)(x), gc.UsageError, "must return a pair"),
        (lambda x: gc.jvp(gc.exp, (x,), (x[0],)), gc.ShapeError, "tangents has shape"),
        (lambda x: gc.vjp(gc.exp, x)[1]((x, x)), gc.UsageError, "cotangents is a tuple of 2"),
        (lambda x: gc.remat(x), gc.UsageError, "remat"),
        (lambda x: gc.custom_vjp(gc.exp)(x), gc.UsageError, "call defvjp"),
    ],
)
def test_a_wrong_call_is_explained(call, error, complaint):
    with pytest.raises(error, match=complaint):
        call(gc.tensor(np.ones((3, 2), "float32")))


def test_a_module_is_a_tree_of_its_parameters(rng):
    model = gc.nn.Sequential(gc.nn.Linear(3, 4), gc.nn.Tanh(), gc.nn.Linear(4, 1))
    x = rng.standard_normal((5, 3), "float32")

    def loss(model, x):
        return (model(x) ** 2).mean(), model[0](x)

    by_name = gc.grad(loss(model, x)[0], model)
    assert list(by_name) == list(model.state_dict()) == list(gc.grad(loss(model, x)[0], model.state_dict()))

    @gc.jit
    def step(model, x):
        (value, _), gradient = gc.value_and_grad(loss, has_aux=True)(model, x)
        return value, gc.tree_map(lambda w, g: w - 0.1 * g, model, gradient)

    before, moved = step(model, x)
    expected = {name: (w - 0.1 * by_name[name]).numpy() for name, w in model.named_parameters()}
    assert_close({name: w.numpy() for name, w in moved.named_parameters()}, expected)
    assert step(moved, x)[0] < before
    assert len(step.traces) == 1
    step(moved.eval(), x)
    assert "other settings" in step.traces[1]


def softplus():
    function = gc.custom_vjp(lambda x: gc.log1p(gc.exp(x)))
    function.defvjp(lambda x: (function(x), x), lambda x, g: (g * gc.sigmoid(x),))
    return function


def test_a_custom_gradient_holds_in_every_transform(device):
    f, x = softplus(), np.array([0, 200], "float32")  # where the ordinary gradient is NaN

    def everything(x):
        scanned = gc.grad(lambda x: gc.scan(lambda c, y: (c + f(y), None), 0.0, x)[0])(x)
        first = (
            gc.vmap(gc.grad(f))(x),
            gc.grad(lambda x: gc.vmap(f)(x).sum())(x),
            gc.jvp(f, (x,), (x * 0 + 1,))[1],
        )
        return [scanned, *first], gc.vmap(gc.grad(gc.grad(f)))(x)

    assert_close(gc.jit(everything, device=device)(x), ([np.array([0.5, 1])] * 4, np.array([0.25, 0])))


def test_one_custom_rule_gets_all_results_gradients_and_outer_tensors_keep_theirs(tmp_path):
    w = gc.Parameter(2.0)
    f = gc.custom_vjp(lambda how, x, n: {"a": x["v"] * w, "b": x["v"].sum(), "n": n + 1}, nondiff_argnums=[0])
    f.defvjp(lambda how, x, n: (f(how, x, n), None), lambda how, _, g: ({"v": how(g["a"], g["b"])}, None))
    x = gc.input("x", ("n",))
    result = f(gc.maximum, {"v": x}, 3)
    gc.compile(gc.grad((result["a"] * gc.arange(x.shape[0])).sum() + 1.5 * result["b"], [x, w])).save(
        tmp_path / "p"
    )
    assert_close(gc.load(tmp_path / "p")(x=[1, 1, 1]), [np.array([1.5, 1.5, 2]), 3])


def test_a_custom_gradient_in_another_structure_is_a_usage_error():
    f = gc.custom_vjp(lambda x: x["v"] * 2)
    f.defvjp(lambda x: (f(x), None), lambda _, g: ({"w": g},))
    with pytest.raises(gc.UsageError, match=r"custom_vjp: what bwd gives\[0\] is a dict of \['w'\]"):
        gc.grad(f)({"v": 1.0})


def test_remat_gives_the_same_gradients_in_less_memory(device, rng):
    blocks = [gc.nn.Sequential(gc.nn.Linear(8, 64), gc.nn.GELU(), gc.nn.Linear(64, 8)) for _ in range(8)]
    x = gc.input("x", ("n", 5, 8))

    def program(wrap):
        y = x
        for block in blocks:
            y = wrap(block)(y)
        return gc.compile(gc.grad(gc.sin(y).sum(), [x, *blocks[2].parameters()]), device)

    plain, lean, value = program(lambda f: f), program(gc.remat), rng.standard_normal((3, 5, 8))
    assert_close(lean(x=value), plain(x=value))
    assert lean.peak_memory(n=1000) < plain.peak_memory(n=1000) / 2
    assert lean.stats.syncs == plain.stats.syncs


def test_remat_draws_the_same_values_again():
    value, gradient = gc.jit(gc.value_and_grad(lambda x: gc.remat(gc.nn.Dropout())(x).sum()))(np.ones(999))
    assert value == gradient.sum()
    assert 0 < np.count_nonzero(gradient) < 999
