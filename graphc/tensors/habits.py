"""What people type from PyTorch, and graphc's way to do it. A habit is refused with that advice."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Container, Mapping
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

from graphc.errors import UsageError

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)

_STEP = "step = gc.compile(loss, updates=optimizer.updates(loss)), then call step(...) for each batch"
_DEVICE = "a program has the device: gc.compile(y, device=...) or y.numpy(device=...)"
_FLOAT_CASTS = {"half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64"}
_CASTS = {"bool": "bool", "int": "int32", "long": "int64", **_FLOAT_CASTS}

# For each owner: names, with a space between them, and the advice for those.
_ADVICE = {
    "keyword": {
        "dim dims": "use axis=",
        "keepdim": "use keepdims=",
        "unbiased ddof": "use correction=, which is 0 by default",
        "attn_mask": "use mask=",
        "is_causal": "use causal=",
        "requires_grad": "use gc.Parameter(data)",
        "device": _DEVICE,
    },
    "Tensor": {
        **{name: f'use x.astype("{dtype}")' for name, dtype in _CASTS.items()},
        "to type type_as": f"use x.astype(dtype); {_DEVICE}",
        "cpu cuda": _DEVICE,
        "view view_as reshape_as": "use x.reshape(shape)",
        "expand expand_as": "use x.broadcast_to(shape)",
        "repeat repeat_interleave": "x.tile(reps) repeats the whole, and gc.repeat(x, n, axis) each element",
        "gather": "use x.take_along_axis(indices, axis)",
        "dim": "use x.ndim",
        "numel": "use x.size",
        "t": "use x.T",
        "clone contiguous": "leave it out, since a tensor never changes in place; x.realize() is a snapshot",
        "values indices": "max, min and sort give values alone; argmax, argmin and argsort give the indices",
        "backward grad": f"use gc.grad(loss, tensors); to train, {_STEP}",
        "requires_grad_": "use gc.Parameter(data), or set p.requires_grad",
        "data copy_ fill_ zero_": "write a leaf with x.set(values), and read it with x.numpy()",
        "add_ sub_ mul_ div_ masked_fill_": "a tensor never changes in place; assign the result: x = x + y",
    },
    "Module": {
        **{name: f'use model.astype("{dtype}")' for name, dtype in _FLOAT_CASTS.items()},
        "to": f"use model.astype(dtype); {_DEVICE}",
        "cpu cuda": _DEVICE,
        "zero_grad": "leave it out, since no gradient is kept between steps",
    },
    "Optimizer": {
        "step": f"use {_STEP}",
        "zero_grad": "leave it out, since no gradient is kept between steps",
    },
    "graphc": {
        "cat": "use gc.concat",
        "clamp": "use gc.clip",
        "randn rand": "use gc.random.normal(shape) or gc.random.uniform(shape)",
        "randint randperm": "use gc.random.randint(low, high, size) or gc.random.permutation(n)",
        "from_numpy as_tensor": "use gc.tensor(data)",
        "no_grad inference_mode": "leave it out, since only gc.grad makes gradients; x.detach() stops one",
        "long": "use gc.int64",
    },
    "graphc.nn": {
        "CrossEntropyLoss": "use gc.nn.cross_entropy(input, target)",
        "MSELoss": "use gc.nn.mse_loss(input, target)",
        "BCELoss": "use gc.nn.binary_cross_entropy(input, target)",
        "BCEWithLogitsLoss": "use gc.nn.binary_cross_entropy_with_logits(input, target)",
    },
}
ADVICE: Mapping[str, Mapping[str, str]] = {
    owner: {name: advice for names, advice in rows.items() for name in names.split()}
    for owner, rows in _ADVICE.items()
}


class _MissingAttribute(UsageError, AttributeError):
    """An `AttributeError`, so that `hasattr` stays false."""


def refuse_attribute(owner: str, name: str, described: str) -> NoReturn:
    """Raise for an attribute that the object so `described` lacks."""
    complaint = f"{described} has no attribute {name!r}"
    if name in ADVICE[owner]:
        raise _MissingAttribute(f"{complaint}: {ADVICE[owner][name]}")
    raise AttributeError(complaint)


def module_getattr(module: str, lazy: Container[str] = ()) -> Callable[[str], Any]:
    """The `lazy` submodules are imported when they are first named."""

    def missing(name: str) -> Any:
        if name in lazy:
            return importlib.import_module(f"{module}.{name}")
        return refuse_attribute(module, name, f"module {module!r}")

    return missing


class _Refusal:
    """It stands in a class under a habit's name. A `__getattr__` would slow down every other attribute."""

    def __init__(self, owner: str, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: object, kind: type) -> NoReturn:
        refuse_attribute(self._owner, self._name, f"{kind.__name__!r} object")


def advises_on_attributes(kind: Class) -> Class:
    for name in ADVICE[kind.__name__]:
        setattr(kind, name, _Refusal(kind.__name__, name))
    return kind


def advises_on_keywords(function: Function) -> Function:
    @wraps(function)
    def advising(*arguments: object, **options: object) -> object:
        try:
            return function(*arguments, **options)
        except TypeError:
            for name in options:
                if name in ADVICE["keyword"] and name not in inspect.signature(function).parameters:
                    advice = ADVICE["keyword"][name]
                    raise UsageError(f"{function.__name__}: it has no argument {name!r}; {advice}") from None
            raise

    return cast(Function, advising)


def refuse_size_call(size: object, *arguments: object, **options: object) -> NoReturn:
    raise UsageError("x.size is the number of elements, as in NumPy; use x.shape[axis] or x.shape")


class ElementCount(int):
    """A tensor's fixed `size`: an int that answers PyTorch's `x.size(0)`."""

    __slots__ = ()
    __call__ = refuse_size_call

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)
