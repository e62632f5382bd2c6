"""Every function of the standard against array-api-strict, on arrays that Hypothesis draws.

`GRAPHC_TEST_EXAMPLES` sets how many each gets.
"""

import inspect
import operator
import os
import warnings
from functools import reduce

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import graphc as gc
import graphc.array_api as xp
from tests.tensors.test_complex import size_of

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS, COMPLEX = ["float32", "float64"], ["complex64", "complex128"]
REAL, INEXACT = FLOATS + INTEGERS, FLOATS + COMPLEX
NUMBERS, BITS = REAL + COMPLEX, [*INTEGERS, "bool"]
ALL = [*NUMBERS, "bool"]
SIDES = st.sampled_from([3, 2, 1, 5, 0])
CALLS = {}


def shapes(least=0, most=3, sides=SIDES):
    return st.lists(sides, min_size=least, max_size=most).map(tuple)


def arrays(kinds=ALL, shape=None, tame=False):
    """`tame` values are small multiples of 1/4, whose sums and products are exact in any order."""

    def of(dtype):
        kind, elements = np.dtype(dtype).kind, None
        if tame and kind != "b":
            quarters = st.integers(-8, 8).map(lambda x: x / 4)
            elements = {"f": quarters, "c": st.builds(complex, quarters, quarters)}.get(
                kind, st.integers(0, 3)
            )
        return hnp.arrays(dtype, shapes() if shape is None else shape, elements=elements, fill=st.nothing())

    return st.sampled_from(kinds).flatmap(of)


def calls(names):
    """The function gets `draw`, and gives the arguments and then a dict of keywords."""
    return lambda make: CALLS.update(dict.fromkeys(names.split(), make))


def axis_of(x):
    return st.integers(-x.ndim, x.ndim - 1)


def axes_of(x):
    return st.none() | hnp.valid_tuple_axes(x.ndim) | (axis_of(x) if x.ndim else st.none())


def alike(x):
    """Dtypes that promote with that of `x`."""
    same = {"b": ["bool"], "i": INTEGERS[:-1], "u": INTEGERS[4:]}
    return same.get(x.dtype.kind, FLOATS if x.dtype.kind == "f" else COMPLEX)


def unary(kinds):
    return lambda draw: (draw(arrays(kinds)), {})


def binary(kinds, tame=False, second=lambda y: y):
    def make(draw):
        first, other = draw(
            hnp.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3)
        ).input_shapes
        x = draw(arrays(kinds, first))
        x = draw(arrays([x.dtype], first, True)) if tame and x.dtype.kind == "c" else x
        y = second(draw(arrays(alike(x), other, tame and x.dtype.kind == "c")))
        if not y.ndim and y.dtype == x.dtype and draw(st.booleans()):
            y = y.item()
        return x, y, {}

    return make


def not_negative(y):
    return np.asarray(y % 9) if y.dtype.kind in "iu" else y


def not_zero(y):
    return np.where(y == 0, y.dtype.type(1), y) if y.dtype.kind != "f" else y


calls("abs negative positive round isfinite isinf isnan real conj")(unary(NUMBERS))
calls("ceil floor trunc")(unary(REAL))
calls("acos acosh asin asinh atan atanh log log1p log2 log10 sqrt tanh tan")(unary(INEXACT))
calls("cos cosh exp expm1 sin sinh reciprocal")(
    lambda draw: (draw(arrays(FLOATS) | arrays(COMPLEX, tame=True).map(not_zero)), {})
)
calls("sign square")(lambda draw: (draw(arrays(REAL) | arrays(COMPLEX, tame=True)), {}))
calls("imag")(unary(COMPLEX))
calls("signbit")(unary(FLOATS))
calls("bitwise_invert")(unary(BITS))
calls("logical_not")(unary(["bool"]))
calls("add subtract")(binary(NUMBERS))
calls("multiply")(binary(NUMBERS, tame=True))
calls("divide")(binary(INEXACT, tame=True, second=not_zero))
calls("pow")(binary(NUMBERS, tame=True, second=not_negative))
calls("remainder floor_divide")(binary(REAL, second=not_zero))
calls("maximum minimum less less_equal greater greater_equal")(binary(REAL))
calls("equal not_equal")(binary(ALL))
calls("atan2 hypot copysign logaddexp")(binary(FLOATS))
calls("nextafter")(lambda draw: (x := draw(arrays(FLOATS)), draw(arrays([x.dtype], x.shape)), {}))
calls("bitwise_and bitwise_or bitwise_xor")(binary(BITS))
calls("bitwise_left_shift bitwise_right_shift")(binary(INTEGERS, second=not_negative))
calls("logical_and logical_or logical_xor")(binary(["bool"]))
calls("where")(lambda draw: (draw(arrays(["bool"], ())), *binary(ALL)(draw)))
calls("nonzero")(lambda draw: (draw(arrays(shape=shapes(1), tame=True)), {}))
calls("unique_all unique_counts unique_inverse unique_values")(
    lambda draw: (draw(arrays(tame=True) | arrays(FLOATS, shapes(0, 1))), {})
)
calls("broadcast_arrays")(lambda draw: (draw(arrays(shape=(2, 1))), draw(arrays(shape=(3,))), {}))
calls("meshgrid")(
    lambda draw: (
        *[draw(arrays(["int8"], shapes(1, 1)))] * 3,
        {"indexing": draw(st.sampled_from(["xy", "ij"]))},
    )
)
calls("tril triu")(lambda draw: (draw(arrays(shape=shapes(2))), {"k": draw(st.integers(-3, 3))}))
calls("astype")(lambda draw: (draw(arrays(REAL, tame=True).map(abs).map(np.asarray)), draw(dtypes()), {}))
calls("zeros ones")(lambda draw: (draw(shapes()), {"dtype": draw(dtypes())}))
calls("zeros_like ones_like")(lambda draw: (draw(arrays()), {"dtype": draw(st.none() | dtypes())}))
calls("full")(lambda draw: (draw(shapes()), (x := draw(arrays(shape=()))).item(), {"dtype": x.dtype}))
calls("full_like")(lambda draw: (x := draw(arrays()), draw(arrays([x.dtype], ())).item(), {}))
calls("asarray")(lambda draw: ((x := draw(arrays())).tolist(), {"dtype": x.dtype}))
calls("from_dlpack")(unary(ALL))
calls("eye")(
    lambda draw: (draw(SIDES), draw(SIDES), {"k": draw(st.integers(-6, 6)), "dtype": draw(dtypes())})
)
calls("linspace")(
    lambda draw: (*draw(st.tuples(*[st.floats(-9, 9)] * 2, SIDES)), {"dtype": draw(dtypes(INEXACT))})
)
calls("arange")(
    lambda draw: (
        *draw(st.tuples(*[st.integers(0, 99)] * 2, st.sampled_from([1, -1, 7, -30]))),
        {"dtype": draw(dtypes(FLOATS + INTEGERS[:4]))},
    )
)


def dtypes(kinds=ALL):
    return st.sampled_from(kinds).map(np.dtype)


@calls("clip")
def _(draw):
    x = draw(arrays(REAL))
    low, high = np.sort(draw(arrays([x.dtype], (2, *x.shape[1:]), True)), 0)
    return x, *(draw(st.sampled_from([None, np.asarray(end)])) for end in (low, high)), {}


def reduction(kinds, sides=SIDES, tame=True, **options):
    def make(draw):
        x = draw(arrays(kinds, shapes(sides=sides), tame))
        drawn = {name: draw(strategy) for name, strategy in options.items()}
        return x, {"axis": draw(axes_of(x)), "keepdims": draw(st.booleans()), **drawn}

    return make


FILLED = st.sampled_from([3, 2, 1])
calls("sum prod")(reduction(NUMBERS))
calls("any all count_nonzero")(reduction(ALL))
calls("max min")(reduction(REAL, FILLED, tame=False))
calls("mean")(reduction(INEXACT, FILLED))
calls("var std")(reduction(FLOATS, FILLED, correction=st.sampled_from([0, 0.5])))
calls("linalg.vector_norm")(
    reduction(INEXACT, FILLED, ord=st.sampled_from([2, 1, 0, 3, -1, np.inf, -np.inf]))
)


def along(kinds, sides=SIDES, tame=True, **options):
    def make(draw):
        x = draw(arrays(kinds, shapes(1, sides=sides), tame))
        return x, {"axis": draw(axis_of(x)), **{name: draw(strategy) for name, strategy in options.items()}}

    return make


calls("argmax argmin")(along(REAL, FILLED, keepdims=st.booleans()))
calls("sort argsort")(along(REAL, descending=st.booleans()))
calls("cumulative_sum cumulative_prod")(along(NUMBERS, include_initial=st.booleans()))
calls("diff")(along(NUMBERS, n=st.integers(1, 3)))
calls("unstack flip expand_dims")(along(ALL))
calls("fft.fftshift fft.ifftshift")(lambda draw: (draw(arrays(FLOATS, shapes(1))), {}))
calls("squeeze")(lambda draw: (draw(arrays(shape=(1, 2, 1))), draw(st.sampled_from([0, -1, (0, 2)])), {}))
calls("reshape")(lambda draw: (x := draw(arrays()), x.shape[::-1], {}))
calls("permute_dims")(lambda draw: (x := draw(arrays()), tuple(draw(st.permutations(range(x.ndim)))), {}))
calls("moveaxis")(lambda draw: (x := draw(arrays(shape=shapes(1))), draw(axis_of(x)), draw(axis_of(x)), {}))
calls("broadcast_to")(lambda draw: (x := draw(arrays()), (draw(SIDES), *x.shape), {}))
calls("tile")(lambda draw: (draw(arrays()), draw(shapes()), {}))
calls("roll")(
    lambda draw: (x := draw(arrays()), draw(st.integers(-7, 7)), {"axis": draw(axes_of(x)) or None})
)
calls("isin")(lambda draw: (x := draw(arrays(INTEGERS, tame=True)), draw(arrays(alike(x), tame=True)), {}))


@calls("concat stack")
def _(draw):
    x, options = along(ALL)(draw)
    return [x, draw(arrays(alike(x), x.shape))], options


@calls("repeat")
def _(draw):
    x, options = along(ALL)(draw)
    counts = arrays(INTEGERS[:4], st.sampled_from([(1,), (x.shape[options["axis"]],)]), True)
    return x, draw(SIDES | counts), options


@calls("take")
def _(draw):
    x, options = along(ALL, FILLED)(draw)
    size = x.shape[options["axis"]]
    return x, draw(hnp.arrays("int32", SIDES, elements=st.integers(-size, size - 1))), options


@calls("take_along_axis")
def _(draw):
    x, options = along(ALL, FILLED)(draw)
    return x, np.argsort(draw(arrays(FLOATS, x.shape, True)), **options), options


@calls("searchsorted")
def _(draw):
    x = draw(arrays(REAL, shapes(1, 1), True))
    side = draw(st.sampled_from(["left", "right"]))
    return x, draw(arrays([x.dtype], tame=True)), {"side": side, "sorter": np.argsort(x, kind="stable")}


def matrices(draw, rows=None, columns=None, kinds=INEXACT):
    """Of full rank, and with no two singular values alike."""
    rows, columns = rows or draw(FILLED), columns or draw(FILLED)
    shape = (*draw(shapes(0, 2)), rows, columns)
    real, imag = np.random.default_rng(draw(st.integers(0, 99))).uniform(-1, 1, (2, *shape))
    dtype = draw(dtypes(kinds))
    return (
        np.eye(rows, columns) * (3 + 2 * np.arange(columns)) + real + (1j * imag if dtype.kind == "c" else 0)
    ).astype(dtype)


def squares(draw):
    return matrices(draw, *[draw(FILLED)] * 2)


calls("linalg.det linalg.slogdet linalg.inv linalg.eig linalg.eigvals")(lambda draw: (squares(draw), {}))
calls("linalg.matrix_power")(lambda draw: (squares(draw), draw(st.integers(-3, 4)), {}))
calls("linalg.solve")(lambda draw: (x := squares(draw), x[..., :2] * x[..., :2], {}))
calls("linalg.eigh linalg.eigvalsh")(lambda draw: ((x := squares(draw)) @ x.conj().mT, {}))
calls("linalg.cholesky")(lambda draw: ((x := squares(draw)) @ x.conj().mT, {"upper": draw(st.booleans())}))
calls("linalg.svdvals linalg.pinv linalg.matrix_rank")(lambda draw: (matrices(draw), {}))
calls("linalg.svd")(lambda draw: (matrices(draw), {"full_matrices": draw(st.booleans())}))
calls("linalg.qr")(lambda draw: (matrices(draw), {"mode": draw(st.sampled_from(["reduced", "complete"]))}))
calls("linalg.matrix_norm")(
    lambda draw: (matrices(draw), {"ord": draw(st.sampled_from(["fro", "nuc", 1, -1, 2, -2, np.inf]))})
)
calls("matrix_transpose linalg.matrix_transpose")(lambda draw: (draw(arrays(shape=shapes(2))), {}))
calls("linalg.diagonal linalg.trace")(
    lambda draw: (draw(arrays(NUMBERS, shapes(2), True)), {"offset": draw(st.integers(-4, 4))})
)


def product(left, right, **options):
    return lambda draw: (x := draw(arrays(NUMBERS, left, True)), draw(arrays(alike(x), right, True)), options)


calls("matmul linalg.matmul")(lambda draw: product((*draw(shapes(0, 2)), 3), (3, *draw(shapes(0, 1))))(draw))
calls("vecdot linalg.vecdot linalg.cross")(lambda draw: product((*draw(shapes(0, 2)), 3), (3,))(draw))
calls("tensordot linalg.tensordot")(
    lambda draw: product((draw(SIDES), 2, 3), (3, 2), axes=((1, 2), (1, 0)))(draw)
)
calls("linalg.outer")(product(shapes(1, 1), shapes(1, 1)))

LENGTHS, NORMS = st.sampled_from([4, 3, 67, 70, 96]), st.sampled_from(["backward", "ortho", "forward"])
calls("fft.fft fft.ifft fft.irfft fft.hfft")(along(COMPLEX, FILLED, n=LENGTHS, norm=NORMS))
calls("fft.rfft fft.ihfft")(along(FLOATS, FILLED, n=st.none() | LENGTHS, norm=NORMS))
for _names, _kinds in (("fft.fftn fft.ifftn fft.irfftn", COMPLEX), ("fft.rfftn", FLOATS)):
    calls(_names)(
        lambda draw, kinds=_kinds: (
            draw(arrays(kinds, (2, 3, 4), True)),
            {"s": draw(st.none() | st.just((5, 2))), "axes": (2, 0), "norm": draw(NORMS)},
        )
    )
calls("fft.fftfreq fft.rfftfreq")(lambda draw: (draw(LENGTHS), {"d": 0.25, "dtype": draw(dtypes(FLOATS))}))

calls("getitem")(lambda draw: (x := draw(arrays()), draw(keys(x)), {}))


def keys(x):
    basic = hnp.basic_indices(x.shape, allow_newaxis=True).map(with_every_axis)
    masks = arrays(["bool"], st.integers(0, x.ndim).map(lambda rank: x.shape[:rank]))
    return (
        basic
        | masks
        | (hnp.integer_array_indices(x.shape, result_shape=shapes(1, 2)) if x.ndim and x.size else masks)
    )


def with_every_axis(key):
    key = key if isinstance(key, tuple) else (key,)
    return key if ... in key else (*key, ...)


@calls("setitem")
def _(draw):
    x = draw(arrays())
    key = draw(hnp.basic_indices(x.shape).map(with_every_axis) | arrays(["bool"], x.shape))
    value = draw(arrays([x.dtype], ()))
    return x, key, draw(st.sampled_from([value, value.item()])), {}


def function_of(namespace, name):
    if name == "setitem":
        return lambda x, key, value: (operator.setitem(x, key, value), x)[1]
    return operator.getitem if name == "getitem" else reduce(getattr, name.split("."), namespace)


def given_to(namespace, make, value):
    if isinstance(value, np.ndarray):
        return make(value.copy())
    if isinstance(value, list | tuple):
        return type(value)(given_to(namespace, make, item) for item in value)
    return getattr(namespace, value.name) if isinstance(value, np.dtype) else value


def results_of(namespace, make, name, arguments, options):
    found = function_of(namespace, name)(
        *given_to(namespace, make, arguments),
        **{key: given_to(namespace, make, x) for key, x in options.items()},
    )
    parts = found if isinstance(found, tuple) else [found]
    return getattr(found, "_fields", type(found) is tuple), [(x.shape, np.from_dlpack(x)) for x in parts]


def agree(name, found, expected):
    if name.startswith("unique"):  # the standard leaves their order open
        expected = np.sort(expected, None)
        found = np.sort(found, None)
    if expected.dtype.kind not in "fc":
        return np.array_equal(found, expected)
    info = np.finfo(expected.dtype)
    is_sum = "." in name or name in ("pow", "prod", "cumulative_prod", "var", "std", "expm1")
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0) if is_sum else 0
    size += name == "log1p" and expected.dtype.kind == "c"  # NumPy rounds 1 + z
    parts = [(part(found), part(expected)) for part in (np.real, np.imag)]
    allowed = 32 * info.eps * (size_of(expected) + size) + info.tiny
    return all(((abs(a - b) <= allowed) | (a == b) | (np.isnan(a) & np.isnan(b))).all() for a, b in parts)


@pytest.mark.parametrize("name", CALLS)
@settings(
    max_examples=int(os.environ.get("GRAPHC_TEST_EXAMPLES", "3")),
    derandomize="GRAPHC_TEST_EXAMPLES" not in os.environ,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_a_function_gives_what_the_strict_implementation_does(name, data):
    *arguments, options = CALLS[name](data.draw)
    make = data.draw(st.sampled_from([xp.asarray] * 3 + [lambda x: xp.asarray(gc.tensor(x))]))
    with warnings.catch_warnings(action="ignore"):
        kind, expected = results_of(strict, strict.asarray, name, arguments, options)
        if name == "floor_divide" and expected[0][1].dtype.kind == "f":  # NumPy departs from the standard
            x, y = np.broadcast_arrays(*(np.asarray(x, expected[0][1].dtype) for x in arguments))
            expected = [(x.shape, np.where(np.isinf(x) | np.isinf(y), x / y, expected[0][1]))]
        own_kind, found = results_of(xp, make, name, arguments, options)
        assert own_kind == kind
        assert [(shape, x.dtype) for shape, x in found] == [(shape, x.dtype) for shape, x in expected]
        for (_, own), (_, theirs) in zip(found, expected):
            assert agree(name, own, theirs), (own, theirs)


def parameters(function):
    return [
        (None if x.kind in (x.POSITIONAL_ONLY, x.VAR_POSITIONAL) else x.name, x.kind)
        for x in inspect.signature(function).parameters.values()
    ]


def test_every_name_is_there_with_its_signature_and_is_tried():
    questions = "broadcast_shapes can_cast finfo iinfo isdtype result_type __array_namespace_info__"
    names = [
        name
        for name in strict.__all__
        if "strict" not in name.lower() and name not in ("Device", "__version__")
    ]
    names += [f"{part}.{name}" for part in ("linalg", "fft") for name in getattr(strict, part).__all__]
    for name in names:
        own, theirs = function_of(xp, name), function_of(strict, name)
        if inspect.isfunction(theirs):
            assert parameters(own) == parameters(theirs), name
            assert name in (*CALLS, *questions.split(), "empty", "empty_like")
    assert xp.__array_api_version__ == strict.__array_api_version__
    members = {name for name in vars(type(strict.asarray(0))) if name[:2] == "__" or name[0] != "_"}
    assert {name for name in members if not hasattr(xp.Array, name)} <= {"__buffer__"}


def test_questions_about_dtypes_have_the_same_answers():
    kinds = [
        "bool",
        "signed integer",
        "unsigned integer",
        "integral",
        "real floating",
        "complex floating",
        "numeric",
    ]
    for name in ALL:
        own, theirs = getattr(xp, name), getattr(strict, name)
        assert [xp.isdtype(own, kind) for kind in kinds] == [strict.isdtype(theirs, kind) for kind in kinds]
        for other in ALL:
            assert xp.can_cast(own, getattr(xp, other)) == strict.can_cast(theirs, getattr(strict, other))
        for other in alike(np.zeros(0, name)):
            promoted = xp.result_type(own, getattr(xp, other), True if name == "bool" else 1)
            assert getattr(strict, promoted.name) == strict.result_type(theirs, getattr(strict, other))
        if name != "bool":
            info, expected = (
                (x.iinfo if name in INTEGERS else x.finfo)(getattr(x, name)) for x in (xp, strict)
            )
            assert info[:-1] == tuple(getattr(expected, field) for field in info._fields[:-1])
    info, expected = xp.__array_namespace_info__(), strict.__array_namespace_info__()
    assert info.dtypes(kind="numeric").keys() == expected.dtypes(kind="numeric").keys()
    assert xp.broadcast_shapes((2, 1), (0,), ()) == (2, 0)
    with pytest.raises(ValueError, match="do not broadcast"):
        xp.broadcast_shapes((2,), (3,))
