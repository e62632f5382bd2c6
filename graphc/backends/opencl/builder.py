"""`GroupBuilder`: the loop IR's builder, with the instructions that a work-group adds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from graphc.backends.opencl.hardware import VECTOR_BYTES
from graphc.codegen.builder import Builder
from graphc.codegen.loop_ir import Instruction, Operand, Value, Variable
from graphc.ir import dtypes
from graphc.ir.dtypes import DType


class GroupBuilder(Builder):
    """A vector is so many registers of one work-item, so it may have any number of lanes."""

    def __init__(self, group_size: int, index_dtype: DType) -> None:
        super().__init__("kernel", index_dtype=index_dtype)
        self.group_size = group_size
        self.local_bytes = 0
        self.item = self.pure("item", dtype=index_dtype, lanes=1)  # the work-item's number in its group
        self.group = self.pure("group", dtype=index_dtype, lanes=1)

    def local(self, dtype: DType, count: int, alignment: int = VECTOR_BYTES) -> Value:
        """An array that the work-group shares."""
        self.local_bytes += count * dtype.itemsize
        return self._array("local", dtype, count, alignment)

    def private(self, dtype: DType, count: int) -> Value:
        """An array of the work-item's own, for registers that a loop has to go through."""
        return self._array("private", dtype, count, VECTOR_BYTES)

    def _array(self, space: str, dtype: DType, count: int, alignment: int) -> Value:
        array = Value(self, dtype, is_pointer=True)
        self.function.body.insert(
            0, Instruction("array", array, (), {"space": space, "count": count, "alignment": alignment})
        )
        return array

    def load_at_start(self, pointer: Value, offset: int) -> Value:
        """A load that comes right after its pointer, which is defined in the function's own block."""
        value, body = Value(self, pointer.dtype), self.function.body
        at = next(at for at, x in enumerate(body) if isinstance(x, Instruction) and x.result is pointer)
        body.insert(at + 1, Instruction("load", value, (pointer, self.index(offset)), {}))
        return value

    def barrier(self) -> None:
        """Wait for the whole group, and for its writes to local memory."""
        self.statement("barrier")

    def address(self, pointer: Value, dtype: DType = dtypes.uint64) -> Value:
        return self.pure("address", pointer, dtype=dtype)

    def multiple_of(self, value: Value, factor: int) -> Value:
        """`value`, with a promise that spares vector accesses their test for alignment."""
        return value if value.constant is not None else self.pure("multiple_of", value, factor=factor)

    def lane(self, vector: Value, number: int) -> Value:
        return vector if vector.lanes == 1 else self.shuffle(vector, vector, [number])

    def part(self, vector: Value, first: int, lanes: int) -> Value:
        return vector if lanes == vector.lanes else self.shuffle(vector, vector, range(first, first + lanes))

    def joined(self, parts: Sequence[Value]) -> Value:
        """The lanes of all `parts`, end to end."""
        if len(parts) == 1:
            return parts[0]
        return self.pure("joined", *parts, lanes=sum(part.lanes for part in parts))

    def quotient(self, a: Value, b: Value) -> Value:
        """The hardware's rough reciprocal and one correction: a third of a full division's instructions."""
        if b.dtype == dtypes.float64:
            return a / b
        reciprocal = self.library("native_recip", b)
        rough = a * reciprocal
        return self.fma(self.fma(-rough, b, a), reciprocal, rough)

    def from_neighbour(self, value: Value, distance: int) -> Value:
        """On NVIDIA's GPUs, the 32-bit `value` of the warp's thread whose number differs in this bit."""
        return self.asm(f"shfl.sync.bfly.b32 $0,$1,{distance},31,-1;", value, results=[(value.dtype, 1)])[0]

    def round_in_pairs(self, name: str, x: Value) -> Value:
        """On NVIDIA's GPUs from 8.0, to the 16-bit float that PTX calls `name`. One alone is far slower."""
        lanes, halves = [self.lane(x, at) for at in range(x.lanes)], list[Value]()
        for low, high in zip(lanes[::2], [*lanes[1::2], lanes[-1]]):
            (pair,) = self.asm(f"cvt.rn.{name}x2.f32 $0,$1,$2;", high, low, results=[(dtypes.uint32, 1)])
            halves += (self.convert(half, dtypes.uint16) for half in (pair, pair >> 16))
        return self.joined(halves[: x.lanes])

    def hidden(self, x: Value, natural: Value) -> Value:
        """The float `x`, mixed with the sign of an int32 that the compiler cannot know to be at least 0."""
        bits = dtypes.unsigned(x.dtype)
        return self.bitcast(self.bitcast(x, bits) ^ self.convert(natural >> 31, bits), x.dtype)

    def ceil_div(self, number: Value, divisor: Operand) -> Value:
        return (number + divisor - 1) // divisor

    @contextmanager
    def unrolled(self, start: Operand, stop: Operand, step: Operand = 1, times: int = 0) -> Iterator[Value]:
        """A `loop` that a GPU's compiler should unroll `times` times; by default, wholly."""
        depth = len(self._blocks)
        with self.loop(start, stop, step) as counter:
            if len(self._blocks) > depth:
                self.statement("unroll", times=times)
            yield counter

    def asm(
        self,
        text: str,
        *inputs: Value,
        results: Sequence[tuple[DType, int]] = (),
        updates: Sequence[Variable] = (),
        touches_memory: bool = False,
    ) -> list[Value]:
        """Inline PTX, which stays where it is written. `results` are each a dtype and a number of lanes.

        `$0`, `$1` and so on are the results, then the updated variables, then the inputs. A vector becomes
        its registers with commas between them.
        """
        made = [self.effect("undefined", like=Value(self, dtype, lanes)) for dtype, lanes in results]
        self.statement(
            "asm", *inputs, text=text, results=made, updates=updates, touches_memory=touches_memory
        )
        return made
