"""The parts of XLA's C interface (`xla/ffi/api/c_api.h`) that kernels use."""

import contextlib
from collections.abc import Iterator
from ctypes import CFUNCTYPE, Structure, c_int32, c_int64, c_void_p, sizeof
from typing import Any

import jax
from llvmlite import ir

from jaxsoftmax._cpu import simd
from jaxsoftmax._cpu.simd import Value

VERSION = (0, 3)
"""The version that these layouts are from. XLA refuses a handler whose version it no longer supports."""

NUMBERS, TEXT = "numbers", "text"
"""The names of a call's attributes. XLA passes them in alphabetical order."""

RESOURCE_EXHAUSTED, INTERNAL = 8, 13
_METADATA_EXTENSION = 1
_EXECUTE_STAGE = 3


def c_struct(name: str, /, **fields: type) -> type[Structure]:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


def _sized(name: str, /, **fields: type) -> type[Structure]:
    return c_struct(name, struct_size=c_int64, extension_start=c_void_p, **fields)


ApiVersion = _sized("Api_Version", major_version=c_int32, minor_version=c_int32)
Metadata = c_struct("Metadata", struct_size=c_int64, api_version=ApiVersion)
_ExtensionBase = c_struct("Extension_Base", struct_size=c_int64, type=c_int32, next=c_void_p)
MetadataExtension = c_struct("Metadata_Extension", extension_base=_ExtensionBase, metadata=c_void_p)
Buffer = _sized("Buffer", dtype=c_int32, data=c_void_p)
Array = c_struct("Array", dtype=c_int32, size=c_int64, data=c_void_p)
ByteSpan = c_struct("ByteSpan", ptr=c_void_p, len=c_int64)
CallFrame = _sized(
    "CallFrame",
    api=c_void_p,
    ctx=c_void_p,
    stage=c_int32,
    args=_sized("Args", size=c_int64, types=c_void_p, args=c_void_p),
    rets=_sized("Rets", size=c_int64, types=c_void_p, rets=c_void_p),
    attrs=_sized("Attrs", size=c_int64, types=c_void_p, names=c_void_p, attrs=c_void_p),
)
Api = _sized(
    "Api",
    api_version=ApiVersion,
    _internal_api=c_void_p,
    XLA_FFI_Error_Create=c_int64,
    _unused=c_void_p,
    XLA_FFI_Error_Destroy=c_int64,
    _also_unused=c_void_p * 8,
    XLA_FFI_ThreadPool_Schedule=c_int64,
    XLA_FFI_ThreadPool_NumThreads=c_int64,
)
ErrorCreateArgs = _sized("Error_Create_Args", message=c_void_p, errc=c_int32)
ErrorDestroyArgs = _sized("Error_Destroy_Args", error=c_void_p)
ScheduleArgs = _sized("ThreadPool_Schedule_Args", ctx=c_void_p, task=c_void_p, data=c_void_p)
NumThreadsArgs = _sized("ThreadPool_NumThreads_Args", ctx=c_void_p, num_threads=c_void_p)

_ELEMENTS = {c_int32: simd.INT32, c_int64: simd.INT64, c_void_p: simd.POINTER}


class View:
    """A C struct in a kernel's memory, with its fields by name."""

    def __init__(self, struct: type[Structure], pointer: Value):
        self.struct, self.pointer = struct, pointer
        self.kinds = {name: kind for name, kind, *_ in struct._fields_}

    def field(self, name: str) -> Value:
        return simd.offset(self.pointer, getattr(self.struct, name).offset)

    def __getitem__(self, name: str) -> Any:
        kind: Any = self.kinds[name]
        return (
            simd.load(self.field(name), _ELEMENTS[kind])
            if kind in _ELEMENTS
            else View(kind, self.field(name))
        )

    def __setitem__(self, name: str, value: Value | int) -> None:
        element = _ELEMENTS[self.kinds[name]]
        simd.store(self.field(name), value if isinstance(value, Value) else simd.constant(value, element))


NULL = Value(simd.POINTER(None))


def _item(struct: type[Structure], pointers: Value, position: int) -> View:
    return View(struct, simd.load(simd.offset(pointers, position, simd.POINTER), simd.POINTER))


class Frame:
    """One call from XLA."""

    def __init__(self, pointer: Value):
        self.pointer, self._frame = pointer, View(CallFrame, pointer)

    def answer_version_query(self) -> None:
        """XLA first calls a handler only to ask its version. This returns from the handler if so."""
        extension = View(MetadataExtension, self._frame["extension_start"])
        with simd.when(extension.pointer.differs(NULL)):  # noqa: SIM117 (the second test needs the first)
            with simd.when(extension["extension_base"]["type"].equals(_METADATA_EXTENSION)):
                version = View(Metadata, extension["metadata"])["api_version"]
                version["major_version"], version["minor_version"] = VERSION
                simd.return_(NULL)

    @property
    def is_running(self) -> Value:
        """False while an executable is being loaded."""
        return self._frame["stage"].equals(_EXECUTE_STAGE)

    def fail(self, problem: str, error_code: int) -> None:
        """Returns from the handler with an error, which JAX raises."""
        text = f"jaxsoftmax: {problem}\0".encode()
        message, code = simd.stack_buffer(len(text)), simd.constant(error_code, simd.INT32)
        simd.store(message, simd.constant(text, simd.INT8, len(text)))
        simd.return_(
            self._call("XLA_FFI_Error_Create", simd.POINTER, ErrorCreateArgs, message=message, errc=code)
        )

    def operand(self, position: int) -> Value:
        return _item(Buffer, self._frame["args"]["args"], position)["data"]

    def result(self, position: int) -> Value:
        return _item(Buffer, self._frame["rets"]["rets"], position)["data"]

    def numbers(self, count: int) -> list[Value]:
        start = _item(Array, self._frame["attrs"]["attrs"], 0)["data"]
        return [simd.load(simd.offset(start, i, simd.INT64), simd.INT64) for i in range(count)]

    def text(self) -> tuple[Value, Value]:
        """Its start and its length."""
        span = _item(ByteSpan, self._frame["attrs"]["attrs"], 1)
        return span["ptr"], span["len"]

    def thread_count(self) -> Value:
        """The size of XLA's thread pool, or 1 if it has none."""
        count = simd.stack_buffer(8)
        ok = self._try("XLA_FFI_ThreadPool_NumThreads", NumThreadsArgs, num_threads=count)
        return simd.where(ok, simd.load(count, simd.INT64), 1)

    def schedule(self, task: Value, data: Value) -> Value:
        """Asks the pool to run `task(data)`, and returns whether it will."""
        return self._try("XLA_FFI_ThreadPool_Schedule", ScheduleArgs, task=task, data=data)

    def _try(self, function: str, struct: type[Structure], **fields: Value) -> Value:
        error = self._call(function, simd.POINTER, struct, ctx=self._frame["ctx"], **fields)
        with simd.when(error.differs(NULL)):
            self._call("XLA_FFI_Error_Destroy", simd.VOID, ErrorDestroyArgs, error=error)
        return error.equals(NULL)

    def _call(self, function: str, result: ir.Type, struct: type[Structure], **fields: Value) -> Value:
        arguments = View(struct, simd.stack_buffer(sizeof(struct)))
        arguments["struct_size"], arguments["extension_start"] = sizeof(struct), NULL
        for name, value in fields.items():
            arguments[name] = value
        return simd.call(View(Api, self._frame["api"])[function], result, arguments.pointer)


@contextlib.contextmanager
def handler(module: ir.Module) -> Iterator[Frame]:
    """Defines the function that XLA calls. It must return an error, or `NULL`."""
    with simd.function(module, "handler", simd.POINTER, simd.POINTER) as (pointer,):
        frame = Frame(pointer)
        frame.answer_version_query()
        yield frame


def register(name: str, address: int, also_on_loading: bool = False) -> None:
    capsule = jax.ffi.pycapsule(CFUNCTYPE(None)(address))
    stages = {"instantiate": capsule, "execute": capsule} if also_on_loading else capsule
    jax.ffi.register_ffi_target(name, stages, platform="cpu")
