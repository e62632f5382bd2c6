import runpy
import sys

import ml_dtypes
import numpy as np
import pytest

from graphc.system import addresses

WHOLE = np.arange(12.0).reshape(3, 4)
ARRAYS = [WHOLE, WHOLE[1:, 2:], WHOLE[:0], np.frombuffer(b"readonly"), np.ones((), ml_dtypes.bfloat16)]


@pytest.mark.parametrize("array", ARRAYS)
def test_an_address_is_numpys_own(array):
    assert addresses.address_of(array) == array.__array_interface__["data"][0]


@pytest.mark.parametrize("difference", ["interpreter", "layout"])
def test_numpy_is_asked_where_objects_cannot_be_read(monkeypatch, difference):
    other = object()
    if difference == "interpreter":
        monkeypatch.setattr(sys.implementation, "name", "pypy")
    stand_in = 0 if difference == "interpreter" else id(other)  # a read at 0 would crash
    address_of = runpy.run_path(addresses.__file__, {"id": lambda _: stand_in})["address_of"]
    assert address_of(WHOLE[1:]) == WHOLE.__array_interface__["data"][0] + 32
