"""A session's model, which is imported only if the cache lacks it or a call does not fit its graph."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from graphc.backends import open_device
from graphc.errors import ShapeError
from graphc.onnx import import_cache
from graphc.onnx.files import ModelFile
from graphc.onnx.interface import Interface
from graphc.program.options import check_threads
from graphc.runtime.compilation import Switches
from graphc.runtime.runner import Runner

if TYPE_CHECKING:
    from graphc.onnx.running import ModelRunner


def _model_runner(source: object, dims: Mapping[str, int]) -> ModelRunner:
    from graphc.onnx.reading import Source
    from graphc.onnx.running import ModelRunner

    return ModelRunner(Source(source), dims)


class CachingRunner:
    """As `ModelRunner`, with the same results and errors."""

    interface: Interface  # once it is compiled

    def __init__(self, source: object, dims: Mapping[str, int]) -> None:
        self._dims = dict(dims)
        self._file = file = ModelFile(source) if isinstance(source, str | os.PathLike | bytes) else None
        self._key = file and import_cache.key_of(file, dims)
        self._cached = import_cache.load(self._key, file) if file and self._key else None
        self._full = None if self._cached else _model_runner(file or source, dims)
        self._quick: Runner | None = None

    def compile_for(self, device: str | None, threads: int | None) -> None:
        if self._full:
            self._compile_full(self._full, device, threads)
        elif self._cached:
            check_threads(threads)
            self._quick = Runner(self._cached.trace, open_device(device), Switches(), threads)
            self.interface, self._options = self._cached.interface, (self._quick.device.name, threads)

    def _compile_full(self, full: ModelRunner, device: str | None, threads: int | None) -> None:
        """The first time, its import goes into the cache."""
        file, key = self._file, None if self._cached else self._key
        weights = full.weights(file.data) if file and key else {}
        with import_cache.unread_among(weights) as unread:
            full.compile_for(device, threads)
        self.interface, self._file = full.interface(), None
        if file and key and (trace := full.plain_trace()):
            import_cache.store(key, file, import_cache.Imported(trace, self.interface), weights, unread)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        if (quick := self._quick) and feed.keys() == quick.inputs.keys():
            with suppress(ShapeError):
                return quick.repeated(feed) or quick.run(feed, fetch=True)
        if (full := self._full) is None:
            full = _model_runner(self._file, self._dims)
            full.compile_for(*self._options)
            self._full, self._quick = full, None
        return full.run(feed)
