"""The launcher for NVIDIA's GPUs: the same kernels, replayed as graphs through the driver's own library."""
