"""Inline PTX. To add an instruction, write a function under `@opcode` in the module of its kind."""

from . import accesses, arithmetic, copies, products, synchronization
from .parsing import parsed

__all__ = ["accesses", "arithmetic", "copies", "parsed", "products", "synchronization"]
