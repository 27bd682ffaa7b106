"""Runs kernels whose code travels inside the program.

A shard's kernel is chosen while XLA compiles. A process that takes the executable from the compilation
cache never gets that far, so it cannot know which kernels to build until it loads the executable.
"""

import base64
import ctypes
import functools
import threading
import zlib
from ctypes import c_char, c_int64, c_void_p

from llvmlite import ir

from jaxsoftmax._cpu import compiler, simd, xla_ffi
from jaxsoftmax._cpu.simd import POINTER, Variable, when
from jaxsoftmax._cpu.xla_ffi import NULL, View, c_struct

TARGET = "jaxsoftmax_embedded"

# Running kernels search this list without Python, which another thread may be keeping busy.
_Loaded = c_struct("Loaded", digest=c_char * compiler.DIGEST_LENGTH, handler=c_void_p, next=c_void_p)
_newest = c_void_p()
_loaded: dict[bytes, ctypes.Structure] = {}
_loading = threading.Lock()


def embed(source: str) -> str:
    """A kernel as the text of an attribute. It is compiled now, while plain JAX can still stand in."""
    text = compiler.digest(source) + base64.b64encode(zlib.compress(source.encode())).decode()
    _load(text.encode())
    return text


def _load(text: bytes) -> None:
    digest, packed = text[: compiler.DIGEST_LENGTH], text[compiler.DIGEST_LENGTH :]
    with _loading:
        if digest not in _loaded:
            handler = compiler.compile_handler(zlib.decompress(base64.b64decode(packed)).decode())
            _loaded[digest] = _Loaded(digest, handler, _newest.value)
            _newest.value = ctypes.addressof(_loaded[digest])


@ctypes.CFUNCTYPE(None, c_void_p, c_int64)
def _load_from_program(text: int, length: int) -> None:
    _load(ctypes.string_at(text, length))


@functools.cache
def register() -> None:
    """XLA calls this handler once when it loads an executable, and then for each run."""
    module = ir.Module()
    with xla_ffi.handler(module) as frame:
        text, length = frame.text()
        with when(~frame.is_running):
            simd.call(simd.constant(ctypes.cast(_load_from_program, c_void_p).value), simd.VOID, text, length)
            simd.return_(NULL)
        entry = Variable(simd.load(simd.pointer_to(ctypes.addressof(_newest)), POINTER))
        with simd.while_(lambda: entry.value.differs(NULL)):
            loaded, size = View(_Loaded, entry.value), simd.constant(compiler.DIGEST_LENGTH)
            with when(simd.call("memcmp", simd.INT32, text, loaded.field("digest"), size).equals(0)):
                simd.return_(simd.call(simd.address_of(loaded["handler"]), POINTER, frame.pointer))
            entry.value = loaded["next"]
        frame.fail("a kernel in this executable could not be built", xla_ffi.INTERNAL)
    xla_ffi.register(TARGET, compiler.compile_handler(str(module)), also_on_loading=True)
