"""What `Program.inputs` and `Program.outputs` list."""

from __future__ import annotations

from typing import Any, Self

from graphc.ir.dtypes import DType
from graphc.symbolic import Shape


class Port(str):
    """The name of an input or an output, which also tells its `shape` and `dtype`."""

    shape: Shape
    dtype: DType

    def __new__(cls, name: str, shape: Shape, dtype: DType) -> Self:
        port = super().__new__(cls, name)
        port.shape, port.dtype = shape, dtype
        return port

    @property
    def name(self) -> str:
        return str(self)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.name, self.shape, self.dtype
