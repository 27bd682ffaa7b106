"""A sharded program that one process has compiled is only loaded by the next."""

import jax
import numpy as np
import pytest
from jax import P

import jaxsoftmax as js
from tests.operations import needs_cpu, needs_devices
from tests.processes import run_python
from tests.sharding import mesh

PROGRAM = """
import collections, jax, numpy as np
from tests.modes.operations import OPERATIONS, make_inputs, with_gradient

names = ["softmax", "cross_entropy", "linear_sum", "segment_softmax", "dot_product_attention", "sample"]
step = jax.jit(lambda *inputs: [with_gradient(OPERATIONS[name])(*inputs) for name in names])
events = collections.Counter()
mesh = jax.make_mesh((2, 3), ("a", "b"), (jax.sharding.AxisType.{kind},) * 2)
with jax.set_mesh(mesh):
    inputs = jax.device_put(make_inputs(), jax.P("a", "b"))
    jax.monitoring.register_event_listener(lambda event, **_: events.update([event.rpartition("/")[2]]))
    compiled = step.lower(*inputs).compile()
    print(events["cache_hits"], events["cache_misses"], "jaxsoftmax_" in compiled.as_text())
    results = jax.device_get(compiled(*inputs))
print(*(np.nansum(np.abs(x)) for x in jax.tree.leaves(results)))
"""


@needs_cpu
@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_second_process_hits_the_cache(kind, tmp_path):
    first, second = (
        run_python(
            PROGRAM.format(kind=kind),
            JAX_NUM_CPU_DEVICES="6",
            JAX_COMPILATION_CACHE_DIR=str(tmp_path),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        ).splitlines()
        for _ in range(2)
    )
    assert (first[0], second[0]) == ("0 1 True", "1 0 True")
    assert first[1] == second[1]


@needs_devices
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_a_program_names_what_it_computes_and_no_address(platform):
    def lowered(**options):
        def step(hidden, weights):
            return js.linear_cross_entropy(hidden, weights, np.zeros(8, np.int32), **options)

        jax.clear_caches()
        with jax.set_mesh(mesh()):
            arrays = jax.device_put(
                [np.ones((8, 4), np.float32), np.ones((4, 64), np.float32)], [P("d"), P()]
            )
            return jax.jit(jax.grad(step)).trace(*arrays).lower(lowering_platforms=(platform,))

    alive = [lowered(), lowered(), lowered(block_size=1)]
    first, again, other = (x.as_text() for x in alive)
    assert "CustomSPMDPartitioning" in first
    assert first == again != other


@needs_devices
def test_a_program_outlives_an_equal_one():
    with jax.set_mesh(mesh()):
        x = jax.device_put(np.ones((8, 88), np.float32), P("d"))
        first, second = (jax.jit(lambda x: js.softmax(x)).lower(x) for _ in range(2))
        del first
        jax.clear_caches()
        np.testing.assert_allclose(second.compile()(x), 1 / 88, rtol=1e-6)
