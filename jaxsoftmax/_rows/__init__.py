"""Row formulas as JAX operations: what every public function is built on."""

from jaxsoftmax._backends.interface import Implementation, Row
from jaxsoftmax._derivative_rules import refined, with_derivative, with_jvp
from jaxsoftmax._rows.derivatives import Gradient, reduction_tangent
from jaxsoftmax._rows.distribution import Distribution, Logits, exact_sum, finite, nan_where
from jaxsoftmax._rows.lowering import inlined_jit
from jaxsoftmax._rows.operations import Rows, working_dtype
from jaxsoftmax._rows.reduction import Reduction

__all__ = [
    "Distribution",
    "Gradient",
    "Implementation",
    "Logits",
    "Reduction",
    "Row",
    "Rows",
    "exact_sum",
    "finite",
    "inlined_jit",
    "nan_where",
    "reduction_tangent",
    "refined",
    "with_derivative",
    "with_jvp",
    "working_dtype",
]
