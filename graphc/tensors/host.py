"""Calling a function on the host, in the course of a run."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import TYPE_CHECKING

from graphc.ir.control import HOST_CALL, result_of, types_given
from graphc.ir.host import HostFunction
from graphc.ir.node import Origin
from graphc.ir.origins import history_of
from graphc.tensors.operands import apply, wrap

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

_serials = count(1)


def host_call(
    function: HostFunction,
    *inputs: Tensor,
    texts: Sequence[str] = (),
    places: Sequence[Origin] = (),
    has_effect: bool = False,
) -> list[Tensor]:
    """Its results. The caller has checked the inputs. Two equal calls are one, unless they have an effect."""
    token = apply(
        HOST_CALL,
        *inputs,
        function=function.name,
        regions=(),
        serial=next(_serials) if has_effect else 0,
        texts=tuple(texts),
        places=tuple(places),
    )
    results = (result_of(token.node, "final", at) for at in range(len(types_given(token.node))))
    return [wrap(node, history_of(node, [token.history])) for node in results]
