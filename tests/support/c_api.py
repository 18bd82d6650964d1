"""The C interface through ctypes, declared apart from the header."""

import ctypes
import threading
from ctypes import (
    POINTER,
    byref,
    c_char,
    c_int32,
    c_size_t,
    c_ssize_t,
    c_uint32,
    c_void_p,
    py_object,
)

import devbuf
from support import PATIENCE
from support.producers import Deleter, capsule_pointer

OK, TYPE_ERROR, VALUE_ERROR, INDEX_ERROR, RUNTIME_ERROR, CUDA_ERROR, OUT_OF_MEMORY = range(7)
OS_ERROR = 7
CPU, DEFAULT_DEVICE = -1, -2
KIND_NUMBERS = {"host": 0, "pinned": 1, "managed": 2, "device": 3, "file": 4}
UNORDERED, FIND_PINNED, ALLOW_FILES = 1, 2, 4
READ, UPDATE, REPLACE, CREATE = range(4)


class Sized(ctypes.Structure):
    def __init__(self, *fields):
        super().__init__(ctypes.sizeof(self), *fields)


class Error(Sized):
    _fields_ = (
        ("size", c_uint32),
        ("status", c_int32),
        ("cuda_code", c_int32),
        ("cuda_name", c_char * 68),
        ("message", c_char * 432),
    )


class Info(Sized):
    _fields_ = (
        *((name, c_int32) for name in ("size", "device", "kind", "readonly", "contiguous", "ndim")),
        ("data", c_size_t),
        ("nbytes", c_ssize_t),
        ("itemsize", c_ssize_t),
        ("shape", POINTER(c_ssize_t)),
        ("strides", POINTER(c_ssize_t)),
        ("dtype", c_char * 32),
    )


class Piece(Sized):
    _fields_ = (
        ("size", c_uint32),
        ("form", c_uint32),
        ("memory", c_void_p),
        ("start", c_size_t),
        ("nbytes", c_ssize_t),
    )


Callback = ctypes.CFUNCTYPE(None, c_void_p, c_ssize_t, POINTER(Error))
TYPES = {"p": c_void_p, "n": c_ssize_t, "i": c_int32, "o": py_object, "v": None}


def prototype(signature, kind=ctypes.CFUNCTYPE):
    return kind(*(TYPES[letter] for letter in signature.replace(" ", "")))


WITH_GIL = {
    "describe": "p popi",
    "release_now": "v p",
    "stream_from_object": "i pop",
    "make_buffer": "o pp",
    "wrap_buffer": "o pppp",
    "raise_error": "o pp",
}
WITHOUT_GIL = {
    "allocate": "i niipp",
    "wrap": "i ppppp",
    "view": "i ppipppp",
    "inspect": "i ppp",
    "release": "v p",
    "release_after": "i ppp",
    "stream_create": "i ipp",
    "stream_wrap": "i pipp",
    "stream_release": "v p",
    "stream_handle": "i ppp",
    "stream_device": "i ppp",
    "stream_wait": "i ppp",
    "stream_done": "i ppp",
    "stream_synchronize": "i pp",
    "stream_notify": "i pppp",
    "fill": "i ppnpp",
    "copy": "i pppp",
    "gather": "i ppnppp",
    "scatter": "i pnpppp",
    "copy_batch": "i ppnpp",
    "copy_blocks": "i ppppnnpp",
    "start_write": "i pppnpppp",
    "start_read": "i pppnpppp",
    "copy_cast": "i ppnpp",
    "gather_cast": "i ppnppp",
    "open_file": "i piinipp",
    "flush": "i pip",
    "batch_create": "i ppnippnpp",
    "batch_run": "i ppp",
    "batch_release": "v p",
    "crc32": "i pppp",
    "crc32_batch": "i pnppp",
}


class Table(ctypes.Structure):
    _fields_ = (
        ("abi_major", c_uint32),
        ("size", c_uint32),
        ("version", ctypes.c_char_p),
        *((name, prototype(it, ctypes.PYFUNCTYPE)) for name, it in WITH_GIL.items()),
        *((name, prototype(it)) for name, it in WITHOUT_GIL.items()),
    )


API = capsule_pointer(devbuf._native._C_API, b"devbuf._native._C_API")
table = Table.from_address(API)


def attempt(name, *arguments):
    """Gives the call's Error, whose status is OK if it worked."""
    error = Error()
    passed = (byref(it) if isinstance(it, ctypes.Structure) else it for it in arguments)
    assert getattr(table, name)(*passed, byref(error)) == error.status
    return error


def call(name, *arguments):
    error = attempt(name, *arguments)
    if error.status != OK:
        table.raise_error(API, byref(error))


def result_of(name, *arguments, kind=c_void_p):
    result = kind()
    call(name, *arguments, byref(result))
    return result.value


def ordinal_of(device):
    return int(str(device)[len("cuda:") :]) if device.is_cuda else CPU


def raw(operand):
    array = devbuf.asarray(operand)
    piece = Piece(2 if array.readonly else 1, None, array.ptr, array.nbytes)
    piece.keep = operand
    return piece


def whole(memory):
    return Piece(3, memory)


def part(memory, offset, nbytes):
    return Piece(4, memory, offset, nbytes)


def array_of(kind, *items):
    return (kind * len(items))(*items)


def pieces(*items):
    return array_of(Piece, *items)


def integers(*values):
    return array_of(c_ssize_t, *values)


def inspect(memory):
    info = Info()
    call("inspect", memory, info)
    return info


def contents(memory):
    out = bytearray(inspect(memory).nbytes)
    call("copy", raw(out), whole(memory), None)
    return bytes(out)


class Handles:
    """Makes handles, and releases them at the end."""

    def __init__(self):
        self.memories, self.streams = [], []

    def memory(self, name, *arguments):
        self.memories.append(result_of(name, *arguments))
        return self.memories[-1]

    def describe(self, operand, stream=None, flags=0):
        self.memories.append(table.describe(API, operand, stream, flags))
        return self.memories[-1]

    def stream(self, source):
        """From an ordinal, or else from a `stream=` argument."""
        made = c_void_p()
        if isinstance(source, int):
            call("stream_create", source, byref(made))
        else:
            table.stream_from_object(API, source, byref(made))
        self.streams.append(made.value)
        return made.value

    def close(self):
        while self.memories:
            table.release_now(self.memories.pop())
        while self.streams:
            table.stream_release(self.streams.pop())


_recorders = []  # C may call one at any time


class Recorder:
    """A deleter and a callback that note each time they run."""

    def __init__(self, then=lambda: None):
        self.calls, self.called, self.then = [], threading.Event(), then
        self.deleter = Deleter(self.note)
        self.callback = Callback(
            lambda context, moved, error: self.note(
                (context, moved, error[0].cuda_code if error else 0)
            )
        )
        _recorders.append(self)

    def note(self, what):
        self.thread = threading.get_ident()
        self.then()
        self.calls.append(what)
        self.called.set()

    def wait(self):
        assert self.called.wait(PATIENCE)
        return self.calls
