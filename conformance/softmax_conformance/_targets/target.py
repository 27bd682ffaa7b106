"""The description of an implementation: which functions it has, and how to call them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .._case import OPS, ROW_OPS, UNARY_OPS
from .._errors import UsageError, require_choice
from .._formats import DTYPES
from .arrays import ARRAY_KINDS

Function = Callable[..., Any]

JOINT_OPS = (*UNARY_OPS, "masked_softmax")  # a label picks along one axis only


@dataclass(frozen=True, kw_only=True)
class Online:
    """A softmax computed chunk by chunk. The suite chooses the chunks and the order of the merges."""

    summarize: Function  # (chunk) -> state
    merge: Function  # (state, state) -> state
    normalize: Function  # (state, chunk) -> that chunk's share of the whole softmax
    update: Function | None = None  # (state, chunk) -> state; used for front-to-back passes


@dataclass(frozen=True, kw_only=True)
class Target:
    """An implementation with any number of ops. docs/conformance/python-api.md has each signature."""

    name: str = "target"
    softmax: Function | None = None
    log_softmax: Function | None = None
    logsumexp: Function | None = None
    masked_softmax: Function | None = None
    cross_entropy: Function | None = None
    online: Online | None = None
    sample: Function | None = None
    gradients: Mapping[str, Function] | Literal["autodiff"] = field(default_factory=dict)
    dtypes: Collection[str] = ("float32",)
    array: str = "numpy"
    axis: bool = False
    joint_axes: Collection[str] = JOINT_OPS  # the ops whose `axis` may be a tuple
    few_shapes: bool = False  # thins the shape sweeps, for code that compiles once per shape
    unbreakable: Collection[str] = ("output-written",)  # contracts that its kind of target always keeps
    known_failures: Mapping[str, str] = field(default_factory=dict)  # excused at the standard level

    def __post_init__(self) -> None:
        require_choice("array", self.array, ARRAY_KINDS)
        if isinstance(self.dtypes, str) or not self.dtypes:
            raise UsageError(f"dtypes must be a list of one or more names; got {self.dtypes!r}")
        for dtype in self.dtypes:
            require_choice("dtype", dtype, DTYPES)
        if isinstance(self.joint_axes, str):
            raise UsageError(f"joint_axes must be a list of ops; got {self.joint_axes!r}")
        for op in self.joint_axes:
            require_choice("an op in joint_axes", op, JOINT_OPS)
        if not self.ops:
            raise UsageError(f"a Target needs at least one of {', '.join(OPS)}")
        for op in self.ops:
            function = getattr(self, op)
            if not (isinstance(function, Online) if op == "online" else callable(function)):
                wanted = "an Online" if op == "online" else "a function"
                raise UsageError(f"{op} must be {wanted}; got {type(function).__name__}")
        if self.gradients == "autodiff" and self.array in ("numpy", "list"):
            raise UsageError(f"autodiff needs jax, torch or tensorflow arrays; got {self.array}")
        for op in self.gradient_ops:
            require_choice("an op in gradients", op, self.row_ops)
        if self.array == "list" and (self.axis or self.gradients or self.online or self.sample):
            raise UsageError("a list is one row, so it takes no axis, gradients, online or sample")

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(op for op in OPS if getattr(self, op) is not None)

    @property
    def row_ops(self) -> tuple[str, ...]:
        return tuple(op for op in self.ops if op in ROW_OPS)

    @property
    def gradient_ops(self) -> tuple[str, ...]:
        return self.row_ops if self.gradients == "autodiff" else tuple(self.gradients)

    def profile(self) -> "Profile":
        features = {
            "inner axes": self.row_ops if self.axis else (),
            "joint axes": tuple(self.joint_axes) if self.axis else (),
            "gradients": self.gradient_ops,
        }
        return Profile(
            name=self.name,
            ops=self.ops,
            dtypes=tuple(self.dtypes),
            features=features,
            unbreakable=(*self.unbreakable, *ARRAY_KINDS[self.array].unbreakable),
            few_shapes=self.few_shapes,
            known_failures=dict(self.known_failures),
        )


@dataclass(frozen=True)
class Profile:
    """What a target can do, without its functions, so that it can cross between processes."""

    name: str
    ops: tuple[str, ...]
    dtypes: tuple[str, ...]
    features: dict[str, tuple[str, ...]]  # feature -> the ops that have it
    unbreakable: tuple[str, ...]
    few_shapes: bool
    known_failures: dict[str, str]
