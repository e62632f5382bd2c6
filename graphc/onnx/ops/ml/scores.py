"""What classifiers and regressors share: tables from attributes, labels, and their scores' last step."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.onnx import folding
from graphc.onnx.narrow import is_text, narrowed
from graphc.onnx.ops.indexing import unchecked_gather
from graphc.onnx.reading import element_type_of
from graphc.onnx.registry import Call, chosen, op
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.operands import cast

ml = partial(op, domain="ai.onnx.ml")
Floats = Sequence[float] | None
Ints = Sequence[int] | None
Strings = Sequence[str] | None


def table(values: Any, dtype: DType = dtypes.float32) -> Tensor:
    return folding.literal(np.array(values, dtype))


def as_rows(x: Tensor, dtype: DType = dtypes.float32) -> Tensor:
    """A vector is one sample."""
    return cast(x[None] if x.ndim == 1 else x, dtype)


def looked_up(values: Tensor, places: Tensor) -> Tensor:
    found = unchecked_gather(values, places)
    return narrowed(found, element_type_of(values)) if is_text(values) else found


def labels_of(numbers: Ints, words: Strings, call: Call) -> Tensor:
    return call.strings(words) if words else table(numbers, dtypes.int64)


def _softmax_of_nonzero(x: Tensor) -> Tensor:
    weights = maths.where(abs(x) > 1e-7, maths.exp(x - x.max(-1, keepdims=True)), 0)
    return weights / weights.sum(-1, keepdims=True)


def _probit(p: Tensor) -> Tensor:
    """By Winitzki's approximation of the inverse of erf, as in ONNX Runtime."""
    x, a = 2 * p - 1, 0.147
    log = maths.log((1 - x) * (1 + x))
    middle = 2 / (math.pi * a) + log / 2
    return math.sqrt(2) * x.sign() * maths.sqrt(maths.sqrt(middle * middle - log / a) - middle)


TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {  # in the order in which TreeEnsemble numbers them
    "NONE": lambda x: x,
    "SOFTMAX": lambda x: x.softmax(),
    "LOGISTIC": maths.sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}


def transformed(scores: Tensor, post_transform: str) -> Tensor:
    return chosen("post_transform", post_transform, TRANSFORMS)(scores)


def for_both_classes(score: Tensor, is_probability: bool, post_transform: str) -> Tensor:
    """A binary classifier may score only its second class."""
    is_complemented = is_probability and post_transform != "LOGISTIC"
    return transformed(shapes.concat([1 - score if is_complemented else -score, score], 1), post_transform)
