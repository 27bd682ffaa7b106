"""CPU kernels for segments."""
