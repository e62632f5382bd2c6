"""One OpenCL device."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pickle import PicklingError

import pyopencl as cl

from graphc.backends import open_device
from graphc.backends.interface import Gain, LaunchError, Timer
from graphc.backends.opencl import tuner
from graphc.backends.opencl.build_processes import BuildProcesses, build_processes_for
from graphc.backends.opencl.compiler import Compiler, KernelSource
from graphc.backends.opencl.cuda.launcher import CudaLauncher
from graphc.backends.opencl.cuda.sharing import SharedMemory
from graphc.backends.opencl.executable import Executable
from graphc.backends.opencl.hardware import GROUP, LOCAL_BYTES, Hardware, uuid_of
from graphc.backends.opencl.launcher import Launcher
from graphc.backends.opencl.layouts import PlaneLayouts
from graphc.backends.opencl.memory import DeviceMemory
from graphc.backends.opencl.nvidia import MMA
from graphc.backends.opencl.nvidia.layouts import TensorCoreLayouts
from graphc.backends.opencl.plain import PlainLauncher
from graphc.backends.opencl.portable import WIDEST_ATTENTION
from graphc.backends.opencl.routines import RoutineBuilder, Routines, Tuned, Whereabouts
from graphc.backends.opencl.shutdown import claim_process
from graphc.backends.opencl.template import Setting, Tuning
from graphc.backends.opencl.tiers import tiers_for
from graphc.backends.opencl.tuning import Tunings
from graphc.errors import DeviceError
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.schedule.kernels import Kernel
from graphc.schedule.plan import Plan
from graphc.schedule.target import Target
from graphc.symbolic import Evaluator
from graphc.tensors.storage import Memory

_PROBE = KernelSource("probe", "kernel void probe(global int *out) { *out = 1; }\n")


def _launcher_for(context: cl.Context, hardware: Hardware) -> Launcher:
    names = ["cuda", "opencl"] if hardware.capability else ["opencl"]
    wanted = os.environ.get("GRAPHC_OPENCL_LAUNCHER")
    if wanted and wanted not in names:
        raise DeviceError(
            f"GRAPHC_OPENCL_LAUNCHER is {wanted!r}, but {hardware.name} has only {', '.join(names)}"
        )
    if (wanted or names[0]) == "cuda":
        try:
            return CudaLauncher(hardware, uuid_of(context.devices[0]))
        except DeviceError as error:
            if wanted:
                raise
            warnings.warn(f"launching through OpenCL, which is slower: {error}", RuntimeWarning, stacklevel=2)
    return PlainLauncher(context, hardware)


def target_for(hardware: Hardware) -> Target:
    layouts = TensorCoreLayouts() if MMA.suits(hardware) else PlaneLayouts()
    return Target(layouts, WIDEST_ATTENTION, hardware.has_float64, splits_reductions=True)


class OpenCLDevice:
    """Opening one builds a kernel, since some drivers list a device and then fail every build."""

    def __init__(self, name: str, handle: cl.Device, hardware: Hardware) -> None:
        if hardware.group_size < GROUP or hardware.local_bytes < LOCAL_BYTES:
            raise DeviceError(
                f"{hardware.name} has work-groups of {hardware.group_size} with {hardware.local_bytes:,} "
                f"bytes of local memory, but graphc's kernels need {GROUP} and {LOCAL_BYTES:,}"
            )
        self.name, self.hardware = name, hardware
        self.target = target_for(hardware)
        context = cl.Context([handle])
        self.context, self.launcher = context, _launcher_for(context, hardware)
        processes = BuildProcesses(name, self.launcher.name, build_processes_for(hardware))
        self.compiler = Compiler(context, hardware, self.launcher, processes)
        self.forced_tier = os.environ.get("GRAPHC_OPENCL_TIER")
        self.routines = RoutineBuilder(self.compiler, tiers_for(hardware, self.forced_tier))
        self.tunings = Tunings(
            hardware.name, str(hardware.units), self.launcher.name, self.routines.tiers[0].name
        )
        self.compiler.finish(self.compiler.start([_PROBE]))
        launcher = self.launcher
        self._memory = (
            SharedMemory(launcher, hardware)
            if isinstance(launcher, CudaLauncher)
            else DeviceMemory(launcher, hardware)
        )
        self.memory: Memory = self._memory

    @property
    def identity(self) -> object:
        tiers = [tier.name for tier in self.routines.tiers]
        return self._setting(dtypes.int32), self.launcher.name, tiers, self.tunings.table

    def __reduce__(self) -> tuple[object, ...]:
        if self is not open_device(self.name):
            raise PicklingError("another process has no way to open this device")
        return open_device, (self.name,)

    def _setting(self, index_dtype: DType) -> Setting:
        return Setting(self.hardware, index_dtype, bool(self.forced_tier), self.launcher.replays)

    def build(
        self, plan: Plan, found: Sequence[Whereabouts] | None = None, tuned: Tuned | None = None
    ) -> Executable:
        """With `found`, from the cache alone. `tuned` stands in for what `graphc tune` has kept."""
        claim_process()
        if not self.hardware.has_float64:
            self._refuse_float64(plan)

        def routines(index_dtype: DType) -> Routines:
            arguments = plan, self._setting(index_dtype), tuned or self.tunings.of
            if found is not None and index_dtype == dtypes.int32:
                return self.routines.restore(*arguments, found)
            return self.routines.build(*arguments)

        return Executable(plan, self._memory, self.hardware, routines, self.build)

    def tune(self, plan: Plan, sizes: Evaluator, timer: Timer) -> list[Gain]:
        def build(tried: Mapping[Kernel, Tuning]) -> Executable:
            return self.build(plan, tuned=lambda x: (tried[x],) if x in tried else self.tunings.of(x))

        winners, gains = tuner.fastest(plan, sizes, build, timer)
        if winners:
            self.tunings.keep(winners)
        return gains

    def _refuse_float64(self, plan: Plan) -> None:
        for launch in plan.launches:
            if dtypes.float64 in (*launch.kernel.slots, *(node.dtype for node in launch.kernel.nodes)):
                raise LaunchError(
                    f"{self.hardware.name} has no float64; use float32, or device='cpu'", launch
                )
