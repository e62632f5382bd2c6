"""A plugin that makes "opencl" an emulated H100 in every test: `-p tests.backends.nvidia.everywhere`."""

from tests.backends.nvidia.emulator import emulated


def pytest_configure(config):
    device = emulated(units=8, forced=False)
    device.__enter__()
    config.add_cleanup(lambda: device.__exit__(None, None, None))
