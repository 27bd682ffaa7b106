"""The cross-entropy of a linear layer, without all of its logits in memory."""

from jaxsoftmax._linear.api import linear_cross_entropy

__all__ = ["linear_cross_entropy"]
