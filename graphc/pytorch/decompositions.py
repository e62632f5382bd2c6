"""Which ops PyTorch writes in terms of others before graphc sees them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.utils._pytree import tree_leaves

from graphc.importing.refusals import UnsupportedError
from graphc.pytorch.examples import dtype_of
from graphc.pytorch.ops import attention_dropout
from graphc.pytorch.registry import lowering_of

_MAKE_COMPLEX = (torch.ops.aten.complex, torch.ops.aten.polar)
_HAVE_KERNELS_TOO = (
    torch.ops.aten.silu_backward,
    torch.ops.aten.mish_backward,
    torch.ops.aten.native_channel_shuffle,
)


def _where_it_helps(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """An op on tensors that graphc lacks runs in PyTorch anyway, where it is faster whole."""

    @wraps(decomposition)
    def decomposed(*args: Any, **kwargs: Any) -> Any:
        try:
            for value in tree_leaves((args, kwargs)):
                if isinstance(value, torch.Tensor):
                    dtype_of(value)
        except UnsupportedError:
            return NotImplemented
        return decomposition(*args, **kwargs)

    return decomposed


def _is_composite(op: Any) -> bool:
    """Tracing always writes these out."""
    has_formula = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return has_formula and op.overloadpacket not in _HAVE_KERNELS_TOO


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    core = core_aten_decompositions()
    return attention_dropout.DECOMPOSITIONS | {
        op: _where_it_helps(decomposition)
        for op, decomposition in {**decomposition_table, **core}.items()
        if isinstance(op, torch._ops.OpOverload)
        and op.namespace == "aten"
        and op.overloadpacket not in _MAKE_COMPLEX
        and not (lowering_of(op) or op._schema.is_mutable or _is_composite(op))
    }
