"""The `Machine` of a Hopper card, in Mosaic GPU. All use of MLIR and PTX is here.

With lane semantics Pallas keeps a copy of each scalar in every thread, and never compares them. So
a scalar that starts from the thread's index makes an ordinary per-thread program.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, vector

from jaxsoftmax._gpu.machine import Address, Ref, in_memory, in_registers
from jaxsoftmax._gpu.team_plan import TeamPlan

_WARPGROUP = 128
_SIGNAL_BYTES = 8
_SCALAR = plgpu.Layout.WG_SPLAT(())
# From jax 0.12, Pallas refuses a kernel that does not promise to leave its operands alone.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}


class _Place(NamedTuple):
    ref: Ref
    address: Address = ()
    is_written: bool = False


def launch(
    name: str,
    program: Callable[..., None],
    plan: TeamPlan,
    clusters: int,
    operands: Sequence[Array],
    results: Sequence[jax.ShapeDtypeStruct],
    shared: Any,
) -> list[Array]:
    def body(*refs: Ref, shared: Any) -> None:
        program(refs[: len(operands)], refs[len(operands) :], shared)

    kernel = plgpu.kernel(
        body,
        out_type=tuple(results),
        scratch_types={"shared": jax.tree.map(lambda x: plgpu.SMEM(x.shape, x.dtype), shared)},
        grid=(clusters,),
        grid_names=("cluster",),
        cluster=(plan.cluster,),
        cluster_names=("block",),
        num_threads=plan.threads // _WARPGROUP,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
        ),
    )
    return list(kernel(*operands))


def position() -> tuple[Array, Array, Array]:
    (thread,) = _inline(lambda: [mgpu.thread_idx()], dtypes=[jnp.int32])
    return lax.axis_index("cluster"), lax.axis_index("block"), thread


def load(source: Ref, address: Address, count: int) -> list[Array]:
    def emit(pointer: ir.Value) -> list[ir.Value]:
        if source.dtype == jnp.bfloat16 and count > 1:
            # A bfloat16 is the top of a float32. LLVM takes two instructions to widen the odd ones.
            words = _load(pointer, ir.IntegerType.get_signless(32), count // 2)
            halves = [(arith.shli(x, _constant(16)), arith.andi(x, _constant(-1 << 16))) for x in words]
            return [arith.bitcast(ir.F32Type.get(), x) for pair in halves for x in pair]
        values = _load(pointer, _stored_type(source), count)
        if source.dtype == jnp.bool_:
            return [arith.cmpi(arith.CmpIPredicate.ne, x, mgpu.c(0, x.type)) for x in values]
        return values if dtype == source.dtype else [arith.extf(ir.F32Type.get(), x) for x in values]

    dtype = in_registers(source.dtype)
    return _inline(emit, _Place(source, address), dtypes=[dtype] * count)


def _load(pointer: ir.Value, entry: ir.Type, count: int) -> list[ir.Value]:
    packet = llvm.load(ir.VectorType.get((count,), entry), pointer, alignment=count * mgpu.bytewidth(entry))
    return [llvm.extractelement(packet, _constant(i)) for i in range(count)]


def store(target: Ref, address: Address, values: Sequence[Array]) -> None:
    def emit(pointer: ir.Value, *entries: ir.Value) -> None:
        packet = vector.from_elements(ir.VectorType.get((len(entries),), entries[0].type), entries)
        packet_type = ir.VectorType.get((len(entries),), _stored_type(target))
        if packet.type != packet_type:  # One instruction rounds two neighbours, if it is given both.
            packet = (arith.extui if values[0].dtype == jnp.bool_ else arith.truncf)(packet_type, packet)
        llvm.store(packet, pointer, alignment=len(entries) * target.dtype.itemsize)

    _inline(emit, _Place(target, address, is_written=True), *values)


def start_copy(source: Ref, address: Address, target: Ref, slot: Address, count: int) -> None:
    size = count * source.dtype.itemsize
    cache = "cg" if size == 16 else "ca"  # Only the widest copy can bypass L1.
    code = f"cp.async.{cache}.shared.global [$0], [$1], {size};"
    _inline(functools.partial(_ptx, code), _Place(target, slot, is_written=True), _Place(source, address))


def finish_copies() -> None:
    _inline(functools.partial(_ptx, "cp.async.wait_all;"))


def shuffle(value: Array, distance: int) -> Array:
    def emit(x: ir.Value) -> list[ir.Value]:
        bits = arith.bitcast(ir.IntegerType.get_signless(mgpu.bitwidth(x.type)), x)
        return [arith.bitcast(x.type, utils.shfl_bfly(bits, distance))]

    return _inline(emit, value, dtypes=[value.dtype])[0]


def synchronize_block() -> None:
    _inline(functools.partial(_ptx, "barrier.sync 0;"))


def expect(signals: Ref, byte_counts: Sequence[int]) -> None:
    def emit(first: ir.Value) -> None:
        with mgpu.single_thread(scope=mgpu.ThreadSubset.BLOCK):
            for i, count in enumerate(byte_counts):
                signal = f"[$0 + {i * _SIGNAL_BYTES}]"
                _ptx(f"mbarrier.init.shared::cta.b64 {signal}, 1;", first)
                _ptx(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, {signal}, {count};", first)
        _ptx("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;")

    _inline(emit, _Place(signals, is_written=True))


def send(value: Array, block: Array, mailbox: Ref, slot: Address, signals: Ref, signal: int) -> None:
    code = f"""{{
        .reg .b32 slot, signal;
        mapa.shared::cluster.u32 slot, $2, $1;
        mapa.shared::cluster.u32 signal, $3, $1;
        st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{8 * value.dtype.itemsize}
            [slot], $0, [signal + {signal * _SIGNAL_BYTES}];
    }}"""
    places = _Place(mailbox, slot, is_written=True), _Place(signals, is_written=True)
    _inline(functools.partial(_ptx, code), value, block, *places)


def receive(signals: Ref, signal: int) -> None:
    code = f"""{{
        .reg .pred done;
        waiting:
        mbarrier.try_wait.parity.shared::cta.b64 done, [$0 + {signal * _SIGNAL_BYTES}], 0;
        @!done bra waiting;
    }}"""
    _inline(functools.partial(_ptx, code), _Place(signals))


def exp2(x: Array) -> Array:
    def emit(value: ir.Value) -> list[ir.Value]:
        return [llvm.inline_asm(value.type, [value], "ex2.approx.ftz.f32 $0, $1;", "=f,f")]

    return _inline(emit, x, dtypes=[x.dtype])[0]


def fma(a: Array, b: Array, c: Array) -> Array:
    return _inline(lambda *xs: [llvm.intr_fma(*xs)], a, b, c, dtypes=[a.dtype])[0]


def fmin(a: Array, b: Array) -> Array:
    return _inline(lambda *xs: [arith.minnumf(*xs)], a, b, dtypes=[a.dtype])[0]


def log1p(x: Array) -> Array:
    return _inline(lambda value: [math.log1p(value)], x, dtypes=[x.dtype])[0]


def _inline(emit: Callable[..., Any], *arguments: Array | _Place, dtypes: Sequence[Any] = ()) -> list[Array]:
    """Calls `emit` on MLIR values: a scalar for each array, and a pointer for each place."""
    inputs, types = zip(*map(_flatten, arguments), strict=True) if arguments else ((), ())

    @plgpu.inline_mgpu(
        arg_types=types, return_type=[plgpu.ShapeDtypeStruct((), dtype, layout=_SCALAR) for dtype in dtypes]
    )
    def lower(_: Any, *groups: list[Any]) -> list[mgpu.FragmentedArray]:
        values = [
            _pointer(x, *group) if isinstance(x, _Place) else group[0].registers.item()
            for x, group in zip(arguments, groups, strict=True)
        ]
        return [
            mgpu.FragmentedArray.splat(value, (), is_signed=utils.is_signed(dtype))
            for value, dtype in zip(emit(*values) or (), dtypes, strict=True)
        ]

    return list(lower(*inputs))


def _flatten(argument: Array | _Place) -> tuple[list[Any], list[Any]]:
    """An argument's Pallas values, and their types."""
    if not isinstance(argument, _Place):
        return [argument], [_SCALAR]
    indices = [index for index, _ in argument.address]
    ref_type = plgpu.RefType() if argument.is_written else plgpu.RefType(**_READ_ONLY)
    return [argument.ref, *indices], [ref_type] + [_SCALAR] * len(indices)


def _pointer(place: _Place, memref: ir.Value, *indices: mgpu.FragmentedArray) -> ir.Value:
    pointer, wide = utils.memref_ptr(memref), ir.IntegerType.get_signless(64)
    for index, (_, stride) in zip(indices, place.address, strict=True):
        offset = arith.muli(arith.extui(wide, index.registers.item()), mgpu.c(stride, wide))
        pointer = utils.getelementptr(pointer, [offset], _stored_type(place.ref))
    return pointer


def _stored_type(ref: Ref) -> ir.Type:
    return utils.dtype_to_ir_type(in_memory(ref.dtype))


def _constant(number: int) -> ir.Value:
    return mgpu.c(number, ir.IntegerType.get_signless(32))


def _ptx(code: str, *values: ir.Value) -> None:
    """Emits instructions that no access to memory may be moved across."""
    registers = {"f32": "f", "f64": "d", "i32": "r", "i64": "l", "!llvm.ptr": "l", "!llvm.ptr<3>": "r"}
    constraints = ",".join([*(registers[str(x.type)] for x in values), "~{memory}"])
    llvm.inline_asm(ir.Type.parse("!llvm.void"), values, code, constraints, has_side_effects=True)
