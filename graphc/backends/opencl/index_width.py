"""Whether a launch can do its index arithmetic in 32 bits, which on a GPU is several times cheaper."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

from graphc.schedule.kernels import Kernel, extent, formula_of
from graphc.symbolic import Atom, Dim, Evaluator, Size, variables

# Half the range, so that templates may round sizes up to whole tiles and step beyond the end.
NARROW_LIMIT = 1 << 30


def _bound(size: Size, dims: Mapping[Dim, int]) -> int:
    """No part of the formula is larger in magnitude, at any step of its loops."""
    if isinstance(size, int):
        return abs(size)
    return sum(
        abs(factor) * math.prod(_of_atom(atom, dims) for atom in monomial) for monomial, factor in size.terms
    )


def bound(size: Size, sizes: Evaluator) -> int:
    """Unlike a formula's value, this never falls as a dim grows."""
    return _bound(size, {variable: sizes(variable) for variable in variables(size)})


def _of_atom(atom: Atom, dims: Mapping[Dim, int]) -> int:
    if atom.size in dims:
        return max(abs(dims[atom.size]), 1)
    bounds = [_bound(arg, dims) for arg in atom.args]
    if atom.op == "axis":
        return max(bounds[0] - 1, 1)
    if max(bounds) >= NARROW_LIMIT:
        return max(bounds)
    if atom.op == "//":
        return bounds[0] // (max(bounds[1], 1) if isinstance(atom.args[1], int) else 1) + 1
    return max(bounds[1] if atom.op == "%" else max(bounds), 1)


@lru_cache(maxsize=1024)
def _formulas(kernel: Kernel) -> list[Size]:
    return list({*map(formula_of, kernel.nodes), *map(extent, kernel.axis_groups.values()), *kernel.dims})


def is_narrow(kernel: Kernel, values: Sequence[int]) -> bool:
    """`values` are those of the kernel's dims."""
    dims = dict(zip(kernel.dims, values))
    return all(_bound(formula, dims) < NARROW_LIMIT for formula in _formulas(kernel))
