"""A product whose left side is a known matrix on each of two axes, as Winograd's transforms are.

It is applied axis by axis, in registers, and its zeros cost nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from graphc.backends.llvm.microkernels import multiply_add
from graphc.backends.llvm.partitions import EqualParts, own_part
from graphc.backends.llvm.stencils import each_index
from graphc.backends.llvm.template import Lowered, Template, vector_loop
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.passes.winograd import KRONECKER
from graphc.schedule.kernels import Product, extent, with_formulas
from graphc.symbolic import substitute

_COST = 8  # in additions, for each term


def suits(kernel: Product) -> bool:
    return kernel.left.op is KRONECKER and kernel.right is not None


def _combined(factors: Sequence[int], vectors: Sequence[Value]) -> Value:
    """A term with the factor 1 goes first, since it needs no multiplication."""
    (factor, total), *rest = sorted(((f, x) for f, x in zip(factors, vectors) if f), key=lambda x: x[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, x in rest:
        total = multiply_add(x.builder, x, x.builder.constant(factor, x.dtype), total)
    return total


def lower(template: Template, kernel: Product) -> Lowered:
    matrix, right, axes = kernel.left["matrix"], kernel.right, kernel.batch + kernel.columns
    assert right
    width, lanes = len(matrix[0]), template.host.vector_bytes // right.dtype.itemsize
    terms = [
        with_formulas([right], partial(substitute, replacements=at))[0] for at in each_index(kernel.inner)
    ]

    def transform(scope: Scope, _: Value) -> None:
        columns = []
        for first in range(width):
            column = [scope.spread(term) for term in terms[first::width]]
            columns.append([_combined(factors, column) for factors in matrix])
        results = [_combined(factors, row) for row in zip(*columns) for factors in matrix]
        for row, result in zip(each_index(kernel.rows), results):
            scope.at(row).with_result(result).store(kernel.stores)

    vector_loop(template.scope, own_part(template, axes), lanes, transform)
    work = extent(axes) * width**2 * _COST
    return template.finish(EqualParts(extent(axes), lanes, work))
