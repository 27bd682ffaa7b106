import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax as js
from jaxsoftmax._segments import reference as plain
from tests import reference
from tests.losses import assert_same
from tests.operations import compiled_text, needs_cpu, needs_devices, scalar_loss, uses_cpu_kernel
from tests.sharding import mesh

INF, NAN = np.inf, np.nan


def both(x, ids, segments, where=None, **options):
    return tuple(
        function(x, ids, segments, where, **options)
        for function in (js.segment_softmax, js.segment_logsumexp)
    )


def with_entries_split(x, ids, segments, where=None, **options):
    """Over four devices. Padding makes the entries divide evenly."""
    padding = -len(x) % 4
    where = None if where is None else jnp.broadcast_to(jnp.asarray(where), jnp.shape(x))
    ids = jnp.where(jnp.asarray(ids) < segments, jnp.asarray(ids), segments)

    def place(a, fill=0):
        padded = jnp.pad(jnp.asarray(a), [(0, padding)] + [(0, 0)] * (jnp.ndim(a) - 1), constant_values=fill)
        return jax.lax.with_sharding_constraint(padded, jax.NamedSharding(mesh(), jax.P("d")))

    probabilities, logsumexps = both(
        place(x), place(ids, segments), segments, jax.tree.map(place, where), **options
    )
    return probabilities[: len(x)], logsumexps


@pytest.fixture(params=["default", "xla", pytest.param("split", marks=needs_devices)])
def run(request):
    return {
        "default": both,
        "xla": functools.partial(both, implementation="xla"),
        "split": with_entries_split,
    }[request.param]


def assert_accurate(results, x, ids, segments, where=True):
    probabilities, logsumexps = map(np.asarray, results)
    x, where = np.asarray(x), np.broadcast_to(where, x.shape)
    assert not probabilities[(ids < 0) | (ids >= segments)].any()
    assert logsumexps.shape == (segments, *x.shape[1:])
    for segment in range(segments):
        own = ids == segment
        reference.assert_accurate("softmax", probabilities[own], x[own], 0, where[own])
        reference.assert_accurate("logsumexp", np.asarray(logsumexps[segment]), x[own], 0, where[own])


def test_accuracy_in_every_type(run, dtype, rng):
    x, ids = jnp.asarray(20 * rng.standard_normal((500, 3)) - 100, dtype), rng.integers(-2, 12, 500)
    keep = rng.random((500, 1)) < 0.8
    results = run(x, ids, 10, keep)
    assert [result.dtype for result in results] == [dtype] * 2
    assert_accurate(results, x, ids, 10, keep)


@pytest.mark.parametrize("shape", [(1,), (140_003,), (9001, 8), (4001, 2, 19), (70, 2051)])
def test_accuracy_at_every_width(shape, rng):
    x, ids = 8 * rng.standard_normal(shape, np.float32), rng.integers(-1, 6, shape[0])
    assert_accurate(both(x, ids, 5), x, ids, 5)
    tangent = jax.jvp(lambda x: js.segment_softmax(x, ids, 5), (x,), (np.cos(x),))[1]
    p, t = reference.softmax(x[ids == 4], 0), np.cos(x[ids == 4])
    assert_same(tangent[ids == 4], p * (t - (p * t).sum(0)), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("rest", [-0.1, -17.5])
def test_a_long_segment_keeps_its_digits(run, rest):
    x, ids = np.full(1_000_000, rest, np.float32), np.zeros(1_000_000, np.int32)
    x[0] = 0
    assert_accurate(run(x, ids, 1), x, ids, 1)
    with jax.enable_x64():
        wide = x.astype(np.float64)
        assert_accurate(run(wide, ids, 1), wide, ids, 1)


@pytest.mark.quick(1)
@pytest.mark.parametrize("peak", [0, 70_000, -1])
def test_a_logsumexp_next_to_zero(run, peak):
    x, ids = np.full(140_001, -60, np.float32), np.zeros(140_001, np.int32)
    x[peak] = 0
    np.testing.assert_allclose(run(x, ids, 1)[1], [140_000 * np.exp(-60.0)], rtol=5e-7)


@pytest.mark.slow
@pytest.mark.parametrize("rest", [-36.8, -INF])
def test_a_small_maximum_before_twenty_million_entries_that_each_round_away(run, rest):
    x, ids = np.full(20_000_000, rest, np.float32), np.zeros(20_000_000, np.int32)
    x[0] = 1e-3
    assert reference.ulps(run(x, ids, 1)[1], reference.logsumexp(x)[None]) <= 8


@pytest.mark.parametrize("width", [1, 19])
def test_a_logsumexp_next_to_zero_among_others_and_under_differentiation(width, rng):
    x = rng.standard_normal((90_000, width), np.float32)
    ids = np.arange(90_000, dtype=np.int32) // 3
    x[:3, -1], x[3:6, 0], x[-3:, 0] = [0, -50, -np.inf], [0, -np.inf, -np.inf], [-80, 0, -80]
    value, pull_back = jax.vjp(lambda x: js.segment_logsumexp(x, ids, 30_000), x)
    rows = x.reshape(30_000, 3, width)
    for actual in (value, js.segment_logsumexp(x, ids, 30_000)):
        reference.assert_accurate("logsumexp", actual, rows, 1)
        assert actual[1, 0] == 0
    reference.assert_accurate("softmax", pull_back(jnp.ones_like(value))[0].reshape(rows.shape), rows, 1)


@pytest.mark.parametrize("rest", [-0.1, -17.5])
def test_the_sums_that_a_tpu_uses(rest):
    """One `segment_sum` in float32 is off by about 1e-3 here."""
    x, ids = np.full((100_000, 1), rest, np.float32), np.zeros(100_000, np.int32)
    x[0] = 0
    *_, probabilities = jax.jit(plain.summarise, static_argnums=(2, 3))(ids, x, 1, False)
    assert_same(probabilities, reference.softmax(x, 0), rtol=1e-5, atol=0)


def test_edge_cases(run):
    segments = [
        ([0, -20], [1, np.exp(-20)], np.exp(-20)),
        ([1000, 1000, -INF], [0.5, 0.5, 0], 1000 + np.log(2)),
        ([-INF, -INF], [0, 0], -INF),
        ([], [], -INF),
        ([1, NAN, -INF], [NAN] * 3, NAN),
        ([NAN], [NAN], NAN),
        ([1, INF], [NAN] * 2, INF),
        ([NAN, INF], [NAN] * 2, NAN),
        ([3e38, -3e38], [1, 0], 3e38),
    ]
    rows, probabilities, logsumexps = zip(*segments, strict=True)
    ids = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    actual = run(np.concatenate(rows).astype(np.float32), ids, len(rows))
    assert_same(actual, (np.concatenate(probabilities), np.array(logsumexps)), rtol=1e-6, atol=0)


def test_masked_entries_and_padding_affect_nothing(run):
    x, ids = jnp.array([1, NAN, 1, NAN, INF, NAN, 2]), jnp.array([0, 0, 0, -1, 2, 1, 1])
    keep = jnp.array([True, False, True, True, True, True, False])
    assert_same(run(x, ids, 2, keep), (np.array([0.5, 0, 0.5, 0, 0, NAN, 0]), np.array([1 + np.log(2), NAN])))
    _, pull_back = jax.vjp(lambda x: both(x, ids, 2, keep), x)
    (gradient,) = pull_back((jnp.array([1, NAN, 0, NAN, NAN, 1, NAN]), jnp.ones(2)))
    assert_same(gradient, np.array([0.75, 0, 0.25, 0, 0, NAN, 0]))
    tangent = jnp.array([1, NAN, 0, NAN, NAN, 1, NAN])
    expected = np.array([0.25, 0, -0.25, 0, 0, NAN, 0]), np.array([0.5, NAN])
    assert_same(jax.jvp(lambda x: both(x, ids, 2, keep), (x,), (tangent,))[1], expected)


@pytest.mark.quick(1)
@pytest.mark.parametrize("part", [0, 1])
def test_derivatives_equal_those_of_masked_rows(part, rng):
    x, ids = rng.standard_normal(12, np.float32), rng.integers(-1, 4, 12)
    x[0] = -INF
    members = ids == np.arange(5)[:, None]

    def dense(x):
        return js.softmax(x, where=members).sum(0), js.logsumexp(x, -1, where=members)

    for derivative in (jax.grad, jax.hessian, lambda f: jax.jacrev(jax.jacfwd(f))):
        actual, expected = (
            jax.jit(derivative(scalar_loss(lambda x, f=f: f(x)[part])))(x)
            for f in (functools.partial(both, ids=ids, segments=5), dense)
        )
        assert np.isfinite(actual).all()
        assert_same(actual, expected)


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("shape", [(12, 1), (70_001, 2), (300, 19)])
def test_the_gradient_is_accurate_in_a_confident_segment_too(exported, shape, rng):
    x, cotangent = rng.standard_normal((2, *shape), np.float32)
    ids = np.arange(shape[0]) % (shape[0] // 3) - 1
    x[1] += 18

    @jax.jit
    def gradient(x, cotangent):
        return jax.vjp(lambda x: js.segment_softmax(x, ids, shape[0] // 3), x)[1](cotangent)[0]

    actual = np.asarray(
        (jax.export.export(gradient)(x, cotangent).call if exported else gradient)(x, cotangent)
    )
    assert not actual[ids < 0].any()
    for own in (ids == 0, ids == 1, ids == ids.max()):
        p, g = reference.softmax(x[own], 0), reference.wide(cotangent[own])
        expected = p * (p[None] * (g[:, None] - g[None])).sum(1)
        assert_same(actual[own] / np.abs(expected).max(), expected / np.abs(expected).max(), atol=2e-6)


@pytest.mark.parametrize("in_axes", [(1, None), (None, 0), (0, 1)])
def test_vmap(in_axes, rng):
    batches = rng.standard_normal((3, 40, 2), np.float32), rng.integers(-1, 5, (3, 40))
    pairs = list(zip(batches, in_axes, strict=True))
    results = jax.vmap(functools.partial(both, segments=4), in_axes)(
        *(a[0] if axis is None else np.moveaxis(a, 0, axis) for a, axis in pairs)
    )
    for i in range(3):
        assert_accurate([r[i] for r in results], *(a[0 if axis is None else i] for a, axis in pairs), 4)


@pytest.mark.parametrize(("entries", "segments"), [(0, 3), (3, 0), (0, 0)])
def test_no_entries_or_no_segments(entries, segments):
    x, ids = np.ones((entries, 2), np.float32), np.zeros(entries, np.int32)
    assert_accurate(both(x, ids, segments), x, ids, segments)


@pytest.mark.parametrize(("kind", "padding"), [("int8", -1), ("uint32", 2**32 - 1), ("int64", 2**32)])
def test_ids_of_any_integer_type(kind, padding):
    with jax.enable_x64():
        assert js.segment_softmax([1, 1, 1], np.array([0, padding, 0], kind), 300).tolist() == [0.5, 0, 0.5]


@needs_cpu
def test_every_type_takes_the_kernel(dtype):
    assert uses_cpu_kernel(compiled_text(lambda x: both(x, jnp.arange(900) % 7, 7), jnp.ones(900, dtype)))


@pytest.mark.parametrize("function", [js.segment_softmax, js.segment_logsumexp])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1.0], [0.0], 1), TypeError, "`segment_ids`.*float32"),
        (([1.0], [0, 1], 1), ValueError, r"`segment_ids` has shape \(2,\)"),
        ((1.0, 0, 1), ValueError, r"`segment_ids` has shape \(\)"),
        (([1.0], [0], -1), ValueError, "`num_segments`.*-1"),
        (([1.0], [0], None), TypeError, "`num_segments`.*None"),
        (([1.0], [0], 1, [1]), TypeError, "`where`.*int32"),
    ],
)
def test_errors(function, arguments, error, message):
    with pytest.raises(error, match=f"{function.__name__}: {message}"):
        function(*arguments)
