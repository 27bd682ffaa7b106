"""Runs the GPU kernel in Mosaic GPU's interpreter, on a miniature card.

The interpreter cannot run PTX or read another block's shared memory. So `Interpreter` stands in for
`hopper.py`: each CUDA thread is one of the interpreter's threads, and a cluster is one of its blocks.
Everything else is the code that runs on a card. Races and out-of-bounds or misaligned accesses fail.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxsoftmax._gpu.machine import in_registers
from jaxsoftmax._gpu.team_plan import Card
from jaxsoftmax._rows.gpu import program as row_program

MINIATURE = Card(
    warp=2,
    smallest_block=4,
    largest_block=4,
    largest_cluster=2,
    packet_bytes=8,
    sector_bytes=8,
    line_bytes=16,
    shared_bytes=160,
    thread_bytes=16,
    busy_threads=1,
)


def run(call, operands):
    """The results of a call, and the plan that it ran with."""
    machine = Interpreter()
    with jax.disable_jit(False), jax.numpy_dtype_promotion("standard"), _x64_in_every_thread():
        results = jax.jit(functools.partial(row_program.launch, machine, MINIATURE, call))(operands)
        return jax.block_until_ready(results), machine.plan


@contextlib.contextmanager
def _x64_in_every_thread():
    """Kernels sum in float64, and the interpreter's threads do not inherit `jax.enable_x64`."""
    before = jax.enable_x64.get_global()
    jax.config.update("jax_enable_x64", True)
    try:
        with jax.enable_x64(True):
            yield
    finally:
        jax.config.update("jax_enable_x64", before)


class Interpreter:
    def launch(self, name, program, plan, clusters, operands, results, shared):
        self.plan = plan
        threads = plan.cluster * plan.threads

        def body(*refs, shared, **own):
            vars(self).update(own)
            self.thread = lax.axis_index("thread")
            self.block = self.thread // plan.threads
            program(refs[: len(operands)], refs[len(operands) :], shared)

        scratch = {
            "shared": jax.tree.map(lambda x: plgpu.SMEM((plan.cluster, *x.shape), x.dtype), shared),
            "lanes": plgpu.SMEM((threads, 2), jnp.uint32),
            "warp_barriers": plgpu.Barrier(num_arrivals=plan.warp, num_barriers=threads // plan.warp),
            "block_barriers": plgpu.Barrier(num_arrivals=plan.threads, num_barriers=plan.cluster),
            "cluster_barrier": plgpu.Barrier(num_arrivals=threads),
        }
        return plgpu.kernel(
            body,
            out_type=tuple(results),
            scratch_types=scratch,
            grid=(clusters,),
            grid_names=("cluster",),
            num_threads=threads,
            thread_name="thread",
            interpret=plgpu.InterpretGPUParams(detect_races=True),
        )(*operands)

    def position(self):
        return lax.axis_index("cluster"), self.block, self.thread % self.plan.threads

    def _entries(self, ref, address, count, block=None):
        offset = sum((index * stride for index, stride in address), jnp.int32(0))
        offset = jnp.where(offset % count == 0, offset, ref.shape[-1])  # Misaligned becomes out of bounds.
        is_shared = ref.ndim == 2
        return (*[self.block if block is None else block] * is_shared, pl.ds(offset, count))

    def load(self, source, address, count):
        return list(source[self._entries(source, address, count)].astype(in_registers(source.dtype)))

    def store(self, target, address, values, block=None):
        target[self._entries(target, address, len(values), block)] = jnp.stack(values).astype(target.dtype)

    def start_copy(self, source, address, target, slot, count):
        assert count * source.dtype.itemsize in (4, 8, 16)
        self.store(target, slot, self.load(source, address, count))

    def finish_copies(self):
        pass

    def shuffle(self, value, distance):
        assert distance < self.plan.warp
        words = lax.bitcast_convert_type(value, jnp.uint32)
        self.lanes[self.thread, : words.size] = words.reshape(-1)
        _meet(self.warp_barriers.at[self.thread // self.plan.warp])
        other = self.lanes[self.thread ^ distance, : words.size]
        _meet(self.warp_barriers.at[self.thread // self.plan.warp])
        return lax.bitcast_convert_type(other.reshape(words.shape), value.dtype)

    def synchronize_block(self):
        _meet(self.block_barriers.at[self.block])

    def expect(self, signals, byte_counts):
        self.expected, self.sent = byte_counts, [0] * len(byte_counts)

    def send(self, value, block, mailbox, slot, signals, signal):
        self.sent[signal] += value.dtype.itemsize * self.plan.cluster * self.plan.spacing
        self.store(mailbox, slot, [value], block)

    def receive(self, signals, signal):
        assert self.sent[signal] == self.expected[signal]
        _meet(self.cluster_barrier)

    def exp2(self, x):
        return _in_float64(jnp.exp2, x)

    def fma(self, a, b, c):
        return _in_float64(lambda a, b, c: a * b + c, a, b, c)

    def fmin(self, a, b):
        return jnp.fmin(a, b)

    def log1p(self, x):
        return jnp.log1p(x)


def _meet(barrier):
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def _in_float64(function, *values):
    """XLA's own `exp2` is too coarse to stand in for the card's, and it has no fused multiply-add."""
    return function(*(x.astype(jnp.float64) for x in values)).astype(values[0].dtype)
