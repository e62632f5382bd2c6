"""Every NVIDIA template is lowered, printed and compiled to PTX, with no GPU."""

import re

import pytest

from tools import dump_kernels, offline_ptx
from tools.sample_programs import SAMPLES

MODELS = [name for name in SAMPLES if not name.startswith("op-")]


@pytest.mark.parametrize(("target", "instruction"), [("wgmma", "wgmma.mma_async"), ("mma", "mma.sync")])
def test_the_kernels_of_the_sample_models_compile(target, instruction):
    recorder, kernels = dump_kernels.TARGETS[target](), {}
    for program in MODELS:
        for body in re.split(r"^kernel ", recorder.text_of(program), flags=re.MULTILINE)[1:]:
            if "__asm__" in body:  # PoCL compiles the others
                kernels.setdefault(re.sub(r"kernel\d+", "NAME", body), f"kernel{len(kernels)}")
    source = "".join("kernel " + body.replace("NAME", name) for body, name in kernels.items())
    ptx = offline_ptx.to_ptx(recorder.preamble + source, optimize=False)
    assert re.findall(r"\.entry (\w+)", ptx) == list(kernels.values())
    assert re.search(rf"^\s*{instruction}", ptx, re.MULTILINE)
