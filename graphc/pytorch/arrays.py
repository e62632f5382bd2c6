"""PyTorch's tensors as graphc's buffers and back, without copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from graphc.ir import dtypes
from graphc.ir.dtypes import Array
from graphc.pytorch.examples import dtype_of
from graphc.tensors import Tensor
from graphc.tensors.dlpack import CUDA, HOST
from graphc.tensors.operands import leaf_of
from graphc.tensors.storage import Contents, Memory


class _Lent:
    """Not `tensor.numpy()`, which would forbid resizing the tensor ever after."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        return torch.utils.dlpack.to_dlpack(self.tensor)

    def __dlpack_device__(self) -> tuple[int, int]:
        return HOST


def as_array(tensor: Any) -> Array:
    """The memory of a tensor on the CPU."""
    if tensor.dtype is torch.bfloat16:
        return np.from_dlpack(_Lent(tensor.view(torch.int16))).view(dtypes.bfloat16)
    return np.from_dlpack(_Lent(tensor))


def as_torch(array: Array) -> Any:
    if array.dtype == dtypes.bfloat16:
        return torch.from_numpy(array.view(dtypes.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def shares_memory(memory: Memory, device: Any) -> bool:
    """Whether PyTorch's GPU `device` can use its buffers as they are."""
    return device.type == "cuda" and memory.dlpack_device(None, (CUDA, device.index)) is not None


def on_device(buffer: Any, memory: Memory, device: Any) -> Any:
    if shares_memory(memory, device):
        return torch.from_dlpack(memory.export(buffer))
    return as_torch(memory.download(buffer)).to(device)


def copied(tensor: Any) -> Array:
    """Of a tensor on any device."""
    tensor = tensor.detach().cpu().resolve_neg()
    dtype_of(tensor)
    return np.array(as_array(tensor), order="C")


def copied_leaf(tensor: Any) -> Tensor:
    return leaf_of(Contents(copied(tensor)))


def row_major(tensor: Any, order: Sequence[int] | None) -> Any:
    """With its axes in `order`. It is copied only if it does not lie so in memory."""
    return (tensor if order is None else tensor.permute(order)).contiguous()
