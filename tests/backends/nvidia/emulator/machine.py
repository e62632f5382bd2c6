"""Launching a stage: its warps take turns in a shuffled order, and each runs until it has to wait."""

import os
import random
from functools import lru_cache
from itertools import zip_longest

import numpy as np

from .memory import Fault, GlobalMemory
from .threads import WARP, Cluster, Warp
from .translation import Kernel

_MOST_IDLE_ROUNDS, _MOST_EARLY_IDLE_ROUNDS = 500, 3
_WIDEST = 8192  # threads in lockstep
_UNIT_THREADS, _UNIT_SHARED_BYTES, _RESERVED_SHARED_BYTES = 2048, 228 << 10, 1 << 10

_translated = lru_cache(maxsize=256)(Kernel)


class Machine:
    """A GPU of so many compute units. `$EMULATOR_SEED` chooses the order of its warps."""

    def __init__(self, units=4):
        self.units, self.memory = units, GlobalMemory()
        self.order = random.Random(int(os.environ.get("EMULATOR_SEED", "0")))

    def launch(self, stage, groups, parameters):
        """Run to the end. `parameters` are integers: an address or a value for each of the function's."""
        self.overlap([(stage, groups, parameters)])

    def overlap(self, calls):
        """Launches, of which each runs up to its `griddepcontrol.wait` before the one before it goes on."""
        launches = [Launch(self, *call) for call in calls]
        with np.errstate(all="ignore"):
            for launch, following in zip_longest(launches, launches[1:]):
                if following and launch.kernel.releases_next:
                    following.run(is_early=True)
                launch.run()


class Launch:
    def __init__(self, machine, stage, groups, parameters):
        self.memory, self._order, self.units = machine.memory, machine.order, machine.units
        self.kernel, self.groups, self.group_size = _translated(stage.function), groups, stage.group_size
        self.cluster_size, self._parameters = stage.cluster, parameters
        self.events = 0  # counts whatever a waiting warp may be waiting for
        each_unit = min(
            _UNIT_THREADS // self.group_size,
            _UNIT_SHARED_BYTES // (self.kernel.shared_bytes + _RESERVED_SHARED_BYTES),
        )
        if groups < 1 or groups % self.cluster_size or not each_unit or self.group_size > 1024:
            raise Fault(
                f"cannot launch {groups} work-groups of {self.group_size} threads and "
                f"{self.kernel.shared_bytes:,} bytes of shared memory, in clusters of {self.cluster_size}"
            )
        self._room = max(each_unit * machine.units // self.cluster_size, 1)
        self._waiting, self._resident, self.is_early = self._clusters(), [], False

    def _clusters(self):
        """For each, its warps and their coroutines."""
        size, kernel = self.group_size, self.kernel
        in_lockstep = not kernel.needs_warps and self.cluster_size == 1
        step = max(_WIDEST // size, 1) if in_lockstep and not kernel.shared_bytes else self.cluster_size
        for first in range(0, self.groups, step):
            cluster = Cluster(self, first, self.cluster_size)
            if in_lockstep and not kernel.shared_bytes:
                width = min(step, self.groups - first) * size
                cluster.groups[0].warps = [Warp(cluster.groups[0], 0, width, width)]
            else:
                width = size if in_lockstep else WARP
                for group in cluster.groups:
                    group.warps = [Warp(group, at, width, size - at) for at in range(0, size, width)]
            yield {warp: kernel.start(warp, self._parameters) for warp in cluster.warps}

    def run(self, is_early=False):
        """To the end; or if it `is_early`, for as long as it gets anywhere."""
        self.is_early, resident, idle_rounds = is_early, self._resident, 0
        while True:
            resident[:] = [cluster for cluster in resident if cluster]
            while len(resident) < self._room and (cluster := next(self._waiting, None)):
                resident.append(cluster)
            if not resident:
                return
            turns, events = [(cluster, warp) for cluster in resident for warp in cluster], self.events
            self._order.shuffle(turns)
            for cluster, warp in turns:
                self._resume(cluster, warp)
            idle_rounds = idle_rounds + 1 if self.events == events else 0
            if is_early and idle_rounds > _MOST_EARLY_IDLE_ROUNDS:
                return
            if idle_rounds > _MOST_IDLE_ROUNDS:
                places = (f"{warp} waits at {warp.waits_for}" for cluster in resident for warp in cluster)
                raise Fault("\n  ".join(["deadlock:", *places]))

    def _resume(self, cluster, warp):
        try:
            warp.waits_for = next(cluster[warp], None)
            if warp.waits_for is None:
                del cluster[warp]
                warp.finish()
                self.events += 1
        except Fault as fault:
            raise Fault(f"{warp}{', started early' * self.is_early}: {fault}") from fault
