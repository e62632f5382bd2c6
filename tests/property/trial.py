"""All the checks of one seed, for a process of its own."""

import faulthandler
import traceback
from contextlib import nullcontext

from graphc.backends.opencl import build_processes
from tests.property.chains import check_chains
from tests.property.graphs import RandomGraph
from tests.property.on_demand import built_on_demand
from tests.property.transforms import check_jvp, check_vmap


def build_alone():
    """Other trials use the other cores, and a GPU's driver has room for few more processes."""
    build_processes._MOST = 0


def check_graph(seed, device):
    graph = RandomGraph(seed, device.startswith("opencl"))
    for optimize in (True, False) if seed % 5 == 0 else (True,):
        graph.check(device, optimize)
    if transformed := {1: check_vmap, 2: check_jvp}.get(seed % 5):
        transformed(seed, device)


def problem_with(seed, device, patience, on_demand=False, chains=False):
    """A graph that takes more than `patience` seconds ends the process."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(patience, exit=True)
    try:
        with built_on_demand() if on_demand else nullcontext():
            (check_chains if chains else check_graph)(seed, device)
    except Exception:
        return traceback.format_exc(limit=-4)
    finally:
        faulthandler.cancel_dump_traceback_later()
    return None
