"""PyTorch's symbolic numbers, which are SymPy formulas, as dims and scalars."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import sympy

from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.pytorch.examples import SYMBOLIC, formula_of
from graphc.symbolic import Dim, Shape, Size, at_most, ceil_div, largest, nonnegative, smallest
from graphc.tensors import Tensor, maths
from graphc.tensors.operands import as_size, cast, require, scalar, size_from_data


def _folding(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *terms: reduce(combine, terms)


def _is_positive(size: Size) -> Size:
    return smallest(largest(size, 0), 1)


# By the name of the formula's class. A truth is a size too: 0 or 1.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": _folding(operator.add),
    "Mul": _folding(operator.mul),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Min", "And"), _folding(smallest)),
    **dict.fromkeys(("Max", "Or"), _folding(largest)),
    "Abs": abs,
    "Not": lambda truth: 1 - truth,
    "Equality": lambda a, b: 1 - _is_positive(abs(a - b)),
    "Unequality": lambda a, b: _is_positive(abs(a - b)),
    "StrictLessThan": lambda a, b: _is_positive(b - a),
    "StrictGreaterThan": lambda a, b: _is_positive(a - b),
    "LessThan": lambda a, b: 1 - _is_positive(a - b),
    "GreaterThan": lambda a, b: 1 - _is_positive(b - a),
    "Where": lambda truth, a, b: b + truth * (a - b),
}
_as_integer, _as_real = partial(cast, dtype=dtypes.int64), partial(cast, dtype=dtypes.float64)
_ON_SCALARS: dict[str, Callable[..., Tensor]] = {
    **{name: _ON_SIZES[name] for name in ("Add", "Mul", "FloorDiv", "CleanDiv", "Mod", "PythonMod", "Abs")},
    **dict.fromkeys(("Min", "And"), _folding(maths.minimum)),
    **dict.fromkeys(("Max", "Or"), _folding(maths.maximum)),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), maths.pow),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: _as_real(a) / _as_real(b)),
    **{
        f"OpaqueUnaryFn_{name}": lambda x, name=name: getattr(maths, name)(_as_real(x))
        for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")
    },
    "Not": lambda truth: truth == 0,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "Where": maths.where,
    "ToFloat": _as_real,
    "TruncToInt": _as_integer,
    "FloorToInt": lambda x: _as_integer(maths.floor(x)),
    "CeilToInt": lambda x: _as_integer(maths.ceil(x)),
    "RoundToInt": lambda x: _as_integer(maths.round(x)),
}
_FINEST_EXACT = 1024  # a size times a multiple of its reciprocal is not rounded


def _is_size(value: object) -> bool:
    return isinstance(value, int | Dim)


def _as_scalar(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return scalar(value, dtypes.float64 if isinstance(value, float) else dtypes.int64, "a symbolic number")


class Symbols:
    """`unknown` gives the value of a symbol that has none yet."""

    def __init__(self, unknown: Callable[[Any], Any]) -> None:
        self._unknown = unknown
        self.values: dict[Any, Any] = {}  # by formula: a size, a float or a scalar tensor
        self._sizes: dict[Any, Size] = {}

    def nested(self) -> Symbols:
        """For a body. What it works out has no value outside it."""
        inner = Symbols(self.of)
        inner._sizes = dict(self._sizes)
        return inner

    def value(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        found = self.of(formula_of(number))
        is_truth = number.node.pytype is bool
        return (found != 0 if not isinstance(found, Dim) else _as_scalar(found) != 0) if is_truth else found

    def size(self, number: Any) -> Size:
        if isinstance(number, int):
            return number
        formula = formula_of(number)
        if formula not in self._sizes:
            self._sizes[formula] = as_size(self.of(formula), "a symbolic size")
        return self._sizes[formula]

    def shape(self, example: Any) -> Shape:
        return tuple(map(self.size, example.shape))

    def learn(self, number: Any, value: Any) -> None:
        """Give `number` this value, if it is a symbol without one."""
        if isinstance(number, SYMBOLIC):
            for formula in (number.node._expr, formula_of(number)):  # as it was made, and as it is renamed
                if formula.is_Symbol:
                    self.values.setdefault(formula, value)

    def of(self, formula: Any) -> Any:
        if formula not in self.values:
            self.values[formula] = self._translated(formula)
        return self.values[formula]

    def _translated(self, formula: Any) -> Any:
        name = type(formula).__name__
        if formula.is_Symbol:
            return self._unknown(formula)
        if formula.is_Integer or formula in (sympy.true, sympy.false):
            return int(formula) if formula.is_Integer else int(bool(formula))
        if formula.is_Number:
            return float(formula)
        if name == "Identity":
            return self.of(formula.args[0])
        if name == "Piecewise":
            (value, truth), *others = (pair.args for pair in formula.args)
            return self._applied("Where", [truth, value, sympy.Piecewise(*others)], formula)
        if name in ("TruncToInt", "FloorToInt", "CeilToInt") and (
            ratio := self._ratio(formula.args[0], True)
        ):
            top, bottom = ratio
            if name != "TruncToInt" or (nonnegative(top) and nonnegative(bottom)):
                return ceil_div(top, bottom) if name == "CeilToInt" else top // bottom
        return self._applied(name, formula.args, formula)

    def _applied(self, name: str, arguments: Any, formula: Any) -> Any:
        values = list(map(self.of, arguments))
        if all(map(_is_size, values)):
            if name in _ON_SIZES:
                return _ON_SIZES[name](*values)
            if name in ("Pow", "PowByNatural") and isinstance(values[1], int) and values[1] > 0:
                return reduce(operator.mul, [values[0]] * values[1])
        if name not in _ON_SCALARS:
            raise UnsupportedError(f"graphc cannot work out the symbolic number {formula}")
        return _ON_SCALARS[name](*map(_as_scalar, values))

    def _ratio(self, formula: Any, may_round: bool = False) -> tuple[Size, Size] | None:
        """A float as a ratio of sizes, if nothing has rounded it but a last division."""
        name = type(formula).__name__
        if formula.is_Number:
            top, bottom = float(formula).as_integer_ratio() if formula.is_finite else (0, 0)
            return (top, bottom) if 0 < bottom <= _FINEST_EXACT else None
        if name == "ToFloat" or formula.is_integer:
            value = self.of(formula.args[0] if name == "ToFloat" else formula)
            return (value, 1) if _is_size(value) else None
        parts = [part for argument in formula.args if (part := self._ratio(argument))]
        if len(parts) < len(formula.args):
            return None
        if name == "Mul":
            return reduce(lambda a, b: (a[0] * b[0], a[1] * b[1]), parts)
        if name == "Add":
            return reduce(lambda a, b: (a[0] * b[1] + b[0] * a[1], a[1] * b[1]), parts)
        if may_round and name in ("IntTrueDiv", "FloatTrueDiv") and at_most(0, parts[1][0]):
            return parts[0][0] * parts[1][1], parts[0][1] * parts[1][0]
        return None

    def required(self, x: Tensor, fact: Any, complaint: str) -> Tensor:
        """`x`, in calls in which `fact` holds."""
        if isinstance(fact, sympy.And):
            return reduce(lambda y, part: self.required(y, part, complaint), fact.args, x)
        sides = list(map(self.of, fact.args)) if fact.is_Relational else []
        if sides and all(map(_is_size, sides)) and fact.rel_op != "!=":
            left, right = sides[::-1] if fact.rel_op[0] == ">" else sides
            relation = "==" if fact.rel_op == "==" else "<="
            return require(x, left + (len(fact.rel_op) == 1), relation, right, complaint)  # type: ignore[arg-type]
        truth = self.of(fact)
        if isinstance(truth, Tensor):
            truth = size_from_data(_as_integer(truth), "check", most=1)
        return require(x, 1, "<=", truth, complaint)
