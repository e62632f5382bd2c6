import pytest

from tests.backends.nvidia.emulator import emulated


@pytest.fixture(params=["wgmma", "mma"], scope="module")
def tier(request):
    """Each tensor-core tier's name, while the device "opencl" is an emulated H100 that is held to it."""
    with emulated(request.param):
        yield request.param
