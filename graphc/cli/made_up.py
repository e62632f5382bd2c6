"""Dims and inputs that a model will take, for a user who gives none."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.dtypes import Array, DType
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.sources import ARGUMENT
from graphc.ir.views import CONCAT, View
from graphc.passes.trace import Trace
from graphc.runtime.binding import solve
from graphc.symbolic import Dim, Evaluator, Size


def _equations(trace: Trace, shapes: Mapping[Node, tuple[int, ...]]) -> list[Size]:
    """Formulas that must be 0."""
    given = [size - actual for leaf, shape in shapes.items() for size, actual in zip(leaf.shape, shape)]
    return given + [fact.left - fact.right for fact in trace.requirements if fact.relation == "=="]


def implied_dims(
    trace: Trace, shapes: Mapping[Node, tuple[int, ...]], given: Mapping[str, int]
) -> dict[str, int]:
    """The `given` dims, and those that follow from them and from the `shapes` of inputs."""
    dims, formulas = dict(given), [size for size in _equations(trace, shapes) if isinstance(size, Dim)]
    while solved := next(filter(None, (solve(formula, 0, dims) for formula in formulas)), None):
        dims[solved[0]] = solved[1]
    return dims


def all_dims(trace: Trace, inputs: list[Node], given: Mapping[str, int]) -> dict[str, int]:
    """The rest too: 1 for a batch or a dim that only the call gives, 224 for an image's side, and else 16."""
    usual: dict[str, int] = {}
    for leaf in inputs:
        for axis, name in enumerate(map(str, leaf.shape)):
            is_batch = axis == 0 and (len(leaf.shape) > 1 or "batch" in name.lower())
            usual.setdefault(name, 1 if is_batch else 224 if name.lower() in ("height", "width") else 16)
    dims = dict(given)
    for name in [*usual, *sorted(trace.dims)]:
        if name in trace.dims and name not in dims:
            dims = implied_dims(trace, {}, {**dims, name: usual.get(name, 1)})
    return dims


def index_limits(trace: Trace, sizes: Evaluator) -> dict[Node, int]:
    """For each leaf whose values are used as indices, the size of the smallest table that they point into."""
    limits: dict[Node, int] = {}
    for node in reversed(walk(trace.graph.roots)):
        if node.op is ew.CHECK_INDEX:
            limit = sizes(node["size"])
        elif node in limits and (isinstance(node.op, View) or node.op in (ew.CAST, ew.WHERE, CONCAT)):
            limit = limits[node]
        else:
            continue
        for source in node.inputs:
            limits[source] = min(limit, limits.get(source, limit))
    return {trace.leaves[node["number"]]: limit for node, limit in limits.items() if node.op is ARGUMENT}


def value(name: str, shape: tuple[int, ...], dtype: DType, limit: int | None, seed: int) -> Array:
    """A mask keeps everything, indices are in range, bytes are pixels, and other integers are 0 or 1."""
    rng = np.random.default_rng([seed % 2**64, *name.encode()])  # the same in a file of any kind
    if "mask" in name.lower() and limit is None:
        return np.ones(shape, dtype)
    if dtypes.is_float(dtype) and limit is None:
        return np.asarray(rng.standard_normal(shape, np.float32), dtype)
    count = max(limit or (256 if dtype == dtypes.uint8 else 2), 1)
    return np.asarray(rng.integers(int(min(count, dtypes.limits(dtype)[1] + 1)), size=shape), dtype)
