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
from graphc.symbolic import Dim, Evaluator, Size, variables


def _is_mask(name: str) -> bool:
    return "mask" in name.lower()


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


def _usual(name: str, axis: int, rank: int) -> int:
    if axis == 0 and (rank > 1 or "batch" in name.lower()):
        return 1
    return 224 if name.lower() in ("height", "width") else 16


def _mask_length(inputs: Mapping[str, Node], dims: Mapping[str, int]) -> int | None:
    """A decoder's mask covers its past tokens and its new ones, though its graph need not say so."""
    past = [x.shape[-2] for name, x in inputs.items() if name.startswith("past") and len(x.shape) > 2]
    new = [x.shape[1] for name, x in inputs.items() if name.endswith("input_ids") and len(x.shape) == 2]
    if past and new and set(map(str, variables(past[0], new[-1]))) <= dims.keys():
        return Evaluator(dims)(past[0] + new[-1])
    return None


def all_dims(trace: Trace, inputs: Mapping[str, Node], given: Mapping[str, int]) -> dict[str, int]:
    """The rest too: 1 for a batch or a dim that only the call gives, 224 for an image's side, and else 16."""
    dims = dict(given)
    for owner in sorted(inputs, key=_is_mask):
        shape = inputs[owner].shape
        for axis, name in enumerate(map(str, shape)):
            if name in trace.dims and name not in dims:
                length = _mask_length(inputs, dims) if _is_mask(owner) and axis == len(shape) - 1 else None
                dims = implied_dims(trace, {}, {**dims, name: length or _usual(name, axis, len(shape))})
    for name in sorted(trace.dims - dims.keys()):
        dims = implied_dims(trace, {}, {name: 1, **dims})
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
    if _is_mask(name) and limit is None:
        return np.ones(shape, dtype)
    if dtypes.is_complex(dtype):
        return np.asarray(rng.standard_normal(shape) + 1j * rng.standard_normal(shape), dtype)
    if dtypes.is_float(dtype) and limit is None:
        return np.asarray(rng.standard_normal(shape, np.float32), dtype)
    count = max(limit or (256 if dtype == dtypes.uint8 else 2), 1)
    return np.asarray(rng.integers(int(min(count, dtypes.limits(dtype)[1] + 1)), size=shape), dtype)
