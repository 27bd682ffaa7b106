"""Results in extended precision, and comparisons with them. Shares no code with the library."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest


def wide(x):
    """`x` with at least 11 more bits. Long doubles are slow, so only what needs them gets them."""
    x = np.asarray(x)
    return x.astype(np.float64) if x.dtype.itemsize <= 4 else x.astype(np.longdouble)


@np.errstate(all="ignore")
def _parts(x, axis, where, temperature=1):
    """The masked, shifted logits, the maximum, and the log of the normaliser."""
    x = np.where(True if where is None else where, wide(x), -np.inf)
    top = np.max(x, axis, keepdims=True, initial=-np.inf)
    shifted = (x - np.where(top == -np.inf, 0, top)) / temperature
    peaks = np.sum(shifted == 0, axis, keepdims=True)
    others = np.sum(np.where(shifted == 0, 0, np.exp(shifted)), axis, keepdims=True)
    return shifted, top, np.log1p(others + np.maximum(peaks - 1, 0))


def log_softmax(x, axis=-1, where=None, temperature=1):
    shifted, _, log_total = _parts(x, axis, where, temperature)
    return np.where(True if where is None else where, shifted - log_total, -np.inf)


def softmax(x, axis=-1, where=None, temperature=1):
    return np.exp(log_softmax(x, axis, where, temperature))


def logsumexp(x, axis=-1, where=None):
    _, top, log_total = _parts(x, axis, where)
    return np.squeeze(np.where(top == np.inf, top, top + log_total), axis)


@np.errstate(all="ignore")
def ulps(actual, expected, scale=None, floor=2.0**-100):
    """The largest error in units in the last place of `scale`, by default of the expected value itself.

    Magnitudes below `floor` count as `floor`. Non-finite values must match exactly.
    """
    assert actual.shape == np.shape(expected)
    info = jnp.finfo(actual.dtype)
    rounded = wide(np.asarray(expected, np.float64).astype(actual.dtype))
    actual, finite = wide(actual), np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    size = np.abs(expected if scale is None else np.broadcast_to(scale, actual.shape))
    size = np.maximum(np.where(np.isfinite(size), size, 0), max(floor, float(info.tiny)))
    unit = np.ldexp(float(info.eps) / 2, np.frexp(size.astype(np.float64))[1])
    return float(np.max((np.abs(actual - expected) / unit)[finite], initial=0))


def allowed_ulps(dtype, online=False):
    return 1 if jnp.dtype(dtype).itemsize == 2 else 16 if online else 8


def assert_accurate(name, actual, x, axis=-1, where=None, online=False):
    """Holds `actual` to the documented accuracy of softmax, log_softmax or logsumexp."""
    expected = {"softmax": softmax, "log_softmax": log_softmax, "logsumexp": logsumexp}[name](x, axis, where)
    scale, floor = None, 2.0**-100
    if name != "softmax":
        top = np.max(np.where(True if where is None else where, wide(x), -np.inf), axis, initial=-np.inf)
        floor *= max(np.size(x) // max(np.size(top), 1), 1)
    if name == "logsumexp":
        scale = np.maximum(np.abs(expected), np.abs(top))
    if actual.dtype == jnp.bfloat16 or actual.dtype.itemsize >= 4:
        # Nothing is promised below the floor but that the result is below it too, flushed or not.
        tiny = np.abs(expected) < floor
        assert np.all(np.abs(wide(actual)[tiny & (name != "logsumexp")]) <= 2 * floor)
        expected = np.where(tiny & (name != "logsumexp"), wide(actual), expected)
    assert ulps(actual, expected, scale, floor) <= allowed_ulps(actual.dtype, online)


def decode(value):
    if isinstance(value, dict):
        return np.full(value["shape"], value["fill"])
    array = np.array(value)
    return array.astype(float) if array.dtype.kind == "U" else array


def cases(*ops):
    """Parameters for the entries of `data/cases.json` with one of these ops."""
    entries = json.loads((Path(__file__).parent / "data" / "cases.json").read_text())
    return [pytest.param(case, id=case["id"]) for case in entries if case["op"] in ops]
