"""Tensor cores. One instruction's sum is worked out exactly, and then truncated, much as they do."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..memory import Fault
from ..threads import WARP
from .operands import Vector, as_type
from .table import F32, PRED, S32, TYPES, U32, U64, Step, opcode
from .tensor_maps import swizzled

_SHAPE = r"m(\d+)n(\d+)k(\d+)"


def _shape(step):
    return next(
        tuple(map(int, found.groups())) for word in step.modifiers if (found := re.match(_SHAPE, word))
    )


def _widened(bits, name):
    if name == "tf32":
        bits = bits.view(U32) & 0xFFFFE000
    return bits.view(TYPES[name]).astype(F32).astype(np.float64)


def _fragment(registers, name, halves):
    """As (rows, k). A register has 16 bytes of k for 8 rows, over each four threads."""
    values = _widened(np.ascontiguousarray(registers), name).reshape(
        -1, halves, 8, 16 // TYPES[name].itemsize
    )
    return values.transpose(1, 2, 0, 3).reshape(8 * halves, -1)


def _accumulated(registers, product):
    """Of each 8 columns of 16 rows, a thread has two neighbours in one row, and then in the row 8 below."""
    total = registers + product.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, WARP)
    if registers.dtype == F32:
        total = (total.view(U64) >> 29 << 29).view(np.float64)
    return total.astype(registers.dtype)


def _accumulator_type(step):
    if step.types[0] not in ("f32", "s32"):
        raise NotImplementedError(f"the emulator lacks the accumulators of `{step.instruction.text}`")
    return TYPES[step.types[0]]


@opcode("mma", r"sync aligned m16n8k\d+ row col")
def multiply(step):
    step.require_whole_warp()
    a, b = _fragment(step.read(1, U32), step.types[1], 2), _fragment(step.read(2, U32), step.types[2], 1)
    if not a.shape[1] == b.shape[1] == _shape(step)[2]:
        raise Fault("it is given the wrong number of registers")
    step.write(0, _accumulated(step.read(3, _accumulator_type(step)), a @ b.T))


@lru_cache(maxsize=4096)
def _tile_offsets(descriptor, rows, itemsize, is_transposed):
    """Of the elements of a matrix in shared memory, as (rows, k). Transposed is M- or N-major."""
    start, leading, stride = ((descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
    if descriptor >> 49 & 7:
        raise NotImplementedError("the emulator lacks descriptors with a base offset")
    span = (16, 128, 64, 32)[descriptor >> 62]
    row, k = np.ogrid[:rows, : 32 // itemsize]
    if is_transposed:
        across, down = (stride, leading) if span == 16 else (leading, stride)
        offsets = row * itemsize // span * across + row * itemsize % span + k // 8 * down + k % 8 * span
    else:
        offsets = row // 8 * stride + row % 8 * span + k * itemsize // span * leading + k * itemsize % span
    return swizzled(start + offsets, span)


def _tile(group, descriptor, rows, name, is_transposed):
    dtype, shared = TYPES[name], group.shared
    offsets = _tile_offsets(descriptor, rows, dtype.itemsize, is_transposed)
    shared.offsets(offsets + shared.base, dtype.itemsize, 1)
    group.read_asynchronously(offsets)
    return _widened(shared.data.view(f"u{dtype.itemsize}").take(offsets // dtype.itemsize), name)


class _Product(NamedTuple):
    """One warp's part of a wgmma that has been issued."""

    step: Step
    sums: list
    a: object  # its fragment, or the arguments of `_tile`
    b: tuple
    keeps_sums: bool
    sign: int


@opcode("wgmma.mma_async", r"sync aligned m64n\d+k\d+")
def issue(step):
    step.require_whole_warp()
    (_, columns, depth), (_, left, right) = _shape(step), step.types
    sums = [step.registers[part.index] for part in step.operands[0].parts]
    if columns not in range(8, 257, 8) or depth * TYPES[left].itemsize != 32:
        raise Fault("there is no such shape")
    if step.operands[0].count(step) != columns // 2:
        raise Fault(f"it is given {step.operands[0].count(step)} accumulators")
    in_registers = isinstance(step.operands[1], Vector)
    flags = [step.uniform(at, S32) for at in range(4, len(step.operands))]
    signs, transposes = flags[:2], flags[2:]
    if len(transposes) != (2 - in_registers if depth == 16 else 0):
        raise Fault(f"it is given {len(transposes)} flags for transposing")
    if in_registers:
        a = _fragment(step.read(1, U32), left, 2)
    else:
        a = step.uniform(1, U64), 64, left, any(transposes[:1])
    b = step.uniform(2, U64), columns, right, any(transposes[-1:])
    for register in sums:
        register.in_flight += 1
    step.warp.open_products.append(_Product(step, sums, a, b, step.uniform(3, PRED), int(np.prod(signs))))


def _complete(parts):
    first, group = parts[0], parts[0].step.warp.group
    is_shared = isinstance(first.a, tuple)
    if any(part.b != first.b or (is_shared and part.a != first.a) for part in parts):
        raise Fault("the warps of a warp group give different descriptors")
    a = _tile(group, *first.a) if is_shared else np.concatenate([part.a for part in parts])
    product, dtype = first.sign * a @ _tile(group, *first.b).T, _accumulator_type(first.step)
    for part, rows in zip(parts, product.reshape(4, 16, -1)):
        old = np.concatenate([as_type(register.value, dtype) for register in part.sums])
        new = _accumulated(old if part.keeps_sums else np.zeros_like(old), rows)
        for register in part.sums:
            count = len(register.value)
            register.value, new = as_type(new[:count], register.value.dtype), new[count:]
            register.in_flight -= 1


@opcode("wgmma.commit_group", "sync aligned")
def commit(step):
    step.require_whole_warp()
    step.warp.product_groups.append(step.warp.open_products)
    step.warp.open_products = []
    step.warp.launch.events += 1


@opcode("wgmma.wait_group", "sync aligned")
def wait(step):
    """Shared memory is read only now, for all four warps at once."""
    step.require_whole_warp()
    group, number = step.warp.group, step.warp.number // 4
    warps, due = group.warps[4 * number :][:4], len(step.warp.product_groups) - step.uniform(0)
    while len(warps) < 4 or any(len(warp.product_groups) < due for warp in warps):
        yield "the rest of its warp group to commit"
    for at in range(group.finished_products[number], due):
        if len({len(warp.product_groups[at]) for warp in warps}) > 1:
            raise Fault("the warps of a warp group have issued different products")
        for parts in zip(*(warp.product_groups[at] for warp in warps)):
            parts[0].step.later(_complete)(parts)
        for warp in warps:
            warp.product_groups[at] = None
        group.finished_products[number] = at + 1
