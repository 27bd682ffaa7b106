import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsoftmax as js
from benchmarks.timing import scratch_bytes
from tests import losses, reference
from tests.losses import EVERY_OPTION, assert_same, plain_cross_entropy, summed
from tests.operations import needs_cpu
from tests.reference import cases, decode, ulps

INF, NAN = np.inf, np.nan


@pytest.fixture
def loss(implementation):
    return functools.partial(js.cross_entropy, implementation=implementation)


@pytest.fixture(params=["indices", "targets"])
def inputs(request, rng):
    x = jnp.asarray(3 * rng.standard_normal((5, 70), np.float32))
    if request.param == "indices":
        return x, jnp.asarray(rng.integers(0, 70, 5, np.int32))
    return x, jnp.asarray(rng.random((5, 70), np.float32) / 30)  # Rows need not sum to 1.


def with_gradient(function, x, *arguments, **options):
    def both(x, *arguments):
        value, pull_back = jax.vjp(lambda x: function(x, *arguments, **options), x)
        return value, pull_back(jnp.ones_like(value))[0]

    return jax.jit(both)(jnp.asarray(x), *map(jnp.asarray, arguments))


@pytest.mark.parametrize("case", cases("cross_entropy", "soft_cross_entropy"))
def test_cases(case, loss):
    x, labels = map(decode, case["inputs"].values())
    assert ulps(loss(x, labels, **case["kwargs"]), decode(case["expected"]), floor=0) <= 8


@pytest.mark.parametrize("shape", [(40, 3), (18, 197), (3, 131_073)])
def test_accuracy(shape, dtype, loss, rng):
    """A third of the rows are confident and right, so that their loss and gradient are tiny."""
    x, labels = 4 * rng.standard_normal(shape) - 100, rng.integers(0, shape[1], shape[0])
    x[np.arange(shape[0])[::3], labels[::3]] += 45
    x = jnp.asarray(x, dtype)
    value, gradient = with_gradient(loss, x, labels)
    expected, expected_gradient = losses.cross_entropy(x, labels)
    assert (value.dtype, gradient.dtype) == (jnp.float64 if dtype == jnp.float64 else jnp.float32, dtype)
    assert max(ulps(value, expected), ulps(loss(x, labels), expected)) <= 8
    assert ulps(gradient, expected_gradient) <= reference.allowed_ulps(dtype)


def test_one_hot_targets_are_as_accurate_as_indices(loss):
    x = np.array([[20, 0, -3], [1e8, 1e8, 0]], np.float32)
    for actual, expected in zip(
        with_gradient(loss, x, np.eye(3, dtype=np.float32)[[0, 1]]),
        losses.cross_entropy(x, np.array([0, 1])),
        strict=True,
    ):
        assert ulps(actual, expected) <= 8


def test_half_precision_far_from_zero(loss):
    assert_same(loss(jnp.array([-100, -101.5], jnp.bfloat16), 0), np.log1p(np.exp(-1.5)))


@pytest.mark.structural
@pytest.mark.parametrize("options", [{}, *({k: v} for k, v in EVERY_OPTION.items()), EVERY_OPTION], ids=str)
def test_options(options, inputs, loss):
    argnums = (0, 1) if inputs[1].ndim == 2 else 0
    actual, expected = (
        jax.jit(summed(functools.partial(f, **options), argnums))(*inputs)
        for f in (loss, plain_cross_entropy)
    )
    assert_same(actual, expected)


@pytest.mark.structural
@pytest.mark.slow
def test_derivatives_of_second_order_in_every_argument(inputs, loss):
    x, labels = inputs

    def curvature(function):
        def squared(moving):
            return function(moving["x"], moving.get("targets", labels), **moving["options"]) ** 2 / 100

        moving = {"x": x, "options": EVERY_OPTION} | ({"targets": labels} if labels.ndim == 2 else {})
        direction = jax.tree.map(jnp.cos, moving)
        return jax.jit(
            lambda m: (jax.jvp(summed(squared), (m,), (direction,)), jax.jvp(squared, (m,), (direction,)))
        )(moving)

    assert_same(curvature(loss), curvature(plain_cross_entropy), rtol=2e-4)


@pytest.mark.slow
def test_traced_options_may_differ_per_row_and_give_nan_out_of_range(loss):
    x, labels = jnp.tile(jnp.arange(4.0), (3, 1)), jnp.zeros(3, int)
    for name, good in EVERY_OPTION.items():
        value, gradient = with_gradient(loss, x, labels, **{name: jnp.array([good, -1, good / 2])})
        assert_same(
            value[::2],
            np.stack([plain_cross_entropy(x[0], labels[0], **{name: g}) for g in (good, good / 2)]),
        )
        assert jnp.isnan(value[1]) and jnp.isnan(gradient[1]).all()


def test_equals_optax_where_it_is_right(inputs, loss):
    theirs = (
        optax.softmax_cross_entropy
        if inputs[1].ndim == 2
        else optax.softmax_cross_entropy_with_integer_labels
    )
    with jax.numpy_dtype_promotion("standard"):
        assert_same(with_gradient(loss, *inputs), with_gradient(theirs, *inputs))


@pytest.mark.structural
@pytest.mark.parametrize(
    ("shape", "axis", "mask_shape"),
    [
        ((6, 40), -1, (6,)),
        ((6, 6), -1, (6, 1)),
        ((2, 6, 9), -1, (2, 6)),
        ((2, 9, 6), 1, (2, 6)),
        ((6, 9), -1, (6, 9)),
    ],
)
def test_masks_mean_what_they_do_in_optax(shape, axis, mask_shape, loss, rng):
    x, keep = (
        rng.standard_normal(shape, np.float32),
        np.arange(np.prod(mask_shape)).reshape(mask_shape) % 4 != 1,
    )
    labels = np.zeros(np.delete(shape, axis), np.int32)
    if mask_shape == shape:
        keep[:, 0], keep[2] = True, False
    one_hot = np.asarray(jax.nn.one_hot(labels, shape[axis], axis=axis))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        value, gradient = with_gradient(
            optax.softmax_cross_entropy_with_integer_labels, x, labels, axis=axis, where=jnp.asarray(keep)
        )
    assert 0 < (value == 0).sum() < value.size
    for targets in (labels, one_hot, one_hot.astype(np.int8), one_hot > 0):
        assert_same(with_gradient(loss, x, targets, axis=axis, where=keep), (value, np.nan_to_num(gradient)))


@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "options"])
@pytest.mark.parametrize(
    "labels", [[-100, 1, 0], [[NAN] * 40, [1] * 40, [INF] * 40]], ids=["indices", "targets"]
)
def test_a_row_with_nothing_kept_has_no_loss_whatever_it_holds(labels, options, loss):
    x = np.array([[0] * 40, [NAN] * 40, [INF] * 40], np.float32)
    for keep in (np.zeros(3, bool), np.zeros((3, 40), bool)):
        for result in with_gradient(loss, x, labels, where=keep, **options):
            np.testing.assert_array_equal(result, 0)


@pytest.mark.oldest
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_equals_pytorch(smoothing, inputs, loss):
    torch = pytest.importorskip("torch")
    x, labels = map(np.array, inputs)
    options = {"label_smoothing": smoothing}
    if labels.ndim == 1:
        labels[0] = options["ignore_index"] = -100
    logits, targets = torch.tensor(x, requires_grad=True), torch.tensor(labels)
    expected = torch.nn.functional.cross_entropy(
        logits, targets.long() if labels.ndim == 1 else targets, reduction="none", **options
    )
    expected.sum().backward()
    assert_same(with_gradient(loss, x, labels, **options), (expected.detach().numpy(), logits.grad.numpy()))


@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "options"])
def test_edge_cases_of_indices(options, loss):
    """The last class is masked throughout, and holds NaN."""
    table = [
        ([0, -INF], 1, INF, [0, 0]),
        ([0, 1], 2, INF, [0, 0]),
        ([-INF, -INF], 0, INF, [0, 0]),
        ([0, 1], 3, NAN, [NAN, NAN]),
        ([0, 1], -1, NAN, [NAN, NAN]),
        ([-INF, NAN], 0, NAN, [NAN, NAN]),
        ([NAN, NAN], 0, NAN, [NAN, NAN]),
        ([0, INF], 0, NAN, [NAN, NAN]),
        ([0, INF], 1, NAN, [NAN, NAN]),
        ([NAN, INF], -100, 0, [0, 0]),
        ([0, -INF], 0, 0, [0, 0]),
    ]
    x, labels, value, gradient = map(np.array, zip(*table, strict=True))
    x = np.pad(x, [(0, 0), (0, 1)], constant_values=NAN)
    actual = with_gradient(loss, x, labels, where=[True, True, False], ignore_index=-100, **options)
    assert_same(actual, (value, np.pad(gradient, [(0, 0), (0, 1)])), atol=1e-7)


def test_edge_cases_of_targets(loss):
    table = [
        ([0, -INF], [1, 0], 0, [0, 0]),
        ([0, -INF], [0.5, 0.5], INF, [0, 0]),
        ([-INF, -INF], [0, 0], 0, [0, 0]),
        ([-INF, -INF], [0, 1], INF, [0, 0]),
        ([0, 1], [0, 0], 0, [0, 0]),
        ([0, NAN], [1, 0], NAN, [NAN, NAN]),
        ([0, INF], [1, 0], NAN, [NAN, NAN]),
        ([0, 1], [1, NAN], NAN, [NAN, NAN]),
        ([3e38, -3e38], [1, 0], 0, [0, 0]),
    ]
    x, targets, value, gradient = (np.array(column, np.float32) for column in zip(*table, strict=True))
    assert_same(with_gradient(loss, x, targets), (value, gradient), atol=0)


@pytest.mark.structural
@pytest.mark.slow
@pytest.mark.parametrize("hide", ["where", "-inf"])
def test_hidden_classes_are_as_if_absent_to_second_order(hide, inputs, loss):
    x, labels = inputs
    padded_labels = labels if labels.ndim == 1 else jnp.pad(labels, [(0, 0), (0, 9)])
    keep, fill = (np.arange(79) < 70, NAN) if hide == "where" else (None, -INF)

    def curvature(function, x):
        return jax.jit(lambda x: jax.jvp(summed(function), (x,), (jnp.cos(x),)))(x)

    actual = curvature(
        lambda x: loss(x, padded_labels, where=keep, **EVERY_OPTION),
        jnp.pad(x, [(0, 0), (0, 9)], constant_values=fill),
    )
    expected = curvature(lambda x: plain_cross_entropy(x, labels, **EVERY_OPTION), x)
    assert_same(actual, jax.tree.map(lambda y: y if y.ndim == 1 else jnp.pad(y, [(0, 0), (0, 9)]), expected))


@pytest.mark.structural
@pytest.mark.parametrize("axis", [0, 1, (0, 2), (-1, 1), None])
def test_any_axes(axis, loss, rng):
    x = rng.standard_normal((5, 6, 7), np.float32)
    axes = (0, 1, 2) if axis is None else np.atleast_1d(axis)

    def flat(x):
        moved = jnp.moveaxis(x, axes, range(-len(axes), 0))
        return moved.reshape(*moved.shape[: -len(axes)], -1)

    labels = rng.integers(0, flat(x).shape[-1], flat(x).shape[:-1])
    expected = with_gradient(lambda x, labels: plain_cross_entropy(flat(x), labels), x, labels)
    assert_same(with_gradient(loss, x, labels, axis=axis), expected)


def test_degenerate_shapes(loss):
    assert loss(3.0, 0) == 0
    assert loss(np.ones((0, 4)), np.zeros(0, int)).shape == (0,)
    assert_same(loss(np.ones((2, 0)), [0, -1], ignore_index=-1), np.array([NAN, 0]))
    assert_same(loss(np.ones((2, 4)), 3), np.log([4, 4]))


@pytest.mark.parametrize(
    ("kind", "ignored", "wrong"),
    [
        ("uint8", 255, 200),
        ("int8", -100, -1),
        ("uint32", 7, 2**32 - 1),
        ("int64", 2**40, 2**32),
        ("uint64", 7, 2**32),
    ],
)
def test_labels_of_any_integer_type(kind, ignored, wrong, loss):
    with jax.enable_x64():
        actual = loss(
            np.zeros((3, 200), np.float32), np.array([127, ignored, wrong], kind), ignore_index=ignored
        )
    assert_same(actual, np.array([np.log(200), 0, NAN]))


@needs_cpu
@pytest.mark.parametrize("options", [{}, {"ignore_index": -100, **EVERY_OPTION}], ids=["plain", "options"])
@pytest.mark.parametrize("kind", [jnp.float32, jnp.bfloat16])
def test_no_temporary_is_the_size_of_the_logits(options, kind):
    x, labels = jax.ShapeDtypeStruct((4, 64, 50_257), kind), jax.ShapeDtypeStruct((4, 64), jnp.int32)
    step = jax.value_and_grad(lambda x, labels: js.cross_entropy(x, labels, **options).mean())
    assert scratch_bytes(step, x, labels) < x.size / 20


@pytest.mark.quick(100)
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"labels": [0, 1, 2]}, ValueError, r"`labels` has shape \(3,\).*\(2,\)"),
        ({"labels": np.eye(3, 2, dtype=int)}, ValueError, r"`labels` has shape \(3, 2\)"),
        (
            {"logits": np.ones((2, 2)), "where": [True, False]},
            ValueError,
            r"`where` has shape \(2,\).*`where\[:, None\]` for rows or `where\[None, :\]` for classes",
        ),
        (
            {"logits": np.ones((3, 3, 3)), "labels": 0, "axis": 1, "where": np.ones((3, 3), bool)},
            ValueError,
            r".*`where\[:, None, :\]` for rows or `where\[None, :, :\]` for classes",
        ),
        ({"labels": [0.0, 1.0]}, ValueError, r"`labels` has shape \(2,\).*soft targets"),
        ({"labels": [True, False]}, TypeError, "`labels`.*bool"),
        ({"labels": np.eye(2, 3), "ignore_index": 0}, ValueError, "`ignore_index` needs class indices"),
        ({"ignore_index": 0.5}, TypeError, "`ignore_index`.*0.5"),
        ({"label_smoothing": 1.5}, ValueError, "`label_smoothing`.*1.5"),
        ({"label_smoothing": np.zeros(3)}, ValueError, r"`label_smoothing` has shape \(3,\)"),
        ({"z_loss": NAN}, ValueError, "`z_loss`.*nan"),
        ({"soft_cap": 0}, ValueError, "`soft_cap`.*0"),
        ({"axis": 2}, ValueError, "`axis` 2"),
    ],
)
def test_errors(changes, error, message):
    with pytest.raises(error, match=f"cross_entropy: {message}"):
        js.cross_entropy(**{"logits": np.ones((2, 3)), "labels": [0, 1]} | changes)
