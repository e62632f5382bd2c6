"""The passes of a Stockham Fourier transform. The caller picks the row, and spreads a pass's butterflies.

Before a pass, the row is `stride` interleaved transforms. The pass splits each into `radix` shorter ones, so
it reads and writes in order and no digits are reversed at the end. What the radices leave of the length is
one last pass, whose cost for each element is that factor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphc.codegen.loop_ir import Operand, Value
from graphc.codegen.scope import Scope
from graphc.schedule.kernels import Fourier
from graphc.symbolic import Size

_RADICES = (8, 4, 2, 3, 5)


def factors(length: int) -> tuple[list[int], int]:
    """The radix of each pass, and the factor that they leave."""
    found = []
    for radix in _RADICES:
        while length and length % radix == 0:
            found.append(radix)
            length //= radix
    return found, length


def radices_for(length: Size) -> tuple[Sequence[int], bool]:
    """Those that it may need, in order, and whether a factor may be left."""
    if not isinstance(length, int):
        return _RADICES, True
    found, rest = factors(length)
    return list(dict.fromkeys(found)), rest > 1


@dataclass(frozen=True)
class Number:
    real: Value
    imag: Value

    def __add__(self, other: Number) -> Number:
        return Number(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Number) -> Number:
        return Number(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Number) -> Number:
        fma = self.real.builder.fma
        return Number(
            fma(self.real, other.real, -(self.imag * other.imag)),
            fma(self.real, other.imag, self.imag * other.real),
        )

    def scaled(self, factor: float, plus: Number | None = None) -> Number:
        if plus is None:
            return Number(self.real * factor, self.imag * factor)
        fma = self.real.builder.fma
        return Number(fma(self.real, factor, plus.real), fma(self.imag, factor, plus.imag))

    def turned(self, eighths: int) -> Number:
        """Clockwise, by less than half a turn."""
        number = Number(self.imag, -self.real) if eighths & 2 else self
        return (number + number.turned(2)).scaled(math.sqrt(0.5)) if eighths & 1 else number


def butterfly(x: Sequence[Number]) -> list[Number]:
    """The transform of 1, 2, 4, 8 or an odd count of numbers."""
    count, half = len(x), len(x) // 2
    if count % 2 == 0:
        evens, odds = (
            butterfly(x[::2]),
            [y.turned(8 * at // count) for at, y in enumerate(butterfly(x[1::2]))],
        )
        return [a + b for a, b in zip(evens, odds)] + [a - b for a, b in zip(evens, odds)]
    # Terms that mirror each other share their cosines and their sines.
    pairs = {at: (x[at] + x[-at], x[at] - x[-at]) for at in range(1, half + 1)}
    results = [sum((total for total, _ in pairs.values()), x[0])] * count
    for at in pairs:
        even, odd = x[0], None
        for term, (total, difference) in pairs.items():
            angle = math.tau * at * term / count
            even, odd = total.scaled(math.cos(angle), even), difference.scaled(math.sin(angle), odd)
        assert odd
        results[at], results[-at] = even + odd.turned(2), even - odd.turned(2)
    return results


class Planes(NamedTuple):
    """Real parts, and `pitch` further on the imaginary ones."""

    pointer: Value
    pitch: Value

    def load(self, at: Operand, lanes: int = 1) -> Number:
        k = self.pointer.builder
        return Number(*(k.load(plane, at, lanes) for plane in (self.pointer, self._imag())))

    def store(self, at: Operand, number: Number) -> None:
        for plane, part in ((self.pointer, number.real), (self._imag(), number.imag)):
            self.pointer.builder.store(plane, at, part)

    def _imag(self) -> Value:
        return self.pointer.builder.advance(self.pointer, self.pitch)


def planes_of(scope: Scope, kernel: Fourier, row: Value, side: Operand) -> Planes:
    """One `side`, 0 or 1, of a row's room."""
    pitch = scope.size(kernel.pitch(kernel.inner[0].extent))
    return Planes(scope.k.advance(scope.buffers[0], (row * kernel.PLANES + 2 * side) * pitch), pitch)


class Pass(NamedTuple):
    source: Planes
    target: Planes
    roots: Planes  # whose pitch is the length
    stride: Value

    def butterfly_at(self, radix: int, at: Value, lanes: int) -> list[Number]:
        count = self.roots.pitch // radix
        return butterfly([self.source.load(at + term * count, lanes) for term in range(radix)])

    def twiddles(self, radix: int, run: Value) -> list[Number]:
        return [self.roots.load(run * at) for at in range(1, radix)]

    def step(self, twiddles: Sequence[Number], run: Value, within: Value, lanes: int = 1) -> None:
        """Butterfly `run + within`, where `run` is a multiple of the stride and `within` is below it."""
        radix = len(twiddles) + 1
        first, *others = self.butterfly_at(radix, run + within, lanes)
        for at, number in enumerate([first, *(x * twiddle for x, twiddle in zip(others, twiddles))]):
            self.target.store(run * radix + at * self.stride + within, number)

    def last_step(self, run: Value, within: Value, lanes: int = 1) -> None:
        """Result `run + within` of the pass that takes all of the length that is left."""
        k, length = run.builder, self.roots.pitch
        start = self.source.load(within, lanes)
        real, imag, root = k.variable(start.real), k.variable(start.imag), k.variable(run)
        with k.loop(self.stride, length, self.stride) as term:
            product = self.source.load(term + within, lanes) * self.roots.load(root.get())
            real.set(real.get() + product.real)
            imag.set(imag.get() + product.imag)
            root.set(k.select(root.get() < length - run, root.get() + run, root.get() - (length - run)))
        self.target.store(run + within, Number(real.get(), imag.get()))
