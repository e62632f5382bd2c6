"""Seeded random graphs under `vmap` and `jvp`. The long mode runs more, on compiled devices."""

import pytest

from tests.property.transforms import check_jvp, check_vmap


@pytest.mark.parametrize("check", [check_vmap, check_jvp])
@pytest.mark.parametrize("seed", range(16))
def test_a_transformed_graph_gives_the_expected_values(seed, check):
    check(seed, "reference")
