"""Short, readable text for arrays, cases and whatever a target prints."""

from itertools import groupby

import numpy as np

from ._case import Case

SHOWN = 8


def describe_values(values: np.ndarray) -> str:
    """A nested list, with runs written as `0 (x4096)` and long middles left out."""
    if values.ndim > 1:
        items = [describe_values(row) for row in _ends(values)]
        return _bracketed(items, cut=len(values) > SHOWN)
    items = []
    for text, run in groupby(_number(value) for value in values.ravel()):
        count = len(list(run))
        items += [f"{text} (x{count})"] if count > 4 else [text] * count
    return _bracketed(list(_ends(np.array(items))), cut=len(items) > SHOWN)


def describe_input(case: Case) -> str:
    parts = [f"x = {describe_values(case.x)}"]
    if case.x.size > SHOWN or case.x.size == 0:
        parts.append(f"shape = {case.x.shape}")
    if case.axis != -1:
        parts.append(f"axis = {case.axis}")
    arrays = {"mask": case.mask, "labels": case.labels, "cotangent": case.cotangent}
    parts += [f"{name} = {describe_values(array)}" for name, array in arrays.items() if array is not None]
    if case.op == "online":
        parts.append(f"cut at {describe_values(np.array(case.cuts))}, merged {case.order}")
    if case.op == "sample":
        parts.append(f"{case.draws} draws, seed {case.seed}")
    return ", ".join(parts)


def printable(text: str) -> str:
    """Spells out control characters, so that a target's output cannot steer the terminal or break XML."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _number(value: np.generic) -> str:
    return str(value).removesuffix(".0")


def _ends(items: np.ndarray) -> np.ndarray:
    return items if len(items) <= SHOWN else np.concatenate([items[: SHOWN // 2], items[-SHOWN // 2 :]])


def _bracketed(items: list[str], *, cut: bool) -> str:
    if cut:
        items.insert(SHOWN // 2, "...")
    return f"[{', '.join(items)}]"
