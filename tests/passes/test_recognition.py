"""Layers that are written out step by step, as exporters leave them, are recognised and keep their values."""

import math

import numpy as np
import pytest

import graphc as gc
from graphc.ir.sources import value_of
from graphc.passes import recognise
from graphc.passes.engine import rewrite

SLOPE = math.sqrt(2 / math.pi)


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def layer_norm(x):
    centred = x - mean(x)
    return centred / gc.sqrt(mean(centred**2) + 1e-5)


def without_nan(weights):
    return gc.where(weights.isnan(), 0, weights)


def merged_heads(x, mask):
    merged = x.reshape(-1, *x.shape[2:])
    scores = (merged @ merged.mT).reshape(*x.shape[:3], -1) + mask
    return gc.softmax(scores.reshape(-1, *scores.shape[2:])) @ merged


LAYERS = {
    "layer_norm": [layer_norm, lambda x: gc.rsqrt(1e-5 + mean((x - mean(x)) ** 2)) * (x - mean(x))],
    "rms_norm": [lambda x: x * (1 / gc.sqrt(mean(x**2) + 1e-6)), lambda x: x / gc.sqrt(mean(x * x) + 1e-6)],
    "gelu": [
        lambda x: x * (gc.erf(x / math.sqrt(2)) + 1) * 0.5,
        lambda x: 0.5 * (1 + gc.erf(x * math.sqrt(0.5))) * x,
        lambda x: 0.5 * x * (1 + gc.tanh(SLOPE * (x + 0.044715 * x**3))),
        lambda x: 0.5 * x * (1 + gc.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
    ],
    "silu": [lambda x: x * gc.sigmoid(x)],
}
NEAR_MISSES = [
    lambda x: x / gc.sqrt(mean(x**4) + 1e-6),
    lambda x: x / gc.sqrt(mean(x * x, 2) + 1e-6),
    lambda x: x / (gc.sqrt(mean(x * x)) + 1e-6),
    lambda x: x * gc.sqrt(mean(x * x) + 1e-6),
    lambda x: x * (gc.erf(x / math.sqrt(2)) + 1),
    lambda x: abs(x) * (gc.erf(x / math.sqrt(2)) + 1) * 0.5,
    lambda x: 0.5 * x * (1 + gc.tanh(SLOPE * (x + 0.044715 * x**2))),
    lambda x: gc.where(x @ x.mT > 0, 0, gc.softmax(x @ x.mT)) @ x,
    lambda x: gc.where(gc.softmax(x @ x.mT).isnan(), 1, gc.softmax(x @ x.mT)) @ x,
    lambda x: gc.softmax((x[:, :, :2] @ x[:, :, :4].mT).reshape(-1, 3, 4, 2)) @ x[:, :, :2],
]
ATTENTIONS = [
    lambda x, mask: without_nan(gc.softmax((x * 0.6) @ (x.mT * 0.6) + mask)) @ x,
    lambda x, mask: gc.where(mask.max(-1, keepdims=True) == -math.inf, 0, gc.softmax(x @ x.mT + mask)) @ x,
    lambda x, mask: gc.softmax(x @ (x * 0.5).mT + 0.0) @ x,
    lambda x, mask: gc.softmax((x @ x.mT).reshape(-1, 5)).reshape(*x.shape[:3], 5) @ x,
    merged_heads,
]


@pytest.fixture
def x(rng):
    return gc.input("x", ("batch", 3, 5, 8)).set(rng.standard_normal((2, 3, 5, 8)))


def rules_that_keep_the_values(y, device="reference"):
    program = gc.compile(y, device)
    assert gc.testing.nmse(y.numpy(device="reference", optimize=False), program()) < 1e-12
    return program.explain()


@pytest.mark.parametrize(("name", "form"), [(name, form) for name in LAYERS for form in LAYERS[name]])
def test_a_layer_is_recognised_in_each_form(name, form, x):
    assert f"recognise_{name}" in rules_that_keep_the_values(form(x))


@pytest.mark.parametrize("form", NEAR_MISSES)
def test_a_near_miss_is_left_alone(form, x):
    assert "recognise" not in rules_that_keep_the_values(form(x))


@pytest.mark.parametrize("form", ATTENTIONS)
def test_attention_is_recognised_with_a_row_that_is_all_masked(form, x):
    mask = np.triu(np.full((2, 1, 5, 5), -np.inf, "float32"))
    assert "recognise_attention" in rules_that_keep_the_values(form(x, gc.tensor(mask)), "cpu")


@pytest.mark.parametrize("form", ATTENTIONS)
def test_recognised_attention_has_the_gradient_of_its_steps(form, x, rng):
    mask, direction = gc.tensor(rng.standard_normal((2, 1, 5, 5))), rng.standard_normal((2, 3, 5, 8))
    wide = x.astype("float64")
    slope = (gc.grad(form(wide, mask).sum(), wide) * direction).sum()
    above, below = (form(wide + step * direction, mask).sum() for step in (1e-6, -1e-6))
    found, expected = gc.retrieve(slope, (above - below) / 2e-6, device="reference")
    assert found == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("name", "form"), [(name, form) for name in LAYERS for form in LAYERS[name]])
def test_a_16_bit_layer_is_recognised_in_each_form(name, form, dtype, x):
    assert f"recognise_{name}" in gc.compile(form(x.astype(dtype)), "reference").explain()


def test_16_bit_attention_takes_in_the_scales_of_its_operands():
    x = gc.input("x", (2, 5, 8), "float16")
    (attention,) = rewrite([(gc.softmax((x * 0.6) @ (x * 0.6).mT) @ x).node], recognise.RULES, [])
    assert attention.inputs[0] is x.node
    assert value_of(attention.inputs[3]) == pytest.approx(0.36)


def test_a_recognised_float16_norm_does_not_overflow():
    x = gc.input("x", (4,), "float16").set([-600, -200, 200, 600])
    np.testing.assert_allclose(layer_norm(x).numpy(), [-1.3416, -0.4472, 0.4472, 1.3416], rtol=1e-3)


def test_recognised_attention_shows_a_nan_query_that_its_steps_would_zero():
    q = gc.input("q", (2, 2)).set([[np.nan, 0], [0, 0]])
    kv = gc.input("kv", (3, 2)).set(np.ones((3, 2)))
    y = without_nan(gc.softmax(q @ kv.mT)) @ kv
    np.testing.assert_allclose(gc.compile(y)(), [[np.nan, np.nan], [1, 1]])
    np.testing.assert_allclose(gc.compile(y, disable=["recognise_attention"])(), [[0, 0], [1, 1]])
