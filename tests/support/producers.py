"""Stand-ins for other libraries' arrays, written from the protocols' specifications."""

import collections
import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from ctypes import c_void_p as pointer

from support.driver import ForeignStream

Deleter = ctypes.CFUNCTYPE(None, pointer)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", pointer),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Legacy(ctypes.Structure):
    name = b"dltensor"
    _fields_ = (("tensor", Tensor), ("manager", pointer), ("deleter", Deleter))


class Versioned(ctypes.Structure):
    name = b"dltensor_versioned"
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", pointer),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


def python_api(name, result, *parameters):
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


new_capsule = python_api("PyCapsule_New", ctypes.py_object, pointer, c_char_p, pointer)
capsule_pointer = python_api("PyCapsule_GetPointer", pointer, ctypes.py_object, c_char_p)
rename_capsule = python_api("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, c_char_p)
USED_NAME = b"used_dltensor_versioned"

# A deleter may run after its test is over.
_immortal = []


def read_capsule(capsule, form=Versioned):
    return form.from_address(capsule_pointer(capsule, form.name))


class Exports:
    """Makes DLPack structs over an address, and counts their deletions."""

    def __init__(self, address, shape, strides=None, *, form=Versioned, header=(), **fields):
        self.form = form
        self.header = dict(header)
        self.made = self.deleted = 0
        self.deleter = Deleter(self.delete)
        described = {"device_type": 1, "ndim": len(shape), "code": 1, "bits": 8, "lanes": 1}
        self.tensor = Tensor(data=address, **{**described, **fields})
        if shape:
            self.tensor.shape = (c_int64 * len(shape))(*shape)
        if strides:
            self.tensor.strides = (c_int64 * len(strides))(*strides)

    def delete(self, _):
        self.deleted += 1

    def export(self):
        version = {"major": 1} if self.form is Versioned else {}
        made = self.form(tensor=self.tensor, **{"deleter": self.deleter, **version, **self.header})
        _immortal.append((self, made))
        self.made += 1
        return ctypes.addressof(made)


class DLPackArray(Exports):
    """With `current` set, it orders each consumer's stream after that one."""

    current = None

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.streams_asked = []

    def __dlpack_device__(self):
        return self.tensor.device_type, self.tensor.device_id

    def __dlpack__(self, *, stream=None, **newer):
        if newer and self.form is Legacy:
            raise TypeError("unexpected keyword")
        if stream in (0, 2):
            raise BufferError("not that stream")
        self.streams_asked.append(stream)
        if self.current and stream != -1:
            ForeignStream(stream or 1).wait(self.current)
        return new_capsule(self.export(), self.form.name, None)


FromObject = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object, POINTER(pointer))
CurrentStream = ctypes.CFUNCTYPE(ctypes.c_int, c_int32, c_int32, POINTER(pointer))


class ExchangeTable(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("older", pointer),
        ("allocate", pointer),
        ("from_object", FromObject),
        ("to_object", pointer),
        ("borrow", pointer),
        ("current_stream", CurrentStream),
    )


def _from_object(array, out):
    out[0] = array.export()
    return 0


gpus_asked = collections.deque(maxlen=8)


def _current_stream(device_type, device_id, out):
    gpus_asked.append(device_id)
    out[0] = ExchangeArray.current.handle if ExchangeArray.current else 0
    return 0


_table = ExchangeTable(
    1, 3, from_object=FromObject(_from_object), current_stream=CurrentStream(_current_stream)
)
_table_name = b"dlpack_exchange_api"


class ExchangeArray(Exports):
    """Speaks only the C exchange table. The current stream belongs to the class."""

    current = None
    __dlpack_c_exchange_api__ = new_capsule(ctypes.addressof(_table), _table_name, None)


class CudaArray:
    """Speaks only __cuda_array_interface__. A key set to ... is left out."""

    def __init__(self, buffer, **keys):
        self.buffer = buffer
        usual = {
            "shape": (len(buffer),),
            "typestr": "|u1",
            "data": (buffer.ptr, False),
            "version": 3,
        }
        self.keys = {**usual, **keys}

    @property
    def __cuda_array_interface__(self):
        return {key: value for key, value in self.keys.items() if value is not ...}


class Only:
    """Shows just the named attributes of an array."""

    def __init__(self, array, *names):
        self.array = array
        for name in names:
            setattr(self, name, getattr(array, name))


class PyBuffer(ctypes.Structure):
    _fields_ = (
        ("buf", pointer),
        ("obj", pointer),
        ("len", ctypes.c_ssize_t),
        ("itemsize", ctypes.c_ssize_t),
        ("readonly", ctypes.c_int),
        ("ndim", ctypes.c_int),
        ("format", c_char_p),
        ("shape", POINTER(ctypes.c_ssize_t)),
        ("strides", POINTER(ctypes.c_ssize_t)),
        ("suboffsets", pointer),
        ("internal", pointer),
    )


get_buffer = python_api(
    "PyObject_GetBuffer", ctypes.c_int, ctypes.py_object, POINTER(PyBuffer), ctypes.c_int
)
release_buffer = python_api("PyBuffer_Release", None, POINTER(PyBuffer))
_view_of = python_api("PyMemoryView_FromBuffer", ctypes.py_object, POINTER(PyBuffer))


def one_item(format, itemsize):
    """A memoryview of one zeroed item, which claims any format at all."""
    memory = ctypes.create_string_buffer(itemsize + 1)
    described = PyBuffer(ctypes.addressof(memory), None, itemsize, itemsize, 0, 0, format)
    _immortal.append((memory, described))
    return _view_of(described)
