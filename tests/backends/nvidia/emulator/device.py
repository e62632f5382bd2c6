"""A made-up H100, whose kernels run on the emulator."""

import weakref
from contextlib import contextmanager
from unittest import mock

import numpy as np

from graphc import backends
from graphc.backends.interface import Outcome
from graphc.backends.opencl.compiler import source_of
from graphc.backends.opencl.hardware import Hardware
from graphc.backends.opencl.portable import WIDEST_ATTENTION
from graphc.backends.opencl.template import Setting
from graphc.backends.opencl.tiers import tiers_for
from graphc.ir import dtypes
from graphc.ir.graph import NO_FAULT
from graphc.schedule.buffers import Home
from graphc.schedule.target import Target

from .machine import Machine


def h100(units):
    return Hardware(
        name="emulated H100",
        driver="emulator",
        is_gpu=True,
        units=units,
        capability=(9, 0),
        has_float64=True,
        rounds_correctly=True,
        memory_bytes=2 << 30,
        buffer_bytes=2 << 30,
        buffer_alignment=512,
        group_size=1024,
        local_bytes=48 << 10,
        argument_bytes=4352,
        keeps_binaries=False,
    )


class _Array:
    def __init__(self, memory, shape, dtype):
        self.shape, self.dtype = shape, dtype
        self.address = memory.allocate(int(np.prod(shape)) * dtype.itemsize)
        weakref.finalize(self, memory.free, self.address)


class EmulatedDevice:
    name = "opencl"
    target = Target(widest_attention=WIDEST_ATTENTION)

    def __init__(self, tier, units, forced):
        self.machine, self.memory, self.hardware = Machine(units), self, h100(units)
        self.tiers, self.setting = (
            tiers_for(self.hardware, tier),
            Setting(self.hardware, dtypes.int32, forced),
        )

    def upload(self, array):
        buffer = _Array(self.machine.memory, array.shape, array.dtype)
        self.machine.memory.write(buffer.address, array)
        return buffer

    def download(self, buffer):
        return self.machine.memory.read(buffer.address, buffer.shape, buffer.dtype)

    def build(self, plan):
        return _Executable(self, plan)


class _Executable:
    compiled = False

    def __init__(self, device, plan):
        self.device, self.plan = device, plan
        self.lowerings = {
            kernel: next(filter(None, (tier.lower(kernel, device.setting) for tier in device.tiers)))
            for kernel in dict.fromkeys(launch.kernel for launch in plan.launches)
        }

    def hold(self, buffers):
        return buffers

    def at(self, sizes, threads):
        return _Run(self, sizes)

    def source(self, launch):
        stages = self.lowerings[self.plan.launches[launch].kernel].stages
        return "\n".join(source_of(stage, self.device.hardware, False).text for stage in stages)


class _Run:
    def __init__(self, executable, sizes):
        self._device, self._plan, self._sizes = executable.device, executable.plan, sizes
        self._lowerings = executable.lowerings

    def prepare(self, held):
        return self.run(held, {}, fetch=False).outputs

    def _bytes(self, count):
        return _Array(self._device.machine.memory, (count,), dtypes.uint8)

    def run(self, held, fed, fetch, timings=None, pause=None):
        device, table, sizes = self._device, self._plan.table, self._sizes
        homes = {
            Home.RESULT: [
                _Array(device.machine.memory, sizes.shape(x.shape), x.dtype) for x in table.results
            ],
            Home.ARENA: [self._bytes(sizes(nbytes)) for nbytes in table.slots],
            Home.CHECK: [device.upload(np.array(NO_FAULT)) for _ in self._plan.graph.checks],
            Home.ARGUMENT: dict(enumerate(held)) | dict(fed),
        }

        def faults():
            return [int(device.download(check)) for check in homes[Home.CHECK]]

        for launch in self._plan.launches:
            if not launch.writes_state or set(faults()) <= {NO_FAULT}:
                self._launch(launch, [homes[buffer.home][buffer.number] for buffer in launch.buffers])
        outputs = homes[Home.RESULT][: len(table.outputs)]
        updates = [homes[buffer.home][buffer.number] for buffer in table.updates]
        return Outcome(list(map(device.download, outputs)) if fetch else outputs, updates, faults())

    def _launch(self, launch, buffers):
        dims = tuple(map(self._sizes, launch.sizes))
        sizes, spaces = launch.kernel.sizes_at(dims), []
        for stage, groups, arguments in self._lowerings[launch.kernel].calls(sizes):
            if groups:
                spaces += [self._bytes(space.nbytes(sizes)) for space in stage.workspaces[len(spaces) :]]
                addresses = [buffer.address for buffer in buffers + spaces[: len(stage.workspaces)]]
                self._device.machine.launch(stage, groups, [*addresses, *dims, *arguments])


@contextmanager
def emulated(tier="wgmma", units=4, forced=True):
    """Inside, "opencl" is an emulated H100. If `forced`, the tier takes even work that others do faster."""
    device, open_named = EmulatedDevice(tier, units, forced), backends._open
    with mock.patch.object(backends, "_open", lambda name: device if name == "opencl" else open_named(name)):
        yield device
