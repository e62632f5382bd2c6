"""Products that sum over more than one axis."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_letters
from typing import Any

from graphc.pytorch.ops.products import add_product
from graphc.pytorch.registry import Call, lowers
from graphc.tensors import Tensor, products


@lowers("addbmm")
def add_summed_products(bias: Tensor, x: Tensor, y: Tensor, *, beta: Any, alpha: Any, call: Call) -> Tensor:
    return add_product(bias, x.swapaxes(0, 1).flatten(1), y.flatten(0, 1), beta=beta, alpha=alpha, call=call)


@lowers("_trilinear")
def trilinear(*arguments: Any, call: Call) -> Tensor:
    """A bilinear layer or its gradient: three tensors, the axes that each lacks, and those to sum."""
    tensors, missing, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = tensors[0].ndim + len(missing[0])

    def without(axes: Sequence[int]) -> str:
        return "".join(ascii_letters[at] for at in range(rank) if at not in axes and at - rank not in axes)

    terms = ",".join(map(without, missing))
    kept = "".join(label for label in without(summed) if label in terms)
    return products.einsum(f"{terms}->{kept}", *tensors).reshape(call.shape)
