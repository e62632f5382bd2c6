"""Where values are kept, and the launches that read and write them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from graphc.ir.dtypes import DType, complex_of
from graphc.ir.node import Node, Type
from graphc.schedule.kernels import Kernel
from graphc.symbolic import Index, Shape, Size, product, ravel

Order = tuple[int, ...] | None  # a layout: the axes, slowest first. None is row-major


class Home(Enum):
    ARGUMENT = "argument"
    RESULT = "result"  # made anew for each run: an output, or an update that is not in place
    CHECK = "check"
    ARENA = "arena"


@dataclass(eq=False)
class Buffer:
    shape: Shape
    dtype: DType
    home: Home = Home.ARENA
    number: int = -1  # of the argument, result, check or arena slot
    order: Order = None
    is_complex: bool = False  # a result whose last axis holds the two parts of each number

    @property
    def as_result(self) -> Type:
        return (self.shape[:-1], complex_of(self.dtype)) if self.is_complex else (self.shape, self.dtype)

    @property
    def nbytes(self) -> Size:
        return product(self.shape) * self.dtype.itemsize

    def offset(self, index: Index) -> Size:
        if self.order is None:
            return ravel(index, self.shape)
        return ravel(
            tuple(index[axis] for axis in self.order), tuple(self.shape[axis] for axis in self.order)
        )


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    buffers: tuple[Buffer, ...]  # one for each of the kernel's slots
    sizes: tuple[Size, ...]  # one for each of the kernel's dims
    written: tuple[Buffer, ...]
    computes: tuple[Node, ...]  # the graph's nodes, for reports
    copies_for: Node | None = None  # the value, loop or branch that a plain copy serves

    @property
    def writes_state(self) -> bool:
        """Such a launch comes after every check, and must not run if one has found a fault."""
        return any(buffer.home is Home.ARGUMENT for buffer in self.written)
