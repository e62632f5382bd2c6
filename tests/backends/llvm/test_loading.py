import mmap

import numpy as np

import graphc as gc


def test_kernels_load_into_a_fragmented_address_space():
    """Single free pages, gigabytes apart, must not part a kernel's code from its constants."""
    x, mappings, programs = gc.input("x", ("n",)), [], []
    for number in range(40):
        pages = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(40)]
        mappings += [*pages, mmap.mmap(-1, 3 << 30, prot=0)]
        pages[-1].close()
        programs.append(gc.compile(gc.exp(x * (number + 0.37))))
        np.testing.assert_allclose(programs[-1](x=np.ones(40)), np.exp(number + 0.37), rtol=1e-5)
