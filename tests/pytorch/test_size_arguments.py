"""Ops whose arguments are dynamic sizes. PyTorch's table of ops has only numbers there."""

import pytest
import torch
import torch.nn.functional as F

import graphc as gc

# `x` is n x m with m > n + 2, and `image` is 1 x 2 x n x m.
FORMULAS = [
    "x[:, n:]",
    "x[:, n - 1 : n + 2]",
    "x[:, -n:]",
    "x[:, :-n]",
    "x[:, m // 2 :: 2]",
    "x.flatten()[n::n]",
    "x[:, n]",
    "x[:, -n]",
    "x[n - 1, m - 1]",
    "x.narrow(1, n, 2)",
    "x.narrow(1, m - n, n)",
    "x.slice_scatter(x[:, :2] * 2, 1, n, n + 2)",
    "x.select_scatter(x[:, 0] * 2, 1, n)",
    "torch.cat(x.split([n, m - n], 1)[::-1], 1)",
    "x.tensor_split([n], 1)[1]",
    "x.as_strided((n, 2), (m, 1), n)",
    "x.roll(n, 1)",
    "x.roll((-1, -n), (0, 1))",
    "x.tril(m - n)",
    "x.triu(n - m)",
    "x.repeat(1, n)",
    "x.repeat_interleave(n, 1)",
    "x[:, None].expand(n, n, m) + 1",
    "F.pad(x, (n, 0))",
    "F.pad(x, (0, n - m))",
    "F.pad(x, (m - n, 1), value=2.0)",
    'F.pad(x, (n, n), mode="reflect")',
    'F.pad(x, (n, 0), mode="replicate")',
    'F.pad(x, (n, 1), mode="circular")',
    "x + torch.arange(n, n + m)",
    "x + torch.arange(m, 0, -1)",
    "x + torch.arange(0, m * n, n)",
    "x + torch.eye(n, m)",
    "x + torch.full((n, m), n)",
    "x + torch.ones(n, m).tril(m - n)",
    "x.masked_fill(x > 0, n)",
    "x.clamp(max=1 / n)",
    "x * n**-0.5",
    "x.abs() ** (1 / n)",
    "x % n",
    "x.add(x, alpha=n)",
    "x.topk(n, 1).values",
    "x.kthvalue(n, 1).values",
    "x.sort(1).values[:, n]",
    "x.cumsum(1)[:, n - 1 :]",
    "x.index_select(1, torch.arange(n) + (m - n))",
    "x[torch.arange(n), torch.arange(n).flip(0)]",
    "x.var(1, correction=1) / n",
    "F.layer_norm(x, (m,))",
    "F.interpolate(image, size=(m, n))",
    'F.interpolate(image, size=(m, n), mode="bilinear")',
    'F.interpolate(image, size=(2 * n, m + 1), mode="bicubic", align_corners=True)',
    "F.adaptive_avg_pool2d(image, (n, 1))",
    "F.fold(F.unfold(image, 2), (n, m), 2)",
    "F.conv1d(x[:, None], x[:1, None, :n])",
    "F.conv1d(x[:, None], x[:1, None], padding=m - 1)",
]
# PyTorch traces these for one size at a time.
SPECIALISED = [
    "x.unfold(1, n, 1)",
    "x + torch.linspace(0, n, m)",
    "x * F.one_hot(torch.arange(n), m)",
    "x.diagonal(m - n)",
    "F.max_pool2d(image, (n, m))",
    "F.avg_pool2d(image, (n, m))",
    "F.max_pool1d(x[None], m)",
    "F.avg_pool1d(x[None], n, 1)",
]


class Formula(torch.nn.Module):
    def __init__(self, text):
        super().__init__()
        self.function = eval(f"lambda x, n, m, image: {text}", {"torch": torch, "F": F})

    def forward(self, x):
        return self.function(x, *x.shape, torch.stack([x, -x])[None])


@pytest.mark.parametrize("text", FORMULAS + SPECIALISED)
def test_under_torch_compile_with_its_gradient(text, compiled):
    module = Formula(text)
    fast = compiled(module, dynamic=True)
    for shape in [(4, 11), (5, 13)]:
        x = torch.randn(shape, requires_grad=True)
        results = [side(x) for side in (fast, module)]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
        gradients = [torch.autograd.grad(y.square().sum(), x) for y in results]
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("text", FORMULAS)
def test_from_torch(text):
    model = gc.from_torch(module := Formula(text), {"x": torch.randn(4, 11)}, dynamic={"x": {0: "n", 1: "m"}})
    program, x = gc.compile(model.outputs["output"]), torch.randn(5, 13)
    torch.testing.assert_close(torch.tensor(program(x.numpy())), module(x), atol=1e-4, rtol=1e-4)
