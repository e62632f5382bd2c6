"""`InferenceSession`, with ONNX Runtime's interface."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from graphc.errors import UsageError, needed
from graphc.onnx.caching_runner import CachingRunner
from graphc.onnx.interface import ModelMetadata, NodeArg
from graphc.onnx.providers import Providers, chosen
from graphc.onnx.session_options import RunOptions, SessionOptions

if TYPE_CHECKING:
    from onnx import ModelProto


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
        self._options = options = sess_options or SessionOptions()
        if not hasattr(options, "intra_op_num_threads"):  # ONNX Runtime's own will do too
            raise UsageError(f"InferenceSession: sess_options is a SessionOptions, not {options!r}")
        for name in ("optimized_model_filepath", "enable_profiling"):
            if getattr(options, name):
                warnings.warn(f"InferenceSession writes no file for {name}", stacklevel=2)
        self._runner = CachingRunner(path_or_bytes, getattr(options, "_dims", {}))
        self._compile(providers, provider_options)
        self._places = {output.name: at for at, output in enumerate(self._runner.interface.outputs)}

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
        return deepcopy(self._runner.interface.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return deepcopy(self._runner.interface.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs whose initializer is only a default."""
        return deepcopy(self._runner.interface.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return deepcopy(self._runner.interface.metadata)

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
