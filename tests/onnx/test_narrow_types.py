"""Narrow floats, narrow integers and strings pass through programs, whose graphs convert them."""

import json
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest

import graphc as gc
from graphc.cli import main

FLOAT8 = ["float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz"]
INTEGERS = ["int4", "uint4", "int2", "uint2"]


def number_of(name):
    return onnx.TensorProto.DataType.Value(name.upper())


def dtype_of(name):
    return onnx.helper.tensor_dtype_to_np_dtype(number_of(name))


def every_value(name):
    limits = (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(dtype_of(name))
    return np.arange(2**limits.bits, dtype="uint8").view(dtype_of(name))


def compiled(model, device="cpu"):
    return gc.compile(gc.onnx.load(model).outputs, device)


def assert_same(found, expected):
    assert found.dtype == expected.dtype
    found, expected = found.astype("float32"), expected.astype("float32")
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("name", [*FLOAT8, "float4e2m1", "float6e2m3", "float6e3m2"])
def test_floats_convert_as_in_ml_dtypes(name, device, parse):
    to = number_of(name)
    text = f"""(float[n] x, {name}[m] codes) => ({name}[n] plain, {name}[n] clipped, float[m] wide) {{
        plain = Cast<to={to}, saturate=0>(x) clipped = Cast<to={to}>(x) wide = Cast<to=1>(codes) }}"""
    codes = every_value(name)
    values = np.unique(codes.astype("float32"))
    values = values[np.isfinite(values)]
    ties = np.append((values[1:] + values[:-1]) / 2, values[-1] + (values[-1] - values[-2]) / 2)
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    special = [-0.0, 1e-40, -1e-30, 3e38, np.inf, -np.inf] + [np.nan] * (name in FLOAT8)
    x = np.concatenate([values, ties, *near, special], dtype="float32")
    found = compiled(parse(text, 25), device)(x=x, codes=codes)
    assert_same(found["wide"], codes.astype("float32"))
    assert_same(found["clipped"], x.clip(values[0], values[-1]).astype(codes.dtype))
    assert_same(found["plain"], x.astype(codes.dtype))


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_exponents_round_as_in_onnx(mode, device, parse):
    text = f'(float[n] x) => (float8e8m0[n] y) {{ y = Cast<to=24, round_mode="{mode}">(x) }}'
    x = np.outer(2.0 ** np.arange(-130, 128), [1, 1.1, 1.5, 1.9]).astype("float32").ravel()
    x = np.append(x, np.float32([0, np.nan]))
    found = compiled(parse(text, 25), device)(x=x)["y"]
    assert_same(found, onnx.numpy_helper.to_float8e8m0(x, round_mode=mode))


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_convert_as_in_onnx_runtime(name, parse, agrees, device):
    text = f"""(float[n] x, int32[m] whole) => (float[n] y, int32[m] z) {{
        a = Cast<to={number_of(name)}>(x) y = Cast<to=1>(a)
        b = Cast<to={number_of(name)}>(whole) z = Cast<to=6>(b) }}"""
    values = every_value(name).astype("float32")
    x = np.arange(values.min(), values.max(), 0.25, "float32")
    agrees(parse(text, 25), {"x": x, "whole": np.arange(-20, 20, dtype="int32")}, nmse=0, device=device)


@pytest.mark.parametrize("name", ["float8e5m2", "int4"])
def test_moving_keeps_the_type_and_so_does_saving(name, parse, tmp_path):
    text = f"({name}[n, 2] x) => ({name}[2, ?] y) {{ t = Transpose(x) y = Concat<axis=1>(t, t) }}"
    program, x = compiled(parse(text)), every_value(name).reshape(-1, 2)
    program.save(tmp_path / "program")
    for own in (program, pickle.loads(pickle.dumps(program)), gc.load(tmp_path / "program")):
        for given in [x, *[x.view("uint8")] * 4]:  # repeated calls take a shorter way
            assert_same(own(x=given)["y"], np.tile(x.T, 2))
    fixed = gc.compile(gc.onnx.load(parse(text), constants={"x": x}).outputs)
    assert_same(fixed()["y"], np.tile(x.T, 2))


@pytest.mark.parametrize("value", [[1, 2], np.ones(2, "float32"), np.ones(2, ml_dtypes.float8_e5m2)])
def test_another_type_is_not_taken_for_bits(value, parse):
    program = compiled(parse("(float8e4m3fn[n] x) => (float[n] y) { y = Cast<to=1>(x) }"))
    with pytest.raises(gc.DTypeError, match="'x' is float8_e4m3fn, but the value is"):
        program(x=value)


def test_strings_are_compared_and_moved_whether_or_not_the_model_knows_them(parse, device):
    text = """(string[n] a, string[n] b) => (bool[n] same, string[n] y) {
        word = Constant<value_string="même">() same = Equal(a, b) y = Where(same, word, b) }"""
    program = compiled(parse(text), device)
    for own in (program, pickle.loads(pickle.dumps(program))):
        found = own(a=["x", "même", "y", ""], b=np.array(["x", "z", "même", "w"]))
        assert found["same"].tolist() == [True, False, False, False]
        assert found["y"].tolist() == ["même", "z", "même", "w"]
    with pytest.raises(gc.DTypeError, match="'a' holds strings, but the value has 1"):
        program(a=[1], b=["x"])


def test_every_way_to_run_gives_values_and_not_codes(parse, tmp_path, capsys):
    text = """(int64[n] x) => (string[n] word, int4[n] small) {
        word = Gather(words, x) negative = Neg(x) small = Cast<to=22>(negative) }"""
    proto = parse(text, words=np.array(["low", "high"], object))
    words, small = gc.retrieve(*gc.onnx.load(proto)([1, 0]).values())
    assert (words.tolist(), small.tolist()) == (["high", "low"], [-1, 0])
    onnx.save(proto, tmp_path / "model.onnx")
    main(["run", str(tmp_path / "model.onnx"), "--input", "x=[1, 0]", "--json"])
    outputs = json.loads(capsys.readouterr().out)["outputs"]
    assert [y["values"] for y in outputs.values()] == [["high", "low"], [-1, 0]]


def test_compare_takes_a_narrow_input(parse):
    model = gc.onnx.load(parse("(int4[n] x) => (float[n] y) { y = Cast<to=1>(x) }"))
    assert gc.compare(model.outputs, {"x": every_value("int4")}).ok
