"""On a GPU, PyTorch traces attention as other ops. Their shapes are known without one."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import graphc as gc
from graphc.pytorch.arrays import copied_leaf
from graphc.pytorch.interpreter import Interpreter
from graphc.pytorch.symbols import Symbols

aten = torch.ops.aten


def flash(g, q, k, v, bias):
    y, totals, *rest, _ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)
    a, b, c, d, seed, offset = rest
    return y, *aten._scaled_dot_product_flash_attention_backward(
        g, q, k, v, y, totals, a, b, c, d, 0.0, True, seed, offset
    )


def efficient(g, q, k, v, bias):
    y, *kept = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True)
    return y, *aten._scaled_dot_product_efficient_attention_backward(
        g, q, k, v, bias, y, *kept, 0.0, [True] * 4
    )


def cudnn(g, q, k, v, bias):
    y, totals, a, b, c, d, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True)
    backward = aten._scaled_dot_product_cudnn_attention_backward
    return y, *backward(g, q, k, v, y, totals, seed, offset, bias, a, b, c, d, 0.0, False)


@pytest.mark.parametrize("function", [flash, efficient, cudnn])
def test_a_fused_attention_and_its_gradients(function):
    g, *inputs = tensors = [torch.randn(2, 3, 5, width, requires_grad=True) for width in (8, 8, 8, 8, 5)]
    with FakeTensorMode():
        module = make_fx(function)(*(torch.empty(x.shape) for x in tensors))
    results = Interpreter(Symbols(None), None).body(module, list(map(copied_leaf, tensors)))
    y = F.scaled_dot_product_attention(
        *inputs[:3], None if function is flash else inputs[3], is_causal=function is flash
    )
    expected = [y, *torch.autograd.grad(y, inputs[: len(results) - 1], g)]
    assert_close(list(map(torch.from_numpy, gc.retrieve(*results))), expected)
