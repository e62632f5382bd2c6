"""Barriers, mbarriers, fences, and the exchanges within a warp."""

import numpy as np

from ..memory import Fault
from ..threads import RANK_SHIFT, SHARED_WINDOW, WARP
from .operands import Pair, Sink
from .table import ORDERINGS, PRED, S32, SHARED, U32, U64, opcode

_PATIENCE = 20  # turns that a test of an mbarrier waits before it fails


@opcode(
    "fence membar prefetch prefetchu nanosleep wgmma.fence cp.async.bulk.prefetch discard",
    ".*",
    threadwise=True,
)
def nothing(step):
    """Memory is sequentially consistent here, and has no caches."""


@opcode("griddepcontrol", "wait launch_dependents", threadwise=True)
def await_last_launch(step):
    while "wait" in step.modifiers and step.warp.launch.is_early:
        yield "the launch before this one"


@opcode("fence.proxy.async", f"global {SHARED}")
def fence_async_proxy(step):
    if "global" not in step.modifiers:
        step.warp.group.unfenced[:] = False


@opcode("setmaxnreg", "inc dec sync aligned")
def set_registers(step):
    step.require_whole_warp()
    if step.uniform(0) not in range(24, 257, 8):
        raise Fault("the count is a multiple of 8, from 24 to 256")


@opcode("trap", threadwise=True)
def trap(step):
    raise Fault("the kernel traps")


def _require_members(step, at):
    """Threads that have parted never meet again before their block ends, so all members must be here."""
    members = (step.read(at, U32)[0][step.mask, None] >> np.arange(WARP, dtype=U32) & 1).astype(bool)
    if np.count_nonzero(members & step.warp.alive & ~step.mask) or not members[:, step.mask].diagonal().all():
        raise Fault(f"the member mask does not match the active threads {step.threads()}")
    return members & step.mask


@opcode("bar.warp.sync")
def synchronize_warp(step):
    _require_members(step, 0)


@opcode("bar barrier", "cta sync arrive aligned")
def named_barrier(step):
    if (step.warp.alive & ~step.mask).any():
        raise Fault(f"only threads {step.threads()} of the warp reach it")
    numbers = [step.uniform(at) for at in range(len(step.operands))]
    if "arrive" in step.modifiers:
        step.warp.arrive(*numbers)
    else:
        yield from step.warp.synchronize(*numbers)


@opcode("barrier.cluster", f"arrive wait aligned {ORDERINGS}")
def cluster_barrier(step):
    warp, cluster = step.warp, step.warp.group.cluster
    if (warp.alive & ~step.mask).any():
        raise Fault(f"only threads {step.threads()} of the warp reach it")
    if ("arrive" in step.modifiers) != (warp.cluster_phase is None):
        raise Fault("arrivals and waits must alternate")
    if "arrive" in step.modifiers:
        warp.cluster_phase = cluster.barrier.phase
        cluster.barrier.arrived.add(warp)
        cluster.barrier.settle(cluster.warps)
        warp.launch.events += 1
        return
    while cluster.barrier.phase == warp.cluster_phase:
        yield f"{len(cluster.barrier.arrived)} warps have arrived"
    warp.cluster_phase = None


def mbarriers(step, at):
    """Each active thread, with the mbarrier that it names."""
    group, addresses = step.warp.group, step.address(at).tolist()
    for thread in step.threads():
        address = addresses[thread] % SHARED_WINDOW
        owner = group.peer(address >> RANK_SHIFT) if "shared::cluster" in step.modifiers else group
        yield thread, owner.mbarrier(address)


@opcode("mbarrier.init", "shared shared::cta")
def initialize(step):
    addresses, counts = step.address(0), step.read(1, U32)[0]
    for thread in step.threads():
        step.warp.group.new_mbarrier(int(addresses[thread]) % SHARED_WINDOW, int(counts[thread]))


@opcode("mbarrier.inval", "shared shared::cta")
def invalidate(step):
    for _, barrier in mbarriers(step, 0):
        barrier.pending = -1


@opcode("mbarrier.arrive", f"expect_tx noComplete {SHARED} {ORDERINGS}")
def arrive(step):
    if "shared::cluster" in step.modifiers and not isinstance(step.operands[0], Sink):
        raise Fault("an arrival in the cluster's window gives no state")
    numbers = step.read(2, U32)[0].tolist() if len(step.operands) > 2 else [1] * WARP
    states = np.zeros((1, WARP), U64)
    for thread, barrier in mbarriers(step, 1):
        states[0, thread] = barrier.phase
        barrier.update(*((1, numbers[thread]) if "expect_tx" in step.modifiers else (numbers[thread], 0)))
    step.write(0, states)
    step.warp.launch.events += 1


@opcode("mbarrier.expect_tx mbarrier.complete_tx", f"{SHARED} {ORDERINGS}")
def count_bytes(step):
    counts = step.read(1, U32)[0].tolist()
    for thread, barrier in mbarriers(step, 0):
        barrier.update(tx=counts[thread] if step.name.endswith("expect_tx") else -counts[thread])
    step.warp.launch.events += 1


@opcode("mbarrier.try_wait mbarrier.test_wait", f"parity shared shared::cta {ORDERINGS}")
def test(step):
    addresses = step.address(1) % SHARED_WINDOW
    parities = step.read(2, U32)[0] if "parity" in step.modifiers else step.read(2, U64)[0] & 1
    asked = set(zip(addresses[step.mask].tolist(), parities[step.mask].tolist()))
    passed = np.ones((1, WARP), PRED)
    for address, parity in asked:
        if parity > 1:
            raise Fault(f"the parity is {parity}")
        barrier = step.warp.group.mbarrier(address)
        for _ in range(_PATIENCE):
            if barrier.has_passed(parity):
                step.warp.launch.events += 1
                break
            yield f"parity {parity} of the mbarrier at {address:#x}, which is {barrier}"
        else:
            passed &= (addresses != address) | (parities != parity)
    step.write(0, passed)


@opcode("shfl.sync", "idx bfly up down")
def shuffle(step):
    _require_members(step, 4)
    (mode,), lane = step.modifiers, step.warp.lane
    distance, packed = step.read(2, S32)[0] & 31, step.read(3, S32)[0]
    segment = packed >> 8 & 31
    bound = lane & segment | packed & 31 & ~segment
    source = {
        "idx": lane & segment | distance & ~segment,
        "bfly": lane ^ distance,
        "up": lane - distance,
        "down": lane + distance,
    }[mode]
    is_inside = source >= bound if mode == "up" else source <= bound
    source = np.where(is_inside, source, lane)
    step.write(0, np.where(step.mask[source], step.read(1)[:, source], 0xFFFFFFFF))
    if isinstance(step.operands[0], Pair):
        step.operands[0].predicate.write(step, is_inside[None])


def _to_active(step, values):
    result = np.zeros((1, WARP), values.dtype)
    result[0, step.mask] = values
    step.write(0, result)


@opcode("vote.sync", "any all uni ballot")
def vote(step):
    members = _require_members(step, 2)
    ayes = members & step.read(1, PRED)
    some, every = ayes.any(1), (ayes == members).all(1)
    ballot = (ayes << np.arange(WARP)).sum(1).astype(U32)
    _to_active(step, {"any": some, "all": every, "uni": every | ~some, "ballot": ballot}[step.modifiers[0]])


@opcode("redux.sync", "add min max and or xor")
def reduce(step):
    (name,), values = step.modifiers, step.read(1)[0]
    fold = getattr(np, {"add": "add", "min": "minimum", "max": "maximum"}.get(name, f"bitwise_{name}"))
    _to_active(
        step, np.array([fold.reduce(values[own]) for own in _require_members(step, 2)]).astype(step.dtype)
    )


@opcode("elect.sync")
def elect(step):
    _require_members(step, 1)
    leader = step.threads()[0]
    step.write(0, np.full((1, WARP), leader, U32))
    step.operands[0].predicate.write(step, step.warp.lane[None] == leader)


@opcode("activemask")
def active_mask(step):
    step.write(0, np.full((1, WARP), sum(1 << thread for thread in step.threads()), U32))
