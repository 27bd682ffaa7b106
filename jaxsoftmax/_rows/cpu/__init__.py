"""Row formulas as CPU kernels."""
