"""`InferenceSession`, with ONNX Runtime's interface."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graphc.errors import UsageError, needed
from graphc.onnx.providers import Providers, chosen
from graphc.onnx.session_options import RunOptions, SessionOptions

if TYPE_CHECKING:
    from onnx import ModelProto, TypeProto, ValueInfoProto

    from graphc.program.ports import Port

_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. An axis is a size, a label or None, and a type is such as "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _spelt(kind: TypeProto) -> str:
    from graphc.onnx.narrow import type_name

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
    from graphc.onnx.importer import labels_of

    own = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
    shape: list[int | str | None] = [None if x == "" else x for x in labels_of(type(info)(type=own))]
    if found is not None:
        labels = shape if len(shape) == len(found.shape) else [None] * len(found.shape)
        shape = [size if isinstance(size, int) else label for size, label in zip(found.shape, labels)]
    return NodeArg(info.name, _spelt(info.type), shape)


class InferenceSession:
    """A compiled ONNX model that takes the place of ONNX Runtime's class of this name.

    The first of the `providers` that this machine has chooses the device. Further keywords have no effect.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | ModelProto,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        needed("onnx", "InferenceSession")
        from graphc.onnx.reading import Source
        from graphc.onnx.running import ModelRunner

        self._options = options = sess_options or SessionOptions()
        if not hasattr(options, "intra_op_num_threads"):  # ONNX Runtime's own will do too
            raise UsageError(f"InferenceSession: sess_options is a SessionOptions, not {options!r}")
        for name in ("optimized_model_filepath", "enable_profiling"):
            if getattr(options, name):
                warnings.warn(f"InferenceSession writes no file for {name}", stacklevel=2)
        self._runner = ModelRunner(Source(path_or_bytes), getattr(options, "_dims", {}))
        self._places = {info.name: at for at, info in enumerate(self._runner.model.graph.output)}
        self._compile(providers, provider_options)

    def _compile(self, providers: Providers | None, options: Sequence[Mapping[str, Any]] | None) -> None:
        choice, threads = chosen(providers, options), self._options.intra_op_num_threads
        self._runner.compile_for(choice.device, threads if threads > 0 else None)
        self._providers = choice.options

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs with these names, or all of them for None. `input_feed` has the inputs by name."""
        if type(input_feed) is not dict and not isinstance(input_feed, Mapping):
            raise UsageError(
                f"run: input_feed is a dict from names to arrays, not a {type(input_feed).__name__}"
            )
        if run_options and run_options.terminate:
            raise UsageError("run: the run's options say to terminate")
        if not output_names:
            return self._runner.run(input_feed)
        if isinstance(output_names, str) or not all(map(self._places.__contains__, output_names)):
            raise UsageError(
                f"run: output_names is None or a list among {list(self._places)}, not {output_names!r}"
            )
        results = self._runner.run(input_feed)
        return [results[self._places[name]] for name in output_names]

    def get_inputs(self) -> list[NodeArg]:
        """Those that have no initializer."""
        return list(map(_described, self._runner.inputs))

    def get_outputs(self) -> list[NodeArg]:
        found = self._runner.outputs()
        return [_described(info, found.get(info.name)) for info in self._runner.model.graph.output]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs whose initializer is only a default."""
        return list(map(_described, self._runner.overridable))

    def get_modelmeta(self) -> ModelMetadata:
        model = self._runner.model
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.graph.doc_string,
            model.model_version if model.HasField("model_version") else _NO_VERSION,
            {entry.key: entry.value for entry in model.metadata_props},
        )

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        """The one that runs the model comes first, and the CPU's last."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._providers.items()}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Compile for another device."""
        self._compile(providers, provider_options)

    def disable_fallback(self) -> None:
        """A run never moves to another device."""

    enable_fallback = disable_fallback
