"""Gets huge pages for arrays that XLA writes before any kernel can ask for them."""

import dataclasses
import math
import sys
from collections.abc import Sequence

import jax
import numpy as np

from jaxsoftmax._core.dims import ArrayType
from jaxsoftmax._cpu import pages
from jaxsoftmax._cpu.launch import Body, Tasks, launch


@dataclasses.dataclass(frozen=True)
class _PrepareMemory(Body[None]):
    """It need do nothing, since every launch asks for its outputs' pages."""

    name = "prepare_memory"


def prepare_memory(arrays: Sequence[ArrayType]) -> None:
    """Adds a call with no operands, which XLA runs first.

    Its results have the arrays' sizes and are never used, so XLA gives the arrays their memory. If it does
    not, only the gain is lost.
    """
    sizes = [math.prod(x.shape) * x.dtype.itemsize for x in arrays]
    large = [jax.ShapeDtypeStruct((size,), np.int8) for size in sizes if size >= pages.SMALLEST_ARRAY]
    if large and sys.platform == "linux":
        launch(
            _PrepareMemory(), tasks=Tasks(0, 1), sizes=None, inputs=None, outputs=large, has_side_effect=True
        )
