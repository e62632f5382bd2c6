"""What stands in a module where a quantized parameter stood."""

from __future__ import annotations

import copy
from typing import Any

from graphc.errors import UsageError
from graphc.ir.dtypes import DType
from graphc.tensors import Tensor
from graphc.tensors.indexing import embedding
from graphc.tensors.quantized import dequantize
from graphc.tensors.storage import Storage


class QuantizedWeight(Tensor):
    """A matrix as a formula over two leaves, so that code which reads a layer's `weight` needs no change."""

    __slots__ = ("bits", "codes", "scales")

    def __init__(self, codes: Tensor, scales: Tensor, bits: int, width: int, dtype: DType) -> None:
        self.codes, self.scales, self.bits = codes, scales, bits
        matrix = dequantize(codes, scales, bits=bits, size=width, dtype=dtype)
        self.node, self.history = matrix.node, matrix.history

    @property
    def storage(self) -> Storage:
        raise UsageError("a quantized weight can be neither written nor trained; do that before quantize")

    def __reduce__(self) -> tuple[type[QuantizedWeight], tuple[Any, ...]]:
        return QuantizedWeight, (self.codes, self.scales, self.bits, self.shape[1], self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedWeight:
        """Unlike other formulas it has leaves of its own, which a copied model must not share."""
        return QuantizedWeight(*copy.deepcopy(self.__reduce__()[1], memo))

    def state(self, name: str) -> list[tuple[str, Tensor]]:
        """The leaves as they are stored. Shapes alone would not always tell 4 bits from 8."""
        return [(f"{name}.codes{self.bits}", self.codes), (f"{name}.scales", self.scales)]

    def giving(self, dtype: DType) -> QuantizedWeight:
        """The same leaves, dequantized to another float type."""
        return QuantizedWeight(self.codes, self.scales, self.bits, int(self.shape[1]), dtype)

    def _picked(self, codes: Tensor, scales: Tensor) -> Tensor:
        return dequantize(codes, scales, bits=self.bits, size=int(self.shape[1]), dtype=self.dtype)

    def embedded(self, ids: Tensor) -> Tensor:
        """The rows that `ids` name. Only those are dequantized."""
        return self._picked(embedding(ids, self.codes), embedding(ids, self.scales))

    def __getitem__(self, index: object) -> Tensor:
        """Rows are picked first, so that a product with some of them still reads codes."""
        if isinstance(index, slice | Tensor):
            return self._picked(self.codes[index], self.scales[index])
        return super().__getitem__(index)
