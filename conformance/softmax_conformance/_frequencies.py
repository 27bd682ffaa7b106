"""The statistical test for samplers."""

import numpy as np

from ._case import Case
from ._compare import Finding
from ._oracle import Oracle

FALSE_ALARM_RATE = 1e-10  # for one case, at most, if the draws are independent and exact
NO_CLASS = -1  # what `strict` expects from a row that has no distribution


@np.errstate(all="ignore")
def compare_frequencies(drawn: np.ndarray, case: Case) -> Finding:
    """Tests each class, and each set of the first or the least likely classes, by Chernoff's bound.

    An event of probability p has frequency f or one further out with chance at most
    exp(-draws * KL(f || p)), at any sample size. The sets catch small biases that share a direction.
    """
    probabilities = Oracle(case).probabilities.astype(np.float64)
    threshold = np.log(2 * 3 * case.x.size / FALSE_ALARM_RATE)  # two sides of three events per class
    findings = [Finding()]
    for row, (p, classes) in enumerate(zip(probabilities, drawn.T, strict=True)):
        valid = np.isin(classes, np.arange(case.length) if p.sum() > 0 else NO_CLASS)
        if not valid.all():
            message = f"drew {classes[~valid][0]} from row {row}, which it must never do"
            return Finding(np.inf, message, row=row)
        if not p.sum() > 0:
            continue
        frequency = np.bincount(classes.astype(np.int64), minlength=case.length) / case.draws
        rarest = p.argsort(kind="stable")
        events = {
            "class {}": (frequency, p),
            "classes 0 to {}": (frequency.cumsum(), p.cumsum()),
            "the least likely classes up to rank {}": (frequency[rarest].cumsum(), p[rarest].cumsum()),
        }
        for name, (seen, exact) in events.items():
            # The root makes the ratio proportional to the deviation, like every other error / bound.
            ratios = np.sqrt(case.draws * _divergence(seen, exact) / threshold)
            worst = int(ratios.argmax())
            event = f"{name.format(worst)} of row {row}"
            message = f"{event}: frequency {seen[worst]:.4g}, expected {exact[worst]:.4g}"
            findings.append(Finding(float(ratios[worst]), message, row=row, expected=p, actual=frequency))
    return max(findings, key=lambda finding: finding.ratio)


def _divergence(seen: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """KL between two coins. Both are kept below 1, which a rounded sum of shares may pass."""
    seen, exact = np.minimum(seen, 1 - 1e-12), np.minimum(exact, 1 - 1e-12)
    heads = np.where(seen > 0, seen * np.log(seen / exact), 0)
    return np.maximum(heads + (1 - seen) * (np.log1p(-seen) - np.log1p(-exact)), 0)
