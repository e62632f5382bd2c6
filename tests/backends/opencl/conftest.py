import dataclasses
import os
import subprocess
import sys
import textwrap

import pyopencl as cl
import pytest

from graphc import backends
from graphc.backends.opencl.device import OpenCLDevice


@pytest.fixture
def altered(monkeypatch):
    """Makes "opencl" a fresh device on the same hardware, which reports the given differences."""
    real, open_named = backends.open_device("opencl"), backends._open

    def alter(**differences):
        (handle,) = real.context.get_info(cl.context_info.DEVICES)
        if differences.get("keeps_binaries") or not differences.get("capability", True):  # it is not NVIDIA's
            monkeypatch.setenv("GRAPHC_OPENCL_LAUNCHER", "opencl")
        device = OpenCLDevice(real.name, handle, dataclasses.replace(real.hardware, **differences))
        monkeypatch.setattr(backends, "_open", lambda name: device if name == "opencl" else open_named(name))
        return device

    return alter


@pytest.fixture
def python():
    """Runs a script in a new process, with `gc` and `np` imported, and gives what it prints."""

    def run(script, **environment):
        done = subprocess.run(
            [sys.executable, "-c", "import graphc as gc, numpy as np\n" + textwrap.dedent(script)],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
