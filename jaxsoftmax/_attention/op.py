"""Blockwise attention and its first derivatives, as three operations."""

import abc
import dataclasses
import math
from typing import ClassVar

import jax.numpy as jnp

from jaxsoftmax._attention import reference
from jaxsoftmax._attention.operands import Adjoint, Operands, Result, batch_of, like_scores, map_axes
from jaxsoftmax._core.derivatives import with_derivative
from jaxsoftmax._core.dims import ArrayType, Dims, ResultType, Tree, numbered
from jaxsoftmax._core.op import Implementation, Op, Platform
from jaxsoftmax._core.primitive import bind
from jaxsoftmax._rows import nan_where

# How many scores a block of plain JAX holds: a CPU's fit its cache, an accelerator's outlast its launches.
_CPU_BLOCK_SCORES, _ACCELERATOR_BLOCK_SCORES = 2**20, 2**26
_SHORTEST_BLOCK = 128


class AttentionOp(Op):
    """Its first argument is `Operands`. Each device gets whole rows of keys."""

    name = "dot_product_attention"
    kernel_classes: ClassVar = {"cpu": "jaxsoftmax._attention.cpu.kernel:AttentionKernel"}

    def result_types(self, operands: Operands) -> Tree:
        return operands.result_types()

    @abc.abstractmethod
    def in_blocks(self, block: int, operands: Operands, *others: Tree) -> Tree: ...

    def dims(self, *types: Tree) -> Dims:
        batch = batch_of(types)

        def names(axes: str, _: object = None) -> str:
            return " ".join([numbered("b", len(batch)), *axes])

        def result(axes: str, x: ArrayType) -> ResultType:
            return ResultType(names(axes), (*batch, *x.shape), x.dtype)

        return Dims(map_axes(names, types), map_axes(result, self.result_types(types[0])), whole=("s", "h"))

    def reference(self, platform: Platform, *arguments: Tree) -> Tree:
        (operands, *others), batch = arguments, batch_of(arguments)
        # `vmap` may have given a batch axis to the other arguments alone.
        query = jnp.broadcast_to(operands.query, (*batch, *operands.query.shape[-4:]))
        heads = math.prod(n for n in (*batch, *query.shape[-3:-1]) if isinstance(n, int))
        scores = _CPU_BLOCK_SCORES if platform in ("cpu", None) else _ACCELERATOR_BLOCK_SCORES
        block = max(2 ** int(math.log2(max(scores / max(heads, 1), 1)) / 2), _SHORTEST_BLOCK)
        return self.in_blocks(block, dataclasses.replace(operands, query=query), *others)

    def with_batch_axis(self, axis: int) -> tuple["AttentionOp", int]:
        return self, 0


@dataclasses.dataclass(frozen=True)
class Forward(AttentionOp):
    def in_blocks(self, block: int, operands: Operands, *_: Tree) -> Result:
        return reference.forward(block, operands)


@dataclasses.dataclass(frozen=True)
class Tangent(AttentionOp):
    """Takes the operands, their `Result` and their tangents."""

    kernel_classes: ClassVar = {}

    def in_blocks(self, block: int, operands: Operands, *others: Tree) -> Result:
        return reference.tangent(block, operands, others[-1])

    def refuse_kernel(self, reason: str) -> None:
        """Forward mode has no kernel. `implementation` is here for the transpose."""

    def transpose(self, cotangent: Result, *arguments: Tree) -> Operands:
        operands, result, tangents = arguments
        mean = like_scores(jnp.sum(cotangent.output * result.output, -1, keepdims=True))
        mean -= cotangent.total * result.total
        # Products drop entries that are not finite, so a query that has one spoils its weights instead.
        share = nan_where(~jnp.isfinite(mean), 1 / result.total)
        backward = Backward(tangents.bias is not None, implementation=self.implementation)
        gradients = bind(backward, operands, Adjoint(cotangent.output, result.top, share, mean))
        still = {name: None for name, x in vars(tangents).items() if x is None}
        return dataclasses.replace(gradients, **still)


@dataclasses.dataclass(frozen=True)
class Backward(AttentionOp):
    """Takes the operands and an `Adjoint`."""

    with_bias: bool
    """Whether to give the bias's gradient."""

    def result_types(self, operands: Operands) -> Operands:
        return operands.gradient_types(self.with_bias)

    def in_blocks(self, block: int, operands: Operands, *others: Tree) -> Operands:
        return reference.backward(block, operands, others[0], with_bias=self.with_bias)


def _derivative(implementation: Implementation, result: Result, operands: Tree, tangents: Tree) -> Result:
    tangent = bind(Tangent(implementation=implementation), *operands, result, *tangents)
    return tangent._replace(top=jnp.zeros_like(result.top))


attend = with_derivative(
    lambda implementation, operands: bind(Forward(implementation=implementation), operands), _derivative
)
