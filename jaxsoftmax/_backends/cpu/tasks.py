"""A row formula's kernel, as numbered tasks: one for each tile, or for each pass over each segment."""

import functools

from jaxsoftmax._backends.cpu import registry, short_rows, simd, threads
from jaxsoftmax._backends.cpu.layouts import Layout
from jaxsoftmax._backends.cpu.pages import ask_for_huge_pages
from jaxsoftmax._backends.cpu.passes import Passes
from jaxsoftmax._backends.cpu.plan import Kernel, Sizes, tile_scratch_bytes
from jaxsoftmax._backends.cpu.simd import Value
from jaxsoftmax._backends.cpu.target import CACHE_LINE
from jaxsoftmax._backends.cpu.tiles import Tile, locate
from jaxsoftmax._backends.cpu.xla_ffi import Frame

_TILES_PER_THREAD = 4  # With fewer, threads share the segments of a tile rather than wait for each other.


@functools.cache
def target_name(kernel: Kernel) -> str:
    task = _segment_task if kernel.segmented else _tile_task
    return registry.register(kernel.name, functools.partial(_main, kernel), functools.partial(task, kernel))


def _main(kernel: Kernel, frame: Frame) -> None:
    sizes, _ = frame.numbers(Sizes)
    ask_for_huge_pages(frame.result(0), sizes.result_bytes)
    tasks, claim = sizes.tiles, sizes.tiles_per_claim
    if kernel.segmented:
        for tile in simd.loop(0, sizes.tiles):
            simd.store(_scratch(kernel, frame, sizes, tile), simd.constant(0))
        workers = simd.lesser(frame.thread_count(), sizes.most_threads)
        per_tile = sizes.segments * kernel.passes
        enough = (sizes.tiles >= workers * _TILES_PER_THREAD) | (sizes.tiles % workers).equals(0)
        tasks = sizes.tiles * per_tile
        claim = simd.where(enough, per_tile * simd.lesser(claim, sizes.tiles // workers), 1)
    threads.run_tasks(frame, tasks, sizes.most_threads, claim)


def _tile_task(kernel: Kernel, frame: Frame, number: Value) -> None:
    tile = _tile(kernel, frame, number)
    if kernel.unrolled and kernel.layout != Layout.ALONG:
        short_rows.run(kernel, tile)
    else:
        Passes(kernel, frame.numbers(Sizes)[0], tile).run()


def _segment_task(kernel: Kernel, frame: Frame, number: Value) -> None:
    """A tile's tasks are numbered pass by pass, and each waits for the passes before its own."""
    sizes, _ = frame.numbers(Sizes)
    step, segment = number // sizes.segments, number % sizes.segments
    tile, only_pass = step // kernel.passes, step % kernel.passes
    # Every other pass runs backwards, and so begins with what is still in cache.
    segment = simd.where((only_pass & 1).equals(0), segment, sizes.segments - 1 - segment)
    finished = _scratch(kernel, frame, sizes, tile)
    threads.wait_for(finished, only_pass * sizes.segments)
    passes = Passes(kernel, sizes, _tile(kernel, frame, tile))
    passes.run_segment(only_pass, segment, partials=simd.offset(finished, CACHE_LINE))
    simd.fetch_add(finished, 1)


def _tile(kernel: Kernel, frame: Frame, number: Value) -> Tile:
    results = len(kernel.schedule.results)
    arrays = [*map(frame.operand, range(len(kernel.arrays) - results)), *map(frame.result, range(results))]
    return locate(kernel, frame, arrays, number)


def _scratch(kernel: Kernel, frame: Frame, sizes: Sizes, tile: Value) -> Value:
    """XLA allocates the scratch memory, as one more result."""
    return simd.offset(frame.result(len(kernel.schedule.results)), tile * tile_scratch_bytes(kernel, sizes))
