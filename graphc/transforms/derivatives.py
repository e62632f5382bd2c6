"""Derivatives of functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from graphc import autodiff
from graphc.autodiff.gradient import gradients
from graphc.control.branches import check_functions
from graphc.control.prints import with_prints
from graphc.control.trees import Container, Tree, flattened, leaves_like, tree_map
from graphc.errors import DTypeError, UsageError
from graphc.ir import dtypes
from graphc.ir.node import recording
from graphc.ir.sources import SHAPED_BY
from graphc.tensors import Tensor
from graphc.tensors.complex_parts import complex as complex_of_parts
from graphc.tensors.creation import eye
from graphc.tensors.operands import apply, converted, distinct, fit, rebuilt
from graphc.transforms.mapping import vmap
from graphc.transforms.tangents import Dual, push_forward
from graphc.transforms.tracing import like, tensors_of, traced

Function = Callable[..., Any]
Argnums = int | Sequence[int]


def _variables(values: Any, op: str, name: str) -> tuple[Tree, list[Tensor]]:
    """Each is told from equal tensors, so that derivatives within derivatives stay apart."""
    tree, tensors = tensors_of(values, op)
    for (path, _), x in zip(tree.leaves(values, name), tensors):
        if not dtypes.is_inexact(x.dtype):
            raise DTypeError(f"{op}: there is no derivative by {path}, which is {x.dtype}; make it a float")
    return tree, list(map(distinct, tensors))


def _conformed(values: Any, tree: Tree, tensors: Sequence[Tensor], op: str, name: str) -> list[Tensor]:
    found = [converted(x, own.dtype, op) for x, own in zip(leaves_like(tree, values, op, name), tensors)]
    return [
        fit(x, own.shape, f"{op}: one of the {name} has shape {x.shape}, and its value {own.shape}")
        for x, own in zip(found, tensors)
    ]


def _split(result: Any, has_aux: bool, op: str) -> tuple[Any, tuple[Any, ...]]:
    if not has_aux:
        return result, ()
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise UsageError(f"{op}: with has_aux, f must return a pair, not {Tree.of(result)}")
    return result[0], (result[1],)


def _of_arguments(
    f: Function, argnums: Argnums, args: Sequence[Any], kwargs: Any, op: str
) -> tuple[Function, Any]:
    """`f` as a function of one value, which is the chosen argument or a tuple of them; and that value."""
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-len(args) <= at < len(args) for at in numbers):
        raise UsageError(f"{op}: argnums is {argnums}, but the call has {len(args)} arguments in order")
    numbers = [at % len(args) for at in numbers]
    if len(set(numbers)) < len(numbers):
        raise UsageError(f"{op}: argnums names an argument twice: {argnums}")

    def partly(value: Any) -> Any:
        chosen = dict(zip(numbers, [value] if isinstance(argnums, int) else value))
        return f(*(chosen.get(at, own) for at, own in enumerate(args)), **kwargs)

    return partly, args[argnums] if isinstance(argnums, int) else tuple(args[at] for at in numbers)


def _value_and_grad(f: Function, argnums: Argnums, has_aux: bool, op: str) -> Function:
    def both(*args: Any, **kwargs: Any) -> Any:
        partly, value = _of_arguments(f, argnums, args, kwargs, op)
        tree, variables = _variables(value, op, "the argument")
        with recording() as recorder:
            loss, aux = _split(partly(tree.holding(variables)), has_aux, op)
        if Tree.of(loss).kind is not None:
            raise UsageError(f"{op}: f must return a scalar, not {Tree.of(loss)}; for more, use has_aux=True")
        (loss,) = with_prints(recorder, tensors_of(loss, op)[1])
        return (loss, *aux) if aux else loss, tree.holding(autodiff.grad(loss, variables))

    return like(f, op, both)


def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives the scalar result of `f`, and its gradient by the arguments `argnums`.

    The gradient has the argument's structure. With `has_aux`, `f` returns a pair, of which the first is the
    scalar.
    """
    return _value_and_grad(f, argnums, has_aux, "value_and_grad")


def _is_argnums(value: object) -> bool:
    return all(isinstance(at, int) for at in (value if isinstance(value, tuple | list) else [value]))


def grad(loss: Any, tensors: Any = None, *, argnums: Argnums = 0, has_aux: bool = False) -> Any:
    """The gradient of the scalar `loss` by a tensor, a list or dict of them, or a module's parameters.

    A gradient is more graph, with its tensor's shape and dtype: compile it, or differentiate it again.
    The tensors may be leaves or intermediate results. One that the loss does not use gets zeros.

    Of a function, it is the function that gives the gradient; see `value_and_grad`.
    """
    if callable(loss) and (tensors is None or _is_argnums(tensors)):
        both = _value_and_grad(loss, argnums if tensors is None else tensors, has_aux, "grad")

        def gradient(*args: Any, **kwargs: Any) -> Any:
            value, found = both(*args, **kwargs)
            return (found, value[1]) if has_aux else found

        return like(loss, "grad", gradient)
    if argnums != 0 or has_aux:
        raise UsageError("grad: argnums and has_aux are for the gradient of a function")
    if isinstance(tensors, Container):
        tensors = {name: x for name, x in tensors._parts().items() if x.requires_grad or not x.is_leaf}
    elif isinstance(tensors, Iterable) and not isinstance(tensors, Tensor):
        # A dict whose keys are tensors, such as an optimizer's updates, stands for those.
        is_named = isinstance(tensors, Mapping) and not all(isinstance(key, Tensor) for key in tensors)
        tensors = tensors if is_named else list(tensors)
    if tensors is None:
        raise UsageError("grad: it takes a function, or a loss and a Tensor or a list of them")
    tree, leaves = flattened(tensors)
    return tree.holding(autodiff.grad(loss, leaves))


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)`, and a function from cotangents like that result to a tuple of them like `primals`."""
    check_functions("vjp", f=f)
    tree, variables = _variables(primals, "vjp", "primals")
    with recording() as recorder:
        result, aux = _split(f(*tree.holding(variables)), has_aux, "vjp")
    outputs, results = tensors_of(result, "vjp")
    results = with_prints(recorder, results)

    def pull_back(cotangents: Any) -> Any:
        seeds = _conformed(cotangents, outputs, results, "vjp", "cotangents")
        return tree.holding(gradients(results, seeds, variables))

    return outputs.holding(results), pull_back, *aux


def jvp(
    f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)`, and its derivative along `tangents`. A `while_loop` needs no bound for this."""
    check_functions("jvp", f=f)
    if not isinstance(primals, tuple | list):
        raise UsageError("jvp: primals and tangents are tuples, with one item for each argument of f")
    tree, variables = _variables(primals, "jvp", "primals")
    seeds, aux = _conformed(tangents, tree, variables, "jvp", "tangents"), list[Any]()

    def first() -> Any:
        result, aux[:] = _split(f(*tree.holding(variables)), has_aux, "jvp")
        return result

    call = traced(first, "jvp")

    def work() -> list[Any]:
        given = {x.node: Dual(x, seed) for x, seed in zip(variables, seeds)}
        duals = push_forward([x.node for x in call.results], given, call.is_outside)
        return [x.value.node for x in duals] + [apply(SHAPED_BY, x.whole(), x.value).node for x in duals]

    found, count = rebuilt([*call.results, *seeds], work), len(call.results)
    return call.tree.holding(found[:count]), call.tree.holding(found[count:]), *aux


def jacobian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A function that gives each result's derivatives by the arguments `argnums`, in reverse mode.

    Each has its result's axes, and then its argument's.
    """

    def derivatives(*args: Any, **kwargs: Any) -> Any:
        partly, value = _of_arguments(f, argnums, args, kwargs, "jacobian")
        tree, variables = _variables(value, "jacobian", "the argument")
        with recording() as recorder:
            result, aux = _split(partly(tree.holding(variables)), has_aux, "jacobian")

        def of(y: Tensor) -> Any:
            if not dtypes.is_inexact(y.dtype):
                raise DTypeError(f"jacobian: f must return floats, not {y.dtype}")
            if dtypes.is_complex(y.dtype):
                if any(dtypes.is_complex(x.dtype) for x in variables):
                    raise DTypeError("jacobian: of a complex argument, f must return reals; use jvp or vjp")
                return tree_map(complex_of_parts, of(y.real), of(y.imag))
            basis = eye(y.size, dtype=y.dtype).reshape(y.size, *y.shape)
            rows = vmap(lambda seed: gradients([y], [seed], variables))(basis)
            return tree.holding([x.reshape(y.shape + x.shape[1:]) for x in rows])

        outputs, results = tensors_of(result, "jacobian")
        found = outputs.holding(list(map(of, with_prints(recorder, results))))
        return (found, *aux) if aux else found

    return like(f, "jacobian", derivatives)
