"""Hypothesis strategies for softmax inputs. Every row that they draw has a finite maximum."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ._errors import require_choice
from ._formats import DTYPES, largest, rounded
from ._inputs.patterns import PATTERNS, Shape, keep_masks, keeping_something, offsets

__all__ = ["Recipe", "labels", "logits", "masks", "recipes", "row_lengths"]

VOCABULARY_SIZES = (1000, 32000, 50257, 128256, 151936, 262144)
SMALL_SHAPES = tuple((rows, length) for rows in (1, 2, 3) for length in range(1, 10))


@st.composite
def logits(
    draw: st.DrawFn,
    dtype: str = "float32",
    *,
    shapes: Sequence[Shape] = SMALL_SHAPES,
    minus_infinity: bool = True,
) -> np.ndarray:
    """Small 2-D arrays, drawn element by element."""
    require_choice("dtype", dtype, DTYPES)
    limit = largest(dtype)
    shape, offset = draw(st.sampled_from(shapes)), draw(st.just(0.0) | st.sampled_from(offsets(dtype)))
    near_offset = (st.floats(-4, 4) | st.floats(-120, 120)).map(lambda value: value + offset)
    elements = near_offset | st.floats(-limit, limit) if draw(st.booleans()) else near_offset
    x = rounded(draw(arrays(np.float64, shape, elements=elements, fill=st.nothing())), dtype)
    if minus_infinity and draw(st.booleans()):
        x[~draw(masks(x))] = -np.inf
    return x


def row_lengths(max_length: int = 262144) -> st.SearchStrategy[int]:
    """Any length, with extra weight beside multiples of block sizes and on real vocabulary sizes."""
    beside_blocks = st.builds(
        lambda blocks, power, step: (blocks << power) + step,
        st.integers(1, 7),
        st.integers(1, max_length.bit_length()),
        st.integers(-1, 1),
    )
    lengths = st.integers(1, max_length) | beside_blocks | st.sampled_from(VOCABULARY_SIZES)
    return lengths.map(lambda length: (length - 1) % max_length + 1)


@dataclass(frozen=True)
class Recipe:
    """A large input in a few words, so that Hypothesis can draw, shrink and print it."""

    pattern: str
    shape: Shape
    seed: int
    dtype: str = "float32"
    offset: float = 0.0
    minus_infinity: bool = False

    @np.errstate(over="ignore")
    def build(self) -> np.ndarray:
        rng = np.random.default_rng(self.seed)
        x = np.nan_to_num(PATTERNS[self.pattern](rng, self.shape) + self.offset)
        if self.minus_infinity:
            x[~keep_masks(rng, self.shape)] = -np.inf
        return rounded(x, self.dtype)


def recipes(
    dtype: str = "float32",
    *,
    shapes: st.SearchStrategy[Shape] | None = None,
    minus_infinity: bool = True,
) -> st.SearchStrategy[Recipe]:
    """Large 2-D arrays as a pattern, a shape and a seed. Call `.build()` for the array."""
    require_choice("dtype", dtype, DTYPES)
    return st.builds(
        Recipe,
        pattern=st.sampled_from(list(PATTERNS)),
        shape=st.tuples(st.integers(1, 5), row_lengths()) if shapes is None else shapes,
        seed=st.integers(0, 2**32 - 1),
        dtype=st.just(dtype),
        offset=st.just(0.0) | st.sampled_from(offsets(dtype)),
        minus_infinity=st.booleans() if minus_infinity else st.just(False),
    )


def masks(x: np.ndarray) -> st.SearchStrategy[np.ndarray]:
    """Boolean masks for a 2-D `x` (True keeps) that leave a finite entry in each row."""
    return arrays(bool, x.shape).map(lambda hidden: keeping_something(~hidden, x))


def labels(x: np.ndarray) -> st.SearchStrategy[np.ndarray]:
    """One class index for each row of `x`."""
    return arrays(np.int64, x.shape[:-1], elements=st.integers(0, x.shape[-1] - 1))
