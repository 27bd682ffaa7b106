"""Both verdicts matter: every wrong implementation fails and every right one passes, under each seed."""

import pytest
from softmax_conformance import check

from conformance.gallery import RIGHT, WRONG
from conformance.gallery.allclose import passes_allclose

pytestmark = pytest.mark.slow
SEEDS = range(10)


@pytest.mark.parametrize("name", WRONG)
def test_wrong_implementations_fail(name):
    (result,) = check(WRONG[name], fail_fast=True).failures
    assert result.failure.finding.fault is None, "it must fail by its mistake, not by raising"
    # A check sees the same cases alone as in a whole run, so one failing check settles each verdict.
    for seed in SEEDS[1:]:
        assert check(WRONG[name], seed=seed, only=[result.check]).failures


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", RIGHT)
def test_right_implementations_pass(name, seed):
    assert check(RIGHT[name], seed=seed)


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("no_max_shift", (1, 1), "no max shift: exp overflows"),
        ("max_starts_at_zero", (1, 1), "max that starts at 0"),
        ("epsilon_in_the_sum", (1, 1), "epsilon"),
        ("tiny_terms_skipped", (1, 2), "cut to zero"),
        ("tail_left_out_of_the_sum", (1, 9), "tails"),
        ("blocks_overlap_by_one", (1, 1025), "long rows"),
        ("float16_sum_overflows", (1, 65520), "half precision"),
        ("online_without_a_guard_for_minus_infinity", (1, 1025), "-inf - -inf"),
        ("one_max_for_the_batch", (2, 1), "not in a batch"),
        ("log_of_softmax", (1, 2), "underflowed"),
        ("finite_mask_constant", (1, 2), "finite mask constant"),
        ("max_includes_masked_entries", (1, 2), "masked entries reach"),
        ("rescales_only_the_first_sum", (1, 2), "merging"),
        ("diagonal_jacobian", (1, 2), "backward pass"),
    ],
)
def test_failures_are_shrunk_and_explained(name, shape, cause):
    failure = check(WRONG[name], fail_fast=True).failures[0].failure
    assert failure.case.x.shape == shape
    assert cause in failure.cause


def test_allclose_lets_through_as_many_as_the_manual_says():
    verdicts = [passes_allclose(target) for target in WRONG.values()]
    assert (verdicts.count(True), verdicts.count(False)) == (39, 6)
    assert False not in map(passes_allclose, RIGHT.values())
