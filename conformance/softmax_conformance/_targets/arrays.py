"""Moves NumPy arrays into and out of each framework, which is imported only when it is used."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import numpy as np

from .._errors import TargetFault, UsageError
from .._formats import DTYPES

# The extra picks the build for this machine, and a NumPy that TensorFlow can import.
PACKAGES = {"tensorflow": '"jaxsoftmax[tensorflow]"'}


def install_hint(module: str) -> str:
    return f"{module} is not installed: pip install {PACKAGES.get(module, module)}"


def require_module(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise UsageError(install_hint(name)) from None


class NumpyArrays:
    unbreakable: tuple[str, ...] = ()  # contracts that a function on such arrays always keeps

    def wrap(self, array: np.ndarray) -> Any:
        """A copy that the target is free to ruin."""
        return array.copy()

    def unwrap(self, value: Any) -> np.ndarray:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            value = value.detach().cpu()
            if value.dtype == torch.bfloat16:  # which has no NumPy counterpart in torch
                return value.float().numpy().astype(DTYPES["bfloat16"])
        if hasattr(value, "numpy"):
            value = value.numpy()
        if not hasattr(value, "__array__"):
            raise TargetFault(f"returned {type(value).__name__}, not an array")
        array = np.array(np.asarray(value))
        if array.dtype.kind not in "fiub" and array.dtype not in DTYPES.values():
            raise TargetFault(f"returned an array of {array.dtype}, not of real numbers")
        return array

    def has_changed(self, argument: Any, original: np.ndarray) -> bool:
        return self.unwrap(argument).tobytes() != original.tobytes()

    def precision(self, dtype: np.dtype) -> AbstractContextManager[Any]:
        return nullcontext()

    def gradient(self, function: Callable[[Any], Any], x: Any, cotangent: Any) -> Any:
        raise NotImplementedError


class Lists(NumpyArrays):
    """These stay arrays until the call, which takes them one row at a time and rounds the answers."""

    unbreakable = ("dtype",)


class JaxArrays(NumpyArrays):
    def __init__(self) -> None:
        self.jax = require_module("jax")

    def wrap(self, array: np.ndarray) -> Any:
        return self.jax.device_put(array.copy())

    def has_changed(self, argument: Any, original: np.ndarray) -> bool:
        return argument.is_deleted()  # JAX arrays are immutable, but `jit` may donate them

    def precision(self, dtype: np.dtype) -> AbstractContextManager[Any]:
        return self.jax.enable_x64(True) if dtype == np.float64 else nullcontext()

    def gradient(self, function: Callable[[Any], Any], x: Any, cotangent: Any) -> Any:
        y, pull_back = self.jax.vjp(function, x)
        return pull_back(cotangent.astype(y.dtype))[0]


class TorchArrays(NumpyArrays):
    def __init__(self) -> None:
        self.torch = require_module("torch")

    def wrap(self, array: np.ndarray) -> Any:
        if array.dtype == DTYPES["bfloat16"]:
            return self.torch.tensor(array.astype(np.float32)).bfloat16()
        return self.torch.tensor(array.copy())

    def gradient(self, function: Callable[[Any], Any], x: Any, cotangent: Any) -> Any:
        y = function(x.requires_grad_())
        return self.torch.autograd.grad(y, x, cotangent.to(y))[0]


class TensorFlowArrays(NumpyArrays):
    unbreakable = ("input-unchanged",)

    def __init__(self) -> None:
        self.tf = require_module("tensorflow")

    def wrap(self, array: np.ndarray) -> Any:
        return self.tf.constant(array)

    def gradient(self, function: Callable[[Any], Any], x: Any, cotangent: Any) -> Any:
        with self.tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x, self.tf.cast(cotangent, y.dtype))


ARRAY_KINDS: dict[str, type[NumpyArrays]] = {
    "numpy": NumpyArrays,
    "jax": JaxArrays,
    "torch": TorchArrays,
    "tensorflow": TensorFlowArrays,
    "list": Lists,
}
