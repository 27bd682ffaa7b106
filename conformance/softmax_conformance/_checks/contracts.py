"""What a reply must be like, whatever its values. Each function returns the problem, if there is one."""

from collections.abc import Callable

import numpy as np

from .._case import REDUCING_OPS, Case
from .._errors import clipped
from .._formats import is_half
from .._targets.local import Reply
from .._targets.native import UNWRITTEN

Contract = Callable[[Case, Reply], str | None]


def wrong_shape(case: Case, reply: Reply) -> str | None:
    if reply.y.shape == case.answer_shape:
        return None
    return f"returned shape {reply.y.shape}, expected {case.answer_shape}"


def wrong_dtype(case: Case, reply: Reply) -> str | None:
    dtype = reply.y.dtype
    if case.op == "sample":
        return None if dtype.kind in "iu" else f"returned {dtype}, expected integers"
    widened_statistic = case.op in REDUCING_OPS and is_half(case.x.dtype) and dtype == np.float32
    if dtype == case.x.dtype or widened_statistic:
        return None
    return f"returned {dtype} for {case.x.dtype} input"


def modified_input(case: Case, reply: Reply) -> str | None:
    return "changed its input" if reply.modified_input else None


def unwritten_output(case: Case, reply: Reply) -> str | None:
    marked = np.frombuffer(reply.y.tobytes(), np.uint8).reshape(-1, reply.y.itemsize) == UNWRITTEN
    unwritten = np.flatnonzero(marked.all(-1))
    return f"left {len(unwritten)} outputs unwritten, first y[{unwritten[0]}]" if len(unwritten) else None


def noise(case: Case, reply: Reply) -> str | None:
    return f"printed {clipped(reply.printed, 80)!r}" if reply.printed else None
