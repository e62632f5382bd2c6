import numpy as np
import pytest

import graphc as gc

show = gc.debug.print


@pytest.fixture
def lines(capsys):
    return lambda: capsys.readouterr().out.splitlines()


def test_each_round_and_the_taken_side_print_in_order_and_the_gradient_does_not(device, lines):
    def step(total, x):
        show("round {}", x)
        gc.cond(x > 1, lambda: show("{x} is large", x=x), lambda: None)
        show("end")
        show("end")
        return total * x, None

    xs = gc.input("xs", ("n",))
    product = show("product {}", gc.scan(step, 1.0, show("first {}", xs))[0])
    program = gc.compile(gc.grad(product, xs), device)
    assert lines() == []
    for _ in range(3):
        assert program([1, 3]).tolist() == [3, 1]
        assert lines() == [
            *("first [1. 3.]", "round 1.0", "end", "end"),
            *("round 3.0", "3.0 is large", "end", "end", "product 3.0"),
        ]
    program(np.zeros(0))
    assert lines() == ["first []", "product 1.0"]


def test_a_while_loop_and_its_second_gradient(lines):
    def goes_on(y):
        show("test {}", y)
        return y < 10

    x = gc.tensor(2.0)
    y = gc.while_loop(goes_on, lambda y: show("square {}", y) ** 2, x, max_steps=5)
    assert gc.retrieve(y, gc.grad(gc.grad(y, x), x), device="reference") == (16, 48)
    assert lines() == ["test 2.0", "square 2.0", "test 4.0", "square 4.0", "test 16.0"]


def test_a_loop_that_only_prints_and_a_body_that_is_traced_twice(lines):
    def outer(total, row):
        gc.scan(lambda _, x: (None, show("{}", x)), None, row[row > 1])
        return total + row.sum(), None

    assert gc.scan(outer, 0, gc.tensor([[1.0, 2], [3, 4]]))[0].numpy(device="reference") == 10
    assert lines() == ["2.0", "3.0", "4.0"]


def test_beside_random_draws_statistics_and_index_checks(lines):
    norm, table = gc.nn.BatchNorm1d(1, momentum=0.5), gc.tensor([[[1.0], [3]], [[4], [8]]])

    def step(count, at):
        show("{} {}", at, gc.random.uniform() < 2)
        return count + 1, norm(table[at])

    program = gc.compile(gc.scan(step, 0, gc.input("at", (2,), "int64")), "reference")
    assert program([0, 1])[0] == 2
    assert lines() == ["0 True", "1 True"]
    assert norm.running_mean.tolist() == [3.5]
    with pytest.raises(gc.IndexRangeError, match="index 5"):
        program([0, 5])


def test_the_order_is_that_of_building_and_an_error_hides_none(lines):
    x = gc.tensor([[0.0]])
    first, second = show("one", x), show("two", x)
    with pytest.raises(gc.LinAlgError):
        gc.retrieve(gc.linalg.inv(x), second, first, device="reference")
    assert lines() == ["one", "two"]


def test_formats(lines):
    x = gc.input("x", ("n",), gc.bfloat16)
    y = show(
        "{0:.2f} {0[1]!r} {n:03d} {word:>3} {{}} {tree}", x, n=x.shape[0], word="a", tree={"k": [x[0], 1]}
    )
    gc.compile(y, "reference")([0.5, 2])
    assert lines() == ["[0.50 2.00] 2.0 002   a {} {'k': [0.5, 1]}"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((gc.ones(2),), "the format comes first"),
        (("{} {}", gc.ones(2)), "cannot fill in"),
        (("{:d}", gc.ones(2)), "'d' is no format for float32"),
        (("hello",), "needs a tensor"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(gc.UsageError, match=words):
        show(*arguments)


@pytest.mark.parametrize(("wrap", "expected"), [(lambda f: f, ["[1 2]"]), (gc.vmap, ["1", "2"])])
def test_a_jitted_function_that_only_prints(wrap, expected, lines):
    def report(x):
        show("{}", x)

    function = gc.jit(wrap(report))
    for _ in range(4):
        assert function(np.array([1, 2])) is None
        assert lines() == expected
