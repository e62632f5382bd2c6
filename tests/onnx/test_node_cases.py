"""ONNX's own back-end tests: each passes, or is refused by name for a cause that docs/onnx.md lists."""

import dataclasses
import functools
import os
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import graphc as gc
from graphc.onnx import backend
from graphc.onnx.initializers import fed_inputs

SHARDS = 8
KNOWN_CAUSES = re.compile(
    r"(ImageDecoder|TfIdfVectorizer|DequantizePacked|String\w+|RegexFullMatch) .*does not have this op"
    r"|AveragePool .*runtimes disagree|DFT .*inverse"
)
EXPECTS_NUMPYS_RANDOM_BITS = re.compile(r"test_bernoulli|test_training_dropout(_default)?(_mask)?$")
ON_OPENCL = [
    "attention_4d_gqa_causal",
    "averagepool_2d_ceil",
    "cast_FLOAT16_to_FLOAT8E5M2FNUZ",
    "conv_with_strides_and_asymmetric_padding",
    "convtranspose_pads",
    "dequantizelinear_blocked",
    "det_nd",
    "div_int16",
    "dynamicquantizelinear",
    "gathernd_example_int32_batch_dim1",
    "gemm_all_attributes",
    "layer_normalization_3d_axis1_epsilon",
    "matmulinteger",
    "mod_mixed_sign_float16",
    "resize_upsample_scales_cubic",
    "roialign_aligned_true",
    "scatternd_add",
    "top_k_smallest",
]
LIGHT_MODELS = [
    case
    for case in sorted(load_model_tests(kind="real"), key=lambda case: case.name)
    if os.environ.get("GRAPHC_TEST_ALL_MODELS") or case.model_name in ("squeezenet", "shufflenet")
]


@functools.cache
def cases():
    """Making them takes seconds, so that waits until a test runs."""
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def arrays(items):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in items]


def check(case, device):
    prepared = backend.prepare(case.model, device)
    for inputs, outputs in case.data_sets:
        found, expected = prepared.run(arrays(inputs)), arrays(outputs)
        if case.name == "test_loop16_seq_none":  # ONNX's runner cannot compare a scalar in a sequence
            (found,), (expected,) = found, expected
        if EXPECTS_NUMPYS_RANDOM_BITS.match(case.name):
            found, expected = ([np.zeros_like(x) for x in side] for side in (found, expected))
        Runner.assert_similar_outputs(expected, found, case.rtol, case.atol)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_cases_pass_or_are_refused_by_name(shard):
    own, refused, failed = sorted(cases())[shard::SHARDS], 0, {}
    for name in own:
        try:
            check(cases()[name], "CPU")
        except gc.onnx.UnsupportedError as error:
            refused += 1
            if not KNOWN_CAUSES.search(str(error)):
                failed[name] = error
        except Exception as error:
            failed[name] = error
    assert not failed
    assert len(own) - refused >= 2110 / SHARDS


def test_a_sample_passes_on_opencl():
    for name in ON_OPENCL:
        check(cases()[f"test_{name}"], "opencl")


def test_the_simple_models_pass_but_for_those_on_text():
    simple = [case for case in load_model_tests(kind="simple") if "strnorm" not in case.name]
    assert len(simple) >= 17
    for case in simple:
        folder = Path(case.model_dir)
        data = [
            [list(map(onnx.load_tensor, sorted(own.glob(f"{side}_*.pb")))) for side in ("input", "output")]
            for own in folder.glob("test_data_set_*")
        ]
        assert data
        check(dataclasses.replace(case, model=onnx.load(folder / "model.onnx"), data_sets=data), "CPU")


@pytest.mark.parametrize("case", LIGHT_MODELS, ids=lambda case: case.model_name)
def test_the_light_real_models_pass(case):
    """They come with the package, and make their weights with ConstantOfShape."""
    path = Path(onnx.__file__).parent.parent / case.url
    model = onnx.load(path)
    inputs = [
        Runner.generate_dummy_data(x, seed=0, name=case.model_name, random=False)
        for x in fed_inputs(model.graph)
    ]
    outputs = [onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb"))]
    check(dataclasses.replace(case, model=model, data_sets=[(inputs, outputs)]), "CPU")
