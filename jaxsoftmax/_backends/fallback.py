"""A kernel that cannot be built costs speed, and never the result."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator

_unwarned = threading.Lock()


@contextlib.contextmanager
def or_plain_jax(refuse: Callable[[str], None] = lambda obstacle: None) -> Iterator[None]:
    """Surrounds the import and use of a kernel. If that fails, the code after the block runs plain JAX.

    `refuse` raises instead, for a caller who insisted on a kernel. Only the process's first failure warns.
    """
    try:
        yield
    except KernelRefused:
        raise
    except Exception as error:
        obstacle = f"a kernel cannot be built ({type(error).__name__}: {error})"
        refuse(obstacle)
        if _unwarned.acquire(blocking=False):
            message = f"jaxsoftmax: {obstacle}; using plain JAX, which is slower"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


class KernelRefused(ValueError):
    """`implementation="kernel"` was asked for, and no kernel can run the call."""
