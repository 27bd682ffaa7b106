"""Runs the tests and the benchmarks on a GPU, and prints tables: `python -m benchmarks.gpu`."""

import argparse
import functools
import importlib.util
import itertools
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks import gpu_timing
from benchmarks.gpu_cases import GROUPS, Case

_ROOT = Path(__file__).parent.parent
_TESTS = ["tests/gpu", "tests/test_accuracy.py", "tests/test_cases.py", "tests/test_derivatives.py"]
_MOST_WORKERS = 15
_MOST_BENCHMARK_WORKERS = 10  # Each holds a few gigabytes of the card's memory.
_CASES = [(group, case) for group, cases in GROUPS.items() for case in cases]
_HEADER = "| function | shape | dtype | µs | stock | torch.compile | copy |\n" + "|---" * 7 + "|"
_AGREEMENT = 0.05  # Relative to the largest result. Stock JAX rounds every step in half precision.


def _compile(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.jit(function).lower(*arguments).compile()


def _difference(ours: Any, stock: Any) -> Array:
    a, b = (jax.tree.leaves(result)[0].astype(jnp.float32) for result in (ours, stock))
    return jnp.max(jnp.where(a == b, 0, jnp.abs(a - b))) / jnp.max(jnp.where(jnp.isfinite(b), jnp.abs(b), 0))


def _torch_compiled(case: Case) -> Callable[[list[Array]], Callable[[], Any]]:
    """Compiles now, and returns what binds the compiled function to inputs."""
    import torch

    assert case.torch is not None
    compiled = torch.compile(functools.partial(case.torch, torch), dynamic=False)
    differentiates = "gradient" in case.name

    def bind(tensors: list[Any]) -> Callable[[], Any]:
        if not differentiates:
            return lambda: compiled(*tensors)
        tensors[0].requires_grad_()
        return lambda: torch.autograd.grad(compiled(*tensors), tensors[0])

    bind([torch.zeros(x.shape, dtype=getattr(torch, x.dtype), device="cuda") for x in case.inputs])()
    torch.cuda.empty_cache()
    return lambda arrays: bind([torch.from_dlpack(x) for x in arrays])


def _prepare(with_torch: bool, number: int) -> gpu_timing.Measure:
    """It runs in another process, and takes a number because a `Case` cannot be pickled."""
    _, case = _CASES[number]
    draw = _compile(lambda: [x.draw(jax.random.key(i)) for i, x in enumerate(case.inputs)])
    functions = {"ours": _compile(case.ours, *draw.out_info), "stock": _compile(case.stock, *draw.out_info)}
    difference = _compile(_difference, *(f.out_info for f in functions.values()))
    if case.sweeps:
        functions["copy"] = _compile(lambda x, *_: -x, *draw.out_info)
    bind_torch = _torch_compiled(case) if with_torch and case.torch else None

    def measure() -> dict[str, Any]:
        inputs = jax.block_until_ready(draw())
        calls = {name: functools.partial(f, *inputs) for name, f in functions.items()}
        agrees = case.is_random or difference(calls["ours"](), calls["stock"]()) < _AGREEMENT
        if bind_torch:
            calls["torch"] = bind_torch(inputs)
        return {**gpu_timing.seconds(calls), "agrees": bool(agrees)}

    return measure


def _line(case: Case, result: dict[str, Any] | None, copy_rate: float) -> str:
    first = case.inputs[0]
    cells = [case.name, " x ".join(map(str, first.shape)), first.dtype]
    if result is None or not result["agrees"]:
        cells += ["FAILED" if result is None else "WRONG", "", "", ""]
    else:
        ours = result["ours"]
        cells += [
            f"{ours * 1e6:.0f}",
            f"{result['stock'] / ours:.2f}x",
            f"{result['torch'] / ours:.2f}x" if "torch" in result else "",
            f"{case.sweeps * first.nbytes / ours / copy_rate:.0%}" if case.sweeps else "",
        ]
    return f"| {' | '.join(cells)} |"


def _benchmark(numbers: list[int], with_torch: bool, workers: int) -> bool:
    results = gpu_timing.measure_all(functools.partial(_prepare, with_torch), numbers, workers)
    done = [(*_CASES[number], result) for number, result in zip(numbers, results, strict=True)]
    # XLA copies some shapes slowly, so every case is held to the fastest copy of the run.
    copies = [
        2 * case.inputs[0].nbytes / result["copy"] for _, case, result in done if result and case.sweeps
    ]
    for group, members in itertools.groupby(done, key=lambda x: x[0]):
        print(f"\n### {group}\n\n{_HEADER}")
        for _, case, result in members:
            print(_line(case, result, max(copies, default=0)))
    print(f"\n{jax.devices()[0].device_kind}, jax {jax.__version__}.")
    if copies:
        print(f"A copy moves {max(copies) / 1e12:.2f} TB/s.")
    return all(result and result["agrees"] for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", nargs="*", default=_TESTS, help="what pytest runs first; may be empty")
    parser.add_argument("--only", default="", help="time only the cases whose group or name has this text")
    parser.add_argument("--no-torch", action="store_true", help="leave torch.compile out")
    workers = min(os.cpu_count() or 1, _MOST_WORKERS)
    parser.add_argument("--workers", type=int, default=workers, help="processes that share the card")
    options = parser.parse_args()
    numbers = [i for i, (group, case) in enumerate(_CASES) if options.only in f"{group}: {case.name}"]
    if not numbers:
        parser.error(f"--only {options.only!r} matches no case")
    if options.workers < 1:
        parser.error(f"--workers must be at least 1, got {options.workers}")

    # These are inherited by the processes that share the card and the cores.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", TORCHINDUCTOR_COMPILE_THREADS="1")
    if jax.default_backend() != "gpu":
        parser.error("JAX sees no GPU. Without one, run benchmarks.gpu_compile and `pytest -m '' tests/gpu`")
    pytest = [sys.executable, *f"-m pytest -q --tb=short -rfE -n {options.workers}".split(), "-m", ""]
    passed = not options.tests or subprocess.run([*pytest, *options.tests], cwd=_ROOT).returncode == 0
    with_torch = not options.no_torch and importlib.util.find_spec("torch") is not None
    agreed = _benchmark(numbers, with_torch, min(options.workers, _MOST_BENCHMARK_WORKERS))
    if not passed:
        print("Some tests FAILED: see above the tables.")
    sys.exit(0 if passed and agreed else 1)


if __name__ == "__main__":
    main()
