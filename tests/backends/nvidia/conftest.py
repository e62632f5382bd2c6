import pytest

import graphc as gc
from tests.backends.nvidia.emulator import emulated
from tools import dump_kernels, offline_ptx
from tools.sample_programs import SAMPLES


@pytest.fixture(params=["wgmma", "mma"], scope="module")
def tier(request):
    """Each tensor-core tier's name, while the device "opencl" is an emulated H100 that is held to it."""
    with emulated(request.param):
        yield request.param


@pytest.fixture
def ptx_of(monkeypatch):
    """What clang makes of the kernels for some outputs, before the errata are applied."""

    def compiled(outputs):
        monkeypatch.setitem(SAMPLES, "outputs", lambda device: gc.compile(outputs, device))
        return offline_ptx.to_ptx(dump_kernels.TARGETS["mma"]().text_of("outputs"))

    return compiled
