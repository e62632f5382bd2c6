"""The GPT's training step in JAX, as one jitted function that updates its donated state in place."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp


def _loss(weights: Mapping[str, Any], ids: Any, targets: Any, config: Any) -> Any:
    def linear(x: Any, name: str) -> Any:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x: Any, name: str) -> Any:
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    # Tokens are the rows of one matrix, which is the form that XLA multiplies fastest.
    x = (weights["tokens.weight"][ids] + weights["positions.weight"][: ids.shape[1]]).reshape(ids.size, -1)
    for layer in range(config.layers):
        block = f"blocks.{layer}"
        parts = jnp.split(linear(norm(x, f"{block}.norm1"), f"{block}.qkv"), 3, axis=-1)
        q, k, v = (part.reshape(*ids.shape, config.heads, -1) for part in parts)
        x += linear(
            jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), f"{block}.projection"
        )
        x += linear(jax.nn.gelu(linear(norm(x, f"{block}.norm2"), f"{block}.up")), f"{block}.down")
    scores = jax.nn.log_softmax(norm(x, "norm") @ weights["tokens.weight"].T)
    return -jnp.take_along_axis(scores, targets.reshape(-1, 1), axis=1).mean()


def training_step(
    weights: Mapping[str, Any], config: Any, adamw: Mapping[str, Any], options: argparse.Namespace
) -> Callable[[Any, Any], float]:
    os.environ["NPROC"] = str(options.threads)  # XLA sizes its thread pool by it
    jax.config.update("jax_platforms", "cpu")  # type: ignore[no-untyped-call]
    lr, (beta1, beta2) = adamw["lr"], adamw["betas"]

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, ids: Any, targets: Any) -> Any:
        values, means, squares, count = state
        loss, grads = jax.value_and_grad(_loss)(values, ids, targets, config)
        count += 1
        means = jax.tree.map(lambda m, g: beta1 * m + (1 - beta1) * g, means, grads)
        squares = jax.tree.map(lambda v, g: beta2 * v + (1 - beta2) * g * g, squares, grads)

        def moved(value: Any, mean: Any, square: Any) -> Any:
            spread = jnp.sqrt(square / (1 - beta2**count)) + adamw["eps"]
            return value * (1 - lr * adamw["weight_decay"]) - lr / (1 - beta1**count) * mean / spread

        return (jax.tree.map(moved, values, means, squares), means, squares, count), loss

    starts = (jnp.array, jnp.zeros_like, jnp.zeros_like)
    state = (*(jax.tree.map(start, dict(weights)) for start in starts), jnp.zeros((), jnp.float32))

    def step(ids: Any, targets: Any) -> float:
        nonlocal state
        state, loss = update(state, ids, targets)
        jax.block_until_ready(state)  # type: ignore[no-untyped-call]
        return float(loss)

    return step
