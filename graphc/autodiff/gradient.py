"""`grad`: check the request, differentiate a recognised copy of the loss, and tie the result to the loss."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import overload
from weakref import ref

from graphc.autodiff.accumulation import total_of
from graphc.autodiff.reverse import pull_back_all, substituted
from graphc.control.regions import ABSORBED
from graphc.errors import DTypeError, ShapeError, UsageError
from graphc.ir import dtypes
from graphc.ir.elementwise import CHECK_INDEX
from graphc.ir.gradients import to_first
from graphc.ir.graph import collector_paused, postorder, walk
from graphc.ir.node import Node, Op
from graphc.ir.sources import CONSTANT, REQUIRE, SHAPED_BY
from graphc.passes import recognise
from graphc.passes.engine import rewrite
from graphc.tensors import Tensor, maths
from graphc.tensors.creation import ones, zeros
from graphc.tensors.operands import apply, rebuilt, wrap
from graphc.weak import WeakKeys

# Its input, whose gradient is asked for. It is only in the copy that `grad` works on.
TARGET = Op("target", gradient=to_first, takes_complex=True)
# For each result of `autocast`, the steps under it that it replaced or went around.
REPLACED_STEPS: WeakKeys[Node, set[ref[Node]]] = WeakKeys()


@overload
def grad(loss: Tensor, tensors: Tensor) -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def grad(loss: Tensor, tensors: Iterable[Tensor]) -> list[Tensor]: ...
def grad(loss: Tensor, tensors: Tensor | Iterable[Tensor]) -> Tensor | list[Tensor]:
    """The gradient of the scalar `loss` by a tensor, or a list of them for several."""
    if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
        return grad(loss, [tensors])[0]
    targets = list(tensors)
    _check_loss(loss)
    for target in targets:
        _check_target(target)
    _check_not_replaced(loss, [target for target in targets if not target.is_leaf])
    return gradients([loss], [ones((), loss.dtype)], targets)


def gradients(results: Sequence[Tensor], seeds: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Tensor]:
    """Those of `targets`, given those of `results`."""

    def work() -> list[Node]:
        roots, sources, originals = _recognised([x.node for x in results], [x.node for x in targets])
        given = [(root, seed) for root, seed in zip(roots, seeds) if dtypes.is_inexact(root.dtype)]
        # Back on the user's own nodes, a gradient shares the loss's work and can be differentiated by them.
        found = substituted(pull_back_all(given, sources, total_of), originals)
        witness = _witness_of_indices([x.node for x in results])
        return [_tied(gradient, target, results, witness).node for gradient, target in zip(found, targets)]

    with collector_paused():
        return rebuilt([*results, *seeds, *targets], work)


def _check_loss(loss: object) -> None:
    if not isinstance(loss, Tensor):
        raise UsageError(
            f"grad: the loss must be a Tensor, not {type(loss).__name__}; "
            "build it first, as in gc.grad(f(x), x)"
        )
    if not dtypes.is_float(loss.dtype):
        raise DTypeError(f"grad: the loss must be a float, but it is {loss.dtype}")
    if loss.shape:
        raise ShapeError(
            f"grad: the loss must be a scalar, but its shape is {loss.shape}; reduce it with sum() or mean()"
        )


def _check_target(target: object) -> None:
    if not isinstance(target, Tensor):
        raise UsageError(
            f"grad: it differentiates by a Tensor or a list of them, not {type(target).__name__}"
        )
    if not dtypes.is_inexact(target.dtype):
        raise DTypeError(f"grad: there is no gradient with respect to {target!r}, which is not a float")
    if target._data is not None:
        raise UsageError(
            "grad: graphc.array_api computes with an array of data at once, and leaves no formula; "
            "make it with gc.tensor, or differentiate a function, as in gc.grad(f)(x)"
        )
    if target.node.op is CONSTANT:
        raise UsageError(
            "grad: a constant such as gc.ones(shape) cannot be told from equal numbers in the loss; "
            "make it a leaf with gc.tensor or gc.Parameter before the loss is built"
        )


def _check_not_replaced(loss: Tensor, steps: Sequence[Tensor]) -> None:
    """The gradient of a step that the loss no longer goes through would be zeros, with no word."""
    for node in walk([loss.node]) if steps else ():
        if node in REPLACED_STEPS and any(ref(step.node) in REPLACED_STEPS[node] for step in steps):
            raise UsageError(
                "grad: autocast has replaced this intermediate tensor; "
                "add a leaf of zeros to it before the loss is built, and ask for that leaf's gradient"
            )
        if node in ABSORBED and any(ref(step.node) in ABSORBED[node] for step in steps):
            raise UsageError(
                "grad: the body of a loop or a branch writes the formula of this intermediate tensor again, "
                "and the two cannot be told apart; let the body use the tensor itself"
            )


def _recognised(
    results: Sequence[Node], targets: Sequence[Node]
) -> tuple[list[Node], list[Node], dict[Node, Node]]:
    """The results and targets with composites found in them, and the user's node for each new one.

    A target stands under a marker that no pattern matches, so no composite swallows it.
    """
    numbers = {target: number for number, target in enumerate(targets)}
    marked: dict[Node, Node] = {}
    pairs: list[tuple[Node, Node]] = []
    for node in walk([*results, *targets]):
        copy = node.with_inputs(tuple(marked[source] for source in node.inputs))
        marked[node] = copy.inputs[0] if node.op is REQUIRE else copy  # it would hide a pattern too
        pairs.append((marked[node], node))
        if node in numbers:
            marked[node] = TARGET(marked[node], number=numbers[node])
            pairs.append((marked[node], node))
    copies = [copy for copy, _ in pairs]
    recognised = dict(zip(copies, rewrite(copies, recognise.RULES, [])))
    originals = {recognised[copy]: node for copy, node in reversed(pairs)}
    return [recognised[marked[x]] for x in results], [recognised[marked[x]] for x in targets], originals


def _witness_of_indices(results: Sequence[Node]) -> Tensor | None:
    """A bool scalar that depends on every index that the results depend on."""
    needed = postorder(results, lambda node: node.inputs[:1] if node.op is SHAPED_BY else node.inputs)
    checks = [wrap(node).any() for node in needed if node.op is CHECK_INDEX]
    return reduce(maths.bitwise_or, checks) if checks else None


def _tied(
    gradient: Tensor | None, target: Tensor, results: Sequence[Tensor], witness: Tensor | None
) -> Tensor:
    """`gradient`, in programs that take the results' inputs, make their checks and have their effects."""
    if gradient is None:
        gradient = apply(SHAPED_BY, zeros(target.shape, target.dtype), target)
    if witness is not None:
        # Tracing collects the checks under the condition; the optimizer then drops a choice between equals.
        gradient = maths.where(witness, gradient, gradient)
    return reduce(partial(apply, SHAPED_BY), results, gradient)
