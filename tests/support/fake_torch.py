"""The few parts of PyTorch that devbuf uses, over GPU memory, which the real one cannot have on the
test driver. Like PyTorch's, its allocator waits for the streams that it has been told of."""

import ctypes
import sys
import types
from ctypes import c_size_t, c_void_p

import devbuf
from support.driver import ForeignStream, context, library, make
from support.producers import ExchangeArray, new_capsule


class Block:
    def __init__(self, size, device):
        self.buffer = devbuf.Buffer(size, device)
        self.streams, self.events = [], []

    def free(self):
        for stream in self.streams:
            with context():
                self.events.append(c_void_p(make("cuEventCreate", 2)))
            ForeignStream(stream).call("cuEventRecord", self.events[-1])

    def is_reusable(self):
        with context():
            # The test driver finds work unfinished when it is first asked.
            return all(0 in [library().cuEventQuery(it) for _ in range(2)] for it in self.events)


class Storage:
    def __init__(self, size, device):
        self.device, self.block = device, None
        self.fields = (c_size_t * 12)()
        self._cdata = ctypes.addressof(self.fields)
        self.resize_(size)

    def data_ptr(self):
        return self.block.buffer.ptr if self.block else 0

    def nbytes(self):
        return len(self.block.buffer) if self.block else 0

    def resizable(self):
        return True

    def resize_(self, size, *, reusing=None):
        old = self.block
        self.block = reusing or (Block(size, self.device) if size else None)
        self.publish()
        if old:
            old.free()
        if reusing:
            reusing.streams, reusing.events = [], []

    def publish(self):
        self.fields[3], self.fields[7] = self.data_ptr(), self.nbytes()


class OpaqueStorage(Storage):
    """As in a release whose fields devbuf cannot find."""

    def publish(self):
        pass


class LentStorage(Storage):
    """Over memory that the allocator does not know, as from_dlpack makes it."""

    def resizable(self):
        return False


class Tensor(ExchangeArray):
    def __init__(self, size, storage_type=Storage, device="cuda:0"):
        self.storage = storage_type(size, device)
        super().__init__(self.storage.data_ptr(), (size,), device_type=1 if device == "cpu" else 2)

    def untyped_storage(self):
        return self.storage

    def is_neg(self):
        return False

    is_conj = is_neg

    def detach(self):
        return self

    def record_stream(self, stream):
        # The cudaMallocAsync allocator is this strict.
        assert self.storage.resizable(), "ptr not found in ptr_info"
        if self.storage.block:
            self.storage.block.streams.append(stream.cuda_stream)


class OlderTensor(Tensor):
    """From PyTorch 2.6 to 2.8, which have no exchange table, on a GPU that is not the current one.
    Its __dlpack__ orders the current GPU's stream, which is no use."""

    __dlpack_c_exchange_api__ = None
    device = types.SimpleNamespace(type="cuda", index=0)
    dtype = "torch.bfloat16"

    @property
    def shape(self):
        return (self.storage.nbytes() // 2,)

    def stride(self):
        return (1,)

    def data_ptr(self):
        return self.storage.data_ptr()

    @property
    def __cuda_array_interface__(self):
        data = self.data_ptr(), False
        return {"shape": self.shape, "typestr": "<V2", "data": data, "version": 2}

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **_):
        return new_capsule(self.export(), self.form.name, None)


class RefusingTensor(OlderTensor):
    """The same from PyTorch 2.9."""

    def __dlpack__(self, **_):
        raise BufferError("Can't export tensors on a different CUDA device index")


class RefusingParameter(RefusingTensor):
    @property
    def __cuda_array_interface__(self):
        raise RuntimeError("Can't get __cuda_array_interface__ on Variable that requires grad")


def install(monkeypatch):
    def stream_object(handle, _=None):
        return types.SimpleNamespace(cuda_stream=handle)

    def current_stream(_):
        return stream_object(ExchangeArray.current.handle if ExchangeArray.current else 0)

    cuda = types.SimpleNamespace(ExternalStream=stream_object, current_stream=current_stream)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
