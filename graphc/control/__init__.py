"""Loops and branches over tensors: Python's functions are run once, and closed into regions."""

from graphc.control.branches import cond
from graphc.control.loops import scan, while_loop

__all__ = ["cond", "scan", "while_loop"]
