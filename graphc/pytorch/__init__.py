"""A back end for `torch.compile`, and `from_torch`. Each imports torch when it is called."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphc.errors import needed
from graphc.importing.model import Model
from graphc.program.program import Program

__all__ = ["backend", "programs"]


def backend(
    module: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Any:
    """What `torch.compile(model, backend="graphc")` calls. Inductor's `mode` has no meaning here.

    `options` may have `strict`, which makes an op that graphc lacks an error, `device`, `math` and
    `pack_weights`.
    """
    from graphc.pytorch.compiler import Options, compiled

    return compiled(module, example_inputs, Options.of(options))


def programs() -> list[Program]:
    """Those that `torch.compile` has made and still holds, oldest first. `explain` shows their kernels."""
    from graphc.pytorch.calls import LIVING

    return [call.program for reference in list(LIVING.values()) if (call := reference())]


def from_torch(
    module: Any,
    inputs: Mapping[str, Any] | None = None,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
) -> Model:
    """A PyTorch module in evaluation mode, or an `ExportedProgram`, with a copy of its weights.

    `inputs` has an example for each argument of `forward`, by its name or else in order. A Python number,
    a str or None is passed on as it is, and is no input. `dynamic` names the axes that may take any size,
    as in `{"ids": {0: "batch", 1: "seq"}}`. An `ExportedProgram` needs neither.
    """
    needed("torch", "gc.from_torch")
    from graphc.pytorch.importer import imported

    return imported(module, inputs, {} if dynamic is None else dynamic)
