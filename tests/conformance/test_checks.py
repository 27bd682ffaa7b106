"""Every check can fail, and the levels, statuses and Python API mean what they say."""

import itertools

import numpy as np
import pytest
from softmax_conformance import Online, Status, Target, Unsupported, UsageError, check
from softmax_conformance._case import Case
from softmax_conformance._frequencies import compare_frequencies

from conformance.gallery import RIGHT, WRONG
from conformance.gallery.parts import log_softmax, logsumexp, merge, normalize, softmax, summarize

pytestmark = pytest.mark.quick(100)
calls = itertools.count()


def only(target, name, **options):
    (result,) = check(target, only=[name], **options).results
    return result


def off_by_a_little(x):
    return softmax(x) * 1.1


@pytest.mark.parametrize(
    "name",
    [
        *("known-values", "offsets", "negative-rows", "ties", "dominant-entry", "ramps", "tiny-results"),
        *("minus-infinity", "lengths", "long-rows", "many-rows", "random-small", "random-large"),
        *("range", "sum", "vs-python", "vs-numpy"),
    ],
)
def test_each_value_check_can_fail(name):
    assert only(off_by_a_little, name, examples=5).status == Status.FAILED


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("order", lambda x: softmax(-x)),
        ("shift", lambda x: softmax(np.abs(x))),
        ("permutation", lambda x: np.sort(softmax(x))),
        ("independent-rows", lambda x: softmax(x / x.std())),
        ("repeatable", lambda x: softmax(x) + np.float32(next(calls) * 1e-4)),
        ("shape", lambda x: softmax(x).ravel()),
        ("dtype", lambda x: softmax(x).astype(np.float16)),
        ("input-unchanged", lambda x: softmax(np.subtract(x, 1, out=x))),
        ("quiet", lambda x: print("debug") or softmax(x)),
    ],
)
def test_each_property_can_fail(name, function):
    assert only(function, name).status == Status.FAILED
    assert only(softmax, name).status == Status.PASSED


def test_a_contract_broken_on_one_shape_is_filed_under_its_own_check():
    def widens_long_rows(x):
        return softmax(x).astype(np.float64 if x.shape[1] > 2000 else np.float32)

    (result,) = check(widens_long_rows, only=["lengths", "dtype"]).failures
    assert (result.check, result.failure.case.x.shape) == ("dtype", (1, 2001))


def test_a_print_that_runs_once_per_shape_is_noise():
    import jax

    @jax.jit
    def traced(x):
        print("tracing", x.shape)
        return jax.nn.softmax(x)

    (result,) = check(traced, array="jax", only=["sum", "quiet"]).failures
    assert "printed 'tracing" in result.failure.finding.message


def then_zeroes(function, position):
    """`function`, which afterwards overwrites one of its arguments."""

    def overwriting(*arguments):
        result = function(*arguments)
        arguments[position][...] = 0
        return result

    return overwriting


@pytest.mark.parametrize(
    "target",
    [
        Target(masked_softmax=then_zeroes(RIGHT["additive_minus_infinity_mask"].masked_softmax, 1)),
        Target(softmax=softmax, gradients={"softmax": then_zeroes(lambda x, cotangent: 0 * x, 1)}),
        Target(online=Online(summarize=summarize, merge=merge, normalize=then_zeroes(normalize, 1))),
        Target(sample=then_zeroes(RIGHT["gumbel_max"].sample, 0)),
    ],
    ids=["mask", "cotangent", "chunk", "sampled logits"],
)
def test_every_kind_of_argument_must_stay_unchanged(target):
    assert check(target, only=["gradient", "input-unchanged"]).results[-1].status == Status.FAILED


def test_a_donated_input_is_a_changed_input():
    import jax

    report = check(jax.jit(jax.nn.softmax, donate_argnums=0), array="jax", only=["ties", "input-unchanged"])
    assert [result.status for result in report.results] == [Status.PASSED, Status.FAILED]


def test_only_strict_holds_edge_cases_to_the_contracts():
    def widens_empty_input(x):
        return softmax(x) if x.size else np.zeros(x.shape)

    assert check(widens_empty_input, only=["empty", "dtype"])
    (result,) = check(widens_empty_input, only=["empty", "dtype"], level="strict").failures
    assert result.check == "dtype"


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, axis: x, "--axis"),
        (lambda x, mask: x, "--op"),
        (lambda row: [1.0 for _ in row], "--array"),
        (logsumexp, "--op"),
        (log_softmax, "log-softmax, which needs --op"),
        (lambda x: softmax(x.T).T, "the wrong axis"),
    ],
)
def test_a_function_that_is_called_the_wrong_way_gets_a_hint(function, cause):
    assert cause in only(function, "known-values").failure.cause


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("nothing-kept", "gives [nan, nan]"),
        ("plus-infinity", "gives [nan, nan]"),
        ("empty", "raised ValueError"),
    ],
)
def test_standard_reports_edge_cases(name, note):
    result = only(softmax, name)
    assert result.status == Status.REPORTED
    assert result.note.startswith(note)


def test_standard_says_when_a_nan_row_spoils_the_others():
    assert only(lambda x: softmax(x + 0 * x.sum()), "nan").note == "spoils other rows"


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (softmax, "nothing-kept"),
        (softmax, "empty"),
        (softmax, "tiny-results"),
        (lambda x: np.nan_to_num(softmax(x)), "nan"),
        (lambda x: softmax(np.nan_to_num(x)), "plus-infinity"),
        (lambda x: np.exp(x) * (1 / np.exp(x).sum(-1, keepdims=True)), "shift-bits"),
        (RIGHT["additive_minus_infinity_mask"], "masked-nan"),
        (RIGHT["float32_loss_from_bfloat16"], "bad-labels"),
        (RIGHT["jacobian_product"], "edge-gradient"),
        (RIGHT["rescales_both_sums"], "chunking"),
        (RIGHT["gumbel_max"], "nothing-kept"),
    ],
)
def test_strict_fails_what_standard_allows(target, name):
    assert only(target, name, level="strict").status == Status.FAILED


def test_a_disagreement_says_which_side_the_oracle_supports():
    assert "the oracle supports numpy" in only(WRONG["no_max_shift"], "vs-numpy").failure.finding.message
    peer_is_wrong = only(RIGHT["float16_widened"], "vs-numpy")
    assert peer_is_wrong.status == Status.REPORTED
    assert "the oracle supports the target" in peer_is_wrong.note


def test_a_check_that_cannot_run_is_not_a_pass():
    report = check(RIGHT["bfloat16_with_a_float32_sum"], only=["vs-numpy"])
    assert report.results[0].status == Status.NOT_RUN
    assert not report


def test_declined_inputs_are_counted_and_never_passed():
    def short_rows_only(x):
        if x.shape[1] > 100:
            raise Unsupported("at most 100 columns")
        return softmax(x)

    some, none = check(short_rows_only, only=["ties", "long-rows"]).results
    assert (some.status, some.note) == (Status.PASSED, "declined 2 of 6 cases: at most 100 columns")
    assert none.status == Status.NOT_RUN


@pytest.mark.parametrize("level", ["standard", "strict"])
@pytest.mark.parametrize("takes_empty_input", [False, True])
def test_a_target_that_declines_every_real_row_does_not_conform(level, takes_empty_input):
    def needs_a_gpu(x):
        if takes_empty_input and x.size == 0:
            return x
        raise Unsupported("needs a GPU")

    report = check(needs_a_gpu, level=level, only=["ties", "nan", "empty"])
    assert not report
    assert "was not checked" in report.summary()
    assert [result.status for result in report.results[:2]] == [Status.NOT_RUN] * 2


def test_a_known_failure_is_not_fixed_by_leaving_out_the_checks_that_fail():
    def statuses(target, pattern, **options):
        return [result.status for result in check(target, known_failures={pattern: "why"}, **options).results]

    assert statuses(WRONG["no_max_shift"], "offsets|dtype", only=["dtype"]) == [Status.PASSED]
    two_dtypes = Target(softmax=softmax, dtypes=["float32", "float16"])
    assert statuses(two_dtypes, "long-rows", only=["long-rows"], dtype="float32") == [Status.PASSED]
    # It is still reported as fixed when the last check that it covers gives no verdict.
    assert statuses(softmax, "ties|nan", only=["ties", "nan"]) == [Status.FIXED, Status.REPORTED]


def test_known_failures_are_excused_and_outdated_ones_reported():
    known = {"float32/known-values": "no shift yet", "dtype": "used to widen"}
    report = check(WRONG["no_max_shift"], only=["known-values", "dtype"], known_failures=known)
    assert report
    assert [result.status for result in report.results] == [Status.KNOWN, Status.FIXED]


def test_a_sampler_must_use_its_seed():
    result = only(lambda x, seed: RIGHT["gumbel_max"].sample(x, 0), "seed", op="sample")
    assert result.status == Status.FAILED


def test_the_frequency_test_finds_one_percent_and_raises_no_false_alarm():
    rng, case = np.random.default_rng(0), Case("sample", np.zeros((1, 2), np.float32), draws=200_000)

    def fails(chance):
        return compare_frequencies((rng.random((case.draws, 1)) < chance).astype(int), case).failed

    assert all(fails(0.513) for _ in range(20))
    assert not any(fails(0.5) for _ in range(100))


def test_autodiff_finds_a_wrong_custom_gradient():
    import jax

    @jax.custom_jvp
    def diagonal_only(x):
        return jax.nn.softmax(x)

    diagonal_only.defjvps(lambda tangent, y, x: y * (1 - y) * tangent)
    target = Target(softmax=diagonal_only, array="jax", gradients="autodiff", few_shapes=True)
    assert "backward pass" in only(target, "gradient").failure.cause


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: check(3), "must be a function"),
        (lambda: check(softmax, level="lax"), "level must be one of"),
        (lambda: check(softmax, dtype="int8"), "dtype must be one of"),
        (lambda: check(softmax, autodiff=True), "autodiff needs"),
        (lambda: check(softmax, only=["gradient"]), "no check applies"),
        (lambda: check(softmax, known_failures={"ofsets": "typo"}), "matches no"),
        (lambda: check(softmax, known_failures="known.toml"), "must be a dict"),
        (lambda: Target(softmax=softmax, joint_axes="softmax"), "must be a list"),
        (lambda: Target(softmax=softmax, joint_axes=["sofmax"]), "an op in joint_axes"),
        (lambda: Target(), "at least one"),
        (lambda: Target(online=softmax), "must be an Online"),
        (lambda: Target(softmax=softmax, gradients={"logsumexp": softmax}), "an op in gradients"),
    ],
)
def test_bad_arguments(attempt, message):
    with pytest.raises(UsageError, match=message):
        attempt()
