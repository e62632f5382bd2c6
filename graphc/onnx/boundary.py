"""A model's inputs and outputs whose types graphc lacks, as the codes that a call converts."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto

from graphc.errors import DTypeError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.onnx import narrow
from graphc.onnx.reading import Source, dtype_of
from graphc.tensors import Tensor, encodings
from graphc.tensors.operands import as_kind


class Labelled(Tensor):
    """What `ZipMap` gives: `[rows, classes]` scores, which know their classes."""

    __slots__ = ("labels",)
    labels: list[int] | list[str]

    def as_dicts(self, scores: Array) -> list[dict[int | str, float]]:
        """Its value as ONNX has it."""
        return [dict(zip(self.labels, row)) for row in scores.tolist()]


def labelled(x: Tensor, labels: list[int] | list[str]) -> Labelled:
    result = as_kind(Labelled, x)
    result.labels = labels
    return result


def is_encoded(element_type: int) -> bool:
    return element_type == TensorProto.STRING or narrow.is_narrow(element_type)


def code_dtype(element_type: int) -> DType:
    """The dtype of an input or an output of this type."""
    if element_type == TensorProto.STRING:
        return dtypes.int64
    return dtypes.uint8 if narrow.is_narrow(element_type) else dtype_of(element_type)


def _marked(codes: Tensor, element_type: int, source: Source) -> Tensor:
    if element_type == TensorProto.STRING:
        return encodings.as_strings(codes, list(source.vocabulary))
    return encodings.as_narrow(codes, narrow.numpy_dtype(element_type))


def from_input(x: Tensor, element_type: int, source: Source, fitted: Callable[[Tensor], Tensor]) -> Tensor:
    """An input, as the model's ops take it. `fitted` may give it another shape."""
    if not element_type or not is_encoded(element_type):
        return fitted(x)
    codes = fitted(_marked(x, element_type, source))
    is_text = element_type == TensorProto.STRING
    return narrow.narrowed(codes, element_type) if is_text else narrow.from_bits(codes, element_type)


def from_constant(value: object, element_type: int, source: Source, what: str) -> Tensor:
    """A user's value for an input of an encoded type."""
    array = np.asarray(value, object if element_type == TensorProto.STRING else None)
    is_text = array.dtype != object or all(isinstance(word, str) for word in array.flat)
    if array.dtype != narrow.numpy_dtype(element_type) or not is_text:
        raise DTypeError(f"{what} is {narrow.type_name(element_type)}, but the value is {value!r:.60}")
    return source.tensor(onnx.numpy_helper.from_array(array))


def as_output(x: Tensor, declared: int, source: Source, finished: Callable[[Tensor], Tensor]) -> Tensor:
    """`finished(x)`, as a program should give it."""
    if isinstance(x, Labelled):
        return labelled(finished(x), x.labels)
    if declared and narrow.is_narrow(declared) and x.dtype == narrow.wider_dtype(declared):
        x = narrow.narrowed(x, declared)  # a loop or a branch does not pass the type on
    if not isinstance(x, narrow.Narrow):
        return finished(x)
    codes = x if narrow.is_text(x) else narrow.to_bits(x, x.element_type)
    return _marked(finished(codes), x.element_type, source)
