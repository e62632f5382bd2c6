"""Changing how a function is differentiated: `custom_vjp` and `remat`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import update_wrapper
from inspect import signature
from itertools import accumulate
from typing import Any

from graphc.control.branches import branch, check_functions
from graphc.control.prints import with_prints
from graphc.control.regions import Body
from graphc.control.trees import flattened
from graphc.errors import UsageError
from graphc.ir import dtypes
from graphc.ir.node import recording
from graphc.ir.sources import LEAF
from graphc.ir.structured import CUSTOM_GRADIENT
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.creation import ones, zeros
from graphc.tensors.operands import apply, as_tensor, cast, converted, fit
from graphc.transforms.tracing import like, tensors_of


def _packed(tensors: Sequence[Tensor]) -> Tensor:
    """As one, so that one rule gets all their gradients."""
    return tensors[0] if len(tensors) == 1 else shapes.concat(tensors, None)


def _unpacked(whole: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    if len(tensors) == 1:
        return [whole]
    starts = accumulate((x.size for x in tensors), initial=0)
    return [
        cast(shapes.narrow(whole, 0, at, x.size).reshape(x.shape), x.dtype) for at, x in zip(starts, tensors)
    ]


class custom_vjp:
    """A function whose gradient is given by `defvjp`. The arguments `nondiff_argnums` may be any objects."""

    def __init__(self, f: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        check_functions("custom_vjp", f=f)
        update_wrapper(self, f, updated=())
        self._f, self._fixed = f, sorted(nondiff_argnums)
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` gives the result and residuals, and `bwd(residuals, g)` a tuple of gradients.

        That has one for each other argument, or None for zeros. The nondiff ones come first in `bwd`.
        """
        check_functions("defvjp", fwd=fwd, bwd=bwd)
        self._rules = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._rules is None:
            raise UsageError("custom_vjp: call defvjp(fwd, bwd) before the function is used")
        (bound := signature(self._f).bind(*args, **kwargs)).apply_defaults()
        if bound.kwargs:
            raise UsageError(
                f"custom_vjp: the function cannot have keyword-only arguments: {[*bound.kwargs]}"
            )
        tree, leaves = flattened(bound.args)
        are_fixed = tree.spread([at in self._fixed for at in range(len(bound.args))], "args")
        places = [at for at, x in enumerate(leaves) if isinstance(x, Tensor) or not are_fixed[at]]
        inputs = [as_tensor(leaves[at], "custom_vjp") for at in places]

        def arguments(tensors: Sequence[Tensor]) -> Any:
            own = dict(zip(places, tensors))
            return tree.holding([own.get(at, leaf) for at, leaf in enumerate(leaves)])

        # What the function reads from outside keeps its ordinary gradient.
        outputs, results = tensors_of(
            self._f(*arguments(list(map(maths.without_gradient, inputs)))), "custom_vjp"
        )
        floats = [at for at, x in enumerate(results) if dtypes.is_inexact(x.dtype)]
        values = [results[at] for at in floats]

        def rule(g: Tensor, *tensors: Tensor) -> list[Tensor | None]:
            own = dict(zip(floats, _unpacked(g, values)))
            seeds = [own.get(at, zeros(x.shape, x.dtype)) for at, x in enumerate(results)]
            with recording() as recorder:
                given = self._gradients(arguments(tensors), outputs.holding(seeds))
            parts = tree.spread(given, "custom_vjp: what bwd gives")
            gradients = (_as_gradient(parts[at], x) for at, x in zip(places, tensors))
            return [None if x is None else with_prints(recorder, [x])[0] for x in gradients]

        marked = (
            _unpacked(apply(CUSTOM_GRADIENT, _packed(values), *inputs, rule=rule), values) if values else []
        )
        found = dict(zip(floats, marked))
        return outputs.holding([found.get(at, x) for at, x in enumerate(results)])

    def _gradients(self, args: Sequence[Any], seeds: Any) -> list[Any]:
        """One for each argument."""
        assert self._rules is not None
        forward, backward = self._rules
        with recording() as recorder:
            pair = forward(*args)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UsageError("custom_vjp: fwd must return a pair, of the result and the residuals")
        if any(node.op is LEAF and node["storage"].random for node in recorder.new):
            raise UsageError("custom_vjp: fwd would draw other random values than f; pass them as arguments")
        parts, count = (
            backward(*(args[at] for at in self._fixed), pair[1], seeds),
            len(args) - len(self._fixed),
        )
        if not isinstance(parts, tuple | list) or len(parts) != count:
            raise UsageError(
                f"custom_vjp: bwd must return a tuple of {count}, with a gradient for each argument"
            )
        own = iter(parts)
        return [None if at in self._fixed else next(own) for at in range(len(args))]


def _as_gradient(part: Any, x: Tensor) -> Tensor | None:
    if part is None or not dtypes.is_inexact(x.dtype):
        return None
    found = converted(part, x.dtype, "custom_vjp")
    return fit(
        found, x.shape, f"custom_vjp: bwd gives a gradient of shape {found.shape} for one of {x.shape}"
    )


def remat(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, whose gradient keeps only its arguments, and works the rest out again with the same draws."""

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        # A branch that is always taken: its gradient is a branch too, which shares nothing with it.
        with Body() as taken:
            tree, leaves = flattened(f(*args, **kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        taken.results = [x.node for x in tensors]
        with Body() as other:
            other.results = [zeros(x.shape, x.dtype).node for x in tensors]
        results = iter(branch(ones((), dtypes.bool_), (taken, other), tensors))
        return tree.holding([next(results) if isinstance(x, Tensor) else x for x in leaves])

    return like(f, "remat", recomputed)
