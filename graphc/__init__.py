"""graphc: a lazy graph-compiling tensor framework."""

from typing import TYPE_CHECKING

from graphc import debug, distributed, linalg, nn, onnx, optim, pytorch, random, testing
from graphc.backends import devices
from graphc.checkpoint import load_checkpoint, save_checkpoint
from graphc.control import cond, scan, while_loop
from graphc.control.trees import tree_map
from graphc.data import Batches
from graphc.errors import (
    DeviceError,
    DTypeError,
    FormatError,
    GraphcError,
    IndexRangeError,
    LimitError,
    LinAlgError,
    NaNError,
    ShapeError,
    UsageError,
)
from graphc.ir.dtypes import (
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from graphc.ir.dtypes import bool_ as bool
from graphc.linalg.products import diag, dot, outer, tensordot
from graphc.nn.precision import autocast
from graphc.program.compare import compare
from graphc.program.implicit import retrieve
from graphc.program.program import Program, compile
from graphc.program.rules import rule
from graphc.program.saving import load
from graphc.pytorch import from_torch
from graphc.symbolic import Dim, dim
from graphc.tensors import Parameter, Tensor
from graphc.tensors.activations import gelu, layer_norm, log_softmax, relu, rms_norm, silu, softmax
from graphc.tensors.attention import attention
from graphc.tensors.compaction import nonzero
from graphc.tensors.convolution import avg_pool2d, conv1d, conv2d, conv_transpose2d, max_pool2d
from graphc.tensors.creation import (
    arange,
    eye,
    full,
    full_like,
    input,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from graphc.tensors.habits import module_getattr
from graphc.tensors.indexing import take, take_along_axis
from graphc.tensors.maths import (
    abs,
    astype,
    bitcast,
    ceil,
    clip,
    cos,
    erf,
    exp,
    expm1,
    floor,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    maximum,
    minimum,
    pow,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sqrt,
    stop_gradient,
    tanh,
    where,
)
from graphc.tensors.products import einsum, matmul
from graphc.tensors.random import manual_seed
from graphc.tensors.reductions import (
    all,
    any,
    argmax,
    argmin,
    cumsum,
    logsumexp,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    var,
)
from graphc.tensors.shapes import (
    broadcast_to,
    concat,
    expand_dims,
    flatten,
    flip,
    moveaxis,
    pad,
    repeat,
    reshape,
    split,
    squeeze,
    stack,
    swapaxes,
    tile,
    transpose,
    tril,
    triu,
)
from graphc.tensors.sorting import argsort, sort, topk, unique
from graphc.transforms import custom_vjp, grad, jacobian, jit, jvp, remat, value_and_grad, vjp, vmap
from graphc.weights import load_weights, save_weights

__version__ = "0.2.0"

__all__ = [
    "Batches", "DTypeError", "DeviceError", "Dim", "FormatError", "GraphcError", "IndexRangeError",
    "LimitError", "LinAlgError", "NaNError", "Parameter", "Program", "ShapeError", "Tensor", "UsageError",
    "abs", "all", "any", "arange", "argmax", "argmin", "argsort", "astype", "attention", "autocast",
    "avg_pool2d", "bfloat16", "bitcast", "bool", "broadcast_to", "ceil", "clip", "compare", "compile",
    "concat", "cond", "conv1d", "conv2d", "conv_transpose2d", "cos", "cumsum", "custom_vjp", "debug",
    "devices", "diag", "dim", "distributed", "dot", "einsum", "erf", "exp", "expand_dims", "expm1", "eye",
    "flatten", "flip", "float16", "float32", "float64", "floor", "from_torch", "full", "full_like", "gelu",
    "grad", "input", "int8", "int16", "int32", "int64", "isfinite", "isinf", "isnan", "jacobian", "jit",
    "jvp", "layer_norm", "linalg", "load", "load_checkpoint", "load_weights", "log", "log1p", "log_softmax",
    "logsumexp", "manual_seed", "matmul", "max", "max_pool2d", "maximum", "mean", "min", "minimum",
    "moveaxis", "nn", "nonzero", "ones", "ones_like", "onnx", "optim", "outer", "pad", "pow", "prod",
    "pytorch", "random", "relu", "remat", "repeat", "reshape", "retrieve", "rms_norm", "round", "rsqrt",
    "rule", "save_checkpoint", "save_weights", "scan", "sigmoid", "sign", "silu", "sin", "softmax", "sort",
    "split", "sqrt", "squeeze", "stack", "std", "stop_gradient", "sum", "swapaxes", "take", "take_along_axis",
    "tanh", "tensor", "tensordot", "testing", "tile", "topk", "transpose", "tree_map", "tril", "triu",
    "uint8", "uint16", "uint32", "uint64", "unique", "value_and_grad", "var", "vjp", "vmap", "where",
    "while_loop", "zeros", "zeros_like",
]  # fmt: skip

if not TYPE_CHECKING:  # or every misspelt name would pass
    __getattr__ = module_getattr(__name__)
