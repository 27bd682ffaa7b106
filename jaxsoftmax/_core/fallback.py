"""A fast path that cannot be built costs speed and one warning, and never the result."""

import contextlib
import warnings
from collections.abc import Iterator

from jaxsoftmax._core.op import KernelUnavailableError, Op

_warned: dict[str, object] = {}


def warn_once(subject: str, message: str) -> None:
    own = object()
    if _warned.setdefault(subject, own) is own:  # One step, so two threads cannot both be first.
        warnings.warn(f"jaxsoftmax: {message}", RuntimeWarning, stacklevel=1)


@contextlib.contextmanager
def or_plain_jax(op: Op) -> Iterator[None]:
    """Surrounds the import and use of a kernel. If that fails, the code after the block runs plain JAX."""
    try:
        yield
    except KernelUnavailableError:
        raise
    except Exception as error:
        reason = f"a kernel cannot be built ({type(error).__name__}: {error})"
        op.refuse_kernel(reason)
        warn_once("kernels", f"{reason}; using plain JAX, which is slower")
