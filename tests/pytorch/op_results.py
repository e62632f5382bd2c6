"""When a compiled op's results count as eager PyTorch's."""

import math

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Relative, and absolute.
TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


def _picked(x, indices, dim):
    x = torch.atleast_1d(x)
    return x.gather(dim, indices if indices.ndim == x.ndim else indices.unsqueeze(dim))


def _of_topk(result, x, k, dim=-1, largest=True, sorted=True):
    parts = [result[0], _picked(x, result[1], dim)]
    repeats = result[1].sort(dim).values.diff(dim=dim) == 0 if x.ndim else None
    return [parts if sorted else [part.sort(dim).values for part in parts], repeats]


def _of_selection(result, x, dim=-1, keepdim=False):
    return [result[0], _picked(x, result[1], dim)] if isinstance(result, list) else result


# Of equal values, these may give the index of any. So the values at the indices are compared.
DEFINED_PART = {
    "topk": _of_topk,
    "kthvalue": lambda result, x, k, *rest, **named: _of_selection(result, x, *rest, **named),
    **dict.fromkeys(("median", "nanmedian", "mode"), _of_selection),
}


def described(value):
    return tree_map_only(torch.Tensor, lambda x: f"{str(x.dtype)[6:]}{list(x.shape)}", value)


def unlike(actual, expected):
    """In shapes and dtypes."""
    for part in expected:
        ours, theirs = (
            [described(x) if isinstance(x, torch.Tensor) else type(x) for x in tree_leaves(side[part])]
            for side in (actual, expected)
        )
        if ours != theirs:
            return f"the {part} is {ours}, not {theirs}"
    return None


def _as_tensor(value):
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense()
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def _is_close(x, y, dtype, slack=0):
    if dtype not in TOLERANCES:
        return x == y
    return torch.isclose(x.double(), y.double(), TOLERANCES[dtype], TOLERANCES[dtype] + slack, equal_nan=True)


def different(name, sample, actual, expected, exact):
    """`exact` runs the sample in float64. Where terms cancel, eager's own error is allowed for."""
    if (fault := unlike(actual, expected)) or name in UNINITIALIZED:
        return fault

    def defined(observed, part):
        values = observed[part]
        if part == "result" and name in DEFINED_PART:
            values = DEFINED_PART[name](values, *sample[0], **sample[1])
        return [_as_tensor(x) for x in tree_leaves(values) if x is not None]

    for part in expected:
        for at, (ours, theirs) in enumerate(zip(defined(actual, part), defined(expected, part))):
            agrees = _is_close(ours, theirs, ours.dtype)
            if not agrees.all() and ours.is_floating_point() and (wide := _unless_it_fails(exact)):
                truth = defined(wide, part)[at]
                noise = float((theirs - truth).abs().nan_to_num(0, 0).max())
                agrees |= _is_close(ours, truth, ours.dtype, 2 * noise)
            if not agrees.all():
                return f"{part} {at} has {ours[~agrees][:3].tolist()} for {theirs[~agrees][:3].tolist()}"
    return None


def _unless_it_fails(function):
    """A sample may name a dtype that float64 inputs do not go with."""
    try:
        return function()
    except RuntimeError:
        return None


def _statistics(draws):
    """A row for each draw: some of its elements, and means of all, which show small biases."""
    x = torch.stack(draws).detach().double().reshape(len(draws), -1).nan_to_num(0, 1e30, -1e30)
    means = [f(x).mean(1, keepdim=True) for f in (torch.tanh, torch.abs, torch.sign)]
    return torch.cat([x[:, :: math.ceil(x.shape[1] / 32)], *means], 1).sort(0).values


def rounding_error(narrow, wide):
    """Of draws from one seed, against the same in float64. It is 0 if the dtype changes what is drawn."""
    pairs = (pair for draws in zip(narrow, wide) for pair in zip(*draws) if pair[0].numel())
    error = max((float(((x - y).abs() / (1 + y.abs())).nan_to_num(0).max()) for x, y in pairs), default=0)
    return error if error < 1e-3 else 0


def distributed_otherwise(actual, expected, noise=0):
    """The two-sample Kolmogorov-Smirnov test, at a level of 1e-8. Each side has the results of every draw.

    Dropout gives few values, each of them often, so the test would notice even `noise` from rounding.
    """
    shift = math.ceil(math.sqrt(-math.log(1e-8 / 2) * len(actual)))
    for at, (ours, theirs) in enumerate(zip(zip(*actual), zip(*expected))):
        if ours[0].numel():
            slack = TOLERANCES.get(ours[0].dtype, 1e-9) + 4 * noise
            x, y = _statistics(ours), _statistics(theirs)
            for low, high in ((x[:-shift], y[shift:]), (y[:-shift], x[shift:])):
                if (low - high > slack * (1 + high.abs())).any():
                    return f"result {at} has another distribution"
    return None
