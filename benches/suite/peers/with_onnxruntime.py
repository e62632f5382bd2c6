"""ONNX Runtime with all its graph optimizations and static shapes, and with each kind of attention."""

from __future__ import annotations

from argparse import Namespace
from functools import partial

import onnx
import onnxruntime
from harness import Contender

from suite.peers import Forms
from suite.work import Model, Work


def _fused_minilm(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    return optimize_by_fusion(model, "bert", num_heads=12, hidden_size=384).model


def _fused_vit(model: onnx.ModelProto) -> onnx.ModelProto:
    from onnxscript import ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    return ir.to_proto(optimize_for_ort(ir.from_proto(model))[0])


# A session does not find attention by itself. Each of these tools finds it as one exporter writes it.
_FUSERS = {"minilm": _fused_minilm, "vit": _fused_vit}


def _session(model: bytes, work: Work, threads: int) -> Contender:
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    settings.intra_op_num_threads = threads
    calls = work.calls()
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    outputs = [session.get_outputs()[0].name]
    return Contender(lambda: [session.run(outputs, inputs)[0] for inputs in calls])


def forms(work: Work, options: Namespace) -> Forms:
    models = {attention: partial(work.onnx, attention) for attention in work.attentions}
    if isinstance(work, Model) and work.name in _FUSERS:
        models["fused offline"] = lambda: _FUSERS[work.name](
            onnx.load_from_string(work.onnx())
        ).SerializeToString()
    return {
        name: lambda model=model: _session(model(), work, options.threads) for name, model in models.items()
    }
