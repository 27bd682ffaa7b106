"""The losses, with their rows or classes split over devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import NamedSharding

import jaxsoftmax as js
from tests.losses import EVERY_OPTION, assert_same, summed
from tests.modes.operations import with_gradient
from tests.operations import needs_devices, uses_cpu_kernel
from tests.sharding import largest_message, mesh

pytestmark = [pytest.mark.structural, pytest.mark.usefixtures("exact_products")]
ROWS, CLASSES = 8, 256


def counted(x, labels):
    return jnp.where(labels[..., None] >= 0, jnp.sin(jnp.where(jnp.isfinite(x), x, 0)), -jnp.inf)


ROW_LOSSES = {
    "cross_entropy": lambda x, labels, **kw: js.cross_entropy(
        x, labels, ignore_index=-1, **EVERY_OPTION, **kw
    ),
    "soft_targets": lambda x, labels, **kw: js.cross_entropy(x, js.softmax(x / 2, **kw), **kw),
    "entropy": lambda x, labels, **kw: js.entropy(x, **kw),
    "kl_divergence": lambda x, labels, **kw: js.kl_divergence(x, counted(x, labels), **kw),
}
each_row_loss = pytest.mark.parametrize("function", ROW_LOSSES.values(), ids=ROW_LOSSES)
each_mode = pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])


@pytest.fixture
def inputs(rng):
    """The first row is ignored and has nothing in it, and the second has a -inf."""
    x, labels = rng.standard_normal((ROWS, CLASSES), np.float32), rng.integers(1, 50, ROWS, np.int32)
    x[0], x[1, 0], labels[0] = -np.inf, -np.inf, -1
    return jnp.asarray(x), jnp.asarray(labels)


def run_sharded(step, arguments, specs):
    """The results and the compiled program."""
    arguments = jax.device_put(arguments, specs)
    compiled = jax.jit(step).lower(*arguments).compile()
    return compiled(*arguments), compiled.as_text()


@needs_devices
@each_row_loss
@each_mode
@pytest.mark.parametrize("split_classes", [False, True])
def test_row_losses_send_at_most_statistics(function, mode, split_classes, inputs):
    expected = jax.jit(with_gradient(function))(*inputs)
    classes = "classes" if split_classes else None
    with jax.set_mesh(mesh("auto" if mode == "auto" else "explicit", (2, 2), ("batch", "classes"))):
        if mode == "shard_map":
            function = jax.shard_map(functools.partial(function, axis_name=classes), out_specs=P("batch"))
        actual, text = run_sharded(with_gradient(function), inputs, (P("batch", classes), P("batch")))
    assert_same(actual, expected)
    assert largest_message(text) <= (ROWS if split_classes else 0)
    assert uses_cpu_kernel(text)


@pytest.mark.slow
@needs_devices
@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_labels_index_several_sharded_axes(mode, inputs):
    arguments = inputs[0].reshape(ROWS, 4, -1), inputs[1] * 5
    step = with_gradient(lambda x, labels: js.cross_entropy(x, labels, (1, 2), ignore_index=-5))
    expected = step(*arguments)
    with jax.set_mesh(mesh(mode)):
        assert_same(run_sharded(step, arguments, (P(None, None, "d"), P()))[0], expected)


TOKENS, FEATURES = (4, 6), 5


@pytest.fixture
def layer(rng):
    arrays = [rng.standard_normal(s, np.float32) for s in [(*TOKENS, FEATURES), (FEATURES, CLASSES), CLASSES]]
    labels = rng.integers(0, CLASSES, TOKENS, np.int32)
    labels[0, :5] = -1
    return *arrays, labels


def head(hidden, weights, bias, labels, **options):
    return js.linear_cross_entropy(
        hidden, weights, labels, bias=bias, ignore_index=-1, block_size=4, **EVERY_OPTION, **options
    )


def collectives_in_loops(text):
    """The largest message that is sent once for each block."""
    return largest_message(text[: text.index("\nENTRY")])


@pytest.mark.quick(1)
@needs_devices
@each_mode
@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize(("tokens", "classes"), [("a", None), (None, "b"), ("a", "b")])
def test_sharded_linear_cross_entropy(mode, reduction, tokens, classes, layer):
    function = functools.partial(head, reduction=reduction)
    expected = jax.jit(summed(function, (0, 1, 2)))(*layer)

    def per_shard(*shards):
        result = function(*shards, axis_name=classes)
        return lax.psum(result, tokens) if tokens and reduction == "sum" else result

    with jax.set_mesh(mesh("auto" if mode == "auto" else "explicit", (2, 2), ("a", "b"))):
        out_specs = P() if reduction == "sum" else P(tokens)
        mapped = jax.shard_map(per_shard, out_specs=out_specs) if mode == "shard_map" else function
        specs = P(tokens), P(None, classes), P(classes), P(tokens)
        actual, text = run_sharded(summed(mapped, (0, 1, 2)), layer, specs)
    assert_same(actual, expected)
    assert "all-gather" not in text
    assert uses_cpu_kernel(text)
    assert collectives_in_loops(text) <= (4 if classes else 0)
    assert largest_message(text) <= (layer[1] if tokens else layer[0]).size


@pytest.mark.slow
@needs_devices
@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(
    "specs",
    [(P("a", "b"), P("a"), P(), P("a", "b")), (P("a", None, None), P(None, ("a", "b")), P(), P())],
    ids=["sequence", "contested"],
)
def test_a_mean_with_other_shardings_and_no_mesh_context(mode, specs, layer):
    hidden, weights, *rest = layer
    arguments = hidden[..., :4], weights[:4], *rest
    step = jax.value_and_grad(head, (0, 1, 2))
    shardings = tuple(NamedSharding(mesh(mode, (2, 2), ("a", "b")), spec) for spec in specs)
    assert_same(run_sharded(step, arguments, shardings)[0], step(*arguments))


@pytest.mark.slow
@needs_devices
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_axis_name_without_check_vma(reduction, layer):
    function = functools.partial(head, reduction=reduction)
    specs = P(), P(None, "d"), P("d"), P()
    split = jax.shard_map(
        functools.partial(function, axis_name="d"),
        mesh=mesh(),
        in_specs=specs,
        out_specs=P(),
        check_vma=False,
    )
    assert_same(jax.jit(summed(split, (0, 1, 2)))(*layer), jax.jit(summed(function, (0, 1, 2)))(*layer))
