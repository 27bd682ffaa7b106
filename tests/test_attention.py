"""Attention's values, gradients and edge cases, on each of its three paths."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsoftmax as js
from benchmarks import stock
from benchmarks.timing import scratch_bytes
from jaxsoftmax._attention import api, op
from jaxsoftmax._cpu.compiler import processor
from tests import reference
from tests.attention import assert_close, attended, expected, inputs, results
from tests.operations import compiled_text, needs_cpu, uses_cpu_kernel
from tests.processes import run_pytest

pytestmark = pytest.mark.usefixtures("exact_products")


@pytest.fixture(params=["default", "blockwise", "dense"])
def attention(request, monkeypatch):
    """The default is the kernel on a CPU. Plain blocks are made small, so that every case has several."""
    if request.param == "default":
        yield js.dot_product_attention
        return
    monkeypatch.setattr(api, "_dense_scores", lambda: np.inf if request.param == "dense" else 0)
    for name, size in (("_CPU_BLOCK_SCORES", 1), ("_ACCELERATOR_BLOCK_SCORES", 1), ("_SHORTEST_BLOCK", 32)):
        monkeypatch.setattr(op, name, size)
    api._compiled.clear_cache()
    yield functools.partial(js.dot_product_attention, implementation="xla")
    api._compiled.clear_cache()


def run(attention, *arrays, **options):
    given = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
    fixed = {name: x for name, x in options.items() if name not in given}
    return jax.jit(functools.partial(results, attention=attention, **fixed))(*arrays, **given)


@pytest.mark.parametrize("case", reference.cases("attention"))
def test_cases(case, attention):
    query, key, value = (
        np.float32(reference.decode(case["inputs"][name])).reshape(-1, 1, 1) for name in "qxv"
    )
    assert attention(query, key, value, mask=case["kwargs"]["where"]).item() == case["expected"]


MASKINGS = {
    "none": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "window": {"local_window_size": (40, 7)},
    "causal window": {"local_window_size": 33, "is_causal": True},
    "window to the left": {"local_window_size": (50, -20)},
    "lengths": {"query_seq_lengths": np.array([217, 999]), "key_value_seq_lengths": np.array([290, 0])},
}


@pytest.mark.structural
@pytest.mark.parametrize("options", MASKINGS.values(), ids=MASKINGS)
def test_masks_by_position(options, attention, rng):
    arrays = inputs(rng, queries=230, keys=301)  # More than one of the kernel's parts and blocks.
    assert_close(run(attention, *arrays, **options), expected(*arrays, **options))


@pytest.mark.quick(1)
@pytest.mark.parametrize("shape", [(2, 4, 70, 290), (70, 290), (4, 1, 290), (2, 1, 70, 1), (2, 1, 1, 290)])
def test_bias_and_mask_broadcast(shape, attention, rng):
    arrays = [*inputs(rng, keys=290), rng.standard_normal(shape, np.float32)]
    mask = rng.random(shape) < 0.7
    mask[..., 1:20] = mask[..., 270:] = False
    assert_close(run(attention, *arrays, mask=mask), expected(*arrays, mask=mask))


@pytest.mark.structural
@pytest.mark.quick(1)
@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_and_options(seed, attention):
    rng = np.random.default_rng(seed)
    batch, key_heads, group = rng.integers(1, 4, 3)
    queries, keys = [(1, 600), (500, 1), (7, 17), (400, 530), (2, 257), (49, 16)][seed]
    arrays = inputs(rng, batch, queries, keys, key_heads * group, key_heads, [64, 1, 80, 7, 128, 33][seed])
    options = {
        "mask": rng.random((batch, 1, queries, keys)) < 0.9,
        "key_value_seq_lengths": rng.integers(keys // 2, keys + 1, batch) + 1,
        "is_causal": seed % 2 == 1,
    }
    assert_close(run(attention, *arrays, **options), expected(*arrays, **options))


@pytest.mark.quick(1)
def test_each_dtype_is_computed_wide_and_rounded_once(dtype, attention, rng):
    arrays = [x.astype(dtype) for x in (*inputs(rng, keys=300), rng.standard_normal((4, 70, 300)))]
    actual, desired = run(attention, *arrays, is_causal=True), expected(*arrays, is_causal=True)
    assert [x.dtype for x in actual] == [dtype, np.promote_types(dtype, np.float32), *[dtype] * 4]
    epsilon = float(jnp.finfo(dtype).eps)
    assert_close(actual, desired, epsilon * (4 if dtype.itemsize == 2 else 50))
    if dtype.itemsize == 2 and jax.default_backend() == "cpu":
        assert reference.ulps(actual[0], desired[0], floor=2**-6) <= 0.6


@pytest.mark.slow
@pytest.mark.parametrize("features", [512, 520], ids=["the kernel's widest", "wider"])
def test_wide_heads(features, rng):
    arrays = inputs(rng, 1, 100, 100, 2, 2, features)
    assert_close(run(js.dot_product_attention, *arrays), expected(*arrays))


def test_it_agrees_with_jax(rng):
    query, key, value = inputs(rng, keys=70)
    bias, mask = (
        rng.standard_normal((4, 70, 70), np.float32),
        np.eye(70, dtype=bool) | (rng.random((70, 70)) < 0.5),
    )
    for arrays in ((query, key, value), (query[0], key[0], value[0])):
        options = {"is_causal": True, "local_window_size": (9, 4), "scale": 0.4, "return_residual": True}
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            stock = jax.nn.dot_product_attention(*arrays, bias, mask, **options)
        assert_close(js.dot_product_attention(*arrays, bias, mask, **options), stock)


@pytest.mark.structural
@pytest.mark.quick(1)
@pytest.mark.parametrize("masked_by", ["lengths", "mask", "bias"])
def test_padding_may_hold_anything(masked_by, attention, rng):
    clean = inputs(rng)
    options = {"query_seq_lengths": np.array([41, 70]), "key_value_seq_lengths": np.array([90, 37])}
    keep = attended((2, 4, 70, 90), **options).copy()
    if masked_by != "lengths":
        keep[..., 5] = False
        options = {"mask": keep} if masked_by == "mask" else {}
    clean += [np.float32(np.where(keep, 0, -np.inf if masked_by == "bias" else 0))]
    query, key, value, bias = (x.copy() for x in clean)
    query[~keep.any(-1)[:, 0]], key[~keep.any(-2)[:, 0]], value[~keep.any(-2)[:, 0]] = np.nan, np.inf, np.nan
    bias[~keep] = -np.inf if masked_by == "bias" else np.nan
    assert_close(run(attention, query, key, value, bias, **options), expected(*clean, **options))


@pytest.mark.structural
@pytest.mark.quick(1)
@pytest.mark.parametrize("spoiled", [0, 1, 2], ids=["query", "key", "value"])
def test_a_nan_reaches_only_what_depends_on_it(spoiled, attention, rng):
    arrays, options = inputs(rng, 1, 90, 90, 1, 1), {"local_window_size": (3, 0)}
    desired = expected(*arrays, **options)
    arrays[spoiled][0, 40, 0, 3] = np.nan
    queries = slice(40, 44 if spoiled else 41)
    for x in desired[:3]:
        x[0, queries] = np.nan
    for x in desired[3:]:
        x[0, 37 : queries.stop] = np.nan
    actual = run(attention, *arrays, **options)
    actual[4] = actual[4].at[0, 40, 0, 3].set(np.nan)  # A NaN value's own gradient may be 0.
    assert_close(actual, desired)


@pytest.mark.quick(1)
def test_the_cotangent_of_a_query_with_no_key_is_ignored(attention, rng):
    arrays, lengths = inputs(rng), np.array([0, 50])
    function = functools.partial(attention, query_seq_lengths=lengths, return_residual=True)
    (output, logsumexp), pull_back = jax.vjp(function, *arrays)
    empty = np.isneginf(logsumexp)
    gradients = [
        pull_back((jnp.where(empty[..., None], filler, output), jnp.where(empty, filler, logsumexp)))
        for filler in (0, np.nan)
    ]
    assert empty.sum() == (70 + 20) * 4
    assert_close(*gradients, tolerance=0)


@pytest.mark.quick(1)
def test_infinite_scores(attention):
    bias = np.float32([[0, np.inf, 0], [-np.inf] * 3, [0, -np.inf, 0]])
    zeros, value = np.zeros((3, 1, 1), np.float32), np.float32([1, 2, 5]).reshape(3, 1, 1)
    output, logsumexp, *_, d_bias = run(attention, zeros, zeros, value, bias)
    assert_close(
        [output.ravel(), logsumexp.ravel()],
        [np.array([np.nan, 0, 3]), np.array([np.inf, -np.inf, np.log(2)])],
    )
    assert_close(d_bias, np.array([[np.nan] * 3, [0, 0, 0], [-0.75, 0, 1.25]]))


@pytest.mark.quick(1)
def test_gradients_under_a_bias_that_swallows_the_log_of_the_total(attention, rng):
    query, key, value = inputs(rng)
    arrays = 0 * query, key, value, np.full((1, 90), -1e9, np.float32)
    assert_close(run(attention, *arrays)[2:], expected(*arrays)[2:])


@pytest.mark.quick(1)
@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "features"])
def test_an_empty_axis(empty, rng):
    arrays = inputs(rng, **{empty: 0})
    output, logsumexp, *gradients = results(*arrays, is_causal=True)
    assert [x.shape for x in (output, *gradients)] == [x.shape for x in (arrays[0], *arrays)]
    assert not output.any()
    assert np.isneginf(logsumexp).all() == (empty != "features")


def test_head_size_one_in_half_precision_under_a_large_vmap(rng):
    arrays = [x.astype(jnp.bfloat16) for x in inputs(rng, 3000, 1, 5, 1, 1, 1)]
    for implementation in (None, "xla"):
        output = jax.vmap(functools.partial(js.dot_product_attention, implementation=implementation))(*arrays)
        assert_close(output, expected(*arrays)[0], 1e-2)


def test_lists_integers_and_a_traced_scale(rng):
    assert (
        js.dot_product_attention([[[0]]], [[[1]], [[2]]], [[[1]], [[2]]], key_value_seq_lengths=[2]).item()
        == 1.5
    )
    arrays = inputs(rng)
    value, slope = jax.value_and_grad(lambda scale: js.dot_product_attention(*arrays, scale=scale).sum())(0.3)
    low, middle, high = (expected(*arrays, scale=0.3 + step)[0].sum() for step in (-1e-6, 0, 1e-6))
    np.testing.assert_allclose([value, slope], [middle, (high - low) / 2e-6], rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": np.ones((1, 2, 5, 4, 8))}, r"`query` must have shape .* got \(1, 2, 5, 4, 8\)"),
        ({"query": np.ones((2, 5, 4, 8), np.complex64)}, "`query` must hold real numbers"),
        ({"query": np.ones((2, 5, 3, 8))}, "`key` has 2 heads, which do not divide the 3"),
        ({"key": np.ones((2, 6, 2, 7))}, r"`key` has shape \(2, 6, 2, 7\)"),
        ({"key": np.ones((2, 6, 2, 8), np.float16)}, "`key` has dtype float16"),
        ({"value": np.ones((2, 7, 2, 8))}, r"`value` has shape \(2, 7, 2, 8\)"),
        ({"mask": np.ones((5, 6))}, "`mask` must be boolean"),
        ({"mask": np.ones((2, 5, 6), bool)}, r"`mask` has shape \(2, 5, 6\)"),
        ({"bias": np.ones((5, 6), bool)}, "`bias` must hold numbers"),
        ({"scale": [1.0, 2.0]}, "`scale` must be a scalar"),
        ({"query_seq_lengths": [1.0, 2.0]}, "`query_seq_lengths` must hold integers"),
        ({"key_value_seq_lengths": [1]}, r"`key_value_seq_lengths` has shape \(1,\)"),
        ({"local_window_size": (1, 2, 3)}, r"`local_window_size` .* got \(1, 2, 3\)"),
        ({"implementation": "flash"}, "`implementation` .* got 'flash'"),
    ],
)
def test_errors_name_the_argument_and_its_value(change, message, rng):
    arguments = dict(zip(("query", "key", "value"), inputs(rng, 2, 5, 6, 4, 2, 8), strict=True))
    with pytest.raises((TypeError, ValueError), match=f"dot_product_attention: {message}"):
        js.dot_product_attention(**arguments | change)


def test_cudnn_is_left_to_jax(monkeypatch, rng):
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *arrays, **options: options)
    options = js.dot_product_attention(
        *inputs(rng), implementation="cudnn", local_window_size=3, is_causal=True
    )
    assert (
        options.items() >= {"implementation": "cudnn", "local_window_size": (3, 3), "is_causal": True}.items()
    )


@pytest.mark.slow
@needs_cpu
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_memory_is_linear_and_the_program_does_not_grow(implementation):
    function = functools.partial(results, is_causal=True, implementation=implementation)
    short, long = ([jax.ShapeDtypeStruct((1, n, 12, 64), jnp.float32)] * 3 for n in (2048, 32_768))
    assert scratch_bytes(function, *long) < 20 * scratch_bytes(function, *short)  # 16 times the length.
    texts = [compiled_text(function, *arrays) for arrays in (short, long)]
    assert texts[1].count("\n") < 1.2 * texts[0].count("\n")
    assert uses_cpu_kernel(texts[0]) == (implementation is None)


@needs_cpu
@pytest.mark.parametrize("batch", [(), (2,)])
def test_decoding_does_not_copy_the_cache(batch):
    def decode(token, cache):
        cache = jax.lax.dynamic_update_slice_in_dim(cache, token, 7, len(batch))
        return js.dot_product_attention(token, cache, cache), cache

    token, cache = jnp.ones((*batch, 1, 4, 64)), jnp.ones((*batch, 1000, 4, 64))
    compiled = jax.jit(decode, donate_argnums=1).lower(token, cache).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.nbytes / 10


def test_a_long_sequence_with_a_window(rng):
    arrays = inputs(rng, 1, 32_768, 32_768, 1, 1)
    output = js.dot_product_attention(*arrays, local_window_size=(99, 0))
    assert_close(output[:, -1], expected(*(x[:, -100:] for x in arrays))[0][:, -1])


@pytest.mark.slow
@needs_cpu
def test_the_kernels_for_avx2():
    if processor().vector_bytes == 32:
        pytest.skip("the other tests run these very kernels")
    run_pytest(__file__, "-k", "default and (random or each_dtype)", NUMBA_CPU_NAME="haswell")


def test_repeated_calls_give_identical_bits(rng):
    arrays = inputs(rng, 1, 500, 500, 2, 1)
    function = jax.jit(functools.partial(results, is_causal=True))
    assert_close(function(*arrays), function(*arrays), tolerance=0)


def in_parts(query, key, value, *, key_value_seq_lengths, return_residual):
    parts = [
        js.dot_product_attention(
            query,
            key[:, start : start + 30],
            value[:, start : start + 30],
            key_value_seq_lengths=key_value_seq_lengths - start,
            return_residual=return_residual,
        )
        for start in (0, 30, 60)
    ]
    return js.merge_attention(*zip(*parts, strict=True))


def test_merged_parts_equal_the_whole_with_its_gradients(rng):
    arrays, lengths = inputs(rng, 3), np.array([90, 45, 0])
    assert_close(
        run(in_parts, *arrays, key_value_seq_lengths=lengths),
        expected(*arrays, key_value_seq_lengths=lengths),
    )


def test_merging_ignores_the_output_of_an_empty_part():
    outputs = jnp.array([[1, 2], [np.nan, np.inf], [3, 4]], jnp.bfloat16)
    (output, logsumexp), pull_back = jax.vjp(js.merge_attention, outputs, jnp.array([1000, -np.inf, 1000]))
    assert (output.dtype, logsumexp.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close([output, logsumexp], [np.array([2, 3]), 1000 + np.log(2)])
    gradients = pull_back((jnp.ones_like(output), jnp.ones_like(logsumexp)))
    assert_close(gradients, [np.array([[0.5, 0.5], [0, 0], [0.5, 0.5]]), np.array([-0.5, 0, 1.5])])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 700, 3), (5, 90, 20), (19, 300, 64)])
def test_merging_many_queries_with_empty_parts_among_them(shape, rng):
    outputs, logsumexps = (jnp.asarray(rng.standard_normal(s, np.float32)) for s in (shape, shape[:2]))
    empty = (rng.random(shape[:2]) < 0.3) & (np.arange(shape[0]) > 0)[:, None]
    logsumexps = jnp.where(empty, -np.inf, logsumexps)

    def derivatives(merge, *arrays):
        result, pull_back = jax.vjp(merge, *arrays)
        return result, pull_back(result), jax.jvp(merge, arrays, (outputs, outputs[..., 0]))[1]

    actual = derivatives(js.merge_attention, jnp.where(empty[..., None], np.nan, outputs), logsumexps)
    assert_close(actual, derivatives(stock.merge_attention, outputs, logsumexps))


def test_merging_no_parts_and_mismatched_ones():
    assert_close(js.merge_attention(np.ones((0, 3)), np.ones(0)), [np.zeros(3), -np.inf])
    with pytest.raises(ValueError, match=r"merge_attention: `logsumexps` has shape \(2, 4\)"):
        js.merge_attention(np.ones((2, 3, 4)), np.ones((2, 4)))


@pytest.mark.slow
@pytest.mark.structural
def test_forward_mode_and_second_derivatives(attention, rng):
    query, key, value = inputs(rng, 1, 36, 40, 1, 1, 2)

    def derivatives(function, padding):
        def loss(x):
            padded = [(x[i] * a).at[:, 38:].set(padding) for i, a in ((1, key), (2, value))]
            bias = x[3] * jnp.cos(jnp.arange(40.0))
            return jnp.sin(function(x[0] * query, *padded, bias, is_causal=True)).sum()

        orders = jax.jacfwd(loss), jax.hessian(loss), jax.jacrev(jax.grad(loss)), jax.jacrev(jax.jacfwd(loss))
        return jax.jit(lambda x: [order(x) for order in orders])(jnp.ones(4))

    assert_close(derivatives(attention, np.nan), derivatives(jax.nn.dot_product_attention, 0), 1e-4)
