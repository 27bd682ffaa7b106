"""The ways in which JAX runs a function. In each, an operation must give what it gives under `jit`."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding

import jaxsoftmax as js
from tests import losses
from tests.modes.operations import LENGTH, OPERATIONS, ROWS, make_inputs, with_gradient
from tests.operations import needs_cpu, needs_devices, uses_cpu_kernel
from tests.sharding import largest_message, mesh

MODES = []
INPUTS = make_inputs()
assert_same = functools.partial(losses.assert_same, rtol=2e-5, atol=1e-4)


def mode(*marks, variants=(None,), without=()):
    """Adds a mode for each variant, which is its second argument. `without` names operations to leave out."""

    def add(check):
        for variant in variants:
            own = check if variant is None else functools.partial(check, variant=variant)
            MODES.append((check.__name__ + (f"[{variant}]" if variant else ""), own, marks, without))

    return add


@functools.cache
def _step(operation):
    return jax.jit(with_gradient(operation))


def expected(operation, inputs=INPUTS):
    return jax.device_get(_step(operation)(*inputs))


def stack(trees, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def compile_(operation, *arguments, **options):
    return jax.jit(with_gradient(operation), **options).lower(*arguments).compile()


# One device.


@mode()
def eager_without_jit_and_with_debug_nans(operation):
    with jax.debug_nans(True):
        assert_same(with_gradient(operation)(*INPUTS), expected(operation))
        with jax.disable_jit():
            assert_same(with_gradient(operation)(*INPUTS), expected(operation))


@mode()
def checkpoint_in_a_scan(operation):
    def scanned(*stacked):
        return lax.map(lambda pair: jax.checkpoint(operation)(*pair), stacked)

    batches = [INPUTS, make_inputs(1)]
    assert_same(_step(scanned)(*stack(batches)), stack([expected(operation, own) for own in batches]))


@mode(variants=["outside grad", "inside grad, on the last axis", "only the mask"])
def vmap(operation, variant):
    batches = [INPUTS, (INPUTS[0] if variant == "only the mask" else make_inputs(1)[0], make_inputs(1)[1])]
    y, gradient = stack([expected(operation, own) for own in batches])
    if variant == "outside grad":
        assert_same(jax.jit(jax.vmap(with_gradient(operation)))(*stack(batches)), (y, gradient))
    elif variant == "only the mask":
        actual = _step(jax.vmap(operation, (None, 0)))(INPUTS[0], stack(batches)[1])
        assert_same(actual, (y, gradient.sum(0)))
    else:
        assert_same(_step(jax.vmap(operation, -1))(*stack(batches, -1)), (y, np.moveaxis(gradient, 0, -1)))


@mode()
def vmap_of_size_0(operation):
    y, gradient = _step(jax.vmap(operation))(*(x[None][:0] for x in INPUTS))
    assert (len(y), gradient.shape) == (0, (0, ROWS, LENGTH))


@mode(without=["linear_none"])
def forward_mode(operation):
    (x, keep), direction = INPUTS, make_inputs(1)[0].clip(-3)
    y, slope = jax.jit(lambda x: jax.jvp(lambda x: operation(x, keep), (x,), (direction,)))(x)
    weighted = np.cos(np.where(np.isfinite(y), y, 0) / 4) * slope
    assert_same(weighted.sum(), (expected(operation)[1] * direction).sum(), atol=1e-3)


@mode()
def x64_leaves_float32_alone(operation):
    with jax.enable_x64():
        results = jax.jit(with_gradient(operation))(*INPUTS)
    assert [result.dtype for result in results] == [jnp.float32] * 2
    assert_same(results, expected(operation))


@mode()
def settings_that_end_inside_jit(operation):
    def step(x, keep):
        with jax.enable_x64():
            results = with_gradient(operation)(x.astype(jnp.float64), keep)
            assert [result.dtype for result in results] == [jnp.float64] * 2
            return [result.astype(jnp.float32) for result in results]

    with jax.enable_x64():
        wide = expected(operation, (INPUTS[0].astype(np.float64), INPUTS[1]))
    with warnings.catch_warnings(action="error"):  # JAX warns when it narrows a float64.
        assert_same(jax.jit(step)(*INPUTS), list(wide), rtol=1e-7, atol=1e-9)


@mode(without=["sample", "truncation_mask"])
def a_real_nan_is_reported(operation):
    x, keep = make_inputs()
    x[3, -2] = np.inf
    checked = jax.jit(checkify.checkify(with_gradient(operation), checkify.automatic_checks))
    assert checked(*INPUTS)[0].get() is None
    assert "nan generated" in checked(x, keep)[0].get()
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jax.jit(with_gradient(operation))(x, keep)


@mode(needs_cpu, variants=["xla", "kernel"])
def implementation(operation, variant):
    compiled = compile_(functools.partial(operation, implementation=variant), *INPUTS)
    assert_same(compiled(*INPUTS), expected(operation))
    assert uses_cpu_kernel(compiled.as_text()) == (variant == "kernel")


@mode()
def implementations_that_cannot_be_had(operation):
    traced = jax.jit(functools.partial(operation, implementation="kernel")).trace(*INPUTS)
    with pytest.raises(js.KernelUnavailableError, match="because this platform has no kernels"):
        traced.lower(lowering_platforms=("tpu",))
    with pytest.raises(ValueError, match=r"`implementation` must be .* got 'fast'"):
        operation(*INPUTS, implementation="fast")


@mode(variants=["b, n", f"b, {LENGTH}"])
def export_for_every_platform(operation, variant):
    shape = jax.export.symbolic_shape(variant)
    types = [jax.ShapeDtypeStruct(shape, x.dtype) for x in INPUTS]
    exported = jax.export.export(_step(operation), platforms=["cpu", "cuda", "tpu"])(*types)
    # An accelerator's `sample` picks its method by size, if it knows it.
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same(exported.call(*INPUTS), expected(operation))


@mode(variants=["float32", "bfloat16"])
def tpu_without_custom_calls_or_float64(operation, variant):
    types = [jax.ShapeDtypeStruct((256, 50_257), dtype) for dtype in (variant, bool)]
    text = _step(operation).trace(*types).lower(lowering_platforms=("tpu",)).as_text()
    assert "custom_call" not in text
    assert "f64" not in text
    assert "50257x50257" not in text


# Several devices.

KINDS = ["auto", "explicit"]


def check_sharded(operation, spec, reference, has_kernels=True):
    arguments = jax.device_put(INPUTS, spec)
    compiled = compile_(operation, *arguments)
    assert_same(compiled(*arguments), reference)
    assert uses_cpu_kernel(compiled.as_text()) == (has_kernels and jax.default_backend() == "cpu")
    return compiled


@mode(needs_devices, variants=KINDS)
def sharded_rows_send_nothing(operation, variant):
    reference = expected(operation)
    with jax.set_mesh(mesh(variant)):
        text = check_sharded(operation, P("d"), reference).as_text()
    assert largest_message(text) <= (operation is OPERATIONS["linear_sum"])


@mode(needs_devices, variants=[*KINDS, "mixed"])
def both_axes_sharded(operation, variant):
    reference, types = expected(operation), (AxisType.Explicit, AxisType.Auto)
    grid = (
        jax.make_mesh((2, 2), ("a", "b"), types) if variant == "mixed" else mesh(variant, (2, 2), ("a", "b"))
    )
    is_linear = operation in (OPERATIONS["linear_sum"], OPERATIONS["linear_none"])
    with jax.set_mesh(grid):
        check_sharded(operation, P("a", "b"), reference, not (is_linear and variant == "mixed"))


@mode(needs_devices, variants=KINDS)
def eager_on_sharded_arrays(operation, variant):
    """An automatic mesh need not be in context."""
    reference, arguments = expected(operation), jax.device_put(INPUTS, NamedSharding(mesh(variant), P("d")))
    with jax.set_mesh(mesh(variant) if variant == "explicit" else None):
        assert_same(with_gradient(operation)(*arguments), reference)


@mode(needs_devices)
def shardings_that_only_jit_knows(operation):
    compiled = compile_(operation, *INPUTS, in_shardings=NamedSharding(mesh(), P("d")))
    assert_same(compiled(*INPUTS), expected(operation))
    assert largest_message(compiled.as_text()) <= 1


@mode(needs_devices, variants=["shard_map", "partly manual", "unchecked", *KINDS])
def a_batch_for_each_device(operation, variant):
    """By `shard_map`, or by `vmap` over a sharded axis."""
    batches = [make_inputs(seed) for seed in range(4)]
    reference, mapped = stack([expected(operation, own) for own in batches]), jax.vmap(operation)
    if variant not in KINDS:
        names = {"a"} if variant == "partly manual" else {"a", "b"}
        spec = P(tuple(sorted(names)))
        mapped = jax.shard_map(
            mapped, in_specs=spec, out_specs=spec, axis_names=names, check_vma=variant != "unchecked"
        )
    with jax.set_mesh(mesh("explicit" if variant == "explicit" else "auto", (2, 2), ("a", "b"))):
        arguments = jax.device_put(stack(batches), P(("a", "b")))
        compiled = compile_(mapped, *arguments)
        assert_same(compiled(*arguments), reference)
    if variant != "partly manual":
        assert largest_message(compiled.as_text()) == 0
        assert uses_cpu_kernel(compiled.as_text()) == (jax.default_backend() == "cpu")


@mode(needs_devices)
def explicit_axes_inside_shard_map(operation):
    batches, spec = [make_inputs(seed) for seed in range(2)], P("a")
    reference = stack([expected(operation, own) for own in batches])
    mapped = jax.shard_map(jax.vmap(operation), in_specs=spec, out_specs=spec, axis_names={"a"})
    with jax.set_mesh(mesh("explicit", (2, 2), ("a", "b"))):
        assert_same(_step(mapped)(*jax.device_put(stack(batches), P("a", "b"))), reference)


@mode(needs_devices, variants=KINDS)
def an_abstract_mesh(operation, variant):
    reference, grid = expected(operation), mesh(variant)
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(grid.abstract_mesh, P("d")))
        for x in INPUTS
    ]
    platform = "cpu" if jax.default_backend() == "cpu" else "cuda"
    with jax.sharding.use_abstract_mesh(grid.abstract_mesh):
        step = jax.jit(with_gradient(operation))
        assert "main" in step.trace(*types).lower(lowering_platforms=(platform,)).as_text()
        exported = jax.export.export(step, platforms=[platform, "tpu"])(*types)
    with jax.set_mesh(grid):
        assert_same(jax.jit(exported.call)(*jax.device_put(INPUTS, P("d"))), reference)


@mode(
    needs_devices,
    pytest.mark.oldest,
    pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="this JAX has only Shardy"),
)
def the_older_partitioner(operation):
    reference = expected(operation)
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        with jax.set_mesh(mesh()):
            check_sharded(operation, P("d"), reference, has_kernels=False)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


# JAX's own `where` cannot yet take a reduced array, and these use it to make their arguments.
@mode(
    needs_devices,
    without=[
        "linear_sum",
        "linear_none",
        "dot_product_attention",
        "merge_attention",
        "sample",
        "truncation_mask",
    ],
)
def a_reduced_type(operation):
    """A reduced array is replicated, with an unreduced cotangent."""
    reference, spec = expected(operation), P("a", reduced={"b"})

    def replicated(x, keep):
        y = operation(x, keep)
        assert jax.typeof(y).sharding.spec.reduced == {"b"}
        return jax.reshard(y, P())

    @jax.jit
    def step(x, keep):
        y, gradient = with_gradient(replicated)(jax.reshard(x, spec), keep)
        assert jax.typeof(gradient).sharding.spec.unreduced == {"b"}
        return y, jax.reshard(gradient, P())

    with jax.set_mesh(mesh("explicit", (2, 2), ("a", "b"))):
        assert_same(step(*jax.device_put(INPUTS, P("a"))), reference)
