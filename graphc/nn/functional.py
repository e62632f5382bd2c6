"""The layers as functions, with the names and arguments of `torch.nn.functional`. `inplace` is ignored."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec

from graphc.errors import ShapeError, UsageError
from graphc.ir.dtypes import DTypeLike
from graphc.nn import activations as layers
from graphc.nn import basic, losses, norm_functions
from graphc.nn.convolution import PAD_MODES
from graphc.nn.losses import binary_cross_entropy, binary_cross_entropy_with_logits, mse_loss
from graphc.nn.norm_functions import Running, over_last_axes
from graphc.nn.pooling import refuse_indices
from graphc.symbolic import Size, largest
from graphc.tensors import (
    Tensor,
    activations,
    convolution,
    maths,
    pooling,
    resizing,
    shapes,
    statistics,
    transposed_convolution,
)
from graphc.tensors.attention import attention, from_first_key
from graphc.tensors.attention_dropout import attention_with_dropout
from graphc.tensors.convolution import PerAxis
from graphc.tensors.operands import Operand, as_sizes, as_tensor, promoted, require
from graphc.tensors.pooling import OutputSize

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm",
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cross_entropy", "dropout", "elu",
    "embedding", "gelu", "group_norm", "hardsigmoid", "hardswish", "instance_norm", "interpolate",
    "layer_norm", "leaky_relu", "linear", "log_softmax", "max_pool1d", "max_pool2d", "max_pool3d", "mish",
    "mse_loss", "one_hot", "pad", "relu", "relu6", "rms_norm", "scaled_dot_product_attention", "sigmoid",
    "silu", "softmax", "softplus", "tanh",
]  # fmt: skip

Rest = ParamSpec("Rest")


def _of_input(function: Callable[Concatenate[Operand, Rest], Tensor]) -> Callable[..., Tensor]:
    """A function of `gc` that has PyTorch's arguments, but for the name of the first."""

    @functools.wraps(function)
    def renamed(input: Operand, *arguments: Rest.args, **options: Rest.kwargs) -> Tensor:
        return function(input, *arguments, **options)

    return renamed


conv1d, conv2d, conv3d = map(_of_input, (convolution.conv1d, convolution.conv2d, convolution.conv3d))
conv_transpose1d = _of_input(transposed_convolution.conv_transpose1d)
conv_transpose2d = _of_input(transposed_convolution.conv_transpose2d)
conv_transpose3d = _of_input(transposed_convolution.conv_transpose3d)
avg_pool1d = _of_input(pooling.avg_pool1d)
avg_pool2d, avg_pool3d = _of_input(pooling.avg_pool2d), _of_input(pooling.avg_pool3d)
interpolate = _of_input(resizing.interpolate)
gelu, sigmoid, tanh = _of_input(activations.gelu), _of_input(maths.sigmoid), _of_input(maths.tanh)


def _max_pool(rank: int) -> Callable[..., Tensor]:
    def pool(
        input: Operand,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Tensor:
        """The largest value of each window."""
        refuse_indices(return_indices, f"max_pool{rank}d")
        return pooling.max_pool(rank, input, kernel_size, stride, padding, dilation, ceil_mode)

    return pool


def _adaptive_avg_pool(rank: int) -> Callable[..., Tensor]:
    def pool(input: Operand, output_size: OutputSize) -> Tensor:
        """Means over a grid of `output_size`. None keeps an axis."""
        return pooling.adaptive_pool(rank, input, output_size, is_mean=True)

    return pool


def _adaptive_max_pool(rank: int) -> Callable[..., Tensor]:
    def pool(input: Operand, output_size: OutputSize, return_indices: bool = False) -> Tensor:
        """Maxima over a grid of `output_size`. None keeps an axis."""
        refuse_indices(return_indices, f"adaptive_max_pool{rank}d")
        return pooling.adaptive_pool(rank, input, output_size, is_mean=False)

    return pool


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, (1, 2, 3))


def relu(input: Operand, inplace: bool = False) -> Tensor:
    return activations.relu(input)


def silu(input: Operand, inplace: bool = False) -> Tensor:
    return activations.silu(input)


def relu6(input: Operand, inplace: bool = False) -> Tensor:
    return layers.ReLU6().forward(input)


def leaky_relu(input: Operand, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return layers.LeakyReLU(negative_slope).forward(input)


def elu(input: Operand, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return layers.ELU(alpha).forward(input)


def softplus(input: Operand, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return layers.Softplus(beta, threshold).forward(input)


def mish(input: Operand, inplace: bool = False) -> Tensor:
    return layers.Mish().forward(input)


def hardsigmoid(input: Operand, inplace: bool = False) -> Tensor:
    return layers.Hardsigmoid().forward(input)


def hardswish(input: Operand, inplace: bool = False) -> Tensor:
    return layers.Hardswish().forward(input)


def softmax(input: Operand, dim: int | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    return layers.Softmax(dim).forward(input if dtype is None else maths.astype(input, dtype))


def log_softmax(input: Operand, dim: int | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    return layers.LogSoftmax(dim).forward(input if dtype is None else maths.astype(input, dtype))


def linear(input: Operand, weight: Operand, bias: Operand | None = None) -> Tensor:
    return basic.linear(
        input, as_tensor(weight, "linear"), None if bias is None else as_tensor(bias, "linear")
    )


def embedding(input: Operand, weight: Operand, padding_idx: int | None = None) -> Tensor:
    table = as_tensor(weight, "embedding")
    if table.ndim != 2:
        raise ShapeError(f"embedding: the weight is [rows, features], not {table.shape}")
    return basic.embedded(input, table, basic.padding_row(padding_idx, table.shape[0], "embedding"))


def one_hot(tensor: Operand, num_classes: Size = -1) -> Tensor:
    return statistics.one_hot(tensor, num_classes)


def dropout(input: Operand, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return basic.Dropout(p).train(training).forward(input)


def pad(input: Operand, pad: Sequence[Size], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` has the widths before and after each axis, from the last axis backwards. A negative one crops."""
    x, widths, modes = as_tensor(input, "pad"), as_sizes(pad, "pad"), {"constant": "constant", **PAD_MODES}
    if mode not in modes or (value and mode != "constant"):
        raise UsageError(
            f"pad: mode is reflect, replicate, circular or, with a value, constant; not {mode!r}"
        )
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise ShapeError(f"pad: {widths} must be pairs of widths, for at most the {x.ndim} axes of {x.shape}")
    for axis, before, after in zip(reversed(range(x.ndim)), widths[::2], widths[1::2]):
        size, margins = x.shape[axis] + before + after, (largest(before, 0), largest(after, 0))
        x = require(x, 0, "<=", size, f"pad: {widths} crops more than {x.shape} holds")
        x = shapes.pad(
            x, [margins if at == axis else (0, 0) for at in range(x.ndim)], modes[mode], value or 0
        )
        x = shapes.narrow(x, axis, largest(-before, 0), size)
    return x


def layer_norm(
    input: Operand,
    normalized_shape: Sequence[Size],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return over_last_axes(activations.layer_norm, input, normalized_shape, weight, bias, eps, "layer_norm")


def rms_norm(
    input: Operand, normalized_shape: Sequence[Size], weight: Operand | None = None, eps: float | None = None
) -> Tensor:
    return norm_functions.rms_norm(input, normalized_shape, weight, eps, "rms_norm")


def group_norm(
    input: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return norm_functions.group_norm(input, num_groups, weight, bias, eps, "group_norm")


def _running(mean: Tensor | None, variance: Tensor | None, momentum: float, op: str) -> Running | None:
    if (mean is None) != (variance is None):
        raise UsageError(f"{op}: it takes both running_mean and running_var, or neither")
    return None if mean is None or variance is None else Running(mean, variance, momentum)


def batch_norm(
    input: Operand,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """In `training`, every run moves the running statistics, which must be leaves."""
    running = _running(running_mean, running_var, momentum, "batch_norm")
    return norm_functions.batch_norm(input, running, weight, bias, training, eps, "batch_norm")


def instance_norm(
    input: Operand,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """With `use_input_stats`, every run moves the running statistics, which must be leaves."""
    running = _running(running_mean, running_var, momentum, "instance_norm")
    return norm_functions.instance_norm(input, running, weight, bias, use_input_stats, eps, "instance_norm")


def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Operand | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`gc.attention`, with dropout, and with a causal diagonal that starts at the first key.

    Query heads share the keys' heads with `enable_gqa` or without.
    """
    op = "scaled_dot_product_attention"
    q, k, v = promoted(op, query, key, value, floating=True)
    mask = None if attn_mask is None else as_tensor(attn_mask, op, q.dtype)
    if min(q.ndim, k.ndim) >= 2:  # `attention` refuses the rest
        mask, is_causal = from_first_key(mask, is_causal, q.shape[-2], k.shape[-2])
    if basic.probability(dropout_p, op):
        return attention_with_dropout(q, k, v, mask, is_causal, scale, dropout_p)[0]
    return attention(q, k, v, mask, is_causal, scale)


def cross_entropy(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`gc.nn.cross_entropy`, with the classes always on the second axis."""
    logits = as_tensor(input, "cross_entropy")
    return losses.cross_entropy(
        logits,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        axis=int(logits.ndim > 1),
    )
