"""Shares numbered tasks between the calling thread and XLA's pool.

Tasks are claimed in order, and wait only for earlier ones. Whoever claimed those is running, so
nothing hangs however late a helper starts, or if none does.
"""

from collections.abc import Callable
from ctypes import c_int64, c_void_p, sizeof

from llvmlite import ir

from jaxsoftmax._cpu import simd, workspace
from jaxsoftmax._cpu.compiler import CACHE_LINE
from jaxsoftmax._cpu.simd import POINTER, Integer, Value, loop, when
from jaxsoftmax._cpu.xla_ffi import NULL, RESOURCE_EXHAUSTED, Frame, View, c_struct

# A helper may start after the call has returned. It then finds no task, so it never follows `frame`,
# and the job itself lives until its last owner lets go.
_Job = c_struct(
    "Job", next=c_int64, done=c_int64, owners=c_int64, tasks=c_int64, claim=c_int64, frame=c_void_p
)


def define(module: ir.Module, task: Callable[[Frame, Value], None]) -> None:
    """Defines the functions that `run_tasks` calls."""
    with simd.function(module, "task", simd.VOID, POINTER, simd.INT64, POINTER) as (pointer, number, start):
        start.ir.add_attribute("noalias")
        with workspace.starting_at(start) as used:
            task(Frame(pointer), number)
        simd.return_()

    with simd.function(module, "new_workspace", POINTER):
        simd.return_(simd.call("malloc", POINTER, simd.constant(used.size + CACHE_LINE)))

    with simd.function(module, "work", simd.VOID, POINTER, POINTER) as (pointer, memory):
        job = View(_Job, pointer)
        first = simd.Variable(simd.fetch_add(job.field("next"), job["claim"]))
        with simd.while_(lambda: first.value < job["tasks"]):
            last = simd.lesser(first.value + job["claim"], job["tasks"])
            _run_range(job["frame"], first.value, last, memory)
            simd.fetch_add(job.field("done"), last - first.value)
            first.value = simd.fetch_add(job.field("next"), job["claim"])
        simd.return_()

    with simd.function(module, "helper", simd.VOID, POINTER) as (pointer,):
        memory = simd.call("new_workspace", POINTER)
        with when(memory.differs(NULL)):
            simd.call("work", simd.VOID, pointer, memory)
            simd.call("free", simd.VOID, memory)
        _release(View(_Job, pointer))
        simd.return_()


def run_tasks(frame: Frame, tasks: Value, most_threads: Value, claim: Value) -> None:
    """Runs all the tasks of a call. Each thread takes `claim` of them at a time."""
    memory, shared = simd.call("new_workspace", POINTER), simd.Variable(NULL)
    with when(memory.equals(NULL)):
        frame.fail("no memory for a kernel's workspace", RESOURCE_EXHAUSTED)
    threads = simd.lesser(simd.lesser(frame.thread_count(), most_threads), (tasks + claim - 1) // claim)
    with when(threads > 1):
        shared.value = simd.call("malloc", POINTER, simd.constant(sizeof(_Job)))
    with when(shared.value.equals(NULL)):
        _run_range(frame.pointer, 0, tasks, memory)
    with when(shared.value.differs(NULL)):
        job = View(_Job, shared.value)
        job["next"], job["done"], job["owners"] = 0, 0, threads
        job["tasks"], job["claim"], job["frame"] = tasks, claim, frame.pointer
        for _ in loop(1, threads):
            with when(~frame.schedule(simd.function_pointer("helper"), job.pointer)):
                _release(job)
        simd.call("work", simd.VOID, job.pointer, memory)
        wait_for(job.field("done"), tasks)
        _release(job)
    simd.call("free", simd.VOID, memory)


def _run_range(frame: Value, first: Integer, last: Value, memory: Value) -> None:
    aligned = simd.offset(memory, -simd.address_of(memory) & (CACHE_LINE - 1))
    for number in loop(first, last):
        simd.call("task", simd.VOID, frame, number, aligned)


def wait_for(counter: Value, count: Integer) -> None:
    with simd.while_(lambda: simd.load_acquire(counter) < count):
        simd.call("sched_yield", simd.INT32)


def _release(job: View) -> None:
    with when(simd.fetch_add(job.field("owners"), -1).equals(1)):
        simd.call("free", simd.VOID, job.pointer)
