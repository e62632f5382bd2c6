"""The table behind `graphc diff`: every primitive, and the ops of an inference engine.

Sizes all differ and fill no vector or tile evenly, so that swapped axes and ragged edges show.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import gt, lt
from typing import Any, TypeVar

import numpy as np

from graphc import fft, linalg
from graphc.autodiff import grad
from graphc.control import cond, scan, while_loop
from graphc.debug import check_nans
from graphc.errors import UsageError
from graphc.ir.dtypes import (
    COMPLEX,
    FLOATS,
    HALVES,
    DTypeLike,
    bool_,
    float32,
    float64,
    int8,
    int32,
    int64,
    signed,
    uint8,
)
from graphc.ir.elementwise import Elementwise
from graphc.ir.forms import OF_X, OF_X_AND_Y
from graphc.ir.node import OPS
from graphc.symbolic import dim
from graphc.tensors import (
    Tensor,
    activations,
    complex_parts,
    convolution,
    creation,
    cumulative,
    indexing,
    maths,
    pooling,
    random,
    reductions,
    shapes,
)
from graphc.tensors.attention import attention
from graphc.tensors.attention_dropout import attention_with_dropout
from graphc.tensors.blocks import decode_blocks
from graphc.tensors.encodings import NARROW_DTYPES, as_narrow
from graphc.tensors.products import einsum
from graphc.tensors.quantized import dequantize, round_to_bytes
from graphc.tensors.sorting import argsort, sort, topk
from graphc.tensors.transposed_convolution import conv_transpose2d
from graphc.testing.trial import Case

Function = TypeVar("Function", bound=Callable[..., object])

CASES: dict[str, Case] = {}


def case(
    inputs: Sequence[object],
    *,
    dtypes: Iterable[DTypeLike] = ("float32",),
    dims: Mapping[str, int] | None = None,
    weights: int = 0,
    tolerance: float | None = None,
) -> Callable[[Function], Function]:
    """Add a function to the table under its own name, replacing any case of that name. See `diff`."""
    if callable(inputs):
        raise UsageError("case: give the inputs' shapes, as in @gc.testing.case([(8, 5)])")

    def add(function: Function) -> Function:
        added = Case.checked(function, inputs, dtypes, dims, weights, tolerance)
        CASES[added.name] = added
        return function

    return add


_DIMS = {"n": 5, "tokens": 19, "past": 11}
_INTEGERS = (int8, uint8, int32, int64)
_NUMBERS = (*FLOATS, *_INTEGERS)
_WIDTHS = (uint8, HALVES[0], float32, int64)  # moving data depends on nothing but its width
_MODEL = (float32, *HALVES)
_X, _CUBE = ("n", 37), (3, "n", 14)
_IDS = np.array([[2, 0, -1, 2], [1, 1, -3, 0]])
_SPARSE = np.arange(37 * 5).reshape(37, 5) % 61 == 7  # some rows and columns have no True
_HEADS = (4, "tokens", 32)


def _add(
    name: str,
    function: Callable[..., object],
    inputs: Sequence[Any],
    dtypes: Iterable[DTypeLike],
    weights: int = 0,
) -> None:
    CASES[name] = Case.checked(function, inputs, dtypes, _DIMS, weights, name=name)


def _each(module: object, names: str, inputs: Sequence[Any], dtypes: Iterable[DTypeLike]) -> None:
    for name in names.split():
        _add(name, getattr(module, name), inputs, dtypes)


def _folded(name: str) -> Callable[[Tensor], list[Tensor]]:
    """Along the rows, and across them."""
    return lambda x: [getattr(reductions, name)(x, axis) for axis in (-1, 0)]


def _with_ties(compare: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """Seeded floats are never equal, and only a tie tells < from <=."""
    return lambda x, y: compare(x, maths.where(y > 1, x, y))


def elementwise_case(op: Elementwise, function: Callable[..., Tensor]) -> Case:
    """The case of the public `function` of `op`, from its record."""
    dtypes = _NUMBERS if float32 in op.takes else (bool_, *_INTEGERS)
    taken = [dtype for dtype in dtypes if dtype in op.takes]
    is_comparison = op.arity == 2 and op.gives == bool_
    tried = _with_ties(function) if is_comparison else function
    return Case.checked(tried, [_X] * op.arity, taken, _DIMS, 0, name=op.name)


def _converted(x: Tensor) -> list[Tensor]:
    with_zeros = maths.where(x > 1.5, 0, x)
    return [with_zeros.astype(bool_), *(x.astype(to) for to in (uint8, int32, *_MODEL))]


def _qkv_split(x: Tensor) -> list[Tensor]:
    return [part.reshape(-1, 4, 8).swapaxes(0, 1) for part in shapes.split(x, 3, -1)]


def _rotary(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin, (first, second) = maths.cos(angles), maths.sin(angles), shapes.split(x, 2, -1)
    return shapes.concat([first * cos - second * sin, second * cos + first * sin], -1)


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> list[Tensor]:
    return [x + residual, activations.rms_norm(x + residual, weight)]


def _kv_append(cache: Tensor, new: Tensor) -> dict[Tensor, Tensor]:
    return {cache: cache.at[:, dim("past") : dim("past") + new.shape[1]].set(new)}


def _quantized_linear(bits: int) -> Callable[..., Tensor]:
    return lambda x, codes, scales: x @ dequantize(codes, scales, bits=bits, dtype=x.dtype).T


def _attention_gradient(q: Tensor, k: Tensor, v: Tensor, incoming: Tensor) -> list[Tensor]:
    return grad((attention(q, k, v, causal=True) * incoming).sum(), [q, k, v])


for _name, _op in OPS.items():
    if isinstance(_op, Elementwise) and _op.signature in (OF_X, OF_X_AND_Y):
        CASES[_name] = elementwise_case(_op, getattr(maths, _name))
_each(maths, "rsqrt", [_X], FLOATS)
_each(maths, "sign", [_X], _NUMBERS)
_each(maths, "clip", [_X, _X, _X], _NUMBERS)
_each(activations, "relu gelu silu softmax log_softmax", [_X], FLOATS)
_add("gelu_tanh", lambda x: activations.gelu(x, "tanh"), [_X], FLOATS)
_add("isnan", lambda x: maths.isnan(maths.sqrt(x)), [_X], FLOATS)
_add("isinf", lambda x: maths.isinf(1 / maths.floor(x)), [_X], FLOATS)
_add("where", lambda x, y: maths.where(x < 0, x, y), [_X, _X], _WIDTHS)
_add("astype", _converted, [_X], _NUMBERS)
_add("bitcast", lambda x: maths.bitcast(x, signed(x.dtype)), [_X], FLOATS)
_add("encoded", lambda bits: as_narrow(bits, NARROW_DTYPES["int4"]) + 1, [_X], [uint8])
_add("stop_gradient", maths.stop_gradient, [_X], [float32])
_add("arange", lambda x: creation.arange(x.shape[0], dtype=x.dtype) + x.shape[0], [("n",)], (int32, float32))
_add("random", lambda x: random.uniform(x.shape, dtype=x.dtype), [_X], FLOATS)

for _name in ("sum", "max", "min", "cumsum"):
    _add(_name, _folded(_name), [_X], (*FLOATS, int32))
for _name in ("mean", "var", "std", "logsumexp", "argmax", "argmin"):
    _add(_name, _folded(_name), [_X], _MODEL)
_add("prod", lambda x: _folded("prod")(maths.where(x == 0, 1, x)), [_X], (*FLOATS, int32))
_add("prod_gradient", lambda x: grad(x.prod(0).sum(), x), [_X], [float32])
_add("cumprod", lambda x: (y := 1 + x / 8).cumprod(1) + grad(y.cumprod(0).sum(), x), [_X], [float32])
_add("cummax", lambda x: [*cumulative.cummax(x, 1), *cumulative.cummin(x, 0)], [_X], (*_MODEL, int32))
_add("any", _folded("any"), [_SPARSE], [bool_])
_add("all", _folded("all"), [~_SPARSE], [bool_])
_add("long_sum", reductions.sum, [(70001,)], (float32, int32))
_add("sort", lambda x: [sort(x), argsort(x, 0)], [_X], (*_MODEL, int32))
_add("topk", lambda x: topk(x, 3), [_X], _MODEL)

_add("reshape", lambda x: x.swapaxes(0, 1).reshape(-1, 7), [_CUBE], _WIDTHS)
_add("transpose", lambda x: x.transpose(2, 0, 1), [_CUBE], _WIDTHS)
_add("broadcast_to", lambda x: x[:, None].broadcast_to((dim("n"), 3, 37)), [_X], _WIDTHS)
_add("slice", lambda x: x[1:, ::-1, 2:13:3], [_CUBE], _WIDTHS)
_add("concat", lambda x, y: [shapes.concat([x, y], 1), shapes.stack([x, y, y, x])], [_X, _X], _WIDTHS)
_add("pad", lambda x: shapes.pad(x, [(1, 2), (3, 0)]), [_X], _WIDTHS)
_add("take", lambda x, ids: indexing.take(x, ids, 1), [_CUBE, _IDS], _WIDTHS)
_add("scatter", lambda x, ids, new: x.at[ids].set(new), [_X, _IDS, (2, 4, 37)], _WIDTHS)
_add("scatter_add", lambda x, ids, new: x.at[ids].add(new), [_X, _IDS, (2, 4, 37)], (*_MODEL, int32))
_add("scatter_max", lambda x, ids, new: x.at[ids].max(new), [_X, _IDS, (2, 4, 37)], (*_MODEL, int32))
_add("assign", lambda x, new: x.at[:, 1:30:4].set(new), [_X, ("n", 8)], _WIDTHS)
_add("copy", lambda x: [x, x], [_X], _WIDTHS)

_add("scan", lambda x: scan(lambda top, row: (maths.maximum(top, row), top), x.min(0), x), [_X], _MODEL)
_add("while_loop", lambda x: while_loop(lambda y: abs(y).max() < 100, lambda y: y * 2, x), [_X], [float32])
_add("cond", lambda x: [cond(side(x.max(), 0), abs, maths.negative, x) for side in (gt, lt)], [_X], [float32])
_add("solve", lambda x: linalg.solve(x.T @ x + creation.eye(37) * 99, x.T), [_X], [float32])
_add("check_nans", lambda x: check_nans(x * x), [_X], [float32])
_add("mask", lambda x: x[x > 0], [_X], _MODEL)

_add("complex", lambda x, y: (complex_parts.complex(x, y).exp() * y).imag, [_X, _X], (float32, float64))
_add("complex_arithmetic", lambda z, w: [z * w, z / w, (z @ w.T).real], [_X, _X], COMPLEX)
_add("fft", lambda x: [fft.fft(x), fft.rfft(x[:, 1:].real)], [("n", 168)], COMPLEX[:1])

_add("matmul", lambda x, y: x @ y, [("tokens", 70), (70, 45)], (*FLOATS, int32))
_add("matmul_batched", lambda x, y: x @ y.mT, [(3, "tokens", 24), (3, 45, 24)], _MODEL)
_add("matmul_vector", lambda x, y: x @ y, [("tokens", 70), (70,)], _MODEL)
_add("linear", lambda x, w, b: x @ w.T + b, [("tokens", 128), (200, 128), (200,)], _MODEL, weights=2)
for _bits in (8, 4):
    _codes = np.random.default_rng(0).integers(256, size=(45, 16 * _bits), dtype=uint8)
    _add(f"linear_int{_bits}", _quantized_linear(_bits), [("n", 128), _codes, (45, 4)], _MODEL, weights=2)
_blocks = np.random.default_rng(0).integers(256, size=(45, 176), dtype=uint8)
_blocks[:, 1:4:2] = 20  # its two scales
_add(
    "linear_blocks",
    lambda x, blocks: round_to_bytes(x) @ decode_blocks(blocks, "Q5_K", x.dtype).T,
    [("n", 256), _blocks],
    _MODEL,
    weights=1,
)
_add("einsum", lambda x, y: einsum("abc,cda->db", x, y), [_CUBE, (14, 6, 3)], _MODEL)
_add("conv2d", lambda x, w: convolution.conv2d(x, w, padding=1), [(2, 3, 9, 11), (7, 3, 3, 3)], _MODEL, 1)
_add(
    "conv_transpose2d",
    lambda x, w: conv_transpose2d(x, w, stride=2, padding=1),
    [(2, 3, 5, 7), (3, 5, 4, 4)],
    _MODEL,
    weights=1,
)
_add("max_pool2d", lambda x: pooling.max_pool2d(x, 3, 2), [(2, 3, 9, 11)], _MODEL)

_add("to_token_major", lambda x: x.transpose(1, 0, 2), [_HEADS], _MODEL)
_add("to_head_major", lambda x: x.transpose(1, 0, 2), [("tokens", 4, 32)], _MODEL)
_add("qkv_split", _qkv_split, [("tokens", 96)], _MODEL)
_add("rotary", _rotary, [_HEADS, ("tokens", 16)], _MODEL)
_add("rms_norm", activations.rms_norm, [("tokens", 70), (70,)], _MODEL, weights=1)
_add("layer_norm", activations.layer_norm, [("tokens", 70), (70,), (70,)], _MODEL, weights=2)
_add("add_norm", _add_norm, [("tokens", 70), ("tokens", 70), (70,)], _MODEL, weights=1)
_add("gated_silu", lambda gate, up: activations.silu(gate) * up, [_X, _X], _MODEL)
_add("embedding", indexing.embedding, [_IDS % 50, (50, 37)], _MODEL, weights=1)
_add("kv_append", _kv_append, [(4, 24, 32), (4, "n", 32)], _MODEL)
_add("attention", attention, [_HEADS, (4, 70, 32), (4, 70, 32)], _MODEL)
_add("attention_causal", partial(attention, causal=True), [_HEADS, (2, 70, 32), (2, 70, 32)], _MODEL)
_add(
    "attention_masked", lambda q, k, v, m: attention(q, k, v, m > 0), [*[_HEADS] * 3, ("tokens",) * 2], _MODEL
)
_add(
    "attention_dropout",
    lambda q, k, v: attention_with_dropout(q, k, v, None, True, None, 0.25)[0],
    [_HEADS] * 3,
    _MODEL,
)
_add("attention_gradient", _attention_gradient, [_HEADS] * 4, _MODEL)
_add("row_argmax", lambda logits: logits.argmax(-1), [("n", 5003)], _MODEL)
