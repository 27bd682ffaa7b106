"""Lowers for cuda, which needs no card. This is what runs `hopper.py` where there is none."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import jaxsoftmax as js
from tests.gpu import checks
from tests.operations import each_name, needs_devices, ours, scalar_loss
from tests.sharding import mesh

KERNEL = "custom_call @mosaic_gpu"


def lowered(function, *types):
    arguments = [jax.ShapeDtypeStruct(*x) for x in types]
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def install_card(monkeypatch, capability):
    card, local_devices = SimpleNamespace(compute_capability=capability), jax.local_devices
    monkeypatch.setattr(
        jax,
        "local_devices",
        lambda backend=None: [card] if backend == "cuda" else local_devices(backend=backend),
    )


@pytest.fixture
def hopper(monkeypatch):
    install_card(monkeypatch, "9.0")


@checks.needs_mosaic
@each_name
def test_a_function_and_its_gradient_are_one_kernel_each(name, dtype, hopper):
    def function(x, keep):
        return jax.value_and_grad(scalar_loss(ours(name, "kernel", where=keep)))(x)

    assert lowered(function, ((50_000, 50_257), dtype), ((50_257,), bool)).count(KERNEL) == 2


@checks.needs_mosaic
def test_every_operation(hopper):
    types = ((9, 70_001), "float32"), ((9, 1), "int32"), ((9, 70_001), bool)
    assert KERNEL in lowered(lambda *xs: checks.every_operation(*xs, "kernel"), *types)


def test_another_card_or_an_older_jax_gets_plain_jax(monkeypatch):
    install_card(monkeypatch, "8.0")
    logits = ((1024, 131_072), "float32")
    assert KERNEL not in lowered(js.softmax, logits)
    with pytest.raises(ValueError, match=r"GPU kernels need (a Hopper card|jax 0\.11\.2)"):
        lowered(ours("softmax", "kernel"), logits)


@checks.needs_mosaic
@pytest.mark.parametrize(
    ("logits", "reason"),
    [(((4, 9), jnp.float8_e5m2), "of float8_e5m2"), (((2**31,), "float32"), "at most")],
)
def test_what_no_kernel_takes(logits, reason, hopper):
    assert KERNEL not in lowered(js.softmax, logits)
    with pytest.raises(ValueError, match=reason):
        lowered(ours("softmax", "kernel"), logits)


@checks.needs_mosaic
@needs_devices
@pytest.mark.parametrize("mode", ["explicit", "shard_map"])
@pytest.mark.parametrize("spec", [jax.P("d", None), jax.P(None, "d")], ids=["rows", "classes"])
def test_each_card_runs_the_kernel_on_its_shard(mode, spec, hopper):
    function = ours("softmax", "kernel", axis_name=spec[1] if mode == "shard_map" else None)
    with jax.set_mesh(mesh("explicit")):
        mapped = jax.shard_map(function, out_specs=spec) if mode == "shard_map" else function
        traced = jax.jit(jax.grad(scalar_loss(mapped))).trace(jax.device_put(jnp.ones((64, 4096)), spec))
        assert KERNEL in traced.lower(lowering_platforms=("cuda",)).as_text()


@checks.needs_mosaic
def test_random_numbers_get_a_kernel_only_on_request(hopper):
    def draw(implementation):
        return lowered(
            lambda x: js.sample(jax.random.key(0), x, implementation=implementation), ((64, 4096), "float32")
        )

    assert draw("kernel").count(KERNEL) == draw(None).count(KERNEL) + 1
