"""Every differentiable op, against finite differences and against PyTorch."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import graphc as gc
from graphc.ir import elementwise, sources, structured, views
from graphc.ir.dtypes import is_float
from graphc.ir.node import OPS, Op
from graphc.tensors.cumulative import cummax
from graphc.testing import check_grad, nmse

M, IMAGES, HEADS = (3, 4), (2, 4, 7, 6), (2, 2, 3, 4)
IDS = np.array([2, 0, 2, -1])
PICKS = np.array([[1, 1], [0, 3], [2, 0]])
KEEP = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0]], bool)


@dataclass
class Case:
    ours: object
    theirs: object
    shapes: tuple
    positive: bool

    def inputs(self, rng):
        return [rng.uniform(0.5, 2, s) if self.positive else rng.standard_normal(s) for s in self.shapes]


def case(ours, theirs, *shapes, positive=False):
    return Case(ours, theirs, shapes or (M,), positive)


def alike(function, *shapes, positive=False):
    """A function that is spelt the same for both libraries."""
    return case(function, function, *shapes, positive=positive)


def named(name, *shapes, positive=False, **options):
    """A function with one name and the same options in both libraries."""
    ours, theirs = getattr(gc, name), getattr(torch, name, None) if not options else None
    theirs = theirs or getattr(F, name)
    return case(lambda *x: ours(*x, **options), lambda *x: theirs(*x, **options), *shapes, positive=positive)


def assigned(x, index, values):
    x = x.clone()
    x[index] = values
    return x


def written_out_attention(q, k, v, softmax):
    return softmax((q @ k.mT * 0.5).tanh() * 3) @ v


def written_out_softmax(x):
    weights = (x - x.max(-1, keepdims=True)).exp()
    return weights / weights.sum(-1, keepdims=True)


sdpa = F.scaled_dot_product_attention

CASES = {
    **{name: named(name) for name in ["abs", "exp", "expm1", "sin", "cos", "tanh", "erf", "sigmoid", "relu"]},
    **{name: named(name, positive=True) for name in ["log", "log1p", "sqrt", "rsqrt"]},
    **{name: named(name, M, (4,)) for name in ["maximum", "minimum"]},
    "steps": alike(lambda x: x * (x.floor() + x.ceil() + x.round() + x.sign())),
    "arithmetic": alike(lambda a, b, c: -(a + b) * c - a, M, (3, 1), ()),
    "divide": alike(lambda a, b: a / b, M, (4,), positive=True),
    "remainder": alike(lambda a, b: (3 * a) % b, M, M, positive=True),
    "pow": named("pow", M, M, positive=True),
    "pow of constants": alike(lambda x: x**2 + x**3 + 2**x),
    "where": case(lambda a, b: gc.where(a > b, a * a, b), lambda a, b: torch.where(a > b, a * a, b), M, (4,)),
    "clip": named("clip", (6, 4), (6, 4), (6, 4)),
    "clip above": alike(lambda x: x.clip(max=0.3)),
    "gelu": named("gelu"),
    "gelu tanh": named("gelu", approximate="tanh"),
    "silu": named("silu"),
    "sum": alike(lambda x: x.sum((0, 2)), (2, 3, 4)),
    "mean": alike(lambda x: x.mean(1, keepdims=True)),
    "prod": alike(lambda x: x.prod(0)),
    "prod of all": alike(lambda x: x.prod()),
    "max": case(lambda x: x.max(1), lambda x: x.amax(1)),
    "min": alike(lambda x: x.min()),
    "var": alike(lambda x: x.var(1, correction=1)),
    "std": alike(lambda x: x.std(0, correction=1)),
    "logsumexp": alike(lambda x: x.logsumexp(1)),
    "cumsum": alike(lambda x: x.cumsum(0)),
    "cumprod": alike(lambda x: x.cumprod(1)),
    "cummax": case(lambda x: cummax(x, 0)[0], lambda x: x.cummax(0)[0]),
    "softmax": alike(lambda x: x.softmax(0)),
    "log_softmax": alike(lambda x: x.log_softmax(-1)),
    "layer_norm": case(gc.layer_norm, lambda x, w, b: F.layer_norm(x, (4,), w, b), (2, 3, 4), (4,), (4,)),
    "layer_norm bias": case(
        lambda x, b: gc.layer_norm(x, bias=b), lambda x, b: F.layer_norm(x, (4,)) + b, M, (4,)
    ),
    "rms_norm": case(gc.rms_norm, lambda x, w: F.rms_norm(x, (4,), w, 1e-5), M, (4,)),
    "views": alike(lambda x: x.permute(2, 0, 1).reshape(8, 3).T[None].broadcast_to((2, 3, 8)), (2, 3, 4)),
    "slice": alike(lambda x: x[1:, 1:3] * x[0, :2]),
    "strided slice": case(lambda x: x[::2, 3:0:-2], lambda x: x[::2, [3, 1]]),
    "flip": alike(lambda x: x.flip((0, 1))),
    "concat": case(lambda a, b: gc.concat([a, b, a], 1), lambda a, b: torch.cat([a, b, a], 1), M, (3, 2)),
    "stack": case(lambda a, b: gc.stack([a, b], 1), lambda a, b: torch.stack([a, b], 1), M, M),
    "split": alike(lambda x: x.chunk(2, 1)[0] * x.chunk(2, 1)[1]),
    "tile": alike(lambda x: x.tile((2, 1, 2))),
    "triangles": alike(lambda x: x.tril() * 2 + x.triu(1)),
    "pad": case(lambda x: gc.pad(x, ((1, 0), (2, 1))), lambda x: F.pad(x, (2, 1, 1, 0))),
    "pad reflect": case(
        lambda x: gc.pad(x, ((0, 0), (2, 3)), "reflect"), lambda x: F.pad(x, (2, 3), "reflect")
    ),
    "gather": alike(lambda x: x[IDS]),
    "gather two axes": alike(lambda x: x[:, IDS, IDS], (2, 3, 4)),
    "take_along_axis": case(
        lambda x: x.take_along_axis(PICKS, 1), lambda x: x.gather(1, torch.tensor(PICKS))
    ),
    "sort": case(lambda x: x.sort(0), lambda x: x.sort(0)[0]),
    "topk": alike(lambda x: x.topk(2)[0]),
    "set slice": case(
        lambda x, v: x.at[:, 1::2].set(v), lambda x, v: assigned(x, np.s_[:, 1::2], v), M, (2,)
    ),
    "set repeated": case(
        lambda x, v: x.at[IDS].set(v), lambda x, v: assigned(x, [0, 2], v[[1, 3]]), M, (4, 4)
    ),
    "set columns": case(
        lambda x, v: x.at[:, IDS].set(v), lambda x, v: assigned(x, np.s_[:, [0, 2, 3]], v[:, 1:]), M, M
    ),
    "add repeated": case(
        lambda x, v: x.at[IDS].add(v), lambda x, v: x.index_add(0, torch.tensor(IDS % 3), v), M, (4, 4)
    ),
    "matmul": named("matmul", (2, 3, 4), (4, 5)),
    "matmul batches": named("matmul", (2, 1, 3, 4), (3, 4, 2)),
    "matmul vectors": alike(lambda a, m, b: (a @ m) * (b @ b) + a @ (m @ b), (3,), M, (4,)),
    "einsum": case(
        lambda *x: gc.einsum("bijk,bkjl,mm->lbi", *x),
        lambda *x: torch.einsum("bijk,bkjl,mm->lbi", *x),
        *[(2, 3, 2, 4), (2, 4, 2, 3), (3, 3)],
    ),
    "conv1d": named("conv1d", (2, 2, 11), (3, 2, 3), (3,), stride=2, dilation=3, padding=1),
    "conv1d long": named("conv1d", (1, 2, 42), (2, 2, 18), stride=3, dilation=2),
    "conv2d": named("conv2d", IMAGES, (3, 4, 3, 3), (3,), padding=1),
    "conv2d grouped": named("conv2d", IMAGES, (6, 2, 3, 2), stride=(2, 3), groups=2),
    "conv2d depthwise": named("conv2d", IMAGES, (4, 1, 2, 3), dilation=2, groups=4),
    "conv_transpose2d": named(
        "conv_transpose2d", (2, 2, 3, 3), (2, 3, 3, 2), (3,), stride=2, padding=1, output_padding=1
    ),
    "max_pool2d": named("max_pool2d", IMAGES, kernel_size=2),
    "max_pool2d overlap": named("max_pool2d", IMAGES, kernel_size=3, stride=2, padding=1, ceil_mode=True),
    "avg_pool2d": named("avg_pool2d", IMAGES, kernel_size=3, stride=2, padding=1, count_include_pad=False),
    "attention": case(gc.attention, sdpa, HEADS, (2, 2, 5, 4), (2, 2, 5, 3)),
    "attention on itself": case(
        lambda x: gc.attention(x, x, x, causal=True), lambda x: sdpa(x, x, x, is_causal=True), HEADS
    ),
    "attention bool mask": case(
        lambda *x: gc.attention(*x, KEEP), lambda *x: sdpa(*x, torch.tensor(KEEP)), HEADS, HEADS, HEADS
    ),
    "attention bias and scale": case(
        lambda q, k, v, bias, scale: gc.attention(q, k, v, bias, scale=scale),
        lambda q, k, v, bias, scale: (q @ k.mT * scale + bias).softmax(-1) @ v,
        *[HEADS, HEADS, HEADS, (3, 3), (2, 1, 1)],
    ),
    "attention shared heads": case(
        gc.attention, lambda *x: sdpa(*x, enable_gqa=True), (2, 4, 3, 4), HEADS, HEADS
    ),
    "attention written out": case(
        lambda *x: written_out_attention(*x, written_out_softmax),
        lambda *x: written_out_attention(*x, lambda scores: scores.softmax(-1)),
        *[HEADS, (5, 4), (5, 2)],
    ),
}


def against_pytorch(name, device, rng, dtype="float32"):
    """The worst NMSE of a case's gradients in `dtype`, against PyTorch's in float64."""
    arrays = [np.asarray(array, dtype) for array in CASES[name].inputs(rng)]
    theirs = [torch.tensor(array.astype("float64"), requires_grad=True) for array in arrays]
    result = CASES[name].theirs(*theirs)
    weights = rng.standard_normal(result.shape).astype(dtype)
    expected = torch.autograd.grad(result, theirs, torch.tensor(weights.astype("float64")))
    ours = [gc.tensor(array) for array in arrays]
    found = gc.retrieve(*gc.grad((CASES[name].ours(*ours) * weights).sum(), ours), device=device)
    assert [x.dtype for x in found] == [array.dtype for array in arrays]
    return max(nmse(a.numpy(), b) for a, b in zip(expected, found))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_gradients_equal_pytorch(name, device, rng):
    assert against_pytorch(name, device, rng) <= 1e-10


@pytest.mark.parametrize("name", ["layer_norm", "gather", "conv2d", "attention bool mask"])
def test_gradients_equal_pytorch_on_opencl(name, rng):
    assert against_pytorch(name, "opencl", rng) <= 1e-10


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("device", "order"), [("reference", 2), ("cpu", 1)])
def test_gradients_equal_finite_differences(name, device, order, rng):
    def curved(*inputs):
        """A linear op's rule has a derivative only if what comes into it varies."""
        return gc.sin(CASES[name].ours(*inputs))

    report = check_grad(curved, CASES[name].inputs(rng), order=order, device=device)
    assert report.ok, report


@pytest.mark.parametrize("name", ["pow", "gelu tanh", "log_softmax", "layer_norm", "attention", "conv2d"])
@pytest.mark.parametrize("dtype", [gc.float16, gc.bfloat16])
def test_16_bit_gradients_keep_their_dtype_and_digits_on_reference(name, dtype, rng):
    assert against_pytorch(name, "reference", rng, dtype) <= gc.testing.tolerance(dtype)


def test_every_primitive_that_passes_floats_on_has_a_rule():
    ops = [x for part in (elementwise, sources, structured, views) for x in vars(part).values()]
    ops += OPS.values()
    missing = {
        op.name
        for op in ops
        if isinstance(op, Op) and not isinstance(op, sources.Source)
        if getattr(op.gradient, "__func__", None) is Op.gradient
        if any(map(is_float, getattr(op, "takes", [gc.float32]))) and getattr(op, "gives", None) is None
    }
    # The first three give integers, and the others are made only after gradients are taken. A size is
    # an integer too, and the reverse walk takes loops, branches and host calls, which have several results.
    assert missing - {"size", "loop", "branch", "host_call"} == {
        "iota",
        "formula",
        "argsort",
        "packed",
        "fourier_passes",
    }


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_fourth_derivative_of_a_gaussian(device):
    x = gc.tensor(np.float64(0.7))
    y = gc.exp(-x * x)
    for _ in range(4):
        y = gc.grad(y, x)
    assert y.numpy(device=device) == pytest.approx((16 * 0.7**4 - 48 * 0.7**2 + 12) * math.exp(-0.49))
