"""What an operation and its kernels must say about themselves."""

import abc
import dataclasses
import pkgutil
from collections.abc import Hashable, Mapping, Sequence
from typing import ClassVar, Generic, Literal, Self, TypeVar

from jax.interpreters.mlir import ir

from jaxsoftmax._core.dims import Dims, Tree
from jaxsoftmax._core.sharded_types import vary_together

Implementation = Literal["xla", "kernel"] | None
Platform = Literal["cpu", "cuda", "other"] | None
"""What a program is being lowered for. It is None before that, when JAX may still transform the code."""
AxisNames = tuple[Hashable, ...]


class KernelUnavailableError(ValueError):
    """Raised when `implementation="kernel"` is asked for, and no kernel can run the call.

    The message gives the reason.

    Examples:
        >>> try:
        ...     softmax(jnp.zeros(3, jnp.float8_e5m2), implementation="kernel")
        ... except KernelUnavailableError:
        ...     print("no kernel")
        no kernel
    """


@dataclasses.dataclass(frozen=True)
class Op(abc.ABC):
    """An operation on pytrees of arrays. Its static options are its fields.

    Only `name`, `dims` and `reference` are required.
    """

    implementation: Implementation = dataclasses.field(default=None, kw_only=True)

    kernel_classes: ClassVar[Mapping[Platform, str]] = {}
    """Each platform's `Kernel`, as "module:class". It is imported when it is first needed."""
    xla_can_partition: ClassVar[bool] = True
    """False if XLA would gather the arguments of `reference`, which is then run on each shard too."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def dims(self, *types: Tree) -> Dims: ...

    @abc.abstractmethod
    def reference(self, platform: Platform, *arguments: Tree) -> Tree:
        """The definition, in plain JAX. It serves wherever no kernel does, and is what JAX differentiates."""

    def kernel(self, platform: Platform) -> "Kernel | None":
        path = self.kernel_classes.get(platform)
        return pkgutil.resolve_name(path)(self) if path else None

    @property
    def axis_name(self) -> AxisNames:
        """The mapped axes that the collective dimensions are split over."""
        return ()

    def across(self, axis_name: AxisNames) -> Self:
        """The operation on one shard, if the collective dimensions are split over these axes too."""
        raise NotImplementedError(f"{self.name} has no collective dimension")

    def with_batch_axis(self, axis: int) -> tuple[Self, int] | None:
        """The operation on arguments with one more axis, and where it wants that axis. It may have length 1.

        `axis` is where the first array has it. By default the operation never sees the axis, and is vmapped.
        """
        return None

    def conform(self, *arguments: Tree) -> tuple[Tree, ...]:
        """Casts and broadcasts that JAX is to see, and to undo in a transpose."""
        return vary_together(arguments)

    def transpose(self, cotangents: Tree, *arguments: Tree) -> Tree:
        """For an operation that is linear in its last argument: that one's cotangent, broadcast or not."""
        raise NotImplementedError(f"{self.name} is not linear")

    def refuse_kernel(self, reason: str) -> None:
        """Raises if the caller insisted on a kernel."""
        if self.implementation == "kernel":
            raise KernelUnavailableError(
                f"{self.name}: implementation='kernel' is not available because {reason}"
            )


SomeOp = TypeVar("SomeOp", bound=Op)


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC, Generic[SomeOp]):
    """A fast way to run an operation on one device. Its methods take the arguments, or their types."""

    op: SomeOp

    @abc.abstractmethod
    def unsupported(self, *types: Tree) -> str | None:
        """Why it cannot run on these, or None if it can."""

    def is_faster(self, *types: Tree) -> bool:
        return True

    @abc.abstractmethod
    def __call__(self, *arguments: Tree) -> Tree: ...

    def fused(self, functions: ir.SymbolTable, *sources: Tree) -> tuple[SomeOp, Sequence[Tree]] | None:
        """On one CPU, an equal operation that gains from what makes its arguments, and its own `Source`s."""
        return None
