"""Batches of arrays, in a shuffled order that a checkpoint can resume."""

from graphc.training.data import Batches, equally_long

__all__ = ["Batches", "equally_long"]
