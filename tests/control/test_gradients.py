"""Against the same work written out in Python."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphc as gc


def written_out(f, carry, xs, reverse=False):
    ys = [None] * xs.shape[0]
    for at in range(len(ys))[:: -1 if reverse else 1]:
        carry, ys[at] = f(carry, xs[at])
    return carry, gc.stack(ys)


def chosen(pred, true_fun, false_fun, x):
    return gc.where(pred, true_fun(x), false_fun(x))


def derivatives(loss, leaves, order):
    found = []
    for _ in range(order):
        found += (gradients := gc.grad(loss, leaves))
        loss = sum((gradient * gradient).sum() for gradient in gradients)
    return found


@pytest.fixture
def leaves(rng):
    return [gc.tensor(rng.standard_normal(shape) / 2) for shape in ((3, 3), (3,), (4, 3))]


def assert_same(found, expected, device):
    for ours, theirs in zip(gc.retrieve(*found, device=device), gc.retrieve(*expected, device="reference")):
        assert np.any(theirs)
        assert_allclose(ours, theirs, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_to_the_second_order(leaves, reverse, device):
    weight, start, xs = leaves

    def loss(scan):
        last, ys = scan(lambda h, x: (gc.tanh(h @ weight + x), h * x), start, xs, reverse=reverse)
        return last.sum() + (ys * ys).sum()

    assert_same(derivatives(loss(gc.scan), leaves, 2), derivatives(loss(written_out), leaves, 2), device)


@pytest.mark.parametrize(("device", "order"), [("reference", 3), ("cpu", 1), ("opencl", 1)])
def test_nested_loops_and_branches(leaves, device, order):
    weight, start, xs = leaves

    def loss(scan, cond):
        def outer(h, x):
            h, _ = scan(lambda g, row: (gc.sin(g * row + x), g), h, weight)
            return cond(x.sum() > 0, lambda h: h * h, lambda h: h @ weight, h), h

        return sum(part.sum() for part in scan(outer, start, xs))

    found, expected = loss(gc.scan, gc.cond), loss(written_out, chosen)
    assert_same(derivatives(found, leaves, order), derivatives(expected, leaves, order), device)


def test_a_while_loop_needs_a_bound(device):
    x = gc.tensor(1.5)

    def power(**options):
        return gc.while_loop(lambda y: y < 5, lambda y: y * x, x, **options)

    assert gc.grad(power(max_steps=9), x).numpy(device=device) == 4 * 1.5**3
    assert gc.grad(power(max_steps=1), x).numpy(device=device) == 2 * 1.5
    with pytest.raises(gc.UsageError, match=r"max_steps=.*test_gradients.py"):
        gc.grad(power(), x)


def test_the_side_that_is_not_taken_adds_no_nan(device):
    x = gc.tensor(0.0)
    assert gc.grad(gc.cond(x > 0, gc.sqrt, lambda x: 3 * x, x), x).numpy(device=device) == 3


def test_a_gradient_sees_the_draws_of_its_forward_pass(device):
    x = gc.tensor(1.0)
    y, _ = gc.scan(lambda y, _: (y * gc.random.uniform((), 0.5, 2), None), x, length=5)
    assert_allclose(*gc.retrieve(y, gc.grad(y, x), device=device), rtol=1e-6)


def test_a_body_may_take_gradients_and_train(device):
    def descend(w, _):
        return w - 0.25 * gc.grad(((w - 3) ** 2).sum(), w), None

    assert_allclose(gc.scan(descend, gc.tensor([0.0, 9.0]), length=30)[0].numpy(device=device), 3, rtol=1e-6)


def test_training_runs_at_every_length(device):
    decay, xs = gc.Parameter([0.1]), gc.input("xs", ("t", 1))
    last, _ = gc.scan(lambda h, x: (h * decay + x, None), gc.zeros(1), xs)
    loss = ((last - gc.input("goal", ())) ** 2).sum()
    step = gc.compile(loss, device, updates=gc.optim.SGD([decay], lr=0.05).updates(loss))
    for length in [2, 3, 4] * 20:
        step(xs=np.ones((length, 1), "float32"), goal=2 - 0.5 ** (length - 1))
    assert decay.item() == pytest.approx(0.5, abs=1e-3)


def test_an_intermediate_that_a_body_writes_again_is_refused():
    x = gc.tensor(2.0)
    square = x * x
    assert gc.grad(gc.cond(x > 0, lambda: square * 3, lambda: x), square).item() == 3
    with pytest.raises(gc.UsageError, match="writes the formula"):
        gc.grad(gc.cond(x > 0, lambda: x * x + square, lambda: x), square)


@pytest.mark.parametrize("reverse", [False, True])
def test_products_of_rows_and_weights_gradients_leave_the_loop(device, reverse, rng):
    across, inward = (
        gc.Parameter(rng.standard_normal(shape, "float32") / 8) for shape in ((32, 32), (32, 5))
    )
    xs = gc.input("xs", ("t", "b", 5))
    _, ys = gc.scan(
        lambda h, x: (gc.tanh(h @ across.T + x @ inward.T),) * 2,
        gc.zeros((xs.shape[1], 32)),
        xs,
        reverse=reverse,
    )
    gradients = gc.grad((ys * ys).sum(), [across, inward, xs])
    batched = gc.compile(gradients, device, updates={across: across * 0.5})
    plain = gc.compile(gradients, "reference", optimize=False)
    for length in (0, 1, 6, 6):
        values = {"xs": rng.standard_normal((length, 3, 5), "float32")}
        for expected, found in zip(plain(values), batched(values), strict=True):
            assert_allclose(found, expected, atol=1e-4)
    plan = batched._runner.compilation.plan
    in_loops = [plan.launches[at] for heading in plan.headings for at in heading.launches]
    # One forwards; and backwards the state's gradient and the row's.
    assert sum(node.op.name == "matmul" for launch in in_loops for node in launch.computes) == 3
    # The rows' product, and the two weights' gradients.
    assert sum(node.op.name == "matmul" for launch in plan.launches for node in launch.computes) == 3 + 3


@pytest.mark.parametrize(
    "twice",
    [
        lambda step, x: gc.scan(lambda y, _: (step(y), None), x, length=2)[0],
        lambda step, x: gc.cond(x.sum() < 99, lambda: step(step(x)), lambda: x),
        lambda step, x: gc.while_loop(
            lambda s: s[0] < 1, lambda s: (s[0] + 1, step(s[1])), (0, step(x)), max_steps=3
        )[1],
    ],
    ids=["scan", "cond", "while"],
)
@pytest.mark.parametrize("decides_a_size", [False, True])
def test_a_gradient_moves_a_layers_statistics_no_further(twice, decides_a_size, rng):
    def results(repeated):
        def step(y):
            return y + y[norm(y) > 0].mean() if decides_a_size else gc.tanh(norm(y)) + y

        norm = gc.nn.BatchNorm1d(3)
        slope = gc.grad((repeated(step, x) ** 3).sum(), x)
        found = gc.compile([slope, gc.grad((slope**2).sum(), x)], "reference")()
        return [*found, *(leaf.numpy() for leaf in (norm.running_mean, norm.num_batches_tracked))]

    x = gc.tensor(rng.standard_normal((5, 3), "float32"))
    for found, expected in zip(results(twice), results(lambda step, x: step(step(x))), strict=True):
        assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


def test_a_while_loop_on_detached_values_needs_no_bound():
    """A solver's usual gradient: converge without one, and then take one more step."""
    a = gc.input("a", ())
    fixed = a.detach()
    root = gc.while_loop(lambda x: abs(x * x - fixed) > 1e-5, lambda x: (x + fixed / x) / 2, fixed)
    assert gc.compile(gc.grad((root + a / root) / 2, a), "reference")(a=4) == pytest.approx(0.25)
