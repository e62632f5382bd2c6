"""Sizes and index expressions: integer polynomials with floor division, modulo, min and max."""

# isort: off
from graphc.symbolic.polynomial import Atom, Dim, Shape, Size, axis, dim, linear_in, product, variables
from graphc.symbolic.bounds import at_most, equal, largest, nonnegative, smallest
from graphc.symbolic.division import ceil_div, recombine, round_up
from graphc.symbolic.evaluation import Evaluator, Formulas, ceiling, nominal, substitute
from graphc.symbolic.indexing import Index, axes_of, ravel, reshape_index, unravel
from graphc.symbolic.offsets import common_part, invariant_part
from graphc.symbolic.requirements import Fact, Requirement, solved

__all__ = [
    "Atom", "Dim", "Evaluator", "Fact", "Formulas", "Index", "Requirement", "Shape", "Size", "at_most",
    "axes_of", "axis", "ceil_div", "ceiling", "common_part", "dim", "equal", "invariant_part", "largest",
    "linear_in", "nominal", "nonnegative", "product", "ravel", "recombine", "reshape_index", "round_up",
    "smallest", "solved", "substitute", "unravel", "variables",
]  # fmt: skip
