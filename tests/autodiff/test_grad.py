"""What `grad` takes, and what a program of gradients keeps of its loss."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc
from graphc.ir.graph import walk
from graphc.ir.sources import EFFECT
from graphc.ir.structured import SCATTER
from graphc.tensors.attention import ATTENTION
from graphc.tensors.operands import apply

on_the_host = pytest.mark.parametrize("device", ["reference", "cpu"])


def test_one_tensor_gives_one_and_several_give_a_list():
    w, b = gc.Parameter([1.0, 2.0]), gc.input("b", ("n",), "float16")
    loss = w.sum() * b.sum()
    assert isinstance(gc.grad(loss, w), gc.Tensor)
    assert [(x.shape, x.dtype) for x in gc.grad(loss, (w, b, w))] == [(x.shape, x.dtype) for x in (w, b, w)]
    assert gc.grad(loss, []) == []


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x, ids: gc.grad(x * 2, x), gc.ShapeError, r"must be a scalar, but its shape is \(3,\)"),
        (lambda x, ids: gc.grad(x.argmax(), x), gc.DTypeError, "must be a float, but it is int64"),
        (lambda x, ids: gc.grad(x[ids].sum(), [x, ids]), gc.DTypeError, "'ids'.*not a float"),
        (lambda x, ids: gc.grad(gc.sum, x), gc.UsageError, "must be a Tensor, not function"),
        (lambda x, ids: gc.grad(x.sum(), np.ones(3)), gc.UsageError, "a Tensor or a list"),
        (lambda x, ids: gc.grad(x.sum(), None), gc.UsageError, "a Tensor or a list"),
        (lambda x, ids: gc.grad((x + 1).sum(), gc.ones(3)), gc.UsageError, "make it a leaf"),
    ],
)
def test_a_request_without_meaning_is_refused(build, error, message):
    with pytest.raises(error, match=message):
        build(gc.input("x", (3,)), gc.input("ids", (2,), "int64"))


@on_the_host
def test_what_the_loss_does_not_use_gets_zeros(device):
    x, unused = gc.input("x", (2,)), gc.input("unused", ("n", 2))
    loss = (gc.stop_gradient(x) + gc.ones_like(x) + x.astype("int32") + (x > 0)).sum()
    found = gc.compile(gc.grad(loss, [x, unused]), device)(x=[np.inf, 1], unused=np.ones((3, 2)))
    assert [x.tolist() for x in found] == [[0, 0], [[0, 0]] * 3]


@on_the_host
def test_a_gradient_alone_takes_the_inputs_and_checks_the_sizes_of_its_loss(device):
    a, b, bias = gc.input("a", ("n",)), gc.input("b", ("m",)), gc.Parameter(1.0)
    program = gc.compile(gc.grad((a + b).sum() + bias, bias), device)
    assert program(a=[1, 2], b=[3, 4]) == 1
    with pytest.raises(gc.ShapeError, match="add: shapes do not broadcast"):
        program(a=[1, 2], b=[3, 4, 5])


@on_the_host
@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(("order", "expected"), [(1, 6), (2, 2)])
def test_a_gradient_alone_checks_the_indices_of_its_loss(device, optimize, order, expected):
    ids, bias = gc.input("ids", ("n",), "int64"), gc.Parameter(3.0)
    result = gc.tensor([1.0, 2.0])[ids].sum() + bias * bias
    for _ in range(order):
        result = gc.grad(result, bias)
    program = gc.compile((), device, optimize, updates={bias: result})
    with pytest.raises(gc.IndexRangeError):
        program(ids=[0, 2])
    assert bias.numpy() == 3
    program(ids=[0, 1])
    assert bias.numpy() == expected


@on_the_host
def test_an_index_that_only_lends_a_shape_is_not_checked(device):
    ids, scale = gc.input("ids", ("n",), "int64"), gc.Parameter(3.0)
    loss = (gc.ones_like(gc.tensor([1.0])[ids]) * scale).sum()
    assert gc.compile(gc.grad(loss, scale), device)(ids=[5, 6]) == 2


@on_the_host
@pytest.mark.parametrize("with_loss", [True, False])
def test_the_effects_of_the_loss_happen_once_a_run(device, with_loss):
    x, seen = gc.input("x", ("n",)), gc.tensor(0.0)
    loss = (apply(EFFECT, x * 1, seen, seen + x.max()) ** 2).sum()
    gradient, *_ = gc.compile([gc.grad(loss, x), *[loss] * with_loss], device)(x=[1, 4])
    assert_array_equal(gradient, [2, 8])
    assert seen.numpy() == 4


@on_the_host
def test_the_loss_and_its_gradient_see_the_same_draws(device):
    x = gc.Parameter(np.ones(64, "float32"))
    dropped = x * gc.random.normal(x.shape) * (gc.random.uniform(x.shape) < 0.5)
    program = gc.compile((dropped, gc.grad(dropped.sum(), x)), device)
    first, second = program(), program()
    assert_array_equal(*first)
    assert_array_equal(*second)
    assert not np.array_equal(first[1], second[1])


def attention_steps(q, k, v, largest):
    scores = q @ k.mT * 0.5
    top = largest(scores)
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdims=True)
    shares = weights / total
    mixed = shares @ v
    return {"q": q, "scores": scores, "weights": weights, "total": total, "shares": shares, "mixed": mixed}


def dynamic(name, array):
    return gc.input(name, ("n", *array.shape[1:]), array.dtype).set(array)


@on_the_host
@pytest.mark.parametrize("names", [["q", "scores"], ["weights"], ["total"], ["shares", "mixed", "q"]])
def test_gradients_of_the_steps_of_a_written_out_attention(names, device, rng):
    arrays = rng.standard_normal((3, 4, 2))
    theirs = attention_steps(*torch.tensor(arrays, requires_grad=True), lambda x: x.amax(-1, keepdims=True))
    ours = attention_steps(*map(dynamic, "qkv", arrays), lambda x: x.max(-1, keepdims=True))
    expected = torch.autograd.grad(theirs["mixed"].sin().sum(), [theirs[name] for name in names])
    found = gc.retrieve(*gc.grad(ours["mixed"].sin().sum(), [ours[name] for name in names]), device=device)
    for result, wanted in zip(found, expected):
        assert_allclose(result, wanted, rtol=1e-9)


def test_written_out_attention_is_differentiated_as_attention(monkeypatch, rng):
    met, rule = [], ATTENTION.gradient
    monkeypatch.setattr(ATTENTION, "gradient", lambda *x, **k: met.append(x) or rule(*x, **k))
    steps = attention_steps(*map(dynamic, "qkv", rng.random((3, 4, 2))), lambda x: x.max(-1, keepdims=True))
    gc.grad(steps["mixed"].sum(), steps["q"])
    assert len(met) == 1


@on_the_host
def test_second_gradient_by_an_intermediate_tensor(device):
    x = dynamic("x", np.array([1.0, 2.0]))
    hidden = x * x.max()
    second = gc.grad(gc.grad((hidden**3).sum(), hidden).sum(), hidden)
    assert_allclose(second.numpy(device=device), [12, 24])


@on_the_host
def test_a_tensor_equal_to_a_step_inside_a_composite_stays_apart_from_it(device):
    x = gc.tensor([1.0, 2.0])
    gate = gc.sigmoid(x)
    assert_array_equal(gc.grad((gc.silu(x) + 3 * gate).sum(), gate).numpy(device=device), [3, 3])


@pytest.mark.parametrize(
    "make",
    [
        gc.Tensor.detach,
        gc.stop_gradient,
        gc.ones_like,
        lambda v: gc.full_like(v, 3),
        lambda v: gc.eye(2),
        lambda v: gc.arange(2, dtype="float32"),
    ],
)
def test_two_tensors_that_were_made_alike_each_have_their_own_gradient(make, tmp_path):
    v = gc.tensor([0.3, 1.7])
    a, b = make(v), make(v)
    by_a, by_b = gc.grad((a * a * b + 10 * b).sum(), [a, b])
    outputs = [by_a, by_b, gc.grad(by_a.sum(), b), gc.grad((a * b * v).sum(), v)]
    gc.compile(outputs, "reference").save(tmp_path / "saved")
    value = a.numpy(device="reference")
    found = gc.load(tmp_path / "saved", "reference")()
    for result, expected in zip(
        found, [2 * value**2, value**2 + 10, 2 * value, np.atleast_2d(value**2).sum(0)]
    ):
        assert_allclose(result, expected, rtol=1e-6)


def test_equal_formulas_are_one_tensor():
    x = gc.tensor([1.0, 2.0])
    assert gc.grad(((x * 2) ** 2).sum(), x * 2).numpy(device="reference").tolist() == [4, 8]


DYNAMIC = {
    "layers": (
        lambda x, w: gc.layer_norm(gc.gelu(x @ w), w[0]).log_softmax(0),
        lambda x, w: F.layer_norm(F.gelu(x @ w), (3,), w[0]).log_softmax(0),
    ),
    "attention": (
        lambda x, w: gc.attention(x, x @ w, x, causal=True),
        lambda x, w: F.scaled_dot_product_attention(x, x @ w, x, is_causal=True),
    ),
    "slices": (
        lambda x, w: gc.concat([x[1:], x[::2], x[::-1] * w[: x.shape[0]], x[5:]]).cumsum(0),
        lambda x, w: torch.cat([x[1:], x[::2], x.flip(0) * w[: x.shape[0]], x[5:]]).cumsum(0),
    ),
    "folds": (lambda x, w: (x - x.mean(0)).reshape(-1).sum() + (x * w[0]).prod(0),) * 2,
    "indices": (
        lambda x, w: w.at[gc.arange(x.shape[0]) // 2].add(x)[gc.arange(x.shape[0])],
        lambda x, w: w.index_add(0, torch.arange(len(x)) // 2, x)[torch.arange(len(x))],
    ),
    "dynamic length": (
        lambda x, w: gc.conv1d(x.T, w[None], stride=2, padding=2),
        lambda x, w: F.conv1d(F.pad(x.T, (2, 2)), w[None], stride=2),
    ),
    "dynamic taps": (
        lambda x, w: gc.conv1d(w, gc.pad(x.T, ((0, 0), (1, 0)))[None], stride=2, padding=1),
        lambda x, w: F.conv1d(w, F.pad(x.T, (1, 0))[None], stride=2, padding=1),
    ),
}


@on_the_host
@pytest.mark.parametrize("name", DYNAMIC)
def test_one_compile_serves_every_size(name, device, rng):
    ours, theirs = DYNAMIC[name]
    x, w = gc.input("x", ("n", 3), "float64"), gc.input("w", (3, 3), "float64")
    program = gc.compile(gc.grad(ours(x, w).sin().sum(), [x, w]), device)
    for size in range(4):
        arrays = rng.standard_normal((size, 3)), rng.standard_normal((3, 3))
        leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
        expected = torch.autograd.grad(theirs(*leaves).sin().sum(), leaves, materialize_grads=True)
        for found, wanted in zip(program(x=arrays[0], w=arrays[1]), expected):
            assert_allclose(found, wanted, rtol=1e-8, atol=1e-12, strict=True)


def test_convolution_and_pooling_gradients_scatter_nothing():
    x, w = gc.input("x", ("n", 2, "height", "width")), gc.input("w", (4, 2, 3, 3))
    loss = gc.avg_pool2d(gc.max_pool2d(gc.conv2d(x, w, stride=2, padding=1), 3, 2), 2).sum()
    assert SCATTER not in {node.op for node in walk(x.node for x in gc.grad(loss, [x, w]))}


def test_a_graph_deeper_than_the_stack_on_reference():
    depth = 3 * sys.getrecursionlimit()
    y = x = gc.tensor(np.float64(1))
    for _ in range(depth):
        y = y * 1.001
    assert gc.grad(y, x).numpy(device="reference") == pytest.approx(1.001**depth)
