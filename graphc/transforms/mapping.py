"""`vmap`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphc.control.prints import after_print
from graphc.control.regions import placeholder
from graphc.control.trees import flattened
from graphc.errors import ShapeError, UsageError
from graphc.ir.sources import LEAF
from graphc.symbolic import Size
from graphc.tensors import Tensor, random, shapes
from graphc.tensors.creation import iota
from graphc.tensors.operands import as_axis, as_size, as_tensor, fit, rebuilt, simplest, wrap
from graphc.transforms.batching import Batcher
from graphc.transforms.batching_rules import Mapped
from graphc.transforms.tracing import like, traced


def _batch_first(value: Any, axis: int, name: str) -> Tensor:
    x = as_tensor(value, "vmap")
    if not x.ndim:
        raise ShapeError(f"vmap: {name} has no axis to map over; give it None in in_axes")
    return shapes.moveaxis(x, as_axis(axis, x.ndim, "vmap"), 0)


def vmap(
    f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: Size | str | None = None
) -> Callable[..., Any]:
    """`f` for each index of an axis of its arguments, as whole-batch ops. The axis may be dynamic.

    `in_axes` is that axis, or None for an argument that all share, or a tuple with one for each argument,
    nested as far as wanted. Keyword arguments go by their first axis. `out_axes` says likewise where the
    results get it. Each example has its own random draws.
    """

    def mapped(*args: Any, **kwargs: Any) -> Any:
        tree, leaves = flattened((args, kwargs))
        axes = tree.children[0].spread(in_axes, "vmap: in_axes") + [0] * tree.children[1].size
        named = tree.children[0].leaves(args, "args") + tree.children[1].leaves(kwargs, "kwargs")
        names = [name for name, _ in named]
        batches = {at: _batch_first(leaves[at], x, names[at]) for at, x in enumerate(axes) if x is not None}
        sizes = {names[at]: x.shape[0] for at, x in batches.items()}
        sizes |= {} if axis_size is None else {"axis_size": as_size(axis_size, "vmap")}
        if not sizes:
            raise UsageError("vmap: it needs an argument with an axis to map over, or an axis_size")
        size = simplest(sizes.values())
        complaint = "vmap: the sizes differ: " + ", ".join(f"{own} in {name}" for name, own in sizes.items())
        given = {}
        for at, x in batches.items():
            batches[at], leaves[at] = (
                fit(x, (size, *x.shape[1:]), complaint),
                placeholder(x.shape[1:], x.dtype),
            )
            given[leaves[at].node] = Mapped(batches[at], True)
        numbers = fit(iota(list(sizes.values())[-1]), (size,), complaint)
        own_args, own_kwargs = tree.holding(leaves)
        call = traced(lambda: f(*own_args, **own_kwargs), "vmap")
        places, outputs = call.tree.spread(out_axes, "vmap: out_axes"), call.results or call.prints

        def placed(result: Mapped, axis: int | None) -> Tensor:
            if axis is None and result.is_batched:
                raise ShapeError("vmap: out_axes has None for a result that differs between the examples")
            return result.value if axis is None else shapes.moveaxis(result.whole(size), 0, axis)

        def work() -> list[Any]:
            keys = (node for node in call.made if node.op is LEAF and node["storage"].random)
            given.update({key: Mapped(random.folded(wrap(key), numbers), True) for key in keys})
            results = Batcher(size).run([x.node for x in outputs], given, call.is_outside)
            if not call.results:
                return [done.value.node for done in results]
            return [placed(*pair).node for pair in zip(results, places)]

        found = rebuilt([*batches.values(), *outputs], work)
        for done in [] if call.results else found:  # no result carries the prints to the caller
            after_print([], done)
        return call.tree.holding(found)

    return like(f, "vmap", mapped)
