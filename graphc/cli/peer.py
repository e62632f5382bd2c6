"""onnxruntime, as a second opinion on an ONNX file's results and speed."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from graphc.cli.call import Call
from graphc.cli.subject import Subject
from graphc.cli.terminal import step, table
from graphc.ir.dtypes import Array
from graphc.ir.elementwise import ROUND
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.sources import ARGUMENT
from graphc.program.codecs import codes_for
from graphc.program.experiment import Difference
from graphc.program.rehearsal import tolerances
from graphc.report.error import largest_error, nmse
from graphc.system.quotas import usable_cores
from graphc.tensors.encodings import ENCODED


@dataclass(frozen=True)
class Opinion:
    """`run` calls onnxruntime again on the same inputs. If it did not run at all, `problem` says why."""

    problem: str | None
    run: Callable[[], object] | None = None
    outputs: list[Difference] = field(default_factory=list)
    remark: str | None = None

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    @property
    def facts(self) -> dict[str, Any]:
        rows = [asdict(output) | {"ok": output.ok} for output in self.outputs]
        return {
            "ok": None if self.problem else self.ok,
            "problem": self.problem,
            "outputs": rows,
            "remark": self.remark,
        }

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
        return (
            f"{verdict}\n"
            + table([["", "NMSE", "allowed", "largest error", ""], *rows])
            + f"\n{self.remark}" * bool(self.remark)
        )


def _session(subject: Subject, *, optimize: bool = True) -> Any:
    onnxruntime = importlib.import_module("onnxruntime")

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = subject.options.threads or usable_cores()
    settings.log_severity_level = 4  # what matters comes back as an exception
    if not optimize:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(subject.options.model), settings, ["CPUExecutionProvider"])


def _feeds(subject: Subject, call: Call) -> dict[str, Array]:
    return {name: call.values[name] for name in subject.inputs if name in call.values} | subject.fixed.values


def _as_held(subject: Subject, results: Sequence[Any]) -> list[Array]:
    """onnxruntime's results as a graph holds them: a classifier's dicts as rows, and strings as codes."""

    def held(node: Node, result: Any) -> Any:
        if isinstance(result, list):
            return np.array([list(row.values()) for row in result], node.dtype)
        return codes_for(result, node["encoding"], "output", {}) if node.op is ENCODED else result

    return list(map(held, subject.program._written.outputs, results))


def _differences(subject: Subject, found: Mapping[str, Array], expected: Sequence[Array]) -> list[Difference]:
    allowed, chosen = tolerances(subject.trace, whole_model=True), subject.options.tolerance
    return [
        Difference(
            name,
            nmse(wanted, result),
            largest_error(wanted, result) if wanted.shape == result.shape else np.inf,
            allowed[at] if chosen is None else chosen,
        )
        for at, ((name, result), wanted) in enumerate(zip(found.items(), expected))
    ]


def _rounds_activations(subject: Subject) -> bool:
    graph, from_inputs = subject.trace.graph, set[Node]()
    for node in walk(graph.roots):
        is_input = node.op is ARGUMENT and subject.trace.leaves[node["number"]]["storage"].name
        if is_input or not from_inputs.isdisjoint(node.inputs):
            from_inputs.add(node)
    return any(node.op is ROUND for node in from_inputs)


def _reconsidered(
    subject: Subject, call: Call, found: Mapping[str, Array], first: Opinion, expected: Sequence[Array]
) -> Opinion:
    """onnxruntime's optimizations round otherwise, and its 8-bit kernels saturate on some CPUs."""
    try:
        with step("running onnxruntime without its optimizations"):
            plain = _as_held(
                subject, _session(subject, optimize=False).run(list(found), _feeds(subject, call))
            )
    except Exception:  # the first opinion stands
        return first
    spread = f"an NMSE of {max(map(nmse, plain, expected)):.2g}"
    second = replace(first, outputs=_differences(subject, found, plain))
    if second.ok:
        return replace(
            second,
            remark=f"That is onnxruntime without its optimizations, which change its own result by {spread}.",
        )
    if not _rounds_activations(subject):
        return first
    return replace(
        first,
        remark="This model rounds its activations: one last bit can move a value to the next code,\n"
        "and later layers spread that. With and without its optimizations, onnxruntime differs\n"
        f"from itself by {spread}. Set --tolerance to suit.",
    )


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
            expected = _as_held(subject, run())
    except Exception as error:  # its errors share no base class
        return Opinion(f"it cannot run this model: {str(error).strip():.300}")
    if any(leaf["storage"].random for leaf in subject.trace.leaves):
        return Opinion("the model draws random numbers", run)
    opinion = Opinion(None, run, _differences(subject, found, expected))
    return opinion if opinion.ok else _reconsidered(subject, call, found, opinion, expected)
