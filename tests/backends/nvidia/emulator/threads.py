"""The state of warps, work-groups and clusters.

A value is an array of shape (registers, threads), never changed in place. A mask has shape (threads,).
"""

from collections import defaultdict, deque

import numpy as np

from .memory import Fault, poisoned

WARP = 32
# As on Hopper, a shared address has its work-group's rank in the cluster from this bit on.
RANK_SHIFT = 24
SHARED_WINDOW = 1 << 40  # where generic addresses reach shared memory


class Register:
    """A variable of the loop IR, or an operand of inline PTX."""

    __slots__ = ("in_flight", "value")

    def __init__(self, value):
        self.value, self.in_flight = value, 0

    def get(self):
        if self.in_flight:
            raise Fault("a register is used while a wgmma that accumulates in it has not been waited for")
        return self.value

    def set(self, value, warp, mask):
        old = self.get()
        self.value = value if mask is warp.everyone else np.where(mask, value, old)


class Barrier:
    """A named barrier, or a cluster's. It counts warps."""

    def __init__(self):
        self.phase, self.arrived, self.expected = 0, set(), None

    def settle(self, warps):
        """With no `expected` number, it waits for all the `warps` that have not left."""
        if self.arrived and (
            len(self.arrived) == self.expected
            if self.expected
            else all(warp in self.arrived or warp.has_left for warp in warps)
        ):
            self.phase, self.arrived = self.phase + 1, set()


class MBarrier:
    def __init__(self, count):
        if not 0 < count < 1 << 20:
            raise Fault(f"an mbarrier cannot expect {count} arrivals")
        self.count, self.pending, self.tx, self.phase = count, count, 0, 0
        self.in_flight = deque()  # functions that each land a copy, and tell this barrier

    def update(self, arrivals=0, tx=0):
        self.pending, self.tx = self.pending - arrivals, self.tx + tx
        if self.pending < 0:
            raise Fault(f"an mbarrier gets more than its {self.count} arrivals in one phase")
        if not self.pending and not self.tx:
            self.phase, self.pending = self.phase + 1, self.count

    def has_passed(self, parity):
        """Copies land only now, and no more of them than it takes."""
        while self.phase & 1 == parity and self.in_flight:
            self.in_flight.popleft()()
        return self.phase & 1 != parity

    def __str__(self):
        return f"in phase {self.phase}, lacking {self.pending} of {self.count} arrivals and {self.tx} bytes"


class Copy:
    """An asynchronous copy of some threads. `land` takes a mask of those whose part is now due."""

    def __init__(self, land, pending, group):
        self._land, self.pending, self.group = land, pending, group

    def land(self, mask):
        if np.count_nonzero(due := self.pending & mask):
            self.pending = self.pending & ~due
            self._land(due)


class CopyGroups:
    """Each thread's copies, in the groups that it has committed."""

    def __init__(self, width):
        self.copies, self._committed = [], np.zeros(width, int)

    def start(self, land, mask):
        self.copies.append(Copy(land, mask, self._committed))

    def commit(self, mask):
        self._committed = self._committed + mask

    def wait(self, mask, allowed):
        for copy in self.copies:
            copy.land(mask & (copy.group < self._committed - allowed))
        self.forget_landed()

    def forget_landed(self):
        self.copies = [copy for copy in self.copies if np.count_nonzero(copy.pending)]


class Warp:
    """Threads in lockstep: 32 of them, or more in a kernel that cannot tell."""

    def __init__(self, group, first, width, count):
        self.group, self.number, self.width, self.launch = group, first // WARP, width, group.launch
        self.memory, self.shared = self.launch.memory, group.shared
        self.lane = np.arange(width)
        groups, items = np.divmod(first + self.lane[None], self.launch.group_size)
        self.groups, self.items = group.number + groups, items
        self.everyone = np.ones(width, bool)
        self.alive = self.everyone if count >= width else self.lane < count
        self.has_left, self.waits_for = False, None
        self.copies, self.bulk_reads, self.bulk_writes = (CopyGroups(width) for _ in range(3))
        self.open_products, self.product_groups = [], []
        self.cluster_phase = None  # that of its arrival at the cluster's barrier, until it has waited

    def __str__(self):
        return f"work-group {self.group.number}, warp {self.number}"

    def narrowed(self, mask, condition):
        """None for no thread at all, and `everyone` itself for all."""
        both = mask & condition
        count = np.count_nonzero(both)
        return self.everyone if count == self.width else both if count else None

    def leave(self, mask):
        """Whether that was the last of them."""
        self.alive = self.alive & ~mask
        return not self.alive.any()

    def finish(self):
        if self.bulk_reads.copies:
            raise Fault("it ends before cp.async.bulk.wait_group has seen its stores read shared memory")
        for copy in self.bulk_writes.copies:
            copy.land(self.everyone)
        self.has_left, group = True, self.group
        for barrier in group.barriers.values():
            barrier.settle(group.warps)
        group.cluster.barrier.settle(group.cluster.warps)
        group.has_ended = all(warp.has_left for warp in group.warps)
        if group.has_ended and group.bulk_loads:
            raise Fault(
                "its work-group ends while a bulk copy into its shared memory has not been waited for"
            )

    def arrive(self, name, threads=None):
        """At a named barrier. Gives it, and the phase that has to pass."""
        if not 0 <= name < 16 or (threads is not None and (threads <= 0 or threads % WARP)):
            raise Fault(f"there is no barrier {name} of {threads} threads")
        barrier, expected = self.group.barriers[name], threads and threads // WARP
        if self in barrier.arrived or (barrier.arrived and barrier.expected != expected):
            raise Fault(f"barrier {name} gets a warp twice in one phase, or two numbers of threads")
        phase, barrier.expected = barrier.phase, expected
        barrier.arrived.add(self)
        barrier.settle(self.group.warps)
        self.launch.events += 1
        return barrier, phase

    def synchronize(self, name=0, threads=None):
        barrier, phase = self.arrive(name, threads)
        while barrier.phase == phase:
            yield f"barrier {name}, where {len(barrier.arrived)} warps have arrived"


class Group:
    def __init__(self, cluster, number, rank):
        self.cluster, self.launch, self.number, self.rank = cluster, cluster.launch, number, rank
        self.shared = poisoned("shared", rank << RANK_SHIFT, self.launch.kernel.shared_limits)
        # For each 16 bytes, whether an ordinary store has written them since the last fence.proxy.async.
        self.unfenced = np.zeros(len(self.shared.data) // 16 + 1, bool)
        self.barriers, self._mbarriers = defaultdict(Barrier), {}
        self.finished_products = defaultdict(int)  # committed groups, for each warp group
        self.warps, self.bulk_loads, self.has_ended = [], 0, False

    def peer(self, rank):
        if not 0 <= rank < len(self.cluster.groups):
            raise Fault(f"a cluster of {len(self.cluster.groups)} has no rank {rank}")
        if self.cluster.groups[rank].has_ended:
            raise Fault(f"the work-group of rank {rank} has ended, and its shared memory with it")
        return self.cluster.groups[rank]

    def new_mbarrier(self, address, count):
        self.shared.view(address, 8, 8)
        self._mbarriers[address] = MBarrier(count)

    def mbarrier(self, address):
        if address not in self._mbarriers:
            raise Fault(
                f"work-group {self.number} has initialized no mbarrier at shared address {address:#x}"
            )
        return self._mbarriers[address]

    def read_asynchronously(self, offsets):
        if self.unfenced[offsets >> 4].any():
            raise Fault("it reads shared memory that was stored to, with no fence.proxy.async since")


class Cluster:
    def __init__(self, launch, first_group, size):
        self.launch, self.barrier = launch, Barrier()
        self.groups = [Group(self, first_group + rank, rank) for rank in range(size)]

    @property
    def warps(self):
        return [warp for group in self.groups for warp in group.warps]
