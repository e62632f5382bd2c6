"""What stands in a module where a quantized parameter stood."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from graphc.errors import UsageError
from graphc.ir.dtypes import DType
from graphc.tensors import Tensor
from graphc.tensors.blocks import decode_blocks
from graphc.tensors.indexing import embedding
from graphc.tensors.operands import as_kind
from graphc.tensors.quantized import dequantize
from graphc.tensors.storage import Storage


class QuantizedWeight(Tensor):
    """A matrix as a formula over two leaves, so that code which reads a layer's `weight` needs no change.

    With `activation_bits`, layers round what they multiply by it.
    """

    __slots__ = ("activation_bits", "bits", "codes", "scales")

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        bits: int,
        width: int,
        dtype: DType,
        activation_bits: int | None = None,
    ) -> None:
        self.codes, self.scales, self.bits, self.activation_bits = codes, scales, bits, activation_bits
        matrix = dequantize(codes, scales, bits=bits, size=width, dtype=dtype)
        self.node, self.history = matrix.node, matrix.history

    @property
    def _arguments(self) -> tuple[Any, ...]:
        """The constructor's, up to its dtype."""
        return self.codes, self.scales, self.bits, int(self.shape[-1])

    @property
    def storage(self) -> Storage:
        raise UsageError("a quantized weight can be neither written nor trained; do that before quantize")

    def __reduce__(self) -> tuple[type[QuantizedWeight], tuple[Any, ...]]:
        return type(self), (*self._arguments, self.dtype, self.activation_bits)

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedWeight:
        """Unlike other formulas it has leaves of its own, which a copied model must not share."""
        return type(self)(*copy.deepcopy(self.__reduce__()[1], memo))

    def state(self, name: str) -> list[tuple[str, Tensor]]:
        """The leaves as they are stored. Shapes alone would not always tell 4 bits from 8."""
        return [(f"{name}.codes{self.bits}", self.codes), (f"{name}.scales", self.scales)]

    def giving(self, dtype: DType) -> Self:
        """The same leaves, dequantized to another float type."""
        arguments: tuple[Any, ...] = (*self._arguments, dtype, self.activation_bits)
        return type(self)(*arguments)

    def of_leaves(self, pick: Callable[[Tensor], Tensor]) -> Self:
        """With some rows or matrices, which are picked first, so that a product still reads codes."""
        arguments: list[Any] = [pick(x) if isinstance(x, Tensor) else x for x in self.__reduce__()[1]]
        return type(self)(*arguments)

    def embedded(self, ids: Tensor) -> Tensor:
        """The rows that `ids` name. Only those are dequantized."""
        return as_kind(Tensor, self.of_leaves(partial(embedding, ids)))

    def __getitem__(self, index: object) -> Tensor:
        if isinstance(index, slice | Tensor) and self.ndim > 1:
            return self.of_leaves(lambda leaf: leaf[index])
        return super().__getitem__(index)


class BlockWeight(QuantizedWeight):
    """Over one leaf, which holds the blocks of one of GGUF's formats."""

    __slots__ = ("blocks", "format")

    def __init__(self, blocks: Tensor, format: str, dtype: DType, activation_bits: int | None = None) -> None:
        self.blocks, self.format, self.activation_bits = blocks, format, activation_bits
        matrix = decode_blocks(blocks, format, dtype)
        self.node, self.history = matrix.node, matrix.history

    @property
    def _arguments(self) -> tuple[Any, ...]:
        return self.blocks, self.format

    def state(self, name: str) -> list[tuple[str, Tensor]]:
        return [(f"{name}.{self.format}", self.blocks)]
