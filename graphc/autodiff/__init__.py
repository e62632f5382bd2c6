"""Gradients as more graph: `grad`, the reverse walk, and each op's rule."""

from graphc.autodiff.gradient import grad

__all__ = ["grad"]
