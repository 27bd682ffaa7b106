"""GPU kernels: row formulas as Mosaic GPU programs for Hopper cards."""

from jaxsoftmax._backends.gpu.dispatch import is_faster, obstacle, run

__all__ = ["is_faster", "obstacle", "run"]
