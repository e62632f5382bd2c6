"""`Dim`: a polynomial over atoms, in a canonical form. A constant is always a plain int."""

from __future__ import annotations

import math
import operator
import zlib
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import lru_cache, partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

from graphc.errors import ShapeError
from graphc.locks import fork_waits_for
from graphc.weak import WeakValues

if TYPE_CHECKING:
    from graphc.symbolic.assumptions import Example

_LONGEST_TEXT = 200
_interning = fork_waits_for()
_memos: list[Callable[[], None]] = []  # what clears each
_Result = TypeVar("_Result")
Size: TypeAlias = "int | Dim"
Shape: TypeAlias = tuple[Size, ...]
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"


def memoized(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """A compile asks the same few questions again and again. A larger memo would only fill, program by
    program, with the formulas of those that are gone."""
    memo = lru_cache(maxsize=256)(function)
    _memos.append(memo.cache_clear)
    return memo


def memo_clearer() -> Callable[[], object]:
    """A built-in function, for one call, that empties all memos."""
    return partial(list, map(operator.call, _memos))


def _short(text: str) -> str:
    """A formula that is made from itself again and again has a text that doubles each time."""
    return (
        text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}...#{zlib.crc32(text.encode()):08x}"
    )


class Atom:
    """What a polynomial cannot break up. Interned, so atoms compare by identity.

    `op` is "dim" (a named size, from 0 up), "axis" (a loop variable below `args[0]`), or one of
    "//", "%", "min" and "max" over two `args`.
    """

    __slots__ = ("__weakref__", "_text", "args", "depth", "name", "op", "order", "size", "variables")
    _interned: ClassVar[WeakValues[object, Atom]] = WeakValues()

    op: str
    name: str
    args: Shape
    depth: int  # of the atoms within it
    _text: str
    order: str  # sorts atoms the same way in every process, which keeps generated code stable
    size: Dim  # the polynomial that is this atom alone
    variables: frozenset[Dim]

    def __new__(cls, op: str, *args: Size, name: str = "") -> Atom:
        with _interning:
            self = cls._interned.get((op, name, args))
            if self is None:
                self = super().__new__(cls)
                self.op, self.name, self.args = op, name, args
                self.order, self._text = _short(f"{name}{op}{args}"), _short(self._written())
                parts = (atom.depth for arg in args if isinstance(arg, Dim) for atom in arg.atoms)
                self.depth = 1 + max(parts, default=0)
                self.size = Dim._made((((self,), 1),), self)
                self.variables = frozenset({self.size}) if self.is_variable else variables(*args)
                cls._interned[op, name, args] = self  # last, or Ctrl-C could leave it half made
            return self

    def __reduce__(self) -> tuple[Callable[..., Atom], tuple[object, ...]]:
        return partial(Atom, name=self.name), (self.op, *self.args)

    @property
    def is_variable(self) -> bool:
        return self.op in ("dim", "axis")

    def __repr__(self) -> str:
        return self.name or self._text

    def _written(self) -> str:
        if self.is_variable:
            return self.name
        if self.op in ("min", "max"):
            return f"{self.op}{self.args}"
        left, right = (f"({arg})" if " " in str(arg) else str(arg) for arg in self.args)
        return f"{left} {self.op} {right}"


EXAMPLE: ContextVar[Example | None] = ContextVar("example", default=None)  # while `jit` traces


class Dim:
    """A size that is known only when a program runs, as a formula over named dims.

    It has `+ - * // %`, and works in shapes, slices and `arange`, and as a scalar. `==` compares formulas.
    `<`, `int()` and `range()` raise `ShapeError` unless the answer holds at every size.
    """

    __slots__ = ("__weakref__", "_text", "atom", "terms")
    # Interned, since shapes are hashed and compared at every step of a compile.
    _interned: ClassVar[WeakValues[Terms, Dim]] = WeakValues()
    __array_ufunc__ = None
    # Set by the tensor layer: arithmetic that leaves the integers goes on as a scalar tensor.
    as_scalar: ClassVar[Callable[[Dim], Any]]

    terms: Terms
    atom: Atom | None  # the atom that this formula is, if it is no more than one
    _text: str | None

    def __new__(cls, terms: Terms) -> Dim:
        monomial, factor = terms[0]
        if len(terms) == len(monomial) == factor == 1:
            return monomial[0].size
        with _interning:
            self = cls._interned.get(terms)
            if self is None:
                self = cls._interned[terms] = cls._made(terms, None)
            return self

    @classmethod
    def _made(cls, terms: Terms, atom: Atom | None) -> Dim:
        self = object.__new__(cls)
        self.terms, self.atom, self._text = terms, atom, None
        return self

    @property
    def atoms(self) -> list[Atom]:
        return list(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    @property
    def extent(self) -> Size:
        """How many values this loop variable takes."""
        assert self.atom is not None and self.atom.op == "axis"
        return self.atom.args[0]

    def __deepcopy__(self, memo: object) -> Dim:
        return self

    def __reduce__(self) -> tuple[type[Dim], tuple[Terms]]:
        return Dim, (self.terms,)

    def _arithmetic(self, other: Any, method: str, integer: Callable[[Size], Size]) -> Size:
        if type(other) in (Dim, int):
            return integer(other)
        if isinstance(other, Integral):
            return integer(int(other))
        return self._as_tensor(other, method)  # type: ignore[no-any-return]

    def _as_tensor(self, other: object, method: str) -> Any:
        if isinstance(other, Real | Dim) or hasattr(other, "__array_interface__"):
            return getattr(Dim.as_scalar(self), method)(other)
        return NotImplemented

    def __add__(self, other: Size) -> Size:
        return self._arithmetic(other, "__add__", partial(_add, self))

    def __mul__(self, other: Size) -> Size:
        return self._arithmetic(other, "__mul__", partial(_multiply, self))

    def __sub__(self, other: Size) -> Size:
        return self._arithmetic(other, "__sub__", lambda b: self + -b)

    def __rsub__(self, other: Size) -> Size:
        return self._arithmetic(other, "__rsub__", lambda b: -self + b)

    def __floordiv__(self, other: Size) -> Size:
        return self._arithmetic(other, "__floordiv__", lambda b: division.divide(self, b)[0])

    def __rfloordiv__(self, other: Size) -> Size:
        return self._arithmetic(other, "__rfloordiv__", lambda b: division.divide(b, self)[0])

    def __mod__(self, other: Size) -> Size:
        return self._arithmetic(other, "__mod__", lambda b: division.divide(self, b)[1])

    def __rmod__(self, other: Size) -> Size:
        return self._arithmetic(other, "__rmod__", lambda b: division.divide(b, self)[1])

    def __divmod__(self, other: Size) -> tuple[Size, Size]:
        return self // other, self % other

    def __rdivmod__(self, other: Size) -> tuple[Size, Size]:
        return other // self, other % self

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: object) -> Any:
        return self._as_tensor(other, "__truediv__")

    def __rtruediv__(self, other: object) -> Any:
        return self._as_tensor(other, "__rtruediv__")

    def __pow__(self, power: object) -> Any:
        if isinstance(power, int) and power >= 0:
            return product([self] * power)
        return self._as_tensor(power, "__pow__")

    def __rpow__(self, base: object) -> Any:
        return self._as_tensor(base, "__rpow__")

    def __neg__(self) -> Dim:
        return Dim(tuple((monomial, -factor) for monomial, factor in self.terms))

    def __pos__(self) -> Dim:
        return self

    def __abs__(self) -> Size:
        return bounds.largest(self, -self)

    def _decide(self, other: Any, relation: str, margin: Callable[[Size], Size]) -> bool:
        """Whether `margin(other) >= 0`, where that is the same at every size."""
        if isinstance(other, Dim | Integral):
            room = margin(other if isinstance(other, Dim) else int(other))
        elif isinstance(other, Real) and math.isfinite(other):
            room = margin((math.ceil if relation in ("<", ">=") else math.floor)(float(other)))
        else:
            return NotImplemented  # type: ignore[no-any-return]
        if bounds.nonnegative(room):
            return True
        if bounds.nonnegative(-room - 1):
            return False
        if (example := EXAMPLE.get()) and example.knows(room):
            return example.is_nonnegative(room)
        raise ShapeError(
            f"'{self} {relation} {other}' depends on the sizes, which are known only when the program runs; "
            "use gc.minimum, gc.maximum or gc.where"
        )

    def __lt__(self, other: Size) -> bool:
        return self._decide(other, "<", lambda b: b - self - 1)

    def __le__(self, other: Size) -> bool:
        return self._decide(other, "<=", lambda b: b - self)

    def __gt__(self, other: Size) -> bool:
        return self._decide(other, ">", lambda b: self - b - 1)

    def __ge__(self, other: Size) -> bool:
        return self._decide(other, ">=", lambda b: self - b)

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __index__(self) -> int:
        low, _ = bounds.interval(self)
        if math.isfinite(low) and bounds.equal(self, int(low)):
            return int(low)
        if (example := EXAMPLE.get()) and example.knows(self):
            return example.value(self)
        is_from_data = "@" in str(self)
        remedy = "call realize() on its tensor first" if is_from_data else "give the input a fixed size"
        raise ShapeError(
            f"'{self}' is dynamic: it has no value until the program runs. Use it as it is in shapes, "
            f"slices, gc.arange and arithmetic, or {remedy}"
        )

    def __repr__(self) -> str:
        self._text = self._text or self._written()
        return self._text

    def _written(self) -> str:
        text = ""
        for monomial, factor in self.terms:
            alone = len(monomial) == 1 and factor == 1
            parts = [f"({atom})" if atom.op in ("//", "%") and not alone else str(atom) for atom in monomial]
            if abs(factor) != 1 or not parts:
                parts.insert(0, str(abs(factor)))
            text += (" - " if factor < 0 else " + ") + " * ".join(parts)
        return text[3:] if text[1] == "+" else "-" + text[3:]


def dim(name: str) -> Dim:
    """The dynamic dim called `name`. Dims with one name are one dim."""
    if not isinstance(name, str) or not name:
        raise ShapeError(f"dim: a name must be a string that is not empty, not {name!r}")
    return Atom("dim", name=name).size


@memoized
def axis(name: str, extent: Size) -> Dim:
    """A loop variable. Facts about it hold only inside its loop, where `extent` is at least 1."""
    return Atom("axis", extent, name=name).size


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, Dim) else (((), size),)


def collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """The sum of `terms`, highest degree first."""
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    kept = [term for term in factors.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return factors.get((), 0)
    kept.sort(key=lambda term: (-len(term[0]), [atom.order for atom in term[0]]))
    return Dim(tuple(kept))


@memoized
def _add(left: Dim, right: Size) -> Size:
    return collect(left.terms + terms_of(right))


@memoized
def _multiply(left: Dim, right: Size) -> Size:
    if isinstance(right, int):
        return Dim(tuple((monomial, factor * right) for monomial, factor in left.terms)) if right else 0
    return collect(
        (tuple(sorted(a + b, key=lambda atom: atom.order)), m * n)
        for a, m in left.terms
        for b, n in right.terms
    )


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


@memoized
def variables(*sizes: Size) -> frozenset[Dim]:
    """The dims and loop variables that `sizes` mention."""
    return frozenset().union(*(a.variables for size in sizes if isinstance(size, Dim) for a in size.atoms))


def factor_out(size: Size, atom: Atom) -> tuple[Size, Size]:
    """`(a, b)` with `size == a * atom + b`, where `b` has no term with `atom`."""
    inside, outside = [], []
    for monomial, factor in terms_of(size):
        if atom in monomial:
            at = monomial.index(atom)
            inside.append((monomial[:at] + monomial[at + 1 :], factor))
        else:
            outside.append((monomial, factor))
    return collect(inside), collect(outside)


@memoized
def linear_in(size: Size, variable: Dim) -> Size | None:
    """How far `size` moves for one step of `variable`; None if that is not the same for every step."""
    assert variable.atom is not None
    step, rest = factor_out(size, variable.atom)
    return None if variable in variables(step, rest) else step


# Dim's operators and these modules need each other.
from graphc.symbolic import bounds, division  # noqa: E402
