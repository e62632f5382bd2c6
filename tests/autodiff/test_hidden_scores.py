"""What a causal mask hides does not reach gradients of any order, however large it is."""

import numpy as np
import pytest

import graphc as gc


@pytest.mark.parametrize("queries", [2, 3])  # the first of three sees no key
def test_second_gradients_ignore_a_hidden_score_that_would_overflow(device, rng, queries):
    q, k = np.float32([[89, 0], [89, 0], [0, 1]])[-queries:], np.float32([[0, 1], [1, 0.5]])
    q, k, v = map(gc.tensor, (q, k, rng.standard_normal((2, 3), "float32")))

    def second_gradients(**mask):
        first = gc.grad((gc.attention(q, k, v, scale=1, **mask) ** 2).sum(), [q, k, v])
        return gc.compile(gc.grad(sum((x * x).sum() for x in first), [q, k, v]), device)()

    seen = gc.tensor(np.tri(queries, 2, 2 - queries, dtype=bool))
    for found, expected in zip(second_gradients(causal=True), second_gradients(mask=seen), strict=True):
        assert np.isfinite(found).all()
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5)
