"""Loads, stores and atomics."""

import numpy as np

from ..memory import Fault
from ..threads import RANK_SHIFT, SHARED_WINDOW, WARP
from .table import ORDERINGS, SHARED, TYPES, U16, U32, U64, opcode

_HINTS = r"nc ca cg cs lu cv wb wt L1::\w+ L2::\w+"
_PLACES = f"global {SHARED} {ORDERINGS} {_HINTS} v2 v4 v8"


def _places(step, at):
    """Each space that is reached, with its work-group if it is shared, its threads and their addresses."""
    warp, mask, addresses = step.warp, step.mask, step.address(at)
    if "shared" in step.modifiers or "shared::cta" in step.modifiers:
        return [(warp.shared, warp.group, mask, addresses[mask])]
    if "shared::cluster" not in step.modifiers:
        if "global" in step.modifiers or (addresses[mask] >> 32 != SHARED_WINDOW >> 32).all():
            return [(warp.memory, None, mask, addresses[mask])]
        addresses = addresses - SHARED_WINDOW
    ranks = addresses >> RANK_SHIFT
    peers = [(warp.group.peer(rank), mask & (ranks == rank)) for rank in np.unique(ranks[mask])]
    return [(peer.shared, peer, threads, addresses[threads]) for peer, threads in peers]


def _vector_length(step):
    return next((int(word[1]) for word in step.modifiers if word in ("v2", "v4", "v8")), 1)


@opcode("ld ldu", _PLACES, threadwise=True)
def load(step):
    value = np.zeros((_vector_length(step), step.warp.width), step.dtype)
    for space, _, threads, addresses in _places(step, 1):
        value[:, threads] = space.load(addresses, step.dtype, len(value))
    step.write(0, value)


@opcode("ld.acquire ld.relaxed ld.volatile ld.global.acquire ld.global.relaxed", _PLACES)
def poll(step):
    """Other warps get a turn first, since this may be how a loop waits for one of them."""
    yield "memory to change"
    step.modifiers = [*step.name.split("."), *step.modifiers]
    load(step)


@opcode("st", _PLACES, threadwise=True)
def store(step):
    value = step.read(1)
    if len(value) != _vector_length(step):
        raise Fault(f"it is given {len(value)} registers")
    for space, group, threads, addresses in _places(step, 0):
        space.store(addresses, value[:, threads])
        if group:
            group.unfenced[addresses - space.base >> 4] = True
    step.warp.launch.events += 1


ATOMICS = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


@opcode("atom red", " ".join([_PLACES, *ATOMICS, "noftz"]))
def atomic(step):
    yield "memory to change"
    (name,), place = set(step.modifiers) & set(ATOMICS), int(step.name == "atom")
    element = TYPES[step.types[-1].removesuffix("x2")]
    given = [step.read(place + at).T.copy().view(element) for at in ((1, 2) if name == "cas" else (1,))]
    olds = np.zeros_like(given[0])
    for space, _, threads, addresses in _places(step, place):
        for thread, address in zip(np.flatnonzero(threads), addresses):
            cell = space.view(address, olds[thread].nbytes, olds[thread].nbytes).view(element)
            olds[thread] = cell
            cell[:] = ATOMICS[name](cell, *(operand[thread] for operand in given))
            step.warp.launch.events += cell.tobytes() != olds[thread].tobytes()
    if place:
        step.write(0, np.ascontiguousarray(olds.view(step.dtype).T))


@opcode("cvta", f"to global {SHARED}", threadwise=True)
def convert_address(step):
    window, address = 0 if "global" in step.modifiers else SHARED_WINDOW, step.read(1, U64)
    step.write(0, address - window if "to" in step.modifiers else address + window)


@opcode("mapa", "shared::cluster")
def map_address(step):
    ranks = step.read(2, U32).astype(step.dtype)
    if (ranks[0][step.mask] >= step.warp.launch.cluster_size).any():
        raise Fault(f"a cluster of {step.warp.launch.cluster_size} has no rank {ranks[0][step.mask].max()}")
    step.write(0, step.read(1) & ~step.dtype.type(0xFF << RANK_SHIFT) | ranks << RANK_SHIFT)


def _matrix_rows(step, at):
    """Where each 8 x 8 matrix's elements are, as (matrix, thread, 2). Each 8 threads give one's rows."""
    step.require_whole_warp()
    count = next(int(word[1]) for word in step.modifiers if word[0] == "x")
    addresses = step.address(at)[: 8 * count]
    if not {"shared", "shared::cta"} & set(step.modifiers):
        addresses = addresses - SHARED_WINDOW
    indices = step.warp.shared.indices(addresses, U16, 8).T.reshape(count, 8, 8)
    return (indices.swapaxes(1, 2) if "trans" in step.modifiers else indices).reshape(count, WARP, 2)


_MATRIX = "sync aligned m8n8 x1 x2 x4 trans shared shared::cta"


@opcode("ldmatrix", _MATRIX)
def load_matrices(step):
    step.write(0, step.warp.shared.data.view(U16).take(_matrix_rows(step, 1)).view(U32)[..., 0])


@opcode("stmatrix", _MATRIX)
def store_matrices(step):
    indices = _matrix_rows(step, 0)
    step.warp.shared.data.view(U16)[indices] = np.ascontiguousarray(step.read(1, U32))[..., None].view(U16)
    step.warp.group.unfenced[indices >> 3] = True


@opcode("movmatrix", _MATRIX)
def transpose_matrix(step):
    step.require_whole_warp()
    step.write(0, step.read(1, U32).copy().view(U16).reshape(8, 8).T.reshape(1, -1).view(U32))


@opcode("createpolicy", r"fractional L2::\w+", threadwise=True)
def create_policy(step):
    step.write(0, np.zeros((1, step.warp.width), U64))
