"""`jit`."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial, update_wrapper
from operator import is_
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from graphc.control.branches import check_functions
from graphc.control.trees import Tree, flattened
from graphc.errors import UsageError
from graphc.ir import dtypes
from graphc.ir.node import is_recording
from graphc.program.program import Program
from graphc.runtime.runner import Repeat
from graphc.symbolic import Dim, Evaluator, dim
from graphc.tensors import Parameter, Tensor
from graphc.tensors.data import read_array
from graphc.transforms.specialization import Slot, Specialization

_CALLS_KEPT = 1024
_LARGEST_DIM = 2**62 - 1


class _Static:
    """An argument that is part of the trace. It is no tree, and 1, 1.0 and True are not the same."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        try:
            return hash(self.value)
        except TypeError:
            raise UsageError(
                f"jit: a static argument must be hashable, and {self.value!r:.60} is not"
            ) from None

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Static) and type(self.value) is type(other.value) and self.value == other.value
        )

    def __repr__(self) -> str:
        return f"{self.value!r:.60}"


class _Ready(NamedTuple):
    """For calls with these very sizes."""

    program: Program
    inputs: list[tuple[int, str, dtypes.DType | None]]  # each leaf's place and name, and a float's dtype
    dims: dict[str, Any]
    tree: Tree | None  # of the results; None for one array


def _as_leaf(value: Any) -> Any:
    """An array, a number, a tensor or something static."""
    if isinstance(value, Tensor) and value._data is not None:
        return value._data
    if type(value) in (np.ndarray, float, _Static) or isinstance(value, Tensor | Dim):
        return value
    if type(value) is int and abs(value) <= _LARGEST_DIM:
        return value
    is_array = hasattr(value, "__array__") or hasattr(value, "__dlpack__")
    return read_array(value, "jit") if is_array and not isinstance(value, type) else _Static(value)


def _is_lazy(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | Dim) and not (type(leaf) is Parameter and leaf.is_leaf)


def _exactly(leaf: Any) -> Any:
    """All that chooses its program. None for what is no leaf."""
    kind = type(leaf)
    if kind is np.ndarray or (kind is Parameter and leaf.is_leaf):
        return kind, leaf.shape, leaf.dtype
    return float if kind is float else leaf if kind is int or kind is _Static else None


def _slot(name: str, leaf: Any, floats: dtypes.DType) -> Slot | _Static:
    if isinstance(leaf, np.ndarray):
        shape = tuple(dim(f"{name}.shape[{axis}]") for axis in range(leaf.ndim))
        return Slot(name, shape, read_array(leaf, f"jit: {name}").dtype)
    if isinstance(leaf, Tensor):
        return Slot(name, leaf.shape, leaf.dtype)
    if isinstance(leaf, float):
        return Slot(name, (), floats, is_number=True)
    return Slot(name, None, sign=-1 if leaf < 0 else 1) if isinstance(leaf, int) else leaf


def _shown(slot: Slot | _Static) -> str:
    if isinstance(slot, _Static):
        return repr(slot)
    if slot.shape is None or slot.is_number:
        return "a float" if slot.is_number else "a negative int" if slot.sign < 0 else "an int"
    return f"{slot.dtype} of rank {len(slot.shape)}"


class Jitted:
    """What `jit` gives. `traces` says why each of its programs was made, and `programs` has them."""

    def __init__(
        self, f: Callable[..., Any], numbers: Iterable[int], names: Iterable[str], **options: Any
    ) -> None:
        update_wrapper(self, f, updated=())
        self._f, self._options, self._lock = f, options, threading.RLock()
        parameters = inspect.signature(f).parameters
        kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        self._in_order = [name for name, item in parameters.items() if item.kind in kinds]
        self._static: set[int | str] = {*numbers, *names}
        takes_more = {item.kind for item in parameters.values()}
        for key in self._static:
            more = inspect.Parameter.VAR_POSITIONAL if isinstance(key, int) else inspect.Parameter.VAR_KEYWORD
            if key not in (*parameters, *range(len(self._in_order))) and (
                more not in takes_more or str(key)[0] == "-"
            ):
                raise UsageError(f"jit: the function has no argument {key!r} to make static")
        self._static.update(
            key for pair in enumerate(self._in_order) if self._static & {*pair} for key in pair
        )
        self._ready: dict[Hashable, _Ready] = {}
        self._last: tuple[Repeat, Tree | None] | None = None
        self._known: dict[tuple[Tree, tuple[Any, ...]], list[Specialization]] = {}
        self.traces: list[str] = []
        self.programs: list[Program] = []

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_recording():
            return self._f(*args, **kwargs)
        # A loop of calls with arrays alone, and at the same sizes, need not look its program up.
        if (last := self._last) and not kwargs and (results := last[0].run(args)):
            return results[0] if last[1] is None else last[1].holding(results)
        self._last = None  # it may hold weights that have since been replaced
        leaves: Sequence[Any] = args
        ready = None if kwargs else self._ready.get(tuple(map(_exactly, args)))
        if ready is None:
            own_args = tuple(_Static(x) if at in self._static else x for at, x in enumerate(args))
            own_kwargs = {
                name: _Static(x) if name in self._static else x for name, x in sorted(kwargs.items())
            }
            tree, found = flattened((own_args, own_kwargs))
            leaves = list(map(_as_leaf, found))
            if any(map(_is_lazy, leaves)):
                return self._f(*args, **kwargs)
            is_flat = not kwargs and len(leaves) == len(args) and all(map(is_, leaves, args))
            key = tuple(map(_exactly, leaves)) if is_flat else (tree, *map(_exactly, leaves))
            if (ready := self._ready.get(key)) is None:
                with self._lock:
                    if len(self._ready) >= _CALLS_KEPT:
                        self._ready.clear()
                    ready = self._ready[key] = self._prepared(tree, (own_args, own_kwargs), leaves)
        program, inputs, dims, outputs = ready
        values = dims.copy()
        for at, name, dtype in inputs:
            values[name] = leaves[at] if dtype is None else np.array(leaves[at], dtype)
        if not (results := program._runner.repeated(values)):
            results = program(values)
        elif leaves is args and len(inputs) == len(args) and all(type(x) is np.ndarray for x in args):
            repeat = program._runner.repeat
            self._last = (repeat, outputs) if repeat and repeat.names == list(values) else None
        return results[0] if outputs is None else outputs.holding(results)

    def _prepared(self, tree: Tree, arguments: Any, leaves: Sequence[Any]) -> _Ready:
        (in_order, by_name), (args, kwargs) = tree.children, arguments
        labels = [
            *self._in_order[: len(args)],
            *(f"args[{at}]" for at in range(len(self._in_order), len(args))),
        ]
        parts = zip((*in_order.children, *by_name.children), (*args, *kwargs.values()), (*labels, *kwargs))
        names = [name for own, value, label in parts for name, _ in own.leaves(value, label)]
        has_doubles = any(
            dtypes.real_of(leaf.dtype) == dtypes.float64 for leaf in leaves if hasattr(leaf, "dtype")
        )
        floats = dtypes.float64 if has_doubles else dtypes.float32
        kinds = tuple(_slot(name, leaf, floats) for name, leaf in zip(names, leaves))
        places = [at for at, kind in enumerate(kinds) if isinstance(kind, Slot)]
        sizes = {name: abs(leaf) for name, leaf in zip(names, leaves) if type(leaf) is int}
        for kind, leaf in zip(kinds, leaves):
            if isinstance(kind, Slot) and isinstance(leaf, np.ndarray):
                sizes.update(zip(map(str, kind.shape or ()), leaf.shape))

        def call(values: list[Any]) -> Any:
            given = iter(values)
            own_args, own_kwargs = tree.holding(
                [x.value if isinstance(x, _Static) else next(given) for x in leaves]
            )
            return self._f(*own_args, **own_kwargs)

        earlier = self._known.get((tree, kinds), [])
        objections = [own.objection(Evaluator(sizes)) for own in earlier]
        if None in objections:
            chosen = earlier[objections.index(None)]
        else:
            chosen = Specialization(call, [x for x in kinds if isinstance(x, Slot)], sizes, **self._options)
            self.traces.append(str(objections[-1]) if objections else self._novelty(tree, names, kinds))
            self.programs.append(chosen.program)
            self._known[tree, kinds] = [*earlier, chosen]
        inputs = [(at, names[at], floats if type(leaves[at]) is float else None) for at in places]
        inputs, dims = [x for x in inputs if x[1] in chosen.inputs], {x: sizes[x] for x in chosen.dims}
        return _Ready(chosen.program, inputs, dims, chosen.tree if chosen.tree.kind else None)

    def _novelty(self, tree: Tree, names: Sequence[str], kinds: Sequence[Any]) -> str:
        """How these arguments differ from the nearest earlier ones."""
        changes = [
            [
                f"{name} is {_shown(new)}, and was {_shown(old)}"
                for name, new, old in zip(names, kinds, own)
                if new != old
            ]
            for other, own in self._known
            if other == tree
        ]
        if changes:
            return min(map("; ".join, changes), key=len)
        return (
            "the arguments have another structure, or a module other settings"
            if self._known
            else "the first call"
        )


def jit(
    f: Callable[..., Any] | None = None,
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    device: str | None = None,
    threads: int | None = None,
    math: str = "default",
) -> Any:
    """Compile a function of arrays, once for every size. It gives arrays; of tensors, it is `f` itself.

    It is traced again for a new rank or dtype, a new static argument, or a size that it needs fixed, as in
    `range(len(x))`, or broadcast. What is no array or number is always static. The list `traces` says why.
    """
    if f is None:
        return partial(
            jit,
            static_argnums=static_argnums,
            static_argnames=static_argnames,
            device=device,
            threads=threads,
            math=math,
        )
    check_functions("jit", f=f)
    numbers = [static_argnums] if isinstance(static_argnums, int) else static_argnums
    names = [static_argnames] if isinstance(static_argnames, str) else static_argnames
    return Jitted(f, numbers, names, device=device, threads=threads, math=math)
