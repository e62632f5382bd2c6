import os
import signal
import tempfile

import numpy as np
import pytest

# Tests neither read nor fill the user's kernel cache.
os.environ.setdefault("GRAPHC_CACHE_DIR", os.path.join(tempfile.gettempdir(), "graphc-test-cache"))
os.environ.pop("GRAPHC_DEVICE", None)
# A shell makes its background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["reference", "cpu", "opencl"])
def device(request):
    """Every device. One that is missing fails its tests: a skipped device is never a pass."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
