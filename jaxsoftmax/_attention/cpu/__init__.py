"""CPU kernels for attention."""
