"""Gradients as more graph: `grad`, and the reverse walk over the ops' own rules."""

from graphc.autodiff.gradient import grad

__all__ = ["grad"]
