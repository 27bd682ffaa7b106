"""What a kernel needs from the card, beyond arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsoftmax._gpu.team_plan import TeamPlan

Ref = Any

Address = Sequence[tuple[Array, int]]
"""An offset into a flat array, as pairs of an int32 and its stride. The sum may need 64 bits."""


def in_registers(dtype: np.dtype) -> np.dtype:
    """Half-precision floats are widened as they are loaded, and rounded as they are stored."""
    return np.dtype(np.float32) if dtype in (jnp.bfloat16, jnp.float16) else dtype


def in_memory(dtype: np.dtype) -> np.dtype:
    """A boolean takes a byte."""
    return np.dtype(np.uint8) if dtype == np.bool_ else dtype


class Machine(Protocol):
    """One thread's view of the card. A kernel is the program of a single thread, written on scalars."""

    def launch(
        self,
        name: str,
        program: Callable[..., None],
        plan: TeamPlan,
        clusters: int,
        operands: Sequence[Array],
        results: Sequence[jax.ShapeDtypeStruct],
        shared: Any,
    ) -> list[Array]:
        """Runs `program(operands, results, shared)` in every thread, on references.

        `shared` is a pytree of the arrays that each block has in shared memory.
        """

    def position(self) -> tuple[Array, Array, Array]:
        """This cluster's index in the launch, this block's in the cluster, this thread's in the block."""

    def load(self, source: Ref, address: Address, count: int) -> list[Array]:
        """Reads consecutive entries from an address that is a multiple of `count`."""

    def store(self, target: Ref, address: Address, values: Sequence[Array]) -> None:
        """The reverse of `load`."""

    def start_copy(self, source: Ref, address: Address, target: Ref, slot: Address, count: int) -> None:
        """Begins to copy 4, 8 or 16 bytes into shared memory."""

    def finish_copies(self) -> None: ...

    def shuffle(self, value: Array, distance: int) -> Array:
        """The value of the thread whose index is this one's XOR `distance`, in the same warp."""

    def synchronize_block(self) -> None: ...

    def expect(self, signals: Ref, byte_counts: Sequence[int]) -> None:
        """Tells each signal how many bytes `send` will bring. Returns once the whole cluster has."""

    def send(
        self, value: Array, block: Array, mailbox: Ref, slot: Address, signals: Ref, signal: int
    ) -> None:
        """Writes to a mailbox in the shared memory of any block of the cluster."""

    def receive(self, signals: Ref, signal: int) -> None:
        """Waits for all the bytes that the signal expects."""

    def exp2(self, x: Array) -> Array:
        """In float32, to 2 ULP, with subnormal results flushed to 0."""

    def fma(self, a: Array, b: Array, c: Array) -> Array:
        """`a * b + c`, rounded once."""

    def fmin(self, a: Array, b: Array) -> Array:
        """The smaller number, or if one is NaN, the other."""

    def log1p(self, x: Array) -> Array: ...
