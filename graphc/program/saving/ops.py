"""The ops that a file may hold. These names and their meanings are the format: they are only ever added to.

Where an op changes inside graphc, its entry here must go on reading the old form. A composite that has no
entry is written as its body.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple, TypeAlias

from graphc.errors import DTypeError, GraphcError, IndexRangeError, LimitError, ShapeError, UsageError
from graphc.ir import elementwise as ew
from graphc.ir import sources, structured, views
from graphc.ir.node import Op
from graphc.program.saving import conditions
from graphc.program.saving.formulas import Fact
from graphc.tensors import activations, maths, reductions
from graphc.tensors.attention import ATTENTION, ATTENTION_GRADIENT, ATTENTION_STATISTIC
from graphc.tensors.quantized import DEQUANTIZE

Kind: TypeAlias = Literal[
    "flag", "count", "counts", "bits", "real", "text", "dtype", "size", "sizes", "node", "storage",
    "requirement",
]  # fmt: skip
Condition: TypeAlias = Callable[..., Iterable[Fact] | None]
_MANY = 2**31

ERRORS: dict[str, type[GraphcError]] = {
    "shape": ShapeError,
    "dtype": DTypeError,
    "index": IndexRangeError,
    "limit": LimitError,
    "usage": UsageError,
}


class Entry(NamedTuple):
    op: Op
    inputs: range  # how many it may have
    condition: Condition
    attributes: Mapping[str, Kind]


def _op(op: Op, inputs: int | range, condition: Condition = conditions.nothing, /, **kinds: Kind) -> Entry:
    return Entry(op, range(inputs, inputs + 1) if isinstance(inputs, int) else inputs, condition, kinds)


OPS: dict[str, Entry] = {
    # Sources and markers
    "leaf": _op(sources.LEAF, 0, conditions.leaf, storage="storage", shape="sizes", dtype="dtype"),
    "constant": _op(sources.CONSTANT, 0, conditions.constant, bits="bits", shape="sizes", dtype="dtype"),
    "parameter": _op(sources.PARAMETER, 0, number="count", shape="sizes", dtype="dtype"),
    "iota": _op(sources.IOTA, 0, size="size"),
    "formula": _op(sources.FORMULA, 0, conditions.scalar, formula="size"),
    "require": _op(sources.REQUIRE, 1, requirement="requirement"),
    "shaped_by": _op(sources.SHAPED_BY, 2),
    "effect": _op(sources.EFFECT, 3, conditions.effect),
    "stop_gradient": _op(ew.STOP_GRADIENT, 1),
    "check_index": _op(ew.CHECK_INDEX, 1, conditions.check_index, size="size", wrap="flag", caller="text"),
    # Elements
    "cast": _op(ew.CAST, 1, dtype="dtype"),
    "bitcast": _op(ew.BITCAST, 1, conditions.bitcast, dtype="dtype"),
    "negative": _op(ew.NEGATIVE, 1),
    "abs": _op(ew.ABS, 1),
    "invert": _op(ew.INVERT, 1),
    "floor": _op(ew.FLOOR, 1),
    "ceil": _op(ew.CEIL, 1),
    "round": _op(ew.ROUND, 1),
    "sqrt": _op(ew.SQRT, 1),
    "exp": _op(ew.EXP, 1),
    "softmax_weight": _op(ew.SOFTMAX_WEIGHT, 1),
    "expm1": _op(ew.EXPM1, 1),
    "log": _op(ew.LOG, 1),
    "log1p": _op(ew.LOG1P, 1),
    "sin": _op(ew.SIN, 1),
    "cos": _op(ew.COS, 1),
    "tanh": _op(ew.TANH, 1),
    "erf": _op(ew.ERF, 1),
    "sigmoid": _op(ew.SIGMOID, 1),
    "rsqrt": _op(maths.RSQRT, 1, conditions.floats),
    "sign": _op(maths.SIGN, 1, conditions.numbers),
    "isnan": _op(maths.ISNAN, 1),
    "isinf": _op(maths.ISINF, 1, conditions.floats),
    "relu": _op(activations.RELU, 1),
    "silu": _op(activations.SILU, 1, conditions.floats),
    "gelu": _op(activations.GELU, 1, conditions.gelu, approximate="text"),
    "add": _op(ew.ADD, 2),
    "subtract": _op(ew.SUBTRACT, 2),
    "multiply": _op(ew.MULTIPLY, 2),
    "divide": _op(ew.DIVIDE, 2),
    "floor_divide": _op(ew.FLOOR_DIVIDE, 2),
    "remainder": _op(ew.REMAINDER, 2),
    "pow": _op(ew.POW, 2),
    "maximum": _op(ew.MAXIMUM, 2),
    "minimum": _op(ew.MINIMUM, 2),
    "bitwise_and": _op(ew.AND, 2),
    "bitwise_or": _op(ew.OR, 2),
    "bitwise_xor": _op(ew.XOR, 2),
    "left_shift": _op(ew.LEFT_SHIFT, 2),
    "right_shift": _op(ew.RIGHT_SHIFT, 2),
    "equal": _op(ew.EQUAL, 2),
    "not_equal": _op(ew.NOT_EQUAL, 2),
    "less": _op(ew.LESS, 2),
    "less_equal": _op(ew.LESS_EQUAL, 2),
    "where": _op(ew.WHERE, 3),
    "clip": _op(maths.CLIP, 3, conditions.clip),
    # Views
    "reshape": _op(views.RESHAPE, 1, conditions.reshape, shape="sizes"),
    "relabel": _op(views.RELABEL, 1, conditions.relabel, shape="sizes"),
    "transpose": _op(views.TRANSPOSE, 1, conditions.transpose, axes="counts"),
    "broadcast": _op(views.BROADCAST, 1, shape="sizes"),
    "slice": _op(views.SLICE, 1, conditions.region, starts="sizes", steps="sizes", shape="sizes"),
    "window": _op(
        views.WINDOW,
        1,
        conditions.window,
        axis="count",
        size="size",
        step="count",
        dilation="count",
        count="size",
    ),
    "concat": _op(views.CONCAT, range(1, _MANY), conditions.concat, axis="count"),
    # Folds and indexing
    "sum": _op(structured.SUM, 1, conditions.fold_numbers, axes="counts"),
    "prod": _op(structured.PROD, 1, conditions.fold_numbers, axes="counts"),
    "max": _op(structured.MAX, 1, conditions.fold, axes="counts"),
    "min": _op(structured.MIN, 1, conditions.fold, axes="counts"),
    "any": _op(reductions.ANY, 1, conditions.fold, axes="counts"),
    "all": _op(reductions.ALL, 1, conditions.fold, axes="counts"),
    "argmax": _op(reductions.ARGMAX, 1, conditions.fold, axes="counts"),
    "argmin": _op(reductions.ARGMIN, 1, conditions.fold, axes="counts"),
    "mean": _op(reductions.MEAN, 1, conditions.fold_floats, axes="counts"),
    "var": _op(reductions.VAR, 1, conditions.fold_floats, axes="counts", correction="real"),
    "std": _op(reductions.STD, 1, conditions.fold_floats, axes="counts", correction="real"),
    "logsumexp": _op(reductions.LOGSUMEXP, 1, conditions.fold_floats, axes="counts"),
    "softmax": _op(activations.SOFTMAX, 1, conditions.fold_floats, axes="counts"),
    "log_softmax": _op(activations.LOG_SOFTMAX, 1, conditions.fold_floats, axes="counts"),
    "cumsum": _op(structured.CUMSUM, 1, conditions.along_rows),
    "argsort": _op(structured.ARGSORT, 1, conditions.along_rows),
    "matmul": _op(structured.MATMUL, 2, conditions.matmul, batch="count", inner="count"),
    "gather": _op(structured.GATHER, range(2, _MANY), conditions.gather, axis="count"),
    "scatter": _op(structured.SCATTER, range(3, _MANY), conditions.scatter, axis="count", add="flag"),
    "assign": _op(structured.ASSIGN, 2, conditions.assign, starts="sizes", steps="sizes"),
    # Layers
    "layer_norm": _op(activations.LAYER_NORM, range(2, 5), conditions.norm, has_weight="flag"),
    "rms_norm": _op(activations.RMS_NORM, range(2, 5), conditions.norm, has_weight="flag"),
    "dequantize": _op(
        DEQUANTIZE,
        range(2, 4),
        conditions.dequantize,
        bits="count",
        group="count",
        size="count",
        dtype="dtype",
    ),
    "attention": _op(
        ATTENTION,
        range(3, _MANY),
        conditions.attention,
        modifier="node",
        causal="flag",
        zero_if_masked="flag",
    ),
    "attention_statistic": _op(
        ATTENTION_STATISTIC,
        range(3, _MANY),
        conditions.attention_statistic,
        modifier="node",
        causal="flag",
        zero_if_masked="flag",
        name="text",
    ),
    "attention_gradient": _op(
        ATTENTION_GRADIENT,
        range(3, _MANY),
        conditions.attention_gradient,
        modifier="node",
        causal="flag",
        turned="flag",
        paired="flag",
    ),
}
NAMES = {entry.op: name for name, entry in OPS.items()}
