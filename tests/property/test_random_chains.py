"""Seeded chains of elementwise ops at edge values. The long mode runs more, with `--chains`."""

import pytest

from tests.property.chains import check_chains


@pytest.mark.parametrize("seed", range(3))
def test_chains_give_the_reference_devices_numbers(device, seed):
    check_chains(seed, device)
