"""Compiles for an H100 without one: `JAX_PLATFORMS=cpu python -m benchmarks.gpu_compile`.

It needs `jax[cuda13]`. It fails if a kernel or a plain JAX program spills registers, or if plain JAX
takes more passes than `jax.nn`, or several fusions where that takes one. Known gaps are only reported.
Nothing is autotuned, so XLA may fuse differently on a real card.
"""

import functools
import itertools
import math
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

import jaxsoftmax as js
from benchmarks.gpu_cases import GROUPS, Function, Input, with_cotangent
from jaxsoftmax._gpu import device

_KIB = 1024
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 64 * _KIB,
    "registers_per_core_limit": 64 * _KIB,
    "shared_memory_per_block": 48 * _KIB,
    "shared_memory_per_block_optin": 227 * _KIB,
    "shared_memory_per_core": 228 * _KIB,
    "l2_cache_size": 50 * _KIB**2,
    "device_memory_size": 79 * _KIB**3,
    "memory_bandwidth": 3350 * 10**9,
    **{f"block_dim_limit_{axis}": n for axis, n in zip("xyz", (2**31 - 1, 65_535, 65_535), strict=True)},
    **{f"thread_dim_limit_{axis}": n for axis, n in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
    "dnn_version": '"9.10.0"',
    "cub_version": '"3.1.2"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
_NAMES = ("softmax", "log_softmax", "logsumexp")
_DTYPES = ("float32", "bfloat16")
_SHAPES_AND_AXES = [
    *(((8192, length), 1) for length in (128, 1000, 3000, 4096, 8192, 12_000, 16_384, 50_257, 131_072)),
    ((8192, 32_768), 0),
    ((512, 700, 768), 1),
    ((131_072, 1024), 0),
    ((4096, 4096), 0),
    ((128, 19, 131_072), 1),
]
_KNOWN_GAPS = {
    (131_072, 1024): ("the count of maxima needs a pass of its own", _NAMES[1:], ["float32"]),
    (4096, 4096): ("XLA prefers to store the exponentials", _NAMES, _DTYPES),
    (128, 19, 131_072): ("XLA stores which entries are maxima", _NAMES[1:], _DTYPES),
}
_HALF_PRECISION_GAP = "the result and its derivative share work, which splits their fusions"


@functools.cache
def _sharding() -> jax.sharding.Sharding:
    jax.devices()  # Loads the CUDA plugin.
    fields = " ".join(f"{name}: {value}" for name, value in _H100.items())
    target = f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {fields} }}'
    card = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices
    return jax.NamedSharding(jax.sharding.Mesh(card, ("card",)), jax.P())


def _compiled(function: Function, *inputs: Input, **options: Any) -> str:
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_sharding()) for x in inputs]
    with mock.patch.object(device, "on_hopper", lambda: True):
        return jax.jit(function).lower(*types).compile(options).as_text() or ""


def _check_kernels(dumps: Path) -> Iterator[str]:
    for case in itertools.chain(*(cases for group, cases in GROUPS.items() if group != "Plain JAX")):
        _compiled(case.ours, *case.inputs)
        for report in sorted(dumps.glob("*.ptxas")):
            text = report.read_text()
            report.unlink()
            spilled = sum(map(int, re.findall(r"(\d+) bytes spill", text)))
            (registers,) = re.findall(r"Used (\d+) registers", text)
            print(f"{_title(case.name, case.inputs[0])}{registers:>3} registers, {spilled} bytes spilled")
            yield "fail" if spilled else "pass"


def _title(name: str, logits: Input) -> str:
    return f"{name:35}{logits.shape!s:22}{logits.dtype:10}"


def _passes_and_fusions(program: str, logits: Input) -> tuple[int, int]:
    """A pass is a read or a write of an array with as many entries as `logits`."""
    large, passes, fusions = set(), 0, 0
    for line in program.split("ENTRY")[1].splitlines():
        if instruction := re.match(r" *(?:ROOT )?(%\S+) = (.*?) ([a-z-]+)\((.*?)\)", line):
            name, types, operation, operands = instruction.groups()
            sizes = [math.prod(map(int, dims.split(","))) for dims in re.findall(r"\[([\d,]+)\]", types)]
            if written := sizes.count(math.prod(logits.shape)):
                large.add(name)
            if operation in ("fusion", "custom-call"):
                passes += written + len(large.intersection(operands.split(", ")))
                fusions += 1
    return passes, fusions


def _compare(name: str, ours: Function, stock: Function, *inputs: Input, gap: str | None = None) -> str:
    print(_title(name, inputs[0]), end="")
    try:
        program = _compiled(ours, *inputs, xla_gpu_fail_ptx_compilation_on_register_spilling=True)
    except jax.errors.JaxRuntimeError as error:
        print(f"FAILS: {error}")
        return "fail"
    passes, fusions = _passes_and_fusions(program, inputs[0])
    stock_passes, stock_fusions = _passes_and_fusions(_compiled(stock, *inputs), inputs[0])
    matches = 0 < passes <= stock_passes and (fusions == 1 or stock_fusions > 1)
    remark = "" if matches else f"  MORE: {gap}" if gap else "  FAILS"
    print(f"{passes} passes in {fusions} fusions, jax.nn {stock_passes} in {stock_fusions}{remark}")
    return "pass" if matches else "take more passes, for a known reason" if gap else "fail"


def _check_plain_jax() -> Iterator[str]:
    for name, dtype, (shape, axis) in itertools.product(_NAMES, _DTYPES, _SHAPES_AND_AXES):
        ours = functools.partial(getattr(js, name), axis=axis, implementation="xla")
        stock = functools.partial(getattr(jax.nn, name), axis=axis)
        reason, names, dtypes = _KNOWN_GAPS.get(shape, (None, (), ()))
        gap = reason if name in names and dtype in dtypes else None
        yield _compare(f"{name}, axis {axis}", ours, stock, Input(shape, dtype), gap=gap)
    for name, dtype in itertools.product(_NAMES[:2], _DTYPES):
        yield from _check_longest_fused_rows(name, dtype)


def _check_longest_fused_rows(name: str, dtype: str) -> Iterator[str]:
    """With more operands, a fusion holds fewer entries."""
    ours, stock = functools.partial(getattr(js, name), implementation="xla"), getattr(jax.nn, name)
    x, short = Input((8192, 8192), dtype), Input((8192, 4096), dtype)
    yield _compare(
        f"{name}, mask and temperature",
        lambda x, keep: ours(x, where=keep, temperature=0.7),
        lambda x, keep: stock(x / 0.7, where=keep),
        x,
        Input(x.shape, "bool"),
    )
    gap = _HALF_PRECISION_GAP if dtype == "bfloat16" else None
    yield _compare(f"{name} and vjp", with_cotangent(ours), with_cotangent(stock), short, short, gap=gap)


def main() -> None:
    with tempfile.TemporaryDirectory() as dumps:
        os.environ["MOSAIC_GPU_DUMP_TO"] = dumps
        verdicts = {"Kernels": Counter(_check_kernels(Path(dumps))), "Plain JAX": Counter(_check_plain_jax())}
    for subject, counts in verdicts.items():
        print(f"{subject}: {'; '.join(f'{count} {verdict}' for verdict, count in counts.items())}.")
    sys.exit(0 if all(counts["pass"] and not counts["fail"] for counts in verdicts.values()) else 1)


if __name__ == "__main__":
    main()
