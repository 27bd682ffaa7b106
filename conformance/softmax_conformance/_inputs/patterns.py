"""Families of rows, each aimed at a kind of fault."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, DTypeLike

from .._formats import largest

Shape = tuple[int, int]
Pattern = Callable[[Generator, Shape], np.ndarray]

BLOCK_SIZES = np.array([*2 ** np.arange(19), 100, 1000, 10_000, 100_000])


def per_row(rng: Generator, shape: Shape, choices: ArrayLike) -> np.ndarray:
    """A column that uses every one of `choices` before it repeats any."""
    return np.resize(rng.permutation(np.asarray(choices)), (shape[0], 1))


def landmarks(length: int) -> np.ndarray:
    """The positions that blocked and split loops lose: both ends, and both sides of each likely seam."""
    splits = [length * part // parts for parts in (2, 3, 4) for part in range(1, parts)]
    seams = np.concatenate([[0, length], BLOCK_SIZES, length - length % BLOCK_SIZES, splits])
    return np.unique(np.concatenate([seams - 1, seams]).clip(0, length - 1))


def normal(rng: Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal(shape) * per_row(rng, shape, [0.3, 1, 3])


def sparse(rng: Generator, shape: Shape) -> np.ndarray:
    """A few entries carry all the mass, so the tolerance stays tight however long the row is."""
    x = rng.uniform(-45, -30, shape)
    positions = np.concatenate([landmarks(shape[1]), rng.integers(shape[1], size=8)])
    x[:, positions] = rng.uniform(-2, 0, (shape[0], len(positions)))
    return x + per_row(rng, shape, [-7, 0, 3])


def peak(rng: Generator, shape: Shape) -> np.ndarray:
    """One entry so dominant that exp overflows if the search for the maximum misses it."""
    x = normal(rng, shape)
    x[np.arange(shape[0]), np.resize([-1, 0, *rng.permutation(landmarks(shape[1]))], shape[0])] = 1000
    return x


def comb(rng: Generator, shape: Shape) -> np.ndarray:
    """Every position matters in one of the rows, and no row has enough such positions to hide one."""
    teeth = np.arange(shape[1]) % shape[0] == np.arange(shape[0])[:, None]
    return rng.uniform(-0.2, 0, shape) - 40 * ~teeth


def negative(rng: Generator, shape: Shape) -> np.ndarray:
    return normal(rng, shape) - per_row(rng, shape, [110, 1000, 30000])


def rising(rng: Generator, shape: Shape) -> np.ndarray:
    return np.linspace(-0.7, 0.3, shape[1]) * per_row(rng, shape, [0.01, 1, 12, 80, 3000])


def falling(rng: Generator, shape: Shape) -> np.ndarray:
    return rising(rng, shape)[:, ::-1]


def ties(rng: Generator, shape: Shape) -> np.ndarray:
    return rng.integers(per_row(rng, shape, [1, 2, 4]), size=shape) * per_row(rng, shape, [1, -0.5, 7])


def plateau(rng: Generator, shape: Shape) -> np.ndarray:
    """A maximum, then equal terms, whose roundings in a running sum all go the same way."""
    return (np.arange(shape[1]) > 0) * per_row(rng, shape, [-0.1, -0.7, -9, -15, -16])


def tails(rng: Generator, shape: Shape) -> np.ndarray:
    """Probabilities of every size, down to underflow."""
    return rng.uniform(-1, 0, shape) * per_row(rng, shape, [12, 25, 50, 90, 120, 760])


def scales(rng: Generator, shape: Shape) -> np.ndarray:
    """Rows so unlike each other that no statistic can be shared between them."""
    spread, centre = 10 ** rng.uniform(-3, 2, (2, shape[0], 1))
    return rng.standard_normal(shape) * spread + centre * per_row(rng, shape, [-100, -1, 1, 100])


def extremes(rng: Generator, shape: Shape) -> np.ndarray:
    return rng.choice([-1, 1], shape) * 10 ** (rng.uniform(-1, 1, shape) * per_row(rng, shape, [5, 39, 308]))


PATTERNS: dict[str, Pattern] = {
    pattern.__name__: pattern
    for pattern in (sparse, normal, peak, rising, negative, falling, ties, tails, plateau, scales, extremes)
}


def mixed(rng: Generator, shape: Shape) -> np.ndarray:
    """One row of each pattern in turn."""
    x = np.empty(shape)
    for first, pattern in enumerate(list(PATTERNS.values())[: shape[0]]):
        rows = x[first :: len(PATTERNS)]
        rows[:] = pattern(rng, (len(rows), shape[1]))
    return x


def offsets(dtype: DTypeLike) -> list[float]:
    """Row levels of both signs up to the dtype's limit, dense where exp overflows in each format."""
    limit = largest(dtype)
    levels = [5, 10.5, 20, 30, 50, 70, 79, 84, 87.5, 88.5, 95, 105, 300, 705, 709, 750, 1e3, 3e4]
    levels += [1e5, 1e6, 1e7, 1e8, 1e10, 1e13, 1e17, 1e25, 1e31, 1e39, 1e150, 0.6 * limit, limit]
    return [sign * level for level in levels if level <= limit for sign in (1, -1)]


def keep_masks(rng: Generator, shape: Shape) -> np.ndarray:
    """Masks as models have them: padding on either side, a window, scattered, and a single survivor."""
    column, length = np.arange(shape[1]), shape[1]
    edge = rng.integers(length, size=(shape[0], 1))
    styles = [
        column >= edge,
        column <= edge,
        (rng.random(shape) < 0.7) | (column == edge),
        column >= length - 2,
        column < 2,
        (column < length // 8) | (column >= edge),
        np.abs(column - edge) <= length // 4,
        column == edge,
    ]
    style = np.arange(shape[0])[:, None] + (rng.integers(len(styles)) if shape[0] < 4 else 0)
    return np.choose(style % len(styles), styles)


def keeping_something(mask: np.ndarray, x: np.ndarray) -> np.ndarray:
    """`mask`, widened where it would leave a row of `x` without a finite entry."""
    finite = np.isfinite(x)
    bare = ~(mask & finite).any(-1, keepdims=True)
    return mask | (bare & finite & (finite.cumsum(-1) == 1))
