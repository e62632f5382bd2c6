"""On a GPU, PyTorch traces attention as other ops. Their shapes are known without one."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import graphc as gc
from graphc.pytorch.arrays import copied_leaf
from graphc.pytorch.decompositions import decompositions
from graphc.pytorch.interpreter import Interpreter
from graphc.pytorch.symbols import Symbols

aten = torch.ops.aten


def flash(g, q, k, v, bias, p=0.0):
    y, totals, *rest, _ = aten._scaled_dot_product_flash_attention(q, k, v, p, True)
    a, b, c, d, seed, offset = rest
    return y, *aten._scaled_dot_product_flash_attention_backward(
        g, q, k, v, y, totals, a, b, c, d, p, True, seed, offset
    )


def efficient(g, q, k, v, bias, p=0.0):
    y, *kept = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, p)
    return y, *aten._scaled_dot_product_efficient_attention_backward(
        g, q, k, v, bias, y, *kept, p, [True] * 4
    )


def cudnn(g, q, k, v, bias, p=0.0):
    y, totals, a, b, c, d, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True, p)
    backward = aten._scaled_dot_product_cudnn_attention_backward
    return y, *backward(g, q, k, v, y, totals, seed, offset, bias, a, b, c, d, p, False)


def lowered(function, tensors, p):
    with FakeTensorMode():
        module = make_fx(lambda *own: function(*own, p), decompositions())(
            *(torch.empty(x.shape) for x in tensors)
        )
    results = Interpreter(Symbols(None), None).body(module, list(map(copied_leaf, tensors)))
    return list(map(torch.from_numpy, gc.retrieve(*results)))


@pytest.mark.parametrize("function", [flash, efficient, cudnn])
def test_a_fused_attention_and_its_gradients(function):
    g, *inputs = tensors = [torch.randn(2, 3, 5, width, requires_grad=True) for width in (8, 8, 8, 8, 5)]
    results = lowered(function, tensors, 0.0)
    y = F.scaled_dot_product_attention(
        *inputs[:3], None if function is flash else inputs[3], is_causal=function is flash
    )
    assert_close(results, [y, *torch.autograd.grad(y, inputs[: len(results) - 1], g)])


@pytest.mark.parametrize("function", [flash, efficient, cudnn])
def test_with_dropout_the_gradients_have_the_results_mask(function):
    g, q, k, bias = (torch.randn(2, 3, 16, 16, requires_grad=True) for _ in range(4))
    v = torch.eye(16).repeat(2, 3, 1, 1).requires_grad_()  # so the result shows the weights
    results = lowered(function, [g, q, k, v, bias], 0.25)
    weights = F.scaled_dot_product_attention(
        q, k, v.detach(), None if function is flash else bias, is_causal=function is flash
    )
    is_kept = results[0] != 0
    assert abs(is_kept[weights != 0].float().mean() - 0.75) < 0.1
    y = (weights * is_kept / 0.75) @ v
    assert_close(results, [y, *torch.autograd.grad(y, [q, k, v, bias][: len(results) - 1], g)])
