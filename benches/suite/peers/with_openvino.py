"""OpenVINO in float32, tuned for latency, with static shapes and without copies of inputs or outputs."""

from __future__ import annotations

import sys
from argparse import Namespace
from functools import partial

from harness import Contender

from suite.peers import Forms
from suite.work import Work

sys.modules["openvino.tools.ovc"] = None  # its converter, which reports over the network as it is imported

import openvino  # noqa: E402


def _compiled(work: Work, attention: str, threads: int) -> Contender:
    core, calls = openvino.Core(), work.calls()
    model = core.read_model(work.onnx(attention))
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    if len(calls) > 1:
        return Contender(lambda: [request.infer(inputs, share_inputs=True)[0] for inputs in calls])
    for name, array in calls[0].items():
        request.get_tensor(name).data[...] = array
    # The base class's method skips the Python that sorts out arguments.
    run = partial(super(openvino.InferRequest, request).infer, {}, True, False)
    return Contender(run, lambda _: request.get_output_tensor(0).data)


def forms(work: Work, options: Namespace) -> Forms:
    return {name: partial(_compiled, work, name, options.threads) for name in work.attentions[:2]}
