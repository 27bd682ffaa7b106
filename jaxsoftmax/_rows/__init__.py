"""Row formulas as operations: what most public functions are built on."""

from jaxsoftmax._rows.call import Row
from jaxsoftmax._rows.derivatives import Gradient, reduction_tangent
from jaxsoftmax._rows.distribution import Distribution, Logits, exact_sum, finite, nan_where
from jaxsoftmax._rows.operations import Rows, working_dtype
from jaxsoftmax._rows.reduction import Reduction

__all__ = [
    "Distribution",
    "Gradient",
    "Logits",
    "Reduction",
    "Row",
    "Rows",
    "exact_sum",
    "finite",
    "nan_where",
    "reduction_tangent",
    "working_dtype",
]
