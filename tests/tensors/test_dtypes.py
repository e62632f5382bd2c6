"""Which dtype a result has."""

import itertools

import numpy as np
import pytest
import torch

import graphc as gc
from tests.tensors.op_cases import DTYPES, FLOATS, SIGNED


def of(dtype):
    return gc.input("x", (2,), dtype)


LIST_READERS = [
    gc.tensor,
    lambda numbers, dtype: gc.full(2, numbers, dtype),
    lambda numbers, dtype: of(dtype).set(numbers),
    lambda numbers, dtype: gc.zeros(2, dtype).at[:].set(numbers),
    lambda numbers, dtype: gc.compile(of(dtype) * 1)(x=numbers),
]


@pytest.mark.parametrize("name", DTYPES)
def test_a_dtype_is_a_name_an_attribute_or_numpys(name):
    assert of(name).dtype == of(getattr(gc, name)).dtype == of(np.dtype(name).type).dtype == np.dtype(name)


@pytest.mark.parametrize("dtype", ["complex32", "float8", None, 3, object])
def test_an_unknown_dtype_is_refused(dtype):
    with pytest.raises(gc.DTypeError, match="not a dtype"):
        of(dtype)


def test_two_tensors_promote_as_pytorchs():
    for left, right in itertools.product(["bool", "uint8", *SIGNED, *FLOATS], repeat=2):
        expected = torch.promote_types(getattr(torch, left), getattr(torch, right))
        x, y = of(left), of(right)
        for result in (x * y, x @ y, gc.where(x > 0, x, y), gc.concat([x, y]), gc.maximum(x, y)):
            assert f"torch.{result.dtype}" == str(expected)


def test_signed_with_unsigned_widens_if_it_can():
    assert (of("uint32") + of("int8")).dtype == "int64"
    with pytest.raises(gc.DTypeError, match=r"add: .*uint64 and int8"):
        of("uint64") + of("int8")


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_scalars_take_the_tensors_dtype(dtype):
    for scalar in (True, 2, np.int64(2), np.uint8(2), gc.dim("n")):
        assert (of(dtype) + scalar).dtype == (scalar * of(dtype)).dtype == dtype
    for scalar in (0.5, np.float64(0.5), np.float16(0.5)):
        assert (
            (of(dtype) + scalar).dtype
            == (scalar * of(dtype)).dtype
            == (dtype if dtype in FLOATS else "float32")
        )


@pytest.mark.parametrize(
    ("dtype", "number"), [("int8", 128), ("uint8", -1), ("int64", 2**63), ("uint64", 2**64)]
)
def test_an_int_that_does_not_fit_is_refused(dtype, number):
    for use in (lambda x: x + number, lambda x: x.at[0].set(number), lambda x: gc.full(2, number, dtype)):
        with pytest.raises(gc.DTypeError, match=f"{number} does not fit in {dtype}"):
            use(of(dtype))
    for use in LIST_READERS:
        with pytest.raises(gc.DTypeError, match=str(number)):
            use([number, 1], dtype)


@pytest.mark.parametrize(
    "numbers", [[14695981039346656037, 1], (2**64 - 1, 0), [np.uint64(2**53 + 1), 1], [2**63 + 1, True]]
)
def test_python_ints_keep_every_digit(numbers):
    found = [use(numbers, "uint64") for use in LIST_READERS] + [gc.tensor(numbers), gc.tensor([numbers])[0]]
    assert [values.tolist() for values in found] == [list(map(int, numbers))] * len(found)


def test_ints_keep_their_digits_beside_floats_and_in_a_range():
    assert gc.tensor([2**53 + 1, 2.5], "int64").tolist() == [2**53 + 1, 2]
    assert gc.tensor([gc.tensor(2**63 + 1), np.array(1)]).tolist() == [2**63 + 1, 1]
    assert gc.tensor(range(2**63 - 1, 2**63 + 2)).tolist() == [2**63 - 1, 2**63, 2**63 + 1]


def test_ints_beyond_every_integer_type_can_only_be_floats():
    assert [use([2**70, -1], "float32").tolist() for use in LIST_READERS] == [[2**70, -1]] * len(LIST_READERS)
    for numbers in ([2**63, -1], [2**64], -(2**63) - 1):
        with pytest.raises(gc.DTypeError, match="no integer type holds"):
            gc.tensor(numbers)
    for use in (lambda: of("float32") * 10**400, lambda: gc.tensor([10**400], "float64")):
        with pytest.raises(gc.DTypeError, match="does not fit in any float"):
            use()


def test_a_value_of_dims_must_fit_as_a_dim_must():
    program = gc.compile(gc.zeros(1, "int8") + gc.minimum(gc.dim("n"), 512))
    assert program(n=127).tolist() == [127]
    with pytest.raises(gc.DTypeError, match="does not fit in int8"):
        program(n=128)


def test_the_default_dtypes():
    ints, bools = of("int8"), of("bool")
    floats = [gc.input("x", ()), gc.tensor([1.5]), gc.tensor(1.5), gc.zeros(2), gc.ones(2), gc.eye(2)]
    floats += [gc.full(2, 1.5), gc.arange(2.0), ints / ints, bools * 1.5, ints.mean(), gc.exp(ints)]
    integers = [gc.tensor([1]), gc.full(2, 1), gc.arange(2), ints.sum(), bools.sum(), of("uint8").sum()]
    integers += [ints.cumsum(), ints.prod(), ints.argmax(), bools + 1, gc.where(bools, 1, 0)]
    assert [x.dtype for x in floats] == [gc.float32] * len(floats)
    assert [x.dtype for x in integers] == [gc.int64] * len(integers)


def test_arrays_keep_their_dtype():
    for data in (np.ones(2), [np.ones(2), np.ones(2)], np.float64(1), np.ones(2, ">f8")):
        assert gc.tensor(data).dtype == "float64"


def test_a_list_of_floats_takes_the_tensors_dtype_and_loses_no_digits():
    zeros = gc.zeros(2, "float64")
    for result in (zeros + [0.1, 0.2], zeros.at[:].set([0.1, 0.2]), gc.full(2, [0.1, 0.2], "float64")):  # noqa: RUF005
        assert result.tolist() == [0.1, 0.2]
    found = (
        gc.maximum(np.zeros(1), [0.1]),
        gc.concat([gc.tensor([1]), [0.1], zeros])[1],
        gc.sum([0.1], dtype="float64"),
    )
    assert [value.item() for value in found] == [0.1] * 3
    assert (gc.astype(0.1, "float64").item(), gc.astype([0.1], "float64").item()) == (0.1, 0.1)
    assert (of("float16") * [0.1, 0.2]).dtype == "float16"
