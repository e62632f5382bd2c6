"""Which keys an attention kernel's queries see."""

from __future__ import annotations

from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.schedule.kernels import Attention, extent


def diagonal(scope: Scope, kernel: Attention, query: Value) -> Value:
    """The key that a causal mask lines up with `query`: the last that it sees, or the first if transposed."""
    k, keys, queries = scope.k, extent(kernel.key), extent(kernel.query) // kernel.heads
    query //= kernel.heads
    if kernel.diagonal is None:
        return query + scope.size(keys - queries)
    # Further out it would hide or show no more, and might overflow an index.
    low, high = (k.convert(scope.size(limit), dtypes.int64) for limit in (-queries, keys))
    return query + k.convert(
        k.minimum(k.maximum(scope.at().value(kernel.diagonal), low), high), k.index_dtype
    )


def keys_seen(scope: Scope, kernel: Attention, first_query: Value, count: Value | int) -> tuple[Value, Value]:
    """Where the keys start and stop that any of `count` queries sees. The stop may be below the start."""
    k, keys = scope.k, scope.size(extent(kernel.key))
    if not kernel.causal:
        return k.index(0), keys
    edge = diagonal(scope, kernel, first_query)
    if kernel.transposed:
        return k.maximum(edge, 0), keys
    start = k.maximum(k.minimum(edge, keys - 1) - (kernel.window - 1), 0) if kernel.window else k.index(0)
    stop = edge + count if kernel.heads == 1 else diagonal(scope, kernel, first_query + count - 1) + 1
    return start, k.minimum(stop, keys)
