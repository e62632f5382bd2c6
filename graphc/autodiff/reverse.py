"""The reverse walk: from a result's gradient to those of the nodes under it."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial

from graphc.autodiff.accumulation import total_in_body, total_of
from graphc.autodiff.control import gradients_of
from graphc.autodiff.convolution import image_gradient
from graphc.autodiff.windows import pooled_gradient
from graphc.ir import dtypes
from graphc.ir.control import RESULT_OF, Control
from graphc.ir.gradients import Gradients, to_none
from graphc.ir.graph import replace, walk
from graphc.ir.node import Node, on_behalf_of
from graphc.ir.sources import PARAMETER
from graphc.ir.structured import ASSIGN, Composite
from graphc.tensors import Tensor, creation, maths, operands, products, reductions, shapes
from graphc.tensors.operands import cast, wrap
from graphc.tensors.overlaps import fold_windows


def pull_back(result: Node, gradient: Tensor, sources: Sequence[Node]) -> list[Tensor | None]:
    """The gradient of each of `sources`, given that of `result`. One source may lie under another."""
    return pull_back_all([(result, gradient)], sources, total_of)


def pull_back_all(
    seeds: Sequence[tuple[Node, Tensor]],
    sources: Sequence[Node],
    add_up: Callable[[list[Tensor]], Tensor] = total_in_body,
    stop: Container[Node] = (),  # nodes with no source under them
) -> list[Tensor | None]:
    order, wanted = walk((result for result, _ in seeds), stop), set(sources)
    varying = set(sources)
    for node in order:
        may_vary = dtypes.is_inexact(node.dtype) or isinstance(node.op, Control)
        if may_vary and node.op.gradient is not to_none and not varying.isdisjoint(node.inputs):
            varying.add(node)

    arriving: dict[Node, list[Tensor]] = {}
    for result, gradient in seeds:
        arriving.setdefault(result, []).append(gradient)
    of_results: dict[Node, dict[tuple[str, int], Tensor]] = {}  # by loop or branch
    found: dict[Node, Tensor] = {}
    parts: Gradients
    for node in reversed(order):
        if node not in arriving and node not in of_results:
            continue
        with on_behalf_of(node):
            if node in of_results:
                parts = gradients_of(node, of_results.pop(node), varying, pull_back_all)
            else:
                total = add_up(arriving.pop(node))
                if node in wanted:
                    found[node] = total
                if varying.isdisjoint(node.inputs):
                    continue
                if node.op is RESULT_OF:
                    of_results.setdefault(node.inputs[0], {})[node["kind"], node["number"]] = total
                    continue
                parts = gradient_parts(node, total)
                if node.inputs[0] in varying and (
                    shortcut := image_gradient(node, total, wanted) or pooled_gradient(node, total, wanted)
                ):
                    (image, whole), parts = shortcut, [None, *parts[1:]]
                    arriving.setdefault(image, []).append(as_cotangent(whole, image.dtype))
            for source, part in zip(node.inputs, parts, strict=True):
                if part is not None and source in varying:
                    assert part.shape == source.shape, f"the rule of {node} gave {part!r} for {source}"
                    arriving.setdefault(source, []).append(as_cotangent(part, source.dtype))
    return [found.get(source) for source in sources]


def as_cotangent(part: Tensor, dtype: dtypes.DType) -> Tensor:
    """A real value changes only along the real axis."""
    return cast(part if dtypes.is_complex(dtype) else part.real, dtype)


def gradient_parts(node: Node, gradient: Tensor) -> Gradients:
    return node.op.gradient(_TOOLKIT, gradient, wrap(node), *map(wrap, node.inputs), **node.attributes)


def through_body(node: Node, gradient: Tensor) -> Gradients:
    """The gradients of a composite's inputs, from the ops that it is made of."""
    assert isinstance(node.op, Composite)
    # Stand-ins keep apart inputs that are one node, and keep the walks out of the graph around the body.
    actual = {
        PARAMETER(number=number, shape=value.shape, dtype=value.dtype): value
        for number, value in enumerate((gradient.node, *node.inputs))
    }
    seed, *inputs = actual
    parts = pull_back(node.op.body(node.with_inputs(tuple(inputs))), wrap(seed), inputs)
    return substituted(parts, actual)


def substituted(gradients: Gradients, replacements: Mapping[Node, Node]) -> list[Tensor | None]:
    nodes = iter(replace([part.node for part in gradients if part is not None], replacements))
    return [None if part is None else wrap(next(nodes)) for part in gradients]


class Toolkit:
    """What a gradient rule builds with, beside tensors' own methods. Most records come before these."""

    def __init__(self) -> None:
        self.apply, self.widen, self.where = operands.apply, operands.widen, maths.where
        self.zeros, self.iota, self.positions = creation.zeros, creation.iota, creation.positions
        self.region, self.narrow, self.fold_windows = shapes.region, shapes.narrow, fold_windows
        self.contract = products.contract
        self.assign = partial(operands.apply, ASSIGN)
        self.argmax = partial(operands.apply, reductions.ARGMAX)
        self.product_of_others = partial(operands.apply, reductions.PRODUCT_OF_OTHERS)
        # For an op that holds a graph, as its body or in an attribute.
        self.pull_back, self.through_body = pull_back, through_body


_TOOLKIT = Toolkit()
