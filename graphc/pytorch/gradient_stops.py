"""Exporting forgets where gradients stop, but for `detach`. So each other way is traced as a `detach`."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from graphc.importing.refusals import UnsupportedError

_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


def _is_unrecorded(function: Any, args: Any) -> bool:
    if function is torch.ops.higher_order.wrap_with_set_grad_enabled:  # in an exported program
        return not args[0]
    # The forward of an autograd.Function turns both modes off, and its ops stand in for its backward.
    is_custom = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return not torch.is_grad_enabled() and not is_custom


def _written_by(function: Any, args: Any) -> Any:
    """The tensor that an op writes in place, if it needs a gradient."""
    name = getattr(function, "__name__", "")
    writes = name in _WRITES or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
    return args[0] if writes and args and getattr(args[0], "requires_grad", False) else None


class GradientStops(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A result of `no_grad` is detached only as it leaves the block, so that the block's ops still fuse."""

    def __init__(self) -> None:
        super().__init__()
        self._stopped: dict[int, Any] = {}  # by id, which holding the tensor keeps from reuse

    def outside(self, x: Any) -> Any:
        return x.detach() if id(x) in self._stopped else x

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # a loop's or a branch's body
            return function(*args, **kwargs)
        if function == torch.Tensor.data.__set__:
            raise UnsupportedError("it assigns to a tensor's .data; use copy_")
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        if function is torch.Tensor.detach_:
            self._stopped[id(args[0])] = args[0]
            return args[0]
        if _is_unrecorded(function, args):
            return self._unrecorded(function, args, kwargs)
        if self._stopped:
            args, kwargs = tree_map_only(torch.Tensor, self.outside, (args, kwargs))
        return function(*args, **kwargs)

    def _unrecorded(self, function: Any, args: Any, kwargs: Any) -> Any:
        written = _written_by(function, args)
        before = None if written is None else written.clone()
        result = function(*args, **kwargs)
        if before is not None:  # its gradient passes the write by
            written.copy_(written.detach() + torch.where(before.isfinite(), before - before.detach(), 0))
        given = set(map(id, tree_leaves((args, kwargs))))
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.is_floating_point() and id(x) not in given:
                self._stopped[id(x)] = x
        return result
