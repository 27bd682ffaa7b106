"""A row formula's kernel, as numbered tasks: one for each tile, or for each pass over each chunk."""

import dataclasses

from jaxsoftmax._cpu import simd, threads
from jaxsoftmax._cpu.compiler import CACHE_LINE
from jaxsoftmax._cpu.launch import Body, Launched
from jaxsoftmax._cpu.simd import Value
from jaxsoftmax._rows.cpu import short_rows
from jaxsoftmax._rows.cpu.layouts import Layout
from jaxsoftmax._rows.cpu.passes import Passes
from jaxsoftmax._rows.cpu.plan import TileSizes, Variant, tile_scratch_bytes
from jaxsoftmax._rows.cpu.tiles import locate

_TILES_PER_THREAD = 4  # With fewer, threads share the chunks of a tile rather than wait for each other.


@dataclasses.dataclass(frozen=True)
class RowBody(Body[TileSizes]):
    variant: Variant

    @property
    def name(self) -> str:
        return self.variant.name

    def main(self, call: Launched[TileSizes]) -> None:
        if not self.variant.chunked:
            return super().main(call)
        tiles, most_threads, claim = call.tasks
        for tile in simd.loop(0, tiles):
            simd.store(self._scratch(call, tile), simd.constant(0))
        workers, per_tile = (
            simd.lesser(call.frame.thread_count(), most_threads),
            call.sizes.chunks * self.variant.passes,
        )
        enough = (tiles >= workers * _TILES_PER_THREAD) | (tiles % workers).equals(0)
        claim = simd.where(enough, per_tile * simd.lesser(claim, tiles // workers), 1)
        threads.run_tasks(call.frame, tiles * per_tile, most_threads, claim)

    def task(self, call: Launched[TileSizes], number: Value) -> None:
        variant = self.variant
        if variant.chunked:
            self._chunk_task(call, number)
        elif variant.unrolled and variant.layout != Layout.ALONG:
            short_rows.run_in_registers(variant, locate(variant, call, number))
        else:
            Passes(variant, call.sizes, locate(variant, call, number)).run_all()

    def _chunk_task(self, call: Launched[TileSizes], number: Value) -> None:
        """A tile's tasks are numbered pass by pass, and each waits for the passes before its own."""
        variant, sizes = self.variant, call.sizes
        step, chunk = number // sizes.chunks, number % sizes.chunks
        tile, only_pass = step // variant.passes, step % variant.passes
        # Every other pass runs backwards, and so begins with what is still in cache.
        chunk = simd.where((only_pass & 1).equals(0), chunk, sizes.chunks - 1 - chunk)
        finished = self._scratch(call, tile)
        threads.wait_for(finished, only_pass * sizes.chunks)
        passes = Passes(variant, sizes, locate(variant, call, tile))
        passes.run_chunk(only_pass, chunk, partials=simd.offset(finished, CACHE_LINE))
        simd.fetch_add(finished, 1)

    def _scratch(self, call: Launched[TileSizes], tile: Value) -> Value:
        return simd.offset(call.scratch.start, tile * tile_scratch_bytes(self.variant, call.sizes))
