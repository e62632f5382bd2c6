"""ONNX Runtime with all its graph optimizations and static shapes, and with each kind of attention."""

from __future__ import annotations

from argparse import Namespace
from functools import partial

import onnx
import onnxruntime
from harness import Contender

from suite.peers import Forms
from suite.work import Model, Work

_TRANSFORMERS = {"minilm": ("bert", 12, 384), "vit": ("vit", 12, 768)}  # kind, heads and width


def _fused(work: Model) -> bytes:
    """By its optimizer for transformers, which finds patterns that a session does not look for."""
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    return optimize_by_fusion(
        onnx.load_from_string(work.onnx()), *_TRANSFORMERS[work.name]
    ).model.SerializeToString()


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
    if isinstance(work, Model) and work.name in _TRANSFORMERS:
        models["fused offline"] = partial(_fused, work)
    return {
        name: lambda model=model: _session(model(), work, options.threads) for name, model in models.items()
    }
