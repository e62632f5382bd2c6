"""What PyTorch's table of ops has no sample of: ties, NaN, huge arguments, bad input, changing sizes."""

import math

import pytest
import torch
import torch.nn.functional as F
from scipy import special
from torch.testing import assert_close

import graphc as gc

NAN, INF = math.nan, math.inf


def test_ties_and_nan(compiled):
    def ranks(x, at):
        extremes = [
            torch.zeros(3).scatter_reduce(0, at, x[1], how, include_self=False) for how in ("amax", "amin")
        ]
        pooled = F.adaptive_max_pool1d(x[None], 3, return_indices=True)
        found = torch.searchsorted(x[0].sort().values, x[1])
        return (
            x.cummax(1),
            x.cummin(1),
            x.median(1)[0],
            x.nanmedian(1)[0],
            x[0].mode(),
            extremes,
            pooled,
            found,
        )

    x = torch.tensor([[2, 1, 2, -INF, 1, 3, 3], [1, INF, NAN, 0, NAN, -1, 1]])
    at = torch.tensor([0, 0, 1, 1, 1, 0, 0])
    assert_close(compiled(ranks)(x, at), ranks(x, at), equal_nan=True)


def test_each_nan_is_unique(compiled):
    x = torch.tensor([1, NAN, 1, NAN, -0.0, 0])
    values, counts = compiled(lambda x: x.unique(return_counts=True))(x)
    assert_close(
        (values, counts), (torch.tensor([0, 1, NAN, NAN]), torch.tensor([2, 2, 1, 1])), equal_nan=True
    )


def test_the_incomplete_gamma_function_over_its_range(compiled):
    a = torch.tensor([1e-3, 0.5, 3, 9.9, 10, 150, 1e4, 9e5, 1e6, 1e12, 1e30], dtype=torch.float64)[:, None]
    x = (a + a.sqrt() * torch.linspace(-4, 4, 17)).abs()
    both = compiled(lambda a, x: (torch.igamma(a, x), torch.igammac(a, x)), dynamic=False)
    assert_close(both(a, x), (special.gammainc(a, x), special.gammaincc(a, x)), rtol=1e-9, atol=0)
    edges = torch.tensor([-1.5, 0, 2, INF, NAN], dtype=torch.float64)
    expected = torch.igamma(edges[:-1, None], edges[:-1]), torch.igammac(edges[:-1, None], edges[:-1])
    assert_close(both(edges[:-1, None], edges[:-1]), expected, equal_nan=True)


@pytest.mark.parametrize("kind", "tuvw")
def test_chebyshev_polynomials_of_high_degree(kind, compiled):
    function = getattr(torch.special, f"chebyshev_polynomial_{kind}")
    x = torch.tensor([-1.01, -1, -0.9, -0.3, 0.2, 0.99, 1, 1.01], dtype=torch.float64)
    degrees = torch.tensor([-1, -0.5, 16, 17, 18.5, 301], dtype=torch.float64)[:, None]
    assert_close(compiled(lambda x, n: function(x, n))(x, degrees), function(x, degrees))


def test_one_compile_serves_every_size(compiled):
    def function(x):
        pooled = F.adaptive_max_pool2d(x, (3, 2))
        resized = F.interpolate(x, (4, 5), mode="bicubic", antialias=True)
        return pooled, resized, torch.cdist(x[0], x[1], 3), F.pdist(x[0, 0]), x[x > 0], x.histc(4)

    fast, before = compiled(function, dynamic=True), gc.pytorch.programs()
    for shape in [(2, 3, 7, 11), (3, 2, 23, 6), (2, 2, 6, 9)]:
        x = torch.randn(shape)
        assert_close(fast(x), function(x))
    assert len([program for program in gc.pytorch.programs() if program not in before]) == 1


def test_the_gradient_of_a_grid_on_the_pixels_and_the_border(compiled):
    x = torch.randn(1, 2, 5, 5, requires_grad=True)
    grid = F.affine_grid(torch.eye(2, 3)[None], x.shape, align_corners=True).requires_grad_()

    def function(x, grid):
        return sum(
            F.grid_sample(x, grid, "bilinear", mode, True).square().sum() for mode in ("zeros", "border")
        )

    assert_close(*(torch.autograd.grad(f(x, grid), (x, grid)) for f in (compiled(function), function)))


def test_draws_of_integers(compiled):
    def draw(weights):
        many = weights.expand(20000, 4)
        return (
            torch.randint(-1, 3, (20000,)) + 1,
            torch.randint(2**62, (20000,)) % 4,
            torch.multinomial(weights, 20000, replacement=True),
            torch.multinomial(many, 3)[:, 0],
            torch.randperm(20000),
        )

    weights = torch.tensor([1.0, 0, 3, 4])
    *draws, order = compiled(draw)(weights)
    for values, expected in zip(draws, [torch.ones(4) / 4] * 2 + [weights / 8] * 2):
        assert_close(values.bincount() / 20000, expected, rtol=0.07, atol=0)
    assert order.sort().values.equal(torch.arange(20000))
    assert abs(torch.corrcoef(torch.stack([order, torch.arange(20000)]))[0, 1]) < 0.04


@pytest.mark.parametrize(
    "function, complaint",
    [
        (lambda x, at: torch.multinomial(x, 1), "not negative"),
        (lambda x, at: x.masked_scatter(at > 0, x[:1]), "too few elements"),
        (lambda x, at: x.repeat_interleave(at, output_size=3), "output_size"),
        (lambda x, at: x.scatter_reduce(0, at, x, "amax"), "out of range"),
        (lambda x, at: x.log().histc(), "not finite"),
        (lambda x, at: F.embedding_bag(at * 0, x[:, None], at), "offsets"),
    ],
)
def test_bad_data_raises(function, complaint, compiled):
    with pytest.raises(gc.GraphcError, match=complaint):
        compiled(function)(torch.tensor([1.0, -2, 3]), torch.tensor([0, 3, 1]))
