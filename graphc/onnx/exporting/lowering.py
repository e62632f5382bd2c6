"""The passes that leave only nodes with an export. Importing the families of ops fills in their table."""

from __future__ import annotations

from graphc.ir.graph import Graph
from graphc.onnx.exporting import layers, products, windows
from graphc.onnx.exporting.translation import has_export
from graphc.passes import algebra, less_work, recognise, views
from graphc.passes.complex_numbers import split_complex
from graphc.passes.engine import rewrite
from graphc.passes.pipeline import simplify, to_primitives

# Attention that is written out is in ONNX's form already, and a product, a pool and `topk` stay one op each.
_DISABLED = {recognise.recognise_attention.name, algebra.sum_thin_product.name}
_DISABLED |= {rule.name for rule in less_work.RULES}


def lowered(graph: Graph, standard: bool) -> Graph:
    rules = [*windows.RULES, layers.take_in_affine, layers.write_out_attention, *views.RULES]
    rules += [] if standard else [products.keep_weight_quantized]
    graph = simplify(split_complex(graph), _DISABLED, [])
    graph = graph.with_roots(rewrite(graph.roots, rules, []))
    return to_primitives(graph, _DISABLED, has_export, has_float64=True, log=[], only_adds=True)
