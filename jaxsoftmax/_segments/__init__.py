"""Softmax and logsumexp over groups of entries that are named by an id."""

from jaxsoftmax._segments.api import segment_logsumexp, segment_softmax

__all__ = ["segment_logsumexp", "segment_softmax"]
