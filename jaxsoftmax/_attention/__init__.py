"""Attention that never holds all of its scores."""

from jaxsoftmax._attention.api import dot_product_attention
from jaxsoftmax._attention.merge import merge_attention

__all__ = ["dot_product_attention", "merge_attention"]
