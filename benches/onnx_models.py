"""Holds the large ONNX models against ONNX Runtime: one compile for each file, run at several sizes."""

from __future__ import annotations

import argparse
import re
import sys

import exports

import graphc as gc

TOLERANCE = 1e-8
_TEXT_SIZES = [(1, 1, 0), (1, 16, 0), (3, 37, 5), (2, 1, 40)]  # batch, seq, past
_OTHER_SIZES = [(1,), (2,)]


def check(name: str, exporter: str, device: str | None, threads: int | None) -> bool:
    import onnxruntime

    path = exports.path(name, exporter)
    program = gc.compile(gc.onnx.load(path).outputs, device, threads=threads)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    session = onnxruntime.InferenceSession(path, options)
    errors = []
    for sizes in _TEXT_SIZES if "input_ids" in program.inputs else _OTHER_SIZES:
        feed = exports.inputs(name, *sizes)
        if "attention_mask" in feed:  # the first text is padded
            feed["attention_mask"][0, feed["attention_mask"].shape[1] // 2 + 1 :] = 0
        pairs = zip(session.run(None, feed), program(feed).values(), strict=True)
        errors += [gc.testing.nmse(expected, found) for expected, found in pairs]
    is_close = all(error <= TOLERANCE for error in errors)
    recognised = ", ".join(re.findall(r"recognise_(\w+(?: x\d+)?)", program.explain()))
    print(
        f"{name:<11}{exporter:<12}{'ok' if is_close else 'DIFFERS':<8}NMSE {max(errors):.0e}"
        f"{program.stats.kernels:>5} launches  {recognised}",
        flush=True,
    )
    return is_close


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=exports.MODELS, default=exports.MODELS)
    parser.add_argument("--exporters", nargs="+", choices=exports.EXPORTERS, default=exports.EXPORTERS)
    parser.add_argument("--device")
    parser.add_argument("--threads", type=int)
    chosen = parser.parse_args()
    results = [
        check(name, exporter, chosen.device, chosen.threads)
        for name in chosen.models
        for exporter in (["published"] if name == "minilm" else chosen.exporters)
    ]
    sys.exit(not all(results))
