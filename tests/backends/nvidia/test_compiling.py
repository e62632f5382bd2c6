"""Every NVIDIA template is lowered, printed and checked by clang, and each instruction reaches PTX."""

import re

import pytest

from tests.slow import WITH_SLOW_CASES
from tools import dump_kernels, offline_ptx
from tools.sample_programs import SAMPLES

MODELS = [name for name in SAMPLES if not name.startswith("op-")]


def covering(bodies):
    """Short kernels that have every instruction between them."""
    seen = set()
    for body in sorted(bodies, key=len):
        instructions = set(re.findall(r'__asm__[ \w]*\("(?://sm_90a )?([^%"]*)', body))
        if WITH_SLOW_CASES or instructions - seen:
            seen |= instructions
            yield body


@pytest.mark.parametrize(("target", "instruction"), [("wgmma", "wgmma.mma_async"), ("mma", "mma.sync")])
def test_the_kernels_of_the_sample_models_compile(target, instruction):
    recorder, kernels = dump_kernels.TARGETS[target](), {}
    for program in MODELS:
        for body in re.split(r"^kernel ", recorder.text_of(program), flags=re.MULTILINE)[1:]:
            if "__asm__" in body:  # PoCL compiles the others
                kernels.setdefault(re.sub(r"kernel\d+", "NAME", body), f"kernel{len(kernels)}")

    def source_of(bodies):
        return recorder.preamble + "".join("kernel " + body.replace("NAME", kernels[body]) for body in bodies)

    offline_ptx.check(source_of(kernels))
    chosen = list(covering(kernels))
    ptx = offline_ptx.to_ptx(source_of(chosen), optimize=False)
    assert re.findall(r"\.entry (\w+)", ptx) == [kernels[body] for body in chosen]
    assert re.search(rf"^\s*{instruction}", ptx, re.MULTILINE)
