"""NumPy, for its BLAS and its plain loops. Only its products use more than one thread."""

from __future__ import annotations

from argparse import Namespace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from harness import Contender
from threadpoolctl import threadpool_info

from suite.peers import Forms, Unsupported
from suite.work import Work


def _softmax(x: Any, axis: int) -> Any:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _layer_norm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(np.vecdot(centred, centred)[..., None] / x.shape[-1] + eps) * weight + bias


XP = SimpleNamespace(
    sqrt=np.sqrt,
    tanh=np.tanh,
    ascontiguousarray=np.ascontiguousarray,
    relu=lambda x: np.maximum(x, 0),
    linear=lambda x, weight, bias: x @ weight.T + bias,
    softmax=_softmax,
    layer_norm=_layer_norm,
)


def _blas() -> dict[str, str]:
    pools = (pool for pool in threadpool_info() if pool["user_api"] == "blas")
    return {pool["internal_api"]: f"{pool['version']}, {pool.get('architecture')} kernels" for pool in pools}


def forms(work: Work, options: Namespace) -> Forms:
    if work.whole_model:
        raise Unsupported("it runs no models")
    run = partial(work.forward, XP, work.layers(), *work.calls()[0].values())
    return {"": lambda: Contender(run, facts=_blas)}
