"""Linear maps, look-up tables, dropout, and layers that only reshape."""

from __future__ import annotations

from typing import Any

from graphc.errors import IndexRangeError, UsageError
from graphc.ir.dtypes import DTypeLike
from graphc.nn import initial
from graphc.nn.module import Module
from graphc.nn.quantized_weight import QuantizedWeight
from graphc.symbolic import Size
from graphc.tensors import Tensor, maths, random, shapes
from graphc.tensors.indexing import embedding
from graphc.tensors.operands import Operand, as_float, as_tensor, cast, widen
from graphc.tensors.products import matmul
from graphc.tensors.quantized import round_to_bytes


def linear(x: Operand, weight: Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(weight, QuantizedWeight) and weight.activation_bits:
        x = round_to_bytes(x)
    product = matmul(x, weight.mT if weight.ndim > 2 else weight.T)
    return product if bias is None else product + bias


def probability(p: float, layer: str) -> float:
    if not 0 <= p <= 1:
        raise UsageError(f"{layer}: the dropout probability must be from 0 to 1, not {p}")
    return p


def padding_row(padding_idx: int | None, rows: Size, caller: str) -> Any:
    if padding_idx is None:
        return None
    if isinstance(rows, int) and not -rows <= padding_idx < rows:
        raise IndexRangeError(f"{caller}: padding_idx {padding_idx} is not one of {rows} rows")
    return padding_idx + rows if padding_idx < 0 else padding_idx


def embedded(value: Operand, weight: Operand, padding_idx: Size | None) -> Tensor:
    ids = as_tensor(value, "embedding")
    if isinstance(weight, QuantizedWeight):
        return weight.embedded(ids)
    rows = embedding(ids, weight)
    if padding_idx is None:
        return rows
    return maths.where(ids.astype("int64")[..., None] == padding_idx, rows.detach(), rows)


def dropout(value: Operand, p: float) -> Tensor:
    x = as_float(value, "Dropout")
    kept = random.uniform(x.shape) >= p
    return cast(widen(x) * kept * (1 / (1 - p) if p < 1 else 0), x.dtype)


class Linear(Module):
    """`x @ weight.T + bias`: `[..., in_features]` to `[..., out_features]`."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, dtype: DTypeLike | None = None
    ) -> None:
        self.in_features = initial.count(in_features, "Linear", "in_features")
        self.out_features = initial.count(out_features, "Linear", "out_features")
        self.weight = initial.by_fan_in((out_features, in_features), in_features, dtype)
        self.bias = initial.by_fan_in((out_features,), in_features, dtype) if bias else None

    def forward(self, x: Operand) -> Tensor:
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """`weight[ids]`, for ids from 0 up. The row `padding_idx` starts as zeros and gets no gradient."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_embeddings = initial.count(num_embeddings, "Embedding", "num_embeddings")
        self.embedding_dim = initial.count(embedding_dim, "Embedding", "embedding_dim")
        self.padding_idx = padding_row(padding_idx, num_embeddings, "Embedding")
        self.weight = initial.normal((num_embeddings, embedding_dim), 1.0, dtype)
        if padding_idx is not None:
            table = self.weight.numpy()
            table[padding_idx] = 0
            self.weight.set(table)

    def forward(self, ids: Operand) -> Tensor:
        return embedded(ids, self.weight, self.padding_idx)


class Dropout(Module):
    """In training, zeroes each element with probability `p`, afresh each run, and scales up the rest."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = probability(p, "Dropout")

    def forward(self, x: Operand) -> Tensor:
        return dropout(x, self.p) if self.training and self.p else as_tensor(x, "Dropout")


class Flatten(Module):
    """The axes from `start_dim` to `end_dim`, both included, as one."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Operand) -> Tensor:
        return shapes.flatten(x, self.start_dim, self.end_dim)


class Identity(Module):
    """Its input. It ignores its constructor's arguments, so that it can stand in for any layer."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        return x
