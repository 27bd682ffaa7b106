"""Cross-entropy, entropy and KL divergence."""

from jaxsoftmax._losses.cross_entropy import cross_entropy
from jaxsoftmax._losses.information import entropy, kl_divergence

__all__ = ["cross_entropy", "entropy", "kl_divergence"]
