"""tinygrad under its JIT. Its kernel search takes minutes for each kernel, and is on only with $JITBEAM."""

from __future__ import annotations

import glob
import os
import shutil
from argparse import Namespace

from harness import Contender

from suite.peers import Forms, Unsupported
from suite.work import Work

os.environ["DEV"] = "CPU"
# It calls `clang`, which Debian may have only under a name with a version.
os.environ.setdefault("CC", shutil.which("clang") or max(glob.glob("/usr/bin/clang-[0-9]*"), default="clang"))

from tinygrad import Device, Tensor, TinyJit
from tinygrad.nn.onnx import OnnxRunner


def forms(work: Work, options: Namespace) -> Forms:
    first, *others = work.calls()
    if others:
        raise Unsupported("it would compile each length of an ONNX model anew")

    def compiled() -> Contender:
        model = OnnxRunner(Tensor(work.onnx(work.attentions[0])).realize())
        inputs = {name: Tensor(array).realize() for name, array in first.items()}
        forward = TinyJit(lambda **inputs: next(iter(model(inputs).values())).contiguous().realize())

        def run() -> Tensor:
            result = forward(**inputs)
            Device["CPU"].synchronize()
            return result

        for _ in range(2):  # the first call runs eagerly, and the second records
            run()
        return Contender(run, Tensor.numpy, lambda: {"JITBEAM": os.environ.get("JITBEAM", "0")})

    return {"": compiled}
