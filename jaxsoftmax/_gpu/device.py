"""Whether this JAX and this card can run kernels."""

import jax

OLDEST_JAX = (0, 11, 2)


def unsupported() -> str | None:
    if jax.__version_info__ < OLDEST_JAX:
        return f"GPU kernels need jax 0.11.2 or newer, not {jax.__version__}"
    return None if on_hopper() else "GPU kernels need a Hopper card (H100 or H200)"


def on_hopper() -> bool:
    try:
        return all(device.compute_capability == "9.0" for device in jax.local_devices(backend="cuda"))
    except RuntimeError:  # Compiling ahead of time, for a card that is not here.
        return False
