"""Asynchronous copies. One poisons its shared target at once, and lands only when it is waited for."""

from functools import partial

import numpy as np

from ..memory import POISON, Fault
from ..threads import RANK_SHIFT
from . import tensor_maps
from .accesses import ATOMICS
from .operands import Slot
from .synchronization import mbarriers
from .table import ORDERINGS, PRED, S32, SHARED, U16, U32, opcode


@opcode("cp.async", r"ca cg shared shared::cta global L2::\w+")
def copy(step):
    warp, nbytes = step.warp, step.uniform(2)
    if nbytes not in ((16,) if "cg" in step.modifiers else (4, 8, 16)):
        raise Fault(f"it cannot copy {nbytes} bytes")
    counts = np.full(warp.width, nbytes)
    if len(step.operands) > 3 + ("L2::cache_hint" in step.modifiers):
        is_predicate = isinstance(step.operands[3], Slot) and step.operands[3].raw(step).dtype == PRED
        counts = (~step.read(3, PRED) * nbytes if is_predicate else step.read(3, U32).astype(int))[0]
    if (counts[step.mask] > nbytes).any():
        raise Fault(f"the source has {counts[step.mask].max()} bytes")
    span, targets, sources = np.arange(nbytes), np.zeros(warp.width, int), np.zeros(warp.width, int)
    reading = step.mask & (counts > 0)
    targets[step.mask] = warp.shared.offsets(step.address(0)[step.mask], nbytes, nbytes)
    sources[reading] = warp.memory.offsets(step.address(1)[reading], counts[reading], nbytes)
    warp.shared.data[targets[step.mask, None] + span] = POISON

    def land(due):
        found = warp.memory.data[sources[due, None] + span]
        warp.shared.data[targets[due, None] + span] = found * (span < counts[due, None])

    warp.copies.start(land, step.mask)


@opcode("cp.async.commit_group")
def commit(step):
    step.warp.copies.commit(step.mask)


@opcode("cp.async.wait_group cp.async.wait_all")
def wait(step):
    if not step.operands:
        commit(step)
    step.warp.copies.wait(step.mask, step.uniform(0) if step.operands else 0)


@opcode("cp.async.mbarrier.arrive", "noinc shared shared::cta")
def arrive_when_copied(step):
    step.warp.copies.forget_landed()
    earlier, arriving = list(step.warp.copies.copies), {}
    for thread, barrier in mbarriers(step, 0):
        arriving.setdefault(barrier, np.zeros_like(step.mask))[thread] = True

    def land(barrier, threads):
        for each in earlier:
            each.land(threads)
        barrier.update(arrivals=int(threads.sum()))

    for barrier, threads in arriving.items():
        if "noinc" not in step.modifiers:
            barrier.pending += int(threads.sum())
        barrier.in_flight.append(step.later(partial(land, barrier, threads)))
    step.warp.launch.events += 1


def _start_load(step, thread, at, offsets_in, fetch):
    """Operand `at` is the mbarrier. `offsets_in` gives the target bytes, from a work-group and an address."""
    group, address, barrier_address = step.warp.group, *(int(step.address(n)[thread]) for n in (0, at))
    if address >> RANK_SHIFT != barrier_address >> RANK_SHIFT:
        raise Fault("the target and the mbarrier are in different work-groups")
    ranks = [address >> RANK_SHIFT]
    if "multicast::cluster" in step.modifiers:
        ranks = [rank for rank in range(16) if step.read(at + 1, U16)[0, thread] >> rank & 1]

    def land(peer, offsets, barrier):
        peer.shared.data[offsets], peer.unfenced[offsets >> 4] = fetch(), False
        peer.bulk_loads -= 1
        barrier.update(tx=-offsets.size)

    for peer in map(group.peer, ranks):
        target, own = (peer.shared.base + place % (1 << RANK_SHIFT) for place in (address, barrier_address))
        offsets, barrier = offsets_in(peer, target), peer.mbarrier(own)
        peer.shared.data[offsets] = POISON
        peer.bulk_loads += 1
        barrier.in_flight.append(step.later(partial(land, peer, offsets, barrier)))
    step.warp.launch.events += 1


def _start_store(step, thread, offsets, targets, element):
    """Byte by byte, from shared `offsets` to global `targets`. It reads and writes as late as it may."""
    warp, read = step.warp, []
    warp.group.read_asynchronously(offsets)
    reductions = [ATOMICS[word] for word in step.modifiers if word in ATOMICS]

    def write(_):
        (data,) = read
        for reduction in reductions:
            data = reduction(warp.memory.data[targets].view(element), data.view(element)).view(np.uint8)
        warp.memory.data[targets] = data
        warp.launch.events += 1

    warp.bulk_reads.start(lambda _: read.append(warp.shared.data[offsets]), warp.lane == thread)
    warp.bulk_writes.start(write, warp.lane == thread)


def _span(space, address, nbytes):
    if not nbytes or nbytes % 16:
        raise Fault(f"its size of {nbytes} is no multiple of 16 bytes")
    return space.offsets(np.array([address]), nbytes, 16) + np.arange(nbytes)


_BULK = " ".join(
    [
        f"global {SHARED} mbarrier::complete_tx::bytes multicast::cluster bulk_group L2::cache_hint noftz",
        *ATOMICS,
    ]
)


@opcode("cp.async.bulk cp.reduce.async.bulk", _BULK)
def copy_bulk(step):
    warp = step.warp
    for thread in step.threads():
        target, source = (int(step.address(at)[thread]) for at in (0, 1))
        nbytes = int(step.read(2, U32)[0, thread])
        space = (
            warp.memory if "global" in step.modifiers and "bulk_group" not in step.modifiers else warp.shared
        )
        sources = _span(space, source, nbytes)
        if "bulk_group" in step.modifiers:
            _start_store(step, thread, sources, _span(warp.memory, target, nbytes), step.types and step.dtype)
        elif step.name != "cp.async.bulk":
            raise NotImplementedError("the emulator lacks reductions into shared memory")
        else:
            offsets_in = lambda peer, address, nbytes=nbytes: _span(peer.shared, address, nbytes)  # noqa: E731
            _start_load(step, thread, 3, offsets_in, partial(space.data.take, sources))


@opcode("cp.async.bulk.tensor cp.reduce.async.bulk.tensor", f"{_BULK} [1-5]d tile")
def copy_tensor(step):
    warp, is_store = step.warp, "bulk_group" in step.modifiers
    at = 0 if is_store else 1
    coordinates = step.operands[at].coordinates.read(step, S32)
    if f"{len(coordinates)}d" not in step.modifiers:
        raise Fault(f"it is given {len(coordinates)} coordinates")
    for thread in step.threads():
        corner = coordinates[:, thread].tolist()
        box = tensor_maps.Box(warp.memory, int(step.address(at)[thread]), corner)
        if not is_store:
            _start_load(step, thread, 2, box.shared_offsets, box.fetch)
        elif min(corner) < 0:
            raise Fault(f"a store cannot start at {corner}")
        else:
            offsets = box.shared_offsets(warp.group, int(step.address(1)[thread]))
            _start_store(step, thread, offsets[box.inside], box.offsets[box.inside], box.element)


@opcode("cp.async.bulk.commit_group")
def commit_bulk(step):
    step.warp.bulk_reads.commit(step.mask)
    step.warp.bulk_writes.commit(step.mask)


@opcode("cp.async.bulk.wait_group", "read")
def wait_bulk(step):
    step.warp.bulk_reads.wait(step.mask, step.uniform(0))
    if "read" not in step.modifiers:
        step.warp.bulk_writes.wait(step.mask, step.uniform(0))


@opcode("tensormap.replace", " ".join(["tile global shared::cta b1024", *tensor_maps.LAYOUT.names]))
def replace_field(step):
    (field,) = set(step.modifiers) & set(tensor_maps.LAYOUT.names)
    space = step.warp.memory if "global" in step.modifiers else step.warp.shared
    for thread in step.threads():
        fields = tensor_maps.at(space, int(step.address(0)[thread]))
        axis = step.uniform(1) if len(step.operands) > 2 else ...
        fields[field][0, axis] = step.read(-1)[0, thread]


@opcode("tensormap.cp_fenceproxy", f"global shared::cta tensormap::generic sync aligned {ORDERINGS}")
def publish_map(step):
    step.require_whole_warp()
    target, source = (int(step.address(at)[0]) for at in (0, 1))
    tensor_maps.at(step.warp.memory, target)[:] = tensor_maps.at(step.warp.shared, source)
