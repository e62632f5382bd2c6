"""onnxruntime, as a second opinion on an ONNX file's results and speed."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from graphc.backends.llvm.pool import usable_cores
from graphc.cli.call import Call
from graphc.cli.subject import Subject
from graphc.cli.terminal import step, table
from graphc.ir.dtypes import Array
from graphc.program.experiment import Difference
from graphc.program.rehearsal import tolerances
from graphc.report.error import largest_error, nmse


@dataclass(frozen=True)
class Opinion:
    """`run` calls onnxruntime again on the same inputs. If it did not run at all, `problem` says why."""

    problem: str | None
    run: Callable[[], object] | None = None
    outputs: list[Difference] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    @property
    def facts(self) -> dict[str, Any]:
        rows = [asdict(output) | {"ok": output.ok} for output in self.outputs]
        return {"ok": None if self.problem else self.ok, "problem": self.problem, "outputs": rows}

    def __str__(self) -> str:
        if self.problem:
            return f"not checked against onnxruntime: {self.problem}"
        rows = [
            [
                row.name,
                *(f"{x:.2g}" for x in (row.nmse, row.tolerance, row.largest_error)),
                "differs" * (not row.ok),
            ]
            for row in self.outputs
        ]
        verdict = f"graphc and onnxruntime {'agree' if self.ok else 'DIFFER'}"
        return f"{verdict}\n" + table([["", "NMSE", "allowed", "largest error", ""], *rows])


def _session(subject: Subject) -> Any:
    onnxruntime = importlib.import_module("onnxruntime")

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = subject.options.threads or usable_cores()
    settings.log_severity_level = 4  # what matters comes back as an exception
    return onnxruntime.InferenceSession(str(subject.options.model), settings, ["CPUExecutionProvider"])


def _feeds(subject: Subject, call: Call) -> dict[str, Array]:
    return {name: call.values[name] for name in subject.inputs if name in call.values}


def second_opinion(subject: Subject, call: Call) -> Opinion:
    if not subject.is_onnx:
        return Opinion("it is not an ONNX file")
    if not subject.options.peer:
        return Opinion("--no-onnxruntime was given")
    if importlib.util.find_spec("onnxruntime") is None:
        return Opinion("it is not installed; pip install onnxruntime")
    found = subject.run(call.values)
    try:
        with step("running onnxruntime"):
            run = partial(_session(subject).run, list(found), _feeds(subject, call))
            expected = run()
    except Exception as error:  # its errors share no base class
        return Opinion(f"it cannot run this model: {str(error).strip():.300}")
    if any(leaf["storage"].random for leaf in subject.trace.leaves):
        return Opinion("the model draws random numbers", run)
    allowed, chosen = tolerances(subject.trace, whole_model=True), subject.options.tolerance
    outputs = [
        Difference(
            name,
            nmse(wanted, result),
            largest_error(wanted, result) if wanted.shape == result.shape else np.inf,
            allowed[at] if chosen is None else chosen,
        )
        for at, ((name, result), wanted) in enumerate(zip(found.items(), expected))
    ]
    return Opinion(None, run, outputs)
