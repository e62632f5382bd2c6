"""Everything that a training run needs to go on, in one safetensors file."""

from graphc.training.checkpoint import Stateful, load_checkpoint, save_checkpoint

__all__ = ["Stateful", "load_checkpoint", "save_checkpoint"]
