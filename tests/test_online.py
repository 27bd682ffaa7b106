import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsoftmax as js
from jaxsoftmax import OnlineState
from tests.operations import needs_cpu, ours, scalar_loss
from tests.reference import assert_accurate, ulps
from tests.test_accuracy import hard_rows
from tests.test_derivatives import exact_derivatives

ONLINE = {"softmax": js.online_softmax, "logsumexp": js.online_logsumexp}
each_online = pytest.mark.parametrize("name", ONLINE)


@each_online
@pytest.mark.parametrize(
    ("length", "block_size"), [(11, 1), (9_001, 2), (9_001, 500), (70_011, None), (5, 64)]
)
def test_hard_rows(name, length, block_size, dtype, rng):
    x, keep = hard_rows(length, dtype, rng)
    result = ONLINE[name](x, block_size=block_size)
    assert result.dtype == dtype
    assert_accurate(name, result, x, online=True)
    assert_accurate(name, ONLINE[name](x.T, 0, keep.T, block_size=block_size), x.T, 0, keep.T, online=True)


@each_online
@pytest.mark.parametrize("rise", [1e-5, 1e-2, 1, 30, 1e3])
def test_a_maximum_that_rises_with_every_chunk(name, rise):
    for length, block_size in [(8192, 4), (200_000, 1)]:
        x = np.linspace(-0.7 * rise, 0.3 * rise, length, dtype=np.float32)
        assert_accurate(name, ONLINE[name](x, block_size=block_size), x, online=True)


@pytest.mark.quick(1)
@each_online
def test_joint_axes_and_a_broadcast_mask(name, rng):
    x, keep = rng.standard_normal((5, 3, 40), np.float32), rng.random((5, 3, 1)) < 0.7
    assert_accurate(name, ONLINE[name](x, (0, 2), keep, block_size=7), x, (0, 2), keep, online=True)


def test_normalises_a_file_chunk_by_chunk(tmp_path, rng):
    x = 6 * rng.standard_normal(1_000_003, np.float32)
    x.tofile(tmp_path / "logits")
    logits = np.memmap(tmp_path / "logits", np.float32, "r")
    chunks = [logits[start : start + 4096] for start in range(0, len(logits), 4096)]
    state = functools.reduce(OnlineState.update, chunks, OnlineState.empty())
    assert_accurate("softmax", np.concatenate([state.normalize(chunk) for chunk in chunks]), x, online=True)
    assert_accurate("logsumexp", state.logsumexp(), x, online=True)
    assert state.max == x.max()


@pytest.mark.quick(1)
def test_as_a_scan_carry_and_in_associative_scan(dtype, rng):
    x = (4 * rng.standard_normal((9, 3, 50))).astype(dtype)

    def step(state, chunk):
        state = state.update(chunk)
        return state, state.logsumexp()

    _, scanned = lax.scan(step, OnlineState.empty(3, dtype), x)
    associative = jax.jit(lambda x: lax.associative_scan(OnlineState.merge, OnlineState.of(x)).logsumexp())(x)
    for count in range(1, 10):
        for prefixes in (scanned, associative):
            assert_accurate("logsumexp", prefixes[count - 1], x[:count], (0, 2), online=True)


def test_merging_in_any_order(rng):
    x, _ = hard_rows(64, np.float32, rng)
    states = [OnlineState.of(chunk) for chunk in np.split(x, 16, axis=1)] + [OnlineState.empty()]
    for _ in range(5):
        pool = list(states)
        while len(pool) > 1:
            pool.append(pool.pop(rng.integers(len(pool))).merge(pool.pop(rng.integers(len(pool)))))
        assert_accurate("logsumexp", pool[0].logsumexp(), x, online=True)
        assert_accurate("softmax", pool[0].normalize(x), x, online=True)


def test_empty_is_the_identity_of_merge(rng):
    state = OnlineState.of(hard_rows(64, np.float32, rng)[0])
    for merged in (state.merge(OnlineState.empty()), OnlineState.empty().merge(state)):
        np.testing.assert_array_equal(merged.logsumexp(), state.logsumexp())
    assert OnlineState.empty().logsumexp() == -np.inf


def by_state(name, x, where):
    state = OnlineState.empty(len(x))
    for part in (slice(0, 3), slice(3, 4), slice(4, None)):
        state = state.update(x[:, part], where=where[:, part])
    return state.logsumexp() if name == "logsumexp" else state.normalize(x, where=where)


@pytest.mark.structural
@pytest.mark.quick(1)
@each_online
@pytest.mark.parametrize("form", ["scan", "state"])
def test_derivatives_match_the_one_shot_function(name, form, rng):
    x, keep = hard_rows(12, np.float32, rng)
    x[2] -= 3e4
    x[12, 1:] = 0  # A chunk cannot know that its -inf entries are in a row that another made NaN.
    keep[9:13] = np.arange(12) != 5
    x[~keep] = np.nan
    online = (
        functools.partial(ONLINE[name], block_size=5) if form == "scan" else functools.partial(by_state, name)
    )

    def gradient(function):
        y, backward = jax.vjp(lambda x: function(x, where=keep), x)
        return backward(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))[0]

    np.testing.assert_allclose(gradient(online), gradient(ours(name)), atol=1e-6)
    hessians = [jax.jit(jax.hessian(scalar_loss(f)))(x[4:9], where=keep[4:9]) for f in (online, ours(name))]
    np.testing.assert_allclose(*hessians, atol=2e-4)


@pytest.mark.quick(1)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("cuts", [(), (1, 20)], ids=["one chunk", "three"])
def test_derivatives_of_a_confident_row_keep_their_digits(cuts, transform, rng):
    x, vector = rng.standard_normal((2, 5, 40), np.float32)
    x[np.arange(5), [0, 7, 39, 3, 25]] += [25, 20, 14, 6, 0]

    def shares(x):
        chunks = jnp.split(x, cuts, 1)
        state = functools.reduce(OnlineState.update, chunks, OnlineState.empty())
        return jnp.hstack([state.normalize(chunk) for chunk in chunks])

    derivatives = transform(lambda x: (jax.jvp(shares, (x,), (vector,))[1], jax.vjp(shares, x)[1](vector)[0]))
    for actual, expected in zip(derivatives(x), exact_derivatives("softmax", x, vector, vector), strict=True):
        assert ulps(actual, expected, np.abs(expected).max(1, keepdims=True)) <= 16


def test_the_gradient_at_20_and_0():
    gradient = jax.grad(lambda x: OnlineState.of(x).normalize(x)[0])(jnp.array([20.0, 0.0]))
    np.testing.assert_allclose(gradient, [2.0611537e-9, -2.0611537e-9], rtol=1e-6)


def test_the_state_and_the_chunk_each_get_their_own_derivative():
    x = jnp.array([20.0, 0.0])
    seen, normalised = jax.grad(lambda a, b: OnlineState.of(a).normalize(b)[0], (0, 1))(x, x)
    np.testing.assert_allclose([seen, normalised], [[-1, -2.0611537e-9], [1, 0]], rtol=1e-6)


@needs_cpu
def test_scratch_memory_does_not_grow_with_the_row():
    def scratch(length):
        compiled = (
            jax.jit(js.online_logsumexp).lower(jax.ShapeDtypeStruct((2, length), jnp.float32)).compile()
        )
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(2**28) <= 1.1 * scratch(2**24)
    assert scratch(2**28) < 2**27
