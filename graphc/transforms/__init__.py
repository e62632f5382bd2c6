"""Functions of functions, with JAX's meaning. But for `jit`, each only builds more graph."""

from graphc.transforms.custom import custom_vjp, remat
from graphc.transforms.derivatives import grad, jacobian, jvp, value_and_grad, vjp
from graphc.transforms.jit import jit
from graphc.transforms.mapping import vmap

__all__ = ["custom_vjp", "grad", "jacobian", "jit", "jvp", "remat", "value_and_grad", "vjp", "vmap"]
