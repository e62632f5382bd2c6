"""Data-parallel training on MPI. Every process runs the same script, on its own part of each batch."""

from graphc.training.distributed import DataParallel, World, init

__all__ = ["DataParallel", "World", "init"]
