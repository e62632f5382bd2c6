"""The CPU as a device."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from pickle import PicklingError
from typing import Any

from graphc.backends import open_device
from graphc.backends.interface import Device
from graphc.backends.llvm import attention, fourier, jit, loops, ordered, product, sorting
from graphc.backends.llvm.executable import Executable
from graphc.backends.llvm.host import Host, this_host
from graphc.backends.llvm.layouts import PanelLayouts
from graphc.backends.llvm.table import CompiledKernel
from graphc.backends.llvm.template import Lowered, Template
from graphc.schedule.kernels import Attention, Fourier, Kernel, Loops, Product, Serial, Sort
from graphc.schedule.plan import Plan
from graphc.schedule.target import Target
from graphc.tensors.storage import HOST

_TEMPLATES: dict[type[Kernel], Callable[[Template, Any], Lowered]] = {
    Loops: loops.lower_loops,
    Serial: ordered.lower,
    Sort: sorting.lower,
    Fourier: fourier.lower,
    Product: product.lower,
    Attention: attention.lower,
}


def lower(kernel: Kernel, host: Host) -> Lowered:
    return _TEMPLATES[type(kernel)](Template(kernel, host), kernel)


@lru_cache(maxsize=256)
def _compile(kernel: Kernel, host: Host) -> CompiledKernel:
    lowered = lower(kernel, host)
    return CompiledKernel(jit.load(lowered.function), lowered.scratch_bytes, lowered.partition)


class CpuDevice(Device):
    name = "cpu"
    memory = HOST

    def __init__(self, tiled_for: Host | None = None) -> None:
        """The code is for this processor, but its tiles may be another's, so any host can test them."""
        self._host = tiled_for or this_host()
        self.target = Target(
            PanelLayouts(self._host),
            widest_attention=1024,
            gains_by_winograd=True,
            folds_down_columns=True,
            costliest_in_a_scan=8,
            longest_selected=1 << 15,
            avoids_gathers=True,
            integers_for_each_kernel=1024,
        )

    @property
    def identity(self) -> Host:
        return self._host

    def __reduce__(self) -> tuple[object, ...]:
        if self is not open_device(self.name):
            raise PicklingError("another process has no way to open this device")
        return open_device, (self.name,)

    def build(self, plan: Plan) -> Executable:
        kernels = {
            kernel: _compile(kernel, self._host)
            for kernel in dict.fromkeys(launch.kernel for launch in plan.launches)
        }
        return Executable(plan, [kernels[launch.kernel] for launch in plan.launches])
