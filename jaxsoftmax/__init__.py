"""Fast, accurate softmax for JAX, and what is built on it."""

from jaxsoftmax._attention import dot_product_attention, merge_attention
from jaxsoftmax._core.op import KernelUnavailableError
from jaxsoftmax._linear import linear_cross_entropy
from jaxsoftmax._logsumexp import logsumexp
from jaxsoftmax._losses import cross_entropy, entropy, kl_divergence
from jaxsoftmax._online import OnlineState
from jaxsoftmax._sampling import sample, truncation_mask
from jaxsoftmax._scan import online_logsumexp, online_softmax
from jaxsoftmax._segments import segment_logsumexp, segment_softmax
from jaxsoftmax._softmax import log_softmax, masked_softmax, softmax

__all__ = [
    "KernelUnavailableError",
    "OnlineState",
    "cross_entropy",
    "dot_product_attention",
    "entropy",
    "kl_divergence",
    "linear_cross_entropy",
    "log_softmax",
    "logsumexp",
    "masked_softmax",
    "merge_attention",
    "online_logsumexp",
    "online_softmax",
    "sample",
    "segment_logsumexp",
    "segment_softmax",
    "softmax",
    "truncation_mask",
]
