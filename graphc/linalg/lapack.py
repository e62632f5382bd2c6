"""What the host functions into NumPy's LAPACK have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphc.errors import LinAlgError, ShapeError
from graphc.ir import dtypes
from graphc.ir.checks import expect
from graphc.ir.dtypes import Array
from graphc.ir.gradients import Gradients
from graphc.ir.host import HostFunction
from graphc.ir.node import Node, Type
from graphc.symbolic import Size, smallest
from graphc.tensors.core import Tensor
from graphc.tensors.creation import eye
from graphc.tensors.host import host_call
from graphc.tensors.operands import Operand, as_float, cast, fit, simplest, widen


def _types(signature: str, inputs: Sequence[Node]) -> list[Type]:
    taken, given = (side.split(",") for side in signature.split("->"))
    expect(len(inputs) == len(taken), f"it takes {len(taken)} inputs")
    batch, dtype, sizes = inputs[0].shape[:-2], inputs[0].dtype, dict[str, Size]()
    expect(dtypes.real_of(dtype) in (dtypes.float32, dtypes.float64), f"it is not defined for {dtype}")
    kinds = {"|": dtypes.real_of(dtype), "*": dtypes.complex_of(dtype)}

    def type_of(labels: str) -> Type:
        return (*batch, *map(sizes.__getitem__, labels.lstrip("|*"))), kinds.get(labels[:1], dtype)

    for x, labels in zip(inputs, taken):
        own = [sizes.setdefault(*pair) for pair in zip(labels.lstrip("|"), x.shape[len(batch) :])]
        fits = len(own) == len(labels.lstrip("|")) and (x.shape, x.dtype) == type_of(labels)
        expect(fits, f"its inputs are not like {signature.replace('|', '').replace('*', '')}")
    sizes["k"] = smallest(*inputs[0].shape[-2:])
    return list(map(type_of, given))


def _identity(like: Tensor) -> Tensor:
    return eye(like.shape[-2], like.shape[-1], dtype=like.dtype)


def _fails(function: Callable[..., Any], *arrays: Array) -> bool:
    try:
        function(*arrays)
    except np.linalg.LinAlgError:
        return True
    return False


class Routine:
    """A host function of matrices. A matrix that is not finite gives NaNs, which LAPACK leaves open.

    `signature` labels the axes after the batch, as in "nn,nr->nr". "k" is the first input's shorter side.
    Labels after "|" are those of real numbers and after "*" of complex ones, whatever the matrix holds.
    """

    def __init__(
        self,
        name: str,
        signature: str,
        function: Callable[..., Any],
        gradient: Callable[..., Gradients],
        failure: str = "has a factorization that does not converge",
    ) -> None:
        self._function, self._failure = function, failure
        self._record = HostFunction(
            name, lambda *x, **words: _types(signature, x), self._run, _identity, gradient
        )

    def _run(self, call: Node, matrices: Array, *others: Array) -> list[Array]:
        is_finite = np.asarray(np.isfinite(matrices).all((-2, -1)))
        if not is_finite.all():
            stand_in = np.eye(*matrices.shape[-2:], dtype=matrices.dtype)
            results = self._run(call, np.where(is_finite[..., None, None], matrices, stand_in), *others)
            return [np.where(is_finite.T, np.transpose(x), np.nan).T for x in results]
        try:
            found = self._function(matrices, *others)
        except np.linalg.LinAlgError:
            indices = np.ndindex(matrices.shape[:-2])
            at = next(
                (i for i in indices if _fails(self._function, *(x[i] for x in (matrices, *others)))), ()
            )
            which = f"matrix {list(at)} of the batch" if at else "the matrix"
            raise LinAlgError(f"{call['function']}: {which} {self._failure}") from None
        return list(found) if isinstance(found, tuple) else [found]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """16-bit floats are worked on in 32 bits."""
        given, results = inputs[0].dtype, host_call(self._record, *map(widen, inputs))
        return [cast(x, given) if x.dtype == dtypes.working(given) else x for x in results]


def adjoint(x: Tensor) -> Tensor:
    return x.conj().mT


def with_adjoints(rule: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """For a rule in the textbooks' form, whose gradients are the conjugates of graphc's."""

    def conjugates(gradients: Gradients) -> Gradients:
        return [None if x is None else x.conj() for x in gradients]

    return lambda g, *others: conjugates(rule(conjugates(g), *others))


def with_matrices(x: Tensor, op: str) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"{op}: it needs a matrix, or a batch of them, but the shape is {x.shape}")
    return x


def as_matrices(x: Operand, op: str) -> Tensor:
    return with_matrices(as_float(x, op), op)


def squared_up(x: Tensor, op: str) -> Tensor:
    size = simplest(with_matrices(x, op).shape[-2:])
    return fit(x, (*x.shape[:-2], size, size), f"{op}: the matrix must be square, but the shape is {x.shape}")


def as_squares(x: Operand, op: str) -> Tensor:
    return squared_up(as_float(x, op), op)
