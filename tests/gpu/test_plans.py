"""Every plan for a real card must be one that the card can launch and the kernel can follow."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsoftmax._gpu.team_plan import Card
from jaxsoftmax._rows.gpu.layout import RowLayout
from jaxsoftmax._rows.gpu.plan import plan

sizes = st.integers(1, 40) | st.integers(1, 5000) | st.integers(1, 3_000_000)
dtypes = st.lists(st.sampled_from(["bool", "bfloat16", "float32", "float64"]), min_size=1, max_size=4)


@settings(max_examples=1500, deadline=None, derandomize=True, database=None)
@given(sizes, sizes, st.just(1) | sizes, dtypes)
def test_a_plan_fits_the_card_and_covers_the_row(outer, length, inner, dtypes):
    operands = [jax.ShapeDtypeStruct((outer, length, inner), dtype) for dtype in dtypes]
    layout = RowLayout.of(operands, (1,))
    p = plan(Card(), layout, operands, operands[:1])

    assert p.threads in (128, 256, 512, 1024)
    assert p.threads % (p.members * p.spacing) == 0
    assert p.cluster <= min(16, p.members)
    assert p.cluster == 1 or p.rows_per_block == p.spacing
    assert p.steps * p.team >= length // p.packet >= 1
    assert p.threads * p.steps * p.packet * sum(operands[i].dtype.itemsize for i in p.staged) <= 220 * 1024
    heads = -length * np.arange(p.alignment) % p.alignment
    assert heads.max() <= length
    assert (heads + (length - heads) % p.packet).max() <= p.team
