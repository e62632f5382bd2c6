"""What users write: `Tensor`, its leaves, and the array functions."""

# First, because Tensor's methods are the other modules' functions, which reach Tensor only when called.
from graphc.tensors.core import Parameter, Tensor

__all__ = ["Parameter", "Tensor"]
