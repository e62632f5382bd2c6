import pytest

from graphc.report.repeats import find_repeats


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ("", []),
        ("abcdefgh", []),
        ("abab", []),  # too little to gain
        ("a" * 9, [(0, 1, 9)]),
        (
            "xy" + "abcaaaaaad" * 12 + "z",
            [(2, 10, 12)],
        ),  # not its inner run, nor its multiples
        ("x" + "abc" * 4 + "ab" + "defg" * 3, [(1, 3, 4), (15, 4, 3)]),
        ("abc" * 5 + "cd" * 6, [(0, 3, 5), (15, 2, 6)]),
    ],
)
def test_blocks_that_repeat_are_found(items, expected):
    assert find_repeats(items) == expected
