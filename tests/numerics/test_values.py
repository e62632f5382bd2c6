"""The numerical contract's rules about values. All the examples are outputs of one program."""

import functools
import itertools
from math import e, inf, nan

import numpy as np
import pytest

import graphc as gc

INT32_MIN, INT32_MAX, INT64_MIN = -(2**31), 2**31 - 1, -(2**63)
EXAMPLES = {}
_numbers = itertools.count()


def given(values, dtype="float32"):
    """An input, so that the values reach the kernels and nothing is folded away."""
    array = np.array(values, dtype)
    return gc.input(f"x{next(_numbers)}", array.shape, dtype).set(array)


def example(expected, within=0.0):
    """The function builds a tensor that must be `expected`: to the bit, or `within` a relative error."""

    def register(build):
        EXAMPLES[build.__name__] = build, expected, within

    return register


# Rewrites keep NaN, infinity, overflow and signs.


@example([[nan, nan, 0]] * 2)
def times_zero_and_minus_itself_keep_nan():
    x = given([inf, nan, 1])
    return gc.stack([x * 0, x - x])


@example([nan, nan, nan, 1])
def divided_by_itself_is_not_always_one():
    x = given([0, inf, nan, 3])
    return x / x


@example([nan])
def the_log_of_a_power_keeps_nan():
    x = given([-1.5])
    return gc.log(x**x)


@example([nan, 4])
def a_root_squared_keeps_nan():
    x = given([-1, 4])
    return gc.sqrt(x) * gc.sqrt(x)


@example([[inf, -inf], [inf, nan]])
def exp_and_log_do_not_cancel():
    x = given([100, -200])
    return gc.stack([gc.log(gc.exp(x)), gc.exp(gc.log(x * 1e37))])


@example([[inf, 1], [3e38, 0]])
def constants_are_not_regrouped():
    x = given([3e38, 1])
    return gc.stack([x * 4 / 4, x + 1e8 - 1e8])


@example([[0.0, 0.0], [-0.0, 0.0], [0.0, 0.0], [0.0, -0.0]])
def zeros_keep_their_signs():
    x = given([-0.0, 0.0])
    return gc.stack([x + 0.0, x - 0.0, 0.0 - x, -x])


@example([False, True])
def nan_does_not_equal_itself():
    x = given([nan, 1])
    return x == x


@example([True, False])
def not_less_is_not_greater_or_equal():
    return ~(given([nan, 0]) < 1)


@example([0, 1, e, 0], within=1e-6)
def padding_is_not_passed_through_the_op_under_it():
    return gc.pad(gc.exp(given([0, 1])), 1)


@example([2, 0])
def where_ignores_the_side_that_it_does_not_choose():
    x = given([4, -1])
    return gc.where(x > 0, gc.sqrt(x), 0)


@example([[nan, inf], [2, 4]])
def a_product_keeps_nan_and_infinity():
    return given([[inf, 1], [1, 2]]) @ given([[0, 2], [1, 1]])


# Attention, softmax, the norms and GELU are single ops in float32 or wider.


@example([[[2, 3], [2, 3]]])
def float16_attention_does_not_overflow():
    q, v = given(np.full((1, 2, 64), 40), "float16"), given([[[1, 2], [3, 4]]], "float16")
    return gc.attention(q, q, v)


@example([[-1, 1], [-1, 1]], within=1e-3)
def float16_norms_do_not_overflow():
    x = given([-60000, 60000], "float16")
    return gc.stack([gc.layer_norm(x), gc.rms_norm(x)])


@example([60000, 0], within=1e-3)
def float16_gelu_does_not_overflow():
    return gc.gelu(given([60000, -60000], "float16"), approximate="tanh")


@example(2.0**-17)
def float16_softmax_sums_past_the_largest_float16():
    return gc.softmax(given(np.zeros(2**17), "float16")).max()


@example([[2, 3]])
def a_finite_mask_is_only_added():
    zeros = given(np.zeros((2, 4)))
    return gc.attention(zeros[:1], zeros, given([[1, 2], [3, 4]]), given([-1e30, -1e30]))


@example([[1, 2]])
def a_key_masked_by_false_may_be_nan():
    return gc.attention(given([[1]]), given([[1], [nan]]), given([[1, 2], [3, 4]]), given([1, 0], "bool"))


# A value has the same bits in every kernel.


@example([0, 1, 0])
def softmax_subtracts_the_very_maximum():
    return gc.softmax(gc.sin(given([1, 2, 3])) * 1e14)


@example([0, 0])
def a_recomputed_value_equals_its_own_maximum():
    x = given(np.linspace(0, 3, 70 * 33).reshape(70, 33))
    y = gc.tanh(x * 0.37 + 0.11) * 1e14 + x
    return gc.stack([abs((y - y.max(0)).max(0)).max(), abs((y.T - y.max(1)).max(0)).max()])


# Every op rounds to its dtype.


@example([0.142822265625])
def a_cast_to_float16_and_back_rounds():
    return given([1 / 7]).astype("float16").astype("float32")


@example([1, -2])
def a_cast_to_an_integer_and_back_truncates():
    return given([1.5, -2.5]).astype("int32").astype("float32")


@example([44, 2**24])
def integer_round_trips_wrap_and_round():
    narrow, coarse = given(300, "int32").astype("int8"), given(2**24 + 1, "int32").astype("float32")
    return gc.stack([narrow.astype("int32"), coarse.astype("int32")])


@example([2048, 256, inf])
def fused_16_bit_ops_round_at_each_step():
    half, brain = given(2048, "float16"), given(256, "bfloat16")
    return gc.stack([half + 1 + 1, brain + 1 + 1, half * 64 / 64])


@example([0])
def a_product_is_rounded_before_it_is_added_to():
    x = given([1 + 2**-12])
    return x * x - (1 + 2**-11)


@example([[inf], [-inf]])
def constants_differ_by_their_bits():
    x = given([1])
    return gc.stack([1 / (x * 0.0), 1 / (x * -0.0)])


@example([float(np.float16(0.1)), float(np.float32(0.1)), 0.1])
def constants_differ_by_their_dtypes():
    return gc.stack([given(1, dtype) * 0.1 for dtype in ("float16", "float32", "float64")])


# Reductions are stable.


@example(1)
def the_mean_of_very_many_ones_is_one():
    return given([1]).broadcast_to(2**25).mean()


@example([2**20 / 10] * 2, within=1e-5)
def a_long_sum_down_columns_is_blocked():
    return given([0.1, 0.1]).broadcast_to((2**20, 2)).sum(0)


@example([-1.3416, -0.4472, 0.4472, 1.3416], within=1e-4)
def layer_norm_centres_first():
    return gc.layer_norm(given([40000, 40001, 40002, 40003]))


@example(1.25)
def variance_centres_first():
    return given([40000, 40001, 40002, 40003]).var()


@example([[4096] * 3] * 2)
def sixteen_bit_floats_accumulate_in_float32():
    halves = [given(np.ones((2, 4096)), dtype) for dtype in ("float16", "bfloat16")]
    return gc.stack([gc.stack([x[0].sum(), (x @ x.T)[0, 1], x.cumsum(1)[1, -1]]) for x in halves])


@example([[4096]] * 2)
def sixteen_bit_floats_scatter_add_in_float32():
    repeated = given(np.zeros(4096), "int64")
    return gc.stack([given([0], dtype).at[repeated].add(1) for dtype in ("float16", "bfloat16")])


@example([-inf, inf, 1000, nan])
def logsumexp_handles_infinities():
    return gc.logsumexp(given([[-inf, -inf], [inf, 0], [1000, -inf], [nan, 0]]), axis=1)


# NaN, ties and rounding.


@example([[nan] * 3] * 2)
def max_and_min_pass_nan_on():
    x = np.ones((3, 70))
    x[[0, 1, 2], [0, 33, 69]] = nan
    return gc.stack([given(x).max(1), given(x.T).min(0)])


@example([[nan, nan], [nan, nan], [nan, 1], [nan, 1]])
def maximum_minimum_relu_and_clip_pass_nan_on():
    x, y = given([nan, 1]), given([1, nan])
    return gc.stack([gc.maximum(x, y), gc.minimum(x, y), gc.relu(x), gc.clip(x, 0, 2)])


@example([[1, 1], [0, 1]])
def argmax_takes_the_first_of_equals_or_the_first_nan():
    x = given([[0, 5, 5, 0], [9, nan, -9, nan]])
    return gc.stack([x.argmax(1), x.argmin(1)])


@example([-inf, 0.0, -0.0, 1, inf, nan, nan])
def nan_sorts_last_and_zeros_stay_in_order():
    return gc.sort(given([nan, 1, 0.0, inf, -nan, -0.0, -inf]))


@example([0, 2, 2, -0.0, -2, 0, 8388609])
def round_goes_to_even():
    return gc.round(given([0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997, 8388609]))


# Integers.


@example([[INT32_MIN, INT32_MIN + 1], [-2, 0], [INT32_MAX, INT32_MIN]])
def integers_wrap():
    x = given([INT32_MAX, INT32_MIN], "int32")
    return gc.stack([x + 1, x * 2, abs(x)])


@example([False])
def an_integer_plus_one_may_be_smaller():
    x = given([INT32_MAX], "int32")
    return x + 1 > x


@example([[-1, -4, -4], [-1, 1, -1]])
def division_rounds_down():
    x, y = given([1, -7, 7], "int32"), given([-2, 2, -2], "int32")
    return gc.stack([x // y, x % y])


@example([[0, 0]] * 4)
def dividing_by_zero_gives_zero():
    x, zeros = given([5, -5], "int32"), given([0, 0], "int32")
    return gc.stack([x // zeros, x % zeros, x // 0, x % 0])


@example([[INT32_MIN, 0], [INT64_MIN, 0]])
def the_smallest_integer_by_minus_one_does_not_trap():
    pairs = [(given(np.iinfo(dtype).min, dtype), given(-1, dtype)) for dtype in ("int32", "int64")]
    return gc.stack([gc.stack([x // y, x % y]) for x, y in pairs])


@example([[0, 0, 0], [-1, -1, 0]])
def a_shift_outside_the_width_shifts_everything_out():
    x, counts = given([-8, -8, 8], "int32"), given([32, -1, 100], "int32")
    return gc.stack([x << counts, x >> counts])


@example([0, 1, -1, 1, 0])
def an_integer_to_a_negative_power_is_truncated():
    return given([2, 1, -1, -1, 0], "int32") ** given([-1, -5, -3, -2, -1], "int32")


@example([[0, INT32_MAX, -1, INT32_MIN], [0, 255, 0, 0]])
def float_to_integer_truncates_and_saturates():
    x = given([nan, 3e9, -1.7, -inf])
    return gc.stack([x.astype("int32"), x.astype("uint8")])


# Indices, masked rows, empty axes and views.


@example([10, 30, 10, 30])
def indices_go_from_minus_n_to_n_minus_one():
    return given([10, 20, 30])[given([-3, -1, 0, 2], "int64")]


@example([[3, 2], [4, 2]])
def of_repeated_indices_the_last_wins_or_all_add_up():
    places, values = given([0, 0]).at[given([0, 1, 0], "int64")], given([1, 2, 3])
    return gc.stack([places.set(values), places.add(values)])


def second_row_masked():
    return given(np.zeros((2, 2))), given([[1, 2], [3, 4]]), given([[1, 1], [0, 0]], "bool")


@example([[[2, 3], [0, 0]]] * 2)
def attention_gives_zero_for_a_masked_row():
    q, v, mask = second_row_masked()
    return gc.stack([gc.attention(q, q, v, mask), gc.attention(q, q, v, gc.where(mask, 0, -inf))])


@example([[0, 0], [1, 2]])
def causal_attention_gives_zero_for_a_query_before_every_key():
    q, v, _ = second_row_masked()
    return gc.attention(q, q[:1], v[:1], causal=True)


@example([nan, nan])
def a_softmax_of_only_minus_infinity_is_nan():
    return gc.softmax(given([-inf, -inf]))


@example([[2, 3], [nan, nan]])
def written_out_attention_gives_nan_for_a_masked_row():
    q, v, mask = second_row_masked()
    return gc.softmax(gc.where(mask, q @ q.T, -inf)) @ v


@example(np.zeros((4, 4)))
def a_product_over_nothing_is_zeros():
    return given(np.ones((4, 0))) @ given(np.ones((0, 4)))


@example(np.zeros((3, 0)))
def an_empty_softmax_is_empty():
    return gc.softmax(given(np.ones((3, 0))))


@example(np.zeros((3, 2)))
def attention_without_keys_is_zero():
    return gc.attention(given(np.ones((3, 4))), given(np.ones((0, 4))), given(np.ones((0, 2))))


@example([0, 1, nan, -inf, 0, 1])
def folds_of_nothing_give_their_identities():
    x = given([])
    return gc.stack([x.sum(), x.prod(), x.mean(), x.logsumexp(), x.any(), x.all()])


@example([0, 3, 1, 4, 2, 5])
def a_reshape_of_a_transpose_moves_elements():
    return gc.arange(6).reshape(2, 3).T.reshape(6)


@example([9, 6, 3])
def a_negative_step_stops_short_of_its_bound():
    return gc.arange(10)[9:0:-3]


@example([])
def a_slice_against_its_step_is_empty():
    return gc.arange(10)[0:5:-1]


@functools.cache
def results(device, optimize):
    return gc.compile({name: build() for name, (build, _, _) in EXAMPLES.items()}, device, optimize)()


@pytest.mark.parametrize("optimize", [True, False], ids=["optimized", "plain"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_contract_holds(name, device, optimize):
    _, expected, within = EXAMPLES[name]
    found = results(device, optimize)[name]
    expected = np.array(expected, found.dtype)
    assert found.shape == expected.shape
    if within:
        np.testing.assert_allclose(found, expected, rtol=within)
    else:
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))
