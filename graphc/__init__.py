"""graphc: a lazy graph-compiling tensor framework."""

from typing import TYPE_CHECKING

from graphc import debug, distributed, fft, linalg, nn, onnx, optim, pytorch, random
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
    complex64,
    complex128,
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
from graphc.system.imports import import_after as _import_after
from graphc.tensors import Parameter, Tensor
from graphc.tensors.activations import gelu, layer_norm, log_softmax, relu, rms_norm, silu, softmax
from graphc.tensors.attention import attention
from graphc.tensors.compaction import nonzero
from graphc.tensors.complex_parts import angle, complex, conj, imag, real
from graphc.tensors.convolution import conv1d, conv2d, conv3d
from graphc.tensors.creation import (
    arange,
    asarray,
    eye,
    full,
    full_like,
    input,
    linspace,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from graphc.tensors.cumulative import cumprod
from graphc.tensors.habits import module_getattr
from graphc.tensors.indexing import take, take_along_axis
from graphc.tensors.logarithms import exp2, log2, log10, logaddexp, logaddexp2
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
from graphc.tensors.pooling import avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d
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
from graphc.tensors.resizing import interpolate
from graphc.tensors.shapes import (
    broadcast_to,
    concat,
    concatenate,
    expand_dims,
    flatten,
    flip,
    meshgrid,
    moveaxis,
    pad,
    repeat,
    reshape,
    roll,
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
from graphc.tensors.statistics import bincount, diff, median, one_hot, searchsorted
from graphc.tensors.transposed_convolution import conv_transpose1d, conv_transpose2d, conv_transpose3d
from graphc.tensors.trigonometry import (
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    cosh,
    deg2rad,
    hypot,
    rad2deg,
    sinh,
    tan,
)
from graphc.transforms import custom_vjp, grad, jacobian, jit, jvp, remat, value_and_grad, vjp, vmap
from graphc.weights import load_weights, save_weights

if TYPE_CHECKING:
    from graphc import testing

# NumPy's other names for them.
asin, acos, atan, atan2 = arcsin, arccos, arctan, arctan2
asinh, acosh, atanh = arcsinh, arccosh, arctanh
degrees, radians = rad2deg, deg2rad

__version__ = "0.3.0"

__all__ = [
    "Batches", "DTypeError", "DeviceError", "Dim", "FormatError", "GraphcError", "IndexRangeError",
    "LimitError", "LinAlgError", "NaNError", "Parameter", "Program", "ShapeError", "Tensor", "UsageError",
    "abs", "acos", "acosh", "all", "angle", "any", "arange", "arccos", "arccosh", "arcsin", "arcsinh",
    "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort", "asarray", "asin", "asinh", "astype",
    "atan", "atan2", "atanh", "attention", "autocast", "avg_pool1d", "avg_pool2d", "avg_pool3d", "bfloat16",
    "bincount", "bitcast", "bool", "broadcast_to", "ceil", "clip", "compare", "compile", "complex",
    "complex64", "complex128", "concat", "concatenate", "cond", "conj", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cos", "cosh", "cumprod", "cumsum",
    "custom_vjp", "debug", "deg2rad", "degrees", "devices", "diag", "diff", "dim", "distributed", "dot",
    "einsum", "erf", "exp", "exp2", "expand_dims", "expm1", "eye", "fft", "flatten", "flip", "float16",
    "float32", "float64", "floor", "from_torch", "full", "full_like", "gelu", "grad", "hypot", "imag",
    "input", "int8", "int16", "int32", "int64", "interpolate", "isfinite", "isinf", "isnan", "jacobian",
    "jit", "jvp", "layer_norm", "linalg", "linspace", "load", "load_checkpoint", "load_weights", "log",
    "log1p", "log2", "log10", "log_softmax", "logaddexp", "logaddexp2", "logsumexp", "manual_seed", "matmul",
    "max", "max_pool1d", "max_pool2d", "max_pool3d", "maximum", "mean", "median", "meshgrid", "min",
    "minimum", "moveaxis", "nn", "nonzero", "one_hot", "ones", "ones_like", "onnx", "optim", "outer", "pad",
    "pow", "prod", "pytorch", "rad2deg", "radians", "random", "real", "relu", "remat", "repeat", "reshape",
    "retrieve", "rms_norm", "roll", "round", "rsqrt", "rule", "save_checkpoint", "save_weights", "scan",
    "searchsorted", "sigmoid", "sign", "silu", "sin", "sinh", "softmax", "sort", "split", "sqrt", "squeeze",
    "stack", "std", "stop_gradient", "sum", "swapaxes", "take", "take_along_axis", "tan", "tanh", "tensor",
    "tensordot", "testing", "tile", "topk", "transpose", "tree_map", "tril", "triu", "uint8", "uint16",
    "uint32", "uint64", "unique", "value_and_grad", "var", "vjp", "vmap", "where", "while_loop", "zeros",
    "zeros_like",
]  # fmt: skip

_import_after("einops", "graphc.array_api.einops_backend")

if not TYPE_CHECKING:  # or every misspelt name would pass
    __getattr__ = module_getattr(__name__, lazy=["array_api", "llm", "testing"])

    def __dir__() -> list[str]:
        return list({*globals(), *__all__})
