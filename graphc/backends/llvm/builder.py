"""The CPU's `Builder`. Where a processor has no masked load or store, LLVM would branch for every lane."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from graphc.backends.llvm.host import Host
from graphc.codegen.builder import Builder
from graphc.codegen.loop_ir import Operand, Value
from graphc.ir.dtypes import bool_, int64, uint8

_SMALLEST_PAGE = 4096
_ROOM = 256  # bytes, for the widest vector that needs it


def halvings(lanes: int) -> list[int]:
    """The powers of two that are no larger, from the largest."""
    return [1 << bit for bit in reversed(range(lanes.bit_length()))]


class CpuBuilder(Builder):
    def __init__(self, name: str, host: Host) -> None:
        super().__init__(name, native_half=host.native_half)
        self._host, self._counts = host, dict[int, Value]()
        self._room = self.pure("stack", dtype=uint8, lanes=1, pointer=True, count=_ROOM)

    def _lacks_mask(self, pointer: Value, offset: Operand, lanes: int) -> bool:
        size = pointer.dtype.itemsize
        is_run = self.index(offset).lanes == 1 and 4 <= lanes <= min(_ROOM // size, 64)
        return is_run and size < self._host.narrowest_masked

    def first_lanes(self, count: Value, lanes: int) -> Value:
        self._counts[(mask := super().first_lanes(count, lanes)).number] = count
        return mask

    def repeated_lanes(self, mask: Value, times: int) -> Value:
        """Of a mask from `first_lanes`."""
        return self.first_lanes(self._counts[mask.number] * times, mask.lanes * times)

    def interleaved(self, planes: Sequence[Value]) -> Value:
        """The first lane of each, then the second of each, and so on."""
        count, lanes = len(planes), planes[0].lanes
        if count == 1:
            return planes[0]
        parts = [planes[at % count] for at in range(1 << (count - 1).bit_length())]
        while len(parts) > 2:
            parts = [self.shuffle(a, b, range(2 * a.lanes)) for a, b in zip(parts[::2], parts[1::2])]
        order = [plane * lanes + lane for lane in range(lanes) for plane in range(count)]
        return self.shuffle(parts[0], parts[1], order)

    def mask_bits(self, mask: Value) -> Value:
        return self.pure("mask_bits", mask, dtype=int64, lanes=1)

    @contextmanager
    def each_bit(self, bits: Value) -> Iterator[Value]:
        """A loop over the numbers of those that are set, from the lowest."""
        left, never_zero = self.variable(bits), self.constant(True, bool_)
        with self.repeat(bits.differs(0)) as going:
            yield self.pure("intrinsic", left.get(), never_zero, dtype=int64, name="llvm.cttz.i64")
            left.set(left.get() & left.get() - 1)
            going.set(left.get().differs(0))

    def _copy_lanes(self, source: Value, target: Value, bits: Value) -> None:
        with self.each_bit(bits) as lane:
            self.store(target, lane, self.load(source, lane))

    def load(self, pointer: Value, offset: Operand, lanes: int = 1, mask: Value | None = None) -> Value:
        """A vector that lies on one page with a wanted lane can be read whole."""
        if mask is None or not self._lacks_mask(pointer, offset, lanes):
            return super().load(pointer, offset, lanes, mask)
        start, bits = self.advance(pointer, offset), self.mask_bits(mask)
        source, room = self.variable(self.address_of(start)), self.as_pointer(self._room, pointer.dtype)
        straddles = (
            self.address_of(start) & _SMALLEST_PAGE - 1 > _SMALLEST_PAGE - lanes * start.dtype.itemsize
        )
        with self.when(straddles | bits.equals(0)):
            self._copy_lanes(start, room, bits)
            source.set(self.address_of(room))
        return self.select(mask, super().load(self.as_pointer(source.get(), start.dtype), 0, lanes), 0)

    def _store_first(self, start: Value, value: Value, count: Value) -> None:
        """In ever narrower pieces, one for each bit of the count."""
        for lanes in halvings(value.lanes):
            places = [min(at, value.lanes - 1) for at in range(2 * lanes)]
            piece, rest = (self.shuffle(value, value, half) for half in (places[:lanes], places[lanes:]))
            value = self.select(is_taken := count & lanes > 0, rest, piece)
            if is_taken.constant is not False:
                with self.when(is_taken):
                    self.store(start, count & -2 * lanes, piece)

    def store(self, pointer: Value, offset: Operand, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            return super().store(pointer, offset, value)
        lacks_mask = self._lacks_mask(pointer, offset, value.lanes)
        is_slow = lacks_mask or (self._host.has_slow_masked_stores and self.index(offset).lanes == 1)
        if is_slow and mask.number in self._counts:
            return self._store_first(self.advance(pointer, offset), value, self._counts[mask.number])
        if lacks_mask:
            self.store(room := self.as_pointer(self._room, pointer.dtype), 0, value)
            return self._copy_lanes(room, self.advance(pointer, offset), self.mask_bits(mask))
        if self.masks_stores and value.dtype.kind != "f" and value.dtype.itemsize < 8:
            # If LLVM 22.1 knows that one lane is set, it stores a narrowed integer at its old width (its bug
            # 179489). So the mask is made to depend on memory.
            zeros = self.pure("zeros", dtype=uint8, lanes=1, pointer=True, nbytes=1)
            mask &= self.load(zeros, 0).equals(0)
        return super().store(pointer, offset, value, mask)
