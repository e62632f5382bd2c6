"""Building only the OpenCL stages that runs call, which are a third of all. A GPU's driver is slow."""

from contextlib import contextmanager
from pickle import PicklingError
from unittest import mock

from graphc.backends.opencl import routines, variants
from graphc.backends.opencl.compiler import source_of
from graphc.backends.opencl.executable import Executable


class _Functions(dict):
    """The first that is asked for is built with the others that its variant calls."""

    called = ()

    def __init__(self, compiler, tier, stages):
        self._compiler, self._tier, self._stages = compiler, tier, stages

    def __missing__(self, stage):
        wanted = [(own, x) for own, x in _Functions.called if own._tier is self._tier and x not in own]
        program = self._compiler.start([source_of(x) for _, x in wanted], self._tier.rewrite_binary)
        for own, x in wanted:
            assert x in own._stages, "a call names a stage that would not have been built"
            own[x] = self._compiler.finish(program)(source_of(x).name)
        return dict(self)[stage]


def _unbuilt(builder, cases, tiers, hardware):
    found = {}
    for case in cases:
        tier, lowering = next((tier, x) for tier in tiers if (x := routines._lowered(tier, *case)))
        functions = _Functions(builder._compiler, tier, lowering.stages)
        found[case] = routines.Routine(case[0], lowering, functions, (tier.name, []))
    return found, True


def _variant(owner, calls, sizes, make=variants.Variant):
    launches = zip(owner.routines.of_launch, owner.case_of_launch)
    _Functions.called = [
        (routine.functions, call.stage) for routine, case in launches for call in calls[case]
    ]
    return make(owner, calls, sizes)


@contextmanager
def built_on_demand():
    with (
        mock.patch.object(routines.RoutineBuilder, "_build", _unbuilt),
        mock.patch.object(variants, "Variant", _variant),
        mock.patch.object(Executable, "__reduce__", side_effect=PicklingError),
    ):
        yield
