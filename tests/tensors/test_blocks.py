"""GGUF's block formats against the gguf package, and products with them."""

import gguf
import numpy as np
import pytest

import graphc as gc
from graphc.tensors.blocks import FORMATS, decode_blocks

HALVES = {"Q6_K": [208]} | dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))


def random_blocks(rng, name, *shape):
    """Any bytes but for finite scales, and the weights that gguf makes of them."""
    own = FORMATS[name]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // own.size, own.nbytes), "uint8")
    for at in HALVES.get(name, [0]):
        blocks[..., at : at + 2] = (
            rng.normal(0, 0.01, (*blocks.shape[:-1], 1)).astype("float16").view("uint8")
        )
    blocks = blocks.reshape(*shape[:-1], -1)
    return blocks, gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


def test_every_format_decodes_to_the_bits_of_the_gguf_package(device, rng):
    cases = {name: random_blocks(rng, name, 2, 3, 512) for name in FORMATS}
    found = gc.compile({name: decode_blocks(blocks, name) for name, (blocks, _) in cases.items()}, device)()
    assert [
        name for name, (_, expected) in cases.items() if found[name].tobytes() != expected.tobytes()
    ] == []


@pytest.mark.parametrize(
    ("blocks", "name", "error"),
    [(np.zeros(18, "uint8"), "Q2_K", gc.DTypeError), (np.zeros(18), "Q4_0", gc.DTypeError),
     (np.zeros(19, "uint8"), "Q4_0", gc.ShapeError)],
)  # fmt: skip
def test_what_is_no_blocks_is_refused(blocks, name, error):
    with pytest.raises(error, match="decode_blocks"):
        decode_blocks(blocks, name)
