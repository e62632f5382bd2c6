"""ONNX's own node tests: each passes, or is refused by name for a cause that docs/onnx.md lists."""

import functools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import graphc as gc
from graphc.onnx import backend

SHARDS = 8
KNOWN_CAUSES = re.compile(
    r"graphc has no (string|float[468]\w+|u?int[24]) type|has the type (sequence|optional)|it is a sequence"
    r"|(ImageDecoder|TfIdfVectorizer|DequantizePacked|DeformConv|RoiAlign|Det|MelWeightMatrix|ai\.onnx\.\S+) "
    r".*does not have this op|AveragePool .*runtimes disagree|Scan .*opset 8|DFT .*inverse"
)
EXPECTS_NUMPYS_RANDOM_BITS = re.compile(r"test_bernoulli|test_training_dropout(_default)?(_mask)?$")
ON_OPENCL = [
    "attention_4d_gqa_causal",
    "averagepool_2d_ceil",
    "conv_with_strides_and_asymmetric_padding",
    "convtranspose_pads",
    "dequantizelinear_blocked",
    "div_int16",
    "dynamicquantizelinear",
    "gathernd_example_int32_batch_dim1",
    "gemm_all_attributes",
    "layer_normalization_3d_axis1_epsilon",
    "matmulinteger",
    "mod_mixed_sign_float16",
    "resize_upsample_scales_cubic",
    "scatternd_add",
    "top_k_smallest",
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
    assert len(own) - refused >= 1850 / SHARDS


def test_a_sample_passes_on_opencl():
    for name in ON_OPENCL:
        check(cases()[f"test_{name}"], "opencl")
