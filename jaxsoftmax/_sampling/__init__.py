"""Sampling from logits, and the set of classes that it draws from."""

from jaxsoftmax._sampling.api import sample, truncation_mask

__all__ = ["sample", "truncation_mask"]
