import gc as collector
import os
import shutil
import signal
import sys
import tempfile

import numpy as np
import pytest

# Tests neither read nor fill the user's kernel cache.
os.environ.setdefault("GRAPHC_CACHE_DIR", os.path.join(tempfile.gettempdir(), "graphc-test-cache"))
os.environ.pop("GRAPHC_DEVICE", None)
# A shell makes its background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Many tests start Python again, which would compile all of graphc's source each time.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# PyTorch's idle threads would spin on the core that the other worker needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


@pytest.fixture(scope="session", autouse=True)
def quick_linker(tmp_path_factory):
    """PoCL links each of thousands of kernels by itself, which takes gold half as long."""
    if gold := shutil.which("ld.gold"):
        folder = tmp_path_factory.mktemp("linker")
        (folder / "ld").symlink_to(gold)
        os.environ.setdefault("COMPILER_PATH", str(folder))


def pytest_collection_finish():
    """The libraries and the tests themselves are millions of objects, which no collection need walk again."""
    collector.freeze()
    collector.set_threshold(20_000)


@pytest.fixture(params=["reference", "cpu", "opencl"])
def device(request):
    """Every device. One that is missing fails its tests: a skipped device is never a pass."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
