"""Scaling, filling in, encoding and picking features."""

from __future__ import annotations

from typing import Any

from graphc.errors import ShapeError
from graphc.ir import dtypes
from graphc.onnx.boundary import labelled
from graphc.onnx.narrow import is_text, narrowed
from graphc.onnx.ops.indexing import gather
from graphc.onnx.ops.ml.scores import Floats, Ints, Strings, as_rows, labels_of, looked_up, ml, table
from graphc.onnx.reading import element_type_of
from graphc.onnx.registry import Call, chosen
from graphc.tensors import Tensor, indexing, maths, shapes
from graphc.tensors.operands import cast, fit

ml("Binarizer")(lambda x, *, threshold: cast(x > threshold, x.dtype))


@ml("Scaler")
def rescale(x: Tensor, *, offset: Floats, scale: Floats) -> Tensor:
    return cast((x - table(offset or [0])) * table(scale or [1]), dtypes.float32)


@ml("Normalizer")
def normalize(x: Tensor, *, norm: str) -> Tensor:
    x = cast(x, dtypes.float32)
    sizes = {"MAX": x.max(-1), "L1": abs(x).sum(-1), "L2": (x * x).sum(-1).sqrt()}
    size = chosen("norm", norm, sizes)[..., None]
    return maths.where(size == 0, x, x / size)


def _matches(x: Tensor, keys: Tensor) -> Tensor:
    return (x == keys) | ((x != x) & (keys != keys))


@ml("Imputer")
def impute(
    x: Tensor,
    *,
    imputed_value_floats: Floats,
    imputed_value_int64s: Ints,
    replaced_value_float: float,
    replaced_value_int64: int,
) -> Tensor:
    missing = table(replaced_value_float if imputed_value_floats else replaced_value_int64, x.dtype)
    return maths.where(_matches(x, missing), table(imputed_value_floats or imputed_value_int64s, x.dtype), x)


@ml("ArrayFeatureExtractor")
def pick(x: Tensor, indices: Tensor) -> Tensor:
    return gather(as_rows(x, x.dtype), indices.ravel(), axis=-1)


@ml("FeatureVectorizer")
def join(*parts: Tensor, inputdimensions: list[int]) -> Tensor:
    rows = (as_rows(x).flatten(1)[:, :width] for x, width in zip(parts, inputdimensions, strict=True))
    return shapes.concat(
        [shapes.pad_along(x, 1, 0, width - x.shape[1]) for x, width in zip(rows, inputdimensions)], 1
    )


def _hits(x: Tensor, keys: Tensor) -> Tensor:
    if is_text(x) != is_text(keys):
        raise ShapeError("its input and its keys are not both strings, or both numbers")
    return _matches(cast(x, keys.dtype)[..., None], keys)


@ml("OneHotEncoder")
def one_hot(x: Tensor, *, cats_int64s: Ints, cats_strings: Strings, zeros: int, call: Call) -> Tensor:
    hits = _hits(x, labels_of(cats_int64s, cats_strings, call))
    if not zeros:
        count = hits.shape[-1]
        places = maths.where(hits.any(-1), hits.argmax(-1), count)
        places = indexing.checked(places, count, "OneHotEncoder, of an unknown category", wrap=False)
        hits = places[..., None] == table(range(int(count)), dtypes.int64)
    return cast(hits, dtypes.float32)


def _mapped(x: Tensor, keys: Tensor, values: Tensor, default: Tensor) -> Tensor:
    if keys.shape != values.shape:
        raise ShapeError(f"it has {keys.size} keys, but {values.size} values")
    hits = _hits(x, keys)
    choices = shapes.concat([values, cast(default.reshape(1), values.dtype)])
    choices = narrowed(choices, element_type_of(values)) if is_text(values) else choices
    return looked_up(choices, maths.where(hits.any(-1), hits.argmax(-1), keys.size))


@ml("CategoryMapper")
def map_categories(
    x: Tensor,
    *,
    cats_int64s: Ints,
    cats_strings: Strings,
    default_int64: int,
    default_string: str,
    call: Call,
) -> Tensor:
    numbers, words = table(cats_int64s, dtypes.int64), call.strings(cats_strings or ())
    if is_text(x):
        return _mapped(x, words, numbers, table(default_int64, dtypes.int64))
    return _mapped(x, numbers, words, call.strings([default_string]))


_LISTS = [
    f"{side}_{kind}" for side in ("keys", "values") for kind in ("int64s", "floats", "strings", "tensor")
]


@ml("LabelEncoder", also=[*_LISTS, "default_float"])
def encode_labels(
    x: Tensor,
    *,
    default_int64: int,
    default_string: str,
    default_tensor: Tensor | None = None,
    classes_strings: Strings = None,
    call: Call,
    **given: Any,
) -> Tensor:
    if classes_strings:  # its first version
        defaults: dict[str, Any] = {"default_int64": default_int64, "default_string": default_string}
        places = range(len(classes_strings))
        return map_categories(x, cats_int64s=places, cats_strings=classes_strings, call=call, **defaults)

    def listed(side: str) -> Tensor:
        if (tensor := given.get(f"{side}_tensor")) is not None:
            return tensor  # type: ignore[no-any-return]
        if given[f"{side}_floats"]:
            return table(given[f"{side}_floats"])
        return labels_of(given[f"{side}_int64s"], given[f"{side}_strings"], call)

    values = listed("values")
    if default_tensor is None:
        number = given["default_float"] if dtypes.is_float(values.dtype) else default_int64
        default_tensor = call.strings([default_string]) if is_text(values) else table(number, values.dtype)
    return _mapped(x, listed("keys"), values, default_tensor)


@ml("ZipMap")
def label(
    x: Tensor, *, classlabels_int64s: list[int] | None, classlabels_strings: list[str] | None
) -> Tensor:
    labels, rows = classlabels_strings or classlabels_int64s or list[int](), as_rows(x)
    complaint = f"scores of shape {x.shape} do not fit {len(labels)} labels"
    return labelled(fit(rows, (rows.shape[0], len(labels)), complaint), labels)
