"""Run a script with an emulated H100 as the device "opencl"."""

import argparse
import os
import runpy
import sys

from . import emulated

parser = argparse.ArgumentParser(prog="python -m tests.backends.nvidia.emulator", description=__doc__)
parser.add_argument("--tier", default="wgmma")
parser.add_argument("--units", type=int, default=4, help="compute units")
parser.add_argument("--unforced", action="store_true", help="leave small work to the portable kernels")
parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module's name")
parser.add_argument("script")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
sys.argv = [options.script, *options.arguments]
if not options.is_module:
    sys.path.insert(0, os.path.dirname(os.path.abspath(options.script)))
with emulated(options.tier, options.units, not options.unforced):
    (runpy.run_module if options.is_module else runpy.run_path)(options.script, run_name="__main__")
