"""Which keys an attention kernel's queries see."""

from __future__ import annotations

from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.schedule.kernels import Attention, extent


def diagonal(scope: Scope, kernel: Attention, query: Value) -> Value:
    """The key that a causal mask lines up with `query`: the last that it sees, or the first if transposed."""
    return query + scope.size(extent(kernel.key) - extent(kernel.query))


def keys_seen(scope: Scope, kernel: Attention, first_query: Value, count: Value | int) -> tuple[Value, Value]:
    """Where the keys start and stop that any of `count` queries sees. The stop may be below the start."""
    k, keys = scope.k, scope.size(extent(kernel.key))
    if not kernel.causal:
        return k.index(0), keys
    edge = diagonal(scope, kernel, first_query)
    return (k.maximum(edge, 0), keys) if kernel.transposed else (k.index(0), k.minimum(edge + count, keys))
