"""Writing ONNX nodes: values with operators, in a graph or in the body of a loop or a branch."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.onnx.exporting.kernels import kernel_dtype
from graphc.symbolic import Shape

Operand: TypeAlias = "Value | float"


@dataclass(frozen=True, eq=False)
class Value:
    """An ONNX tensor. Its operators are ONNX's ops, so they broadcast, and `/` truncates integers."""

    builder: Builder
    name: str
    dtype: DType
    number: Any = None  # its value, if it is a constant without axes
    transposes: tuple[Value, tuple[int, ...]] | None = None  # its source and the axes, if it is a `Transpose`

    def cast(self, dtype: DType) -> Value:
        """ONNX's `Cast`, which is undefined for floats beyond an integer's range."""
        if dtype == self.dtype:
            return self
        if self.number is not None:
            return self.builder.constant(dtypes.convert(np.array(self.number, self.dtype), dtype))
        if self.transposes and dtypes.is_float(dtype):
            # ONNX Runtime's optimizer crashes on some products of a `Cast` of a `Transpose`.
            return self.transposes[0].cast(dtype).transposed(self.transposes[1])
        return self.builder.node("Cast", self, dtype=dtype, to=helper.np_dtype_to_tensor_dtype(dtype))

    def transposed(self, axes: Sequence[int]) -> Value:
        if self.transposes:
            source, first = self.transposes
            return source.transposed([first[axis] for axis in axes])
        if list(axes) == sorted(axes):
            return self
        return replace(self.op("Transpose", perm=list(axes)), transposes=(self, tuple(axes)))

    def widened(self) -> Value:
        return self.cast(dtypes.working(self.dtype))

    def op(
        self, name: str, *others: Value | Sequence[int], gives: DType | None = None, **given: Any
    ) -> Value:
        """An op on this value, in a dtype that has a kernel. `others` are inputs of types of their own."""
        wide = self.cast(kernel_dtype(name, self.dtype))
        result = self.builder.node(name, wide, *others, dtype=gives or wide.dtype, **given)
        return result if gives else result.cast(self.dtype)

    def combined(self, name: str, other: Operand, gives: DType | None = None, **attributes: Any) -> Value:
        """An op on two values of one dtype."""
        right = self.like(other).cast(kernel_dtype(name, self.dtype))
        return self.op(name, right, gives=gives, **attributes)

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.builder.constant(np.array(other, self.dtype))

    def __add__(self, other: Operand) -> Value:
        return self.combined("Add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.combined("Sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self.combined("Mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.combined("Div", other)

    def __neg__(self) -> Value:
        return self.op("Neg")

    def __abs__(self) -> Value:
        return self if self.dtype in dtypes.UNSIGNED else self.op("Abs")

    def __lt__(self, other: Operand) -> Value:
        return self.combined("Less", other, dtypes.bool_)

    def __le__(self, other: Operand) -> Value:
        return self.combined("LessOrEqual", other, dtypes.bool_)

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Value:
        return self.like(other) <= self

    def _logical(self, name: str) -> str:
        return name if self.dtype == dtypes.bool_ else f"Bitwise{name}"

    def __and__(self, other: Operand) -> Value:
        return self.combined(self._logical("And"), other)

    def __or__(self, other: Operand) -> Value:
        return self.combined(self._logical("Or"), other)

    def __xor__(self, other: Operand) -> Value:
        return self.combined(self._logical("Xor"), other)

    def __invert__(self) -> Value:
        return self.op(self._logical("Not"))

    def equals(self, other: Operand) -> Value:
        return self.combined("Equal", other, dtypes.bool_)

    def isnan(self) -> Value:
        return self.op("IsNaN", gives=dtypes.bool_)

    def at_least(self, other: Operand) -> Value:
        return self.combined("Max", other)

    def at_most(self, other: Operand) -> Value:
        return self.combined("Min", other)

    def unless(self, condition: Value, other: Operand) -> Value:
        """`other` where the condition holds. ONNX Runtime turns a -0.0 of `other` into 0.0."""
        wide = kernel_dtype("Where", self.dtype)
        choices = self.like(other).cast(wide), self.cast(wide)
        return self.builder.node("Where", condition, *choices, dtype=wide).cast(self.dtype)


class Subgraph(NamedTuple):
    proto: onnx.GraphProto
    captured: frozenset[str]  # the names that it reads from outside


class _Step(NamedTuple):
    proto: onnx.NodeProto
    reads: frozenset[str]
    is_check: bool


@dataclass
class Scope:
    """One graph, while it is written."""

    steps: list[_Step] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    made: set[str] = field(default_factory=set)  # by its steps
    renamed: dict[str, str] = field(default_factory=dict)  # the values that are its outputs
    types: dict[str, onnx.ValueInfoProto] = field(default_factory=dict)
    known: dict[Hashable, Value] = field(default_factory=dict)  # so that nothing is written twice


def described(value: Value, shape: Shape) -> onnx.ValueInfoProto:
    sizes = [size if isinstance(size, int) else str(size) for size in shape]
    return helper.make_tensor_value_info(value.name, helper.np_dtype_to_tensor_dtype(value.dtype), sizes)


def _rename(graph: onnx.GraphProto, renamed: Mapping[str, str]) -> None:
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
        for attribute in node.attribute:
            _rename(attribute.g, renamed)


class Builder:
    def __init__(self, reserved: Iterable[str]) -> None:
        self.scope = Scope()
        self.domains: set[str] = set()  # those beside ONNX's own
        self._reserved, self._serials = set(reserved), count()

    def fresh(self, stem: str, dtype: DType) -> Value:
        names = (f"{stem}_{serial}" for serial in self._serials)
        return Value(self, next(name for name in names if name not in self._reserved), dtype)

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        outer, self.scope = self.scope, scope
        yield scope
        self.scope = outer

    def constant(self, array: Array) -> Value:
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self.scope.known:
            name = self.fresh("constant", array.dtype).name
            self.scope.constants[name] = array
            self.scope.known[key] = Value(self, name, array.dtype, None if array.ndim else array.item())
        return self.scope.known[key]

    def integers(self, numbers: int | Sequence[int]) -> Value:
        return self.constant(np.array(numbers, dtypes.int64))

    def write(
        self,
        op: str,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        *,
        check: str | None = None,
        domain: str | None = None,
        **attributes: Any,
    ) -> None:
        """A node that is a `check` has that text as its name, and stays though nothing reads it."""
        names = [x.name for x in inputs]
        bodies = {name: body for name, body in attributes.items() if isinstance(body, Subgraph)}
        attributes |= {name: body.proto for name, body in bodies.items()}
        name = f"{check} ({outputs[0].name})" if check else outputs[0].name
        proto = helper.make_node(op, names, [x.name for x in outputs], name, domain=domain, **attributes)
        reads = frozenset(names).union(*(body.captured for body in bodies.values()))
        self.scope.steps.append(_Step(proto, reads, check is not None))
        self.scope.made.update(proto.output)
        self.domains.update([domain] if domain else [])

    def node(self, op: str, *inputs: Value | Sequence[int], dtype: DType, **attributes: Any) -> Value:
        """A node with one result, which its inputs decide."""
        values = [x if isinstance(x, Value) else self.integers(x) for x in inputs]
        key = (op, *(x.name for x in values), repr(attributes))
        if key not in self.scope.known:
            result = self.scope.known[key] = self.fresh(op, dtype)
            self.write(op, values, [result], **attributes)
        return self.scope.known[key]

    def forbid(self, condition: Value, complaint: str) -> None:
        """Fail the run if any of `condition` is true. ONNX has no assertion, so this reads out of range."""
        inputs = self.integers([0]), condition.cast(dtypes.int64)
        self.write("Gather", inputs, [self.fresh("check", dtypes.int64)], check=complaint)

    def result(self, value: Value, shape: Shape, name: str | None = None) -> onnx.ValueInfoProto:
        """A graph's output must be a value of its own."""
        own = self.fresh("result", value.dtype) if name is None else Value(self, name, value.dtype)
        if value.name in self.scope.made and value.name not in self.scope.renamed:
            self.scope.renamed[value.name] = own.name
        else:
            self.write("Identity", [value], [own])
        return described(own, shape)

    def graph(
        self, name: str, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
    ) -> Subgraph:
        """The current scope, without what no output or check needs."""
        scope, needed, kept = self.scope, {*self.scope.renamed, *(x.name for x in outputs)}, []
        for step in reversed(scope.steps):
            if step.is_check or not needed.isdisjoint(step.proto.output):
                needed |= step.reads
                kept.append(step.proto)
        kept.reverse()
        made = [output for node in kept for output in node.output]
        constants = [numpy_helper.from_array(x, key) for key, x in scope.constants.items() if key in needed]
        types = [scope.types[key] for key in made if key in scope.types and key not in scope.renamed]
        proto = helper.make_graph(kept, name, inputs, outputs, constants, value_info=types)
        _rename(proto, scope.renamed)
        own = (x.name for x in (*inputs, *outputs))
        return Subgraph(proto, frozenset(needed.difference(made, scope.constants, own)))
