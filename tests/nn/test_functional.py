"""`gc.nn.functional` against PyTorch's, on the same text."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import graphc as gc
import graphc.nn.functional as F

OPERANDS = {
    "signal": ("n", 4, "w"),
    "image": ("n", 4, "h", "w"),
    "volume": ("n", 4, 3, "h", "w"),
    "filters": (4, 4, 2, 2, 2),
    "matrix": (5, 4),
    "a": (4,),
    "b": (4,),
}
SIZES = [{"n": 2, "h": 9, "w": 8}, {"n": 1, "h": 5, "w": 13}]

# fmt: off
CALLS = [
    "relu(signal)", "relu6(signal * 5)", "leaky_relu(signal, 0.3)", "elu(signal, 2.0)", "gelu(signal)",
    "silu(signal)", "mish(signal)", "softplus(signal, 2, 3)", "tanh(signal)", "sigmoid(signal)",
    "hardsigmoid(signal * 3)", "hardswish(signal * 3)", "softmax(signal, dim=1)", "log_softmax(signal, -1)",
    "linear(signal.mT, matrix, matrix[:, 0])", "embedding(signal.argmax(1), matrix, -2)",
    "one_hot(signal.argmax(1), 5) * signal[:, 0, :, None]", "dropout(signal, 0.5, False)",
    "pad(image, (1, -2, -1, 3), value=2)", "pad(image, (2, 1, 0, 3), 'reflect')",
    "layer_norm(signal.mT, (4,), a, b)", "rms_norm(image, image.shape[2:], eps=0.1)",
    "group_norm(volume, 2, a, b)", "instance_norm(image, weight=a)",
    "batch_norm(image, None, None, a, b, True)", "batch_norm(signal, a.detach(), b.detach().exp())",
    "conv1d(input=signal, weight=filters[..., 0, 0], bias=a)", "conv2d(image, filters[..., 0], None, 2)",
    "conv3d(volume, filters, padding=1)", "conv_transpose1d(signal, filters[..., 0, 0], a, 2)",
    "conv_transpose2d(image, filters[..., 0], None, 2, 1)", "conv_transpose3d(volume[0], filters, a, 2)",
    "max_pool1d(signal, 3)", "max_pool2d(image, 2, 2, 0, 1, True)", "max_pool3d(volume, 2)",
    "avg_pool1d(signal, 3)", "avg_pool2d(image, 2, 1, 1, False, True, 3)", "avg_pool3d(volume, 2)",
    "adaptive_avg_pool1d(signal, 3)", "adaptive_avg_pool2d(image, (image.shape[3], 2))",
    "adaptive_avg_pool3d(volume, 1)", "adaptive_max_pool1d(signal, 20)", "adaptive_max_pool2d(image, 3)",
    "adaptive_max_pool3d(volume, (1, 2, None))",
    "interpolate(signal, 26)", "interpolate(volume, scale_factor=(3, 0.5, 1.7))",
    "interpolate(image, (3, 11), mode='nearest-exact')", "interpolate(image, scale_factor=0.6, mode='area')",
    "interpolate(signal, scale_factor=1.1, mode='linear')",
    "interpolate(volume, (5, 4, 9), mode='trilinear')",
    "interpolate(image, (1, 20), mode='bilinear', align_corners=True)",
    "interpolate(image, None, 1.3, 'bilinear', None, True)", "interpolate(image, None, 1.2, 'bicubic')",
    "interpolate(image, 3, mode='bilinear', antialias=True)",
    "interpolate(image, scale_factor=0.4, mode='bicubic', antialias=True)",
    "scaled_dot_product_attention(image, image[:, :, :3], image[:, :, 1:4], is_causal=True)",
    "scaled_dot_product_attention(image, image, image, image[0, 0, :, :1] * image[0, 1, :, 0], scale=0.3)",
    "cross_entropy(signal[..., :4], signal[..., 1:5].argmax(1))", "mse_loss(a, b)",
    "binary_cross_entropy(a.sigmoid(), b.sigmoid())", "binary_cross_entropy_with_logits(a, b.sigmoid())",
]
# fmt: on


@pytest.mark.parametrize("call", CALLS)
def test_a_function_and_its_gradients_equal_pytorchs(call, rng):
    names = [name for name in compile(call, "<call>", "eval").co_names if name in OPERANDS]
    inputs = {name: gc.input(name, OPERANDS[name]) for name in names}
    y = eval(f"F.{call}", {"F": F, **inputs})
    program = gc.compile([y, *gc.grad(y.sin().sum(), list(inputs.values()))], "reference")
    for sizes in SIZES:
        data = {
            name: rng.standard_normal([sizes.get(n, n) for n in OPERANDS[name]], np.float32) for name in names
        }
        given = {name: torch.tensor(value, requires_grad=True) for name, value in data.items()}
        result = eval(f"F.{call}", {"F": torch.nn.functional, **given})
        gradients = torch.autograd.grad(result.sin().sum(), list(given.values()), materialize_grads=True)
        for expected, found in zip([result.detach(), *gradients], program(data), strict=True):
            assert gc.testing.nmse(expected, found) < 1e-10


def test_every_function_is_tested_and_documented():
    assert {call.partition("(")[0] for call in CALLS} == set(F.__all__)
    page = (Path(__file__).parents[2] / "docs/models.md").read_text("utf-8")
    assert [name for name in F.__all__ if f"`{re.sub('[13]d$', '2d', name)}`" not in page] == []


def test_arguments_come_in_pytorchs_order():
    for name in F.__all__:
        theirs = getattr(torch.nn.functional, name)
        if inspect.isfunction(theirs) and "input" in inspect.signature(theirs).parameters:
            ours = inspect.signature(getattr(F, name)).parameters.values()
            positional = [part.name for part in ours if part.kind is part.POSITIONAL_OR_KEYWORD]
            assert positional[1:] == list(inspect.signature(theirs).parameters)[1 : len(positional)], name


def test_training_batch_norm_writes_the_leaves_that_it_is_given():
    mean, variance = gc.tensor([0.0]), gc.tensor([1.0])
    F.batch_norm(gc.tensor([[1.0], [5]]), mean, variance, training=True, momentum=0.5).numpy(
        device="reference"
    )
    assert (mean.item(), variance.item()) == (1.5, 4.5)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: F.interpolate(x), gc.UsageError, "either size or scale_factor"),
        (lambda x: F.interpolate(x, 2, mode="cubic"), gc.UsageError, "not 'cubic'"),
        (lambda x: F.interpolate(x, 2, mode="linear"), gc.ShapeError, "takes 3 axes"),
        (lambda x: F.interpolate(x, 2, align_corners=False), gc.UsageError, "align_corners"),
        (lambda x: F.interpolate(x, (2, 2, 2)), gc.ShapeError, "does not fit the axes"),
        (lambda x: F.interpolate(x, scale_factor=0.1), gc.ShapeError, "an empty axis"),
        (lambda x: F.interpolate(x, scale_factor=-1), gc.ShapeError, "positive"),
        (lambda x: F.batch_norm(x, None, None), gc.UsageError, "needs running_mean"),
        (lambda x: F.batch_norm(x, np.ones(2), np.ones(2), training=True), gc.UsageError, "must be leaves"),
        (lambda x: F.group_norm(x, 3), gc.ShapeError, "3 groups"),
        (lambda x: F.pad(x, (1, 2, 3)), gc.ShapeError, "pairs of widths"),
        (lambda x: F.pad(x, (-2, -2)), gc.ShapeError, "crops more"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=2), gc.UsageError, "from 0 to 1"),
    ],
)
def test_mistakes_name_their_cause(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(gc.ones((1, 2, 3, 3)))
