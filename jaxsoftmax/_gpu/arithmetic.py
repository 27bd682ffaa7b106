"""Computes the element-wise nodes of a formula, on one thread's scalars."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._core.expressions import ELEMENTWISE, Node, ancestors
from jaxsoftmax._gpu.machine import Machine, in_registers

_LOG2_E = np.float32(math.log2(math.e))
_LN2_HIGH = np.float32(math.log(2))
_LN2_LOW = np.float32(math.log(2) - float(_LN2_HIGH))


class Arithmetic:
    def __init__(self, machine: Machine, precise: bool):
        self.machine, self.precise = machine, precise

    def evaluate(self, nodes: Sequence[Node], known: dict[Node, Array]) -> list[Array]:
        """The values of `nodes`. They, and all that they need, are added to `known`."""
        for node in ancestors(nodes, stop=known):
            if node not in known:
                known[node] = self._compute(node, known)
        return [known[node] for node in nodes]

    def _compute(self, node: Node, known: dict[Node, Array]) -> Array:
        inputs = [known[x] for x in node.inputs]
        match node.operation:
            case "constant":
                return jnp.asarray(node.detail, in_registers(node.dtype))
            case "convert_element_type":
                return convert(convert(inputs[0], node.dtype), in_registers(node.dtype))
            case "log1p":
                return self.machine.log1p(*inputs)
            case "row_exp":
                return self._exp(*inputs)
        return ELEMENTWISE[node.operation].function(*inputs)

    def _exp(self, exponent: Array, lost: Array | None = None) -> Array:
        is_single = exponent.dtype == jnp.float32
        if is_single and not self.precise:
            return self.machine.exp2(exponent * _LOG2_E)
        if lost is None:
            return jnp.exp(exponent)
        fma = self.machine.fma
        if is_single:
            # exp(x) = 2^power * exp(x - power * ln 2), and that remainder is as small as `lost` is.
            power = exponent * _LOG2_E
            rough = self.machine.exp2(power)
            lost += fma(power, jnp.asarray(-_LN2_LOW), fma(power, jnp.asarray(-_LN2_HIGH), exponent))
        else:
            rough = jnp.exp(exponent)
        # `lost` is tiny unless `rough` is 0 or NaN, and then it only has to be finite.
        return fma(rough, self.machine.fmin(lost, jnp.ones_like(lost)), rough)


def convert(x: Array, dtype: np.dtype) -> Array:
    """`astype`, which Pallas cannot do to a boolean."""
    return x != 0 if dtype == jnp.bool_ and x.dtype != dtype else x.astype(dtype)
