"""OpenCL devices. A tier lowers kernels to the loop IR; the rest prints, builds and launches them."""
