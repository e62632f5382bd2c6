"""Mixed precision, as a change to a graph that is already built."""

from __future__ import annotations

from typing import TypeVar
from weakref import ref

import numpy as np

from graphc.autodiff.gradient import REPLACED_STEPS
from graphc.control.regions import ABSORBED
from graphc.control.rewriting import deep_transform
from graphc.errors import DTypeError, UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import DType, DTypeLike, as_dtype
from graphc.ir.elementwise import ADD, CAST
from graphc.ir.graph import walk
from graphc.ir.node import Node, on_behalf_of
from graphc.ir.sources import REQUIRE
from graphc.ir.structured import MATMUL
from graphc.ir.views import BROADCAST, View
from graphc.program.structure import flatten
from graphc.tensors.attention import ATTENTION
from graphc.tensors.attention_dropout import ATTENTION_WITH_DROPOUT
from graphc.tensors.operands import rebuilt

Outputs = TypeVar("Outputs")


def _under_views(node: Node) -> tuple[Node, list[Node]]:
    views = []
    while isinstance(node.op, View) or node.op is REQUIRE:
        views.append(node)
        node = node.inputs[0]
    return node, views


def _is_widened(node: Node, narrow: DType) -> bool:
    return node.op is CAST and node.inputs[0].dtype == narrow


def _narrowed(node: Node, narrow: DType, bypassed: set[ref[Node]]) -> Node:
    """The cast goes under the views, so that the kernel which makes the value stores it in 16 bits."""
    source, views = _under_views(node)
    bypassed.update(map(ref, [*views, source] if _is_widened(source, narrow) else views))
    result = source.inputs[0] if _is_widened(source, narrow) else CAST(source, dtype=narrow)
    for view in reversed(views):
        result = view.op(result, **view.attributes)
    return result


def autocast(outputs: Outputs, dtype: DTypeLike = dtypes.bfloat16) -> Outputs:
    """The same tensors, with every float32 product, convolution and attention under them run in `dtype`.

    Weights, results, gradients and all other arithmetic stay float32. Apply it before taking gradients.
    """
    if isinstance(outputs, str | np.dtype):
        raise UsageError("autocast: it takes tensors that are built, as in loss = gc.autocast(loss)")
    narrow = as_dtype(dtype)
    if narrow not in (dtypes.bfloat16, dtypes.float16):
        raise DTypeError(f"autocast: it computes in bfloat16 or float16, not {narrow}")
    products: set[Node] = set()
    replaced: set[ref[Node]] = set()

    def lowered(node: Node) -> Node:
        if node.dtype != dtypes.float32:
            return node
        with on_behalf_of(node):
            if node.op in (MATMUL, ATTENTION, ATTENTION_WITH_DROPOUT):
                operands = (_narrowed(source, narrow, replaced) for source in node.inputs[:3])
                result = CAST(node.op(*operands, *node.inputs[3:], **node.attributes), dtype=node.dtype)
                products.add(result)
                return result
            if (
                node.op is ADD
                and node.inputs[1].op is BROADCAST
                and _under_views(node.inputs[0])[0] in products
            ):
                # A bias belongs to its product: what the backward pass keeps is then half the size.
                return CAST(CAST(node, dtype=narrow), dtype=node.dtype)
        return node

    named, assemble = flatten(outputs)
    originals = [tensor.node for _, tensor in named]
    results = rebuilt([tensor for _, tensor in named], lambda: deep_transform(originals, lowered))
    roots = [tensor.node for tensor in results]
    for node in set(walk(originals)).difference(walk(roots)):
        replaced.update([ref(node)], ABSORBED.get(node) or ())
    for root in set(roots).difference(originals):
        REPLACED_STEPS[root] = replaced
    return assemble(iter(results))  # type: ignore[no-any-return]
