"""The cases that Hypothesis draws. It is imported here, on first use, so that workers start quickly."""

from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from .._case import Case
from .builder import BATCH, ROW, WIDE, Cases, Inputs

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

T = TypeVar("T")


def small_arrays(inputs: Inputs) -> Cases:
    from hypothesis import strategies as st

    from .. import strategies

    @st.composite
    def cases(draw: st.DrawFn) -> Case:
        shapes = [(1, 2), (1, 3), ROW] if inputs.few_shapes else strategies.SMALL_SHAPES
        x = draw(strategies.logits(inputs.dtype, shapes=shapes))
        case = Case(inputs.op, x)
        if inputs.op == "masked_softmax":
            return replace(case, mask=draw(strategies.masks(x)))
        return replace(case, labels=draw(strategies.labels(x))) if inputs.op == "cross_entropy" else case

    return iter(_examples(cases(), inputs))


def large_arrays(inputs: Inputs) -> Cases:
    from hypothesis import strategies as st

    from .. import strategies

    any_shape = st.tuples(st.integers(1, 6), strategies.row_lengths(3000))
    shapes = st.sampled_from([BATCH, WIDE]) if inputs.few_shapes else any_shape
    recipes = _examples(strategies.recipes(inputs.dtype, shapes=shapes), inputs)
    return (inputs.case(recipe.build()) for recipe in recipes)


def _examples(strategy: "SearchStrategy[T]", inputs: Inputs) -> list[T]:
    """Only draws. Failures from every source go through the suite's own shrinker, which has a budget."""
    from hypothesis import HealthCheck, Phase, given, seed, settings

    drawn: list[T] = []

    @seed(int(inputs.rng.integers(2**63)))
    @settings(
        max_examples=inputs.examples,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def collect(example: T) -> None:
        drawn.append(example)

    collect()
    return drawn
