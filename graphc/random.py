"""Random tensors. Each call is its own stream: one value within a run, and a fresh one each run."""

from graphc.tensors.random import categorical, normal, permutation, randint, uniform

__all__ = ["categorical", "normal", "permutation", "randint", "uniform"]
