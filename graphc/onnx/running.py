"""Running a model on whatever a call brings, for the session and the back-end interface.

It is compiled once for every size. What that leaves open is taken from each call: the values of inputs that
decide a shape or a branch, the lengths of sequences, and as a last resort the shapes.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from onnx import TypeProto, ValueInfoProto

from graphc.errors import ShapeError, UsageError
from graphc.importing.refusals import LARGEST_FIXED, UnsupportedError
from graphc.ir.dtypes import Array, DType
from graphc.onnx.boundary import Labelled
from graphc.onnx.importer import Importer, declared_shapes, labels_of
from graphc.onnx.initializers import Initializers, fed_inputs, optional_inputs
from graphc.onnx.interface import Interface, ModelMetadata, NodeArg
from graphc.onnx.narrow import type_name
from graphc.onnx.reading import Source, dtype_of
from graphc.passes.trace import Trace
from graphc.program.ports import Port
from graphc.program.program import Program
from graphc.runtime.binding import dim_value
from graphc.symbolic import Size, dim
from graphc.tensors import creation
from graphc.tensors.storage import Storage

_PROGRAMS_KEPT = 32
_NO_VERSION = 2**63 - 1

Run = Callable[[Mapping[str, Any]], list[Any]]


class _Sizes(enum.Enum):
    DECLARED = enum.auto()
    OWN = enum.auto()  # a dim for each dynamic axis, since ONNX Runtime lets axes of one label differ
    FIXED = enum.auto()


class _Value(NamedTuple):
    data: bytes
    dtype: DType
    shape: tuple[int, ...]


class _Items(NamedTuple):
    shapes: tuple[tuple[Size, ...], ...]


# What a program is compiled for, of one input: its value, a sequence's shapes, its shape, or its absence.
_Fact = _Value | _Items | tuple[Size, ...] | None


def _content(info: ValueInfoProto) -> TypeProto:
    return info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type


def _is_sequence(info: ValueInfoProto) -> bool:
    return bool(_content(info).HasField("sequence_type"))


def _as_tensor(info: ValueInfoProto) -> ValueInfoProto:
    """What a sequence or an optional value holds."""
    held = _content(info)
    return ValueInfoProto(name=info.name, type=held.sequence_type.elem_type if _is_sequence(info) else held)


def _spelt(kind: TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelt(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelt(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({type_name(kind.map_type.key_type)},{_spelt(kind.map_type.value_type)})"
    return f"tensor({type_name(kind.tensor_type.elem_type)})"


def _described(info: ValueInfoProto, found: Port | None = None) -> NodeArg:
    """As it is declared, but for what compiling has `found`."""
    shape: list[int | str | None] = [
        None if x == "" else x for x in labels_of(ValueInfoProto(type=_content(info)))
    ]
    if found is not None:
        labels = shape if len(shape) == len(found.shape) else [None] * len(found.shape)
        shape = [size if isinstance(size, int) else label for size, label in zip(found.shape, labels)]
    return NodeArg(info.name, _spelt(info.type), shape)


def _item(name: str, at: int) -> str:
    return f"{name}[{at}]"


def _flat(feed: Mapping[str, Any]) -> dict[str, Array]:
    sequences = {name: x for name, x in feed.items() if isinstance(x, list)}
    items = {_item(name, at): x for name, own in sequences.items() for at, x in enumerate(own)}
    return {name: x for name, x in feed.items() if name not in sequences} | items


def _shape(info: ValueInfoProto, name: str, shape: tuple[int, ...], sizes: _Sizes) -> tuple[Size, ...]:
    labels: Sequence[int | str] = (
        labels_of(info) if info.type.tensor_type.HasField("shape") else [""] * len(shape)
    )
    if len(labels) != len(shape) or any(isinstance(own, int) and own != n for own, n in zip(labels, shape)):
        raise ShapeError(f"input {name!r} has shape {tuple(labels)}, but the value has shape {shape}")
    return tuple(
        n if sizes is _Sizes.FIXED or isinstance(own, int) else dim(f"{name}_{at}")
        for at, (own, n) in enumerate(zip(labels, shape))
    )


def _compiled(
    initializers: Initializers, device: str | None, threads: int | None, *facts: tuple[str, _Fact]
) -> Run | UnsupportedError:
    """A refusal that a call may lift is returned, so that it is cached too."""
    importer, graph = Importer(initializers, containers=True), initializers.source.model.graph
    infos, constants, shapes = {info.name: info for info in graph.input}, {}, {}
    for name, fact in facts:
        if fact is None:
            importer.inputs[name] = None
        elif isinstance(fact, _Value):
            constants[name] = np.frombuffer(fact.data, fact.dtype).reshape(fact.shape)
        elif infos[name].type.HasField("tensor_type"):
            shapes[name] = fact
        else:
            dtype = dtype_of(_as_tensor(infos[name]).type.tensor_type.elem_type)
            importer.inputs[name] = (
                [creation.input(_item(name, at), shape, dtype) for at, shape in enumerate(fact.shapes)]
                if isinstance(fact, _Items)
                else creation.input(name, fact, dtype)
            )
    try:
        importer.declare(constants, shapes)  # type: ignore[arg-type]
        outputs = importer.outputs({})
    except UnsupportedError as error:
        if error.cure is None:
            raise
        return error.with_traceback(None)
    values = [outputs[info.name] for info in graph.output]
    present = [x for x in values if x is not None]
    if not any(not isinstance(x, list) or x for x in present):
        return lambda feed: [None if x is None else [] for x in values]
    program = Program(present, device, threads=threads)
    is_plain = all(x is not None and not isinstance(x, Labelled) for x in values)
    if is_plain and not constants and not any(x is None for _, x in facts):
        return program
    names = list(map(str, program.inputs))

    def run(feed: Mapping[str, Any]) -> list[Any]:
        results = iter(program({name: feed[name] for name in names}))
        found: list[Any] = [None if x is None else next(results) for x in values]
        return [x.as_dicts(value) if isinstance(x, Labelled) else value for x, value in zip(values, found)]

    return run


class ModelRunner:
    def __init__(self, source: Source, dims: Mapping[str, int] | None = None) -> None:
        self._initializers = Initializers(source)
        self.model = self._initializers.source.model  # without its initializers' data
        graph, defaults = self.model.graph, optional_inputs(self.model)
        for axis in (axis for info in graph.input for axis in info.type.tensor_type.shape.dim):
            if dims and axis.dim_param in dims:
                axis.dim_value = dim_value(axis.dim_param, dims[axis.dim_param])
        self.inputs = fed_inputs(graph)
        self.overridable = [info for info in graph.input if info.name in defaults]
        self._infos = {info.name: info for info in (*self.inputs, *self.overridable)}
        self._names = {info.name for info in self.inputs}
        self._declared = {name: tuple(shape) for name, shape in declared_shapes(graph).items()}
        self._fixed: frozenset[str] = frozenset()

    def check(self) -> None:
        """Raises `UnsupportedError` for a model that no call could run."""
        importer = Importer(self._initializers, containers=True)
        try:
            importer.declare({}, {})
            importer.outputs({})
        except UnsupportedError as error:
            if error.cure is None:
                raise

    def compile_for(self, device: str | None, threads: int | None = None) -> None:
        """It makes the `check` too."""
        programs = lru_cache(_PROGRAMS_KEPT)(partial(_compiled, self._initializers, device, threads))
        general = programs(
            *((x.name, self._declared[x.name]) for x in self.inputs if x.name in self._declared)
        )
        self._programs, self._general = programs, general if callable(general) else None

    def _outputs(self) -> dict[str, Port]:
        """By name, the tensors of the program that serves all calls, if there is one."""
        ports = getattr(self._general, "outputs", [])
        places = {f"output[{at}]": info.name for at, info in enumerate(self.model.graph.output)}
        return {places[port]: port for port in ports if port in places}

    def interface(self) -> Interface:
        model, found = self.model, self._outputs()
        metadata = ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.graph.doc_string,
            model.model_version if model.HasField("model_version") else _NO_VERSION,
            {entry.key: entry.value for entry in model.metadata_props},
        )
        outputs = [_described(info, found.get(info.name)) for info in model.graph.output]
        return Interface(
            [*map(_described, self.inputs)], outputs, [*map(_described, self.overridable)], metadata
        )

    def weights(self, numbers: Container[int]) -> dict[Storage, int]:
        """The leaves among the initializers with these numbers."""
        found = ((self._initializers.tensors[name], at) for name, at in self._initializers.numbers.items())
        return {x.storage: at for x, at in found if at in numbers and x.is_leaf}

    def plain_trace(self) -> Trace | None:
        """Of the program that serves all calls, if it takes and gives nothing but arrays."""
        program: Any = self._general
        is_plain = len(self._outputs()) == len(self.model.graph.output) and not program._codecs.are_needed
        return program._runner.trace if is_plain and program._runner.inputs.keys() == self._names else None

    def _arrays(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := [name for name in feed if name not in self._infos]:
            raise UsageError(f"run: the model has no input {unknown[0]!r}; it takes {list(self._infos)}")
        arrays: dict[str, Any] = {}
        for name, info in self._infos.items():
            if (value := feed.get(name)) is not None:
                if _is_sequence(info) and not isinstance(value, list | tuple):
                    raise UsageError(f"run: the input {name!r} is a sequence, so it takes a list of arrays")
                arrays[name] = list(map(np.asarray, value)) if _is_sequence(info) else np.asarray(value)
            elif name in self._names:
                if not info.type.HasField("optional_type"):
                    names = [info.name for info in self.inputs]
                    raise UsageError(f"run: no value for {name!r}; the model takes the inputs {names}")
                arrays[name] = None
        return arrays

    def _fact(self, name: str, value: Any, sizes: _Sizes) -> _Fact:
        info = _as_tensor(self._infos[name])
        if isinstance(value, list):
            return _Items(tuple(_shape(info, _item(name, at), x.shape, sizes) for at, x in enumerate(value)))
        if value is None:
            return None
        shape = _shape(info, name, value.shape, sizes)
        if name in self._fixed:
            return _Value(value.tobytes(), value.dtype, value.shape)
        return self._declared.get(name, shape) if sizes is _Sizes.DECLARED else shape

    def _run(self, arrays: Mapping[str, Any], sizes: _Sizes) -> list[Any] | UnsupportedError:
        run = self._programs(*((name, self._fact(name, x, sizes)) for name, x in arrays.items()))
        return run(_flat(arrays)) if callable(run) else run

    def _shares_labels(self) -> bool:
        dims = [size for shape in self._declared.values() for size in shape if not isinstance(size, int)]
        return len(set(dims)) < len(dims)

    def _at_dynamic_sizes(self, arrays: Mapping[str, Any]) -> list[Any] | UnsupportedError | None:
        for sizes in [_Sizes.DECLARED] + [_Sizes.OWN] * self._shares_labels():
            with suppress(ShapeError):
                return self._run(arrays, sizes)
        return None

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        """The outputs in the graph's order. A sequence is a list, and an absent optional value is None."""
        if self._general and feed.keys() == self._names:
            try:
                return self._general(feed)
            except ShapeError:
                pass
        arrays = self._arrays(feed)
        while True:
            if isinstance(found := self._at_dynamic_sizes(arrays), list):
                return found
            if isinstance(found := self._run(arrays, _Sizes.FIXED), list):
                return found
            cure = found.cure or frozenset()
            deciding = [arrays.get(name) for name in cure]
            if not cure or not all(isinstance(x, np.ndarray) and x.size <= LARGEST_FIXED for x in deciding):
                raise type(found)(str(found), found.cure)
            self._fixed |= cure
