"""Optimizers and what goes with them. Each only adds ordinary graph, which the compiler fuses."""

from graphc.optim import lr_scheduler
from graphc.optim.adam import Adam, AdamW
from graphc.optim.gradients import GradientAccumulator, clip_by_global_norm
from graphc.optim.optimizer import Optimizer
from graphc.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "GradientAccumulator", "Optimizer", "clip_by_global_norm", "lr_scheduler"]
