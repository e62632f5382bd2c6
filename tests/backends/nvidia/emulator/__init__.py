"""An emulator of NVIDIA kernels: it interprets a stage's loop IR, inline PTX included, with NumPy."""

from .device import emulated
from .machine import Machine
from .memory import Fault

__all__ = ["Fault", "Machine", "emulated"]
