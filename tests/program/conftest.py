import pytest


@pytest.fixture(params=["cpu", "opencl"])
def compiled_device(request):
    """The devices that run kernels."""
    return request.param
