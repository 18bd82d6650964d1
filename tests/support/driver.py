"""The driver, real or not, used as another library would use it."""

import contextlib
import ctypes
import functools
import threading
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

import devbuf
from support import PATIENCE


@functools.cache
def library():
    devbuf.devices()
    return ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    result = getattr(library(), name)(*arguments)
    assert result == 0, f"{name} returned {result}"


def make(name, *arguments):
    """Calls a function whose first parameter receives a handle."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle.value


def current_context():
    return make("cuCtxGetCurrent")


@functools.cache
def primary_context(ordinal):
    return make("cuDevicePrimaryCtxRetain", ordinal)


@contextlib.contextmanager
def context(ordinal=0):
    call("cuCtxPushCurrent_v2", c_void_p(primary_context(ordinal)))
    try:
        yield
    finally:
        make("cuCtxPopCurrent_v2")


@contextlib.contextmanager
def registered(address, size, *, readonly=False):
    """Pins memory behind devbuf's back."""
    with context():
        call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), 3 | 8 * readonly)
    try:
        yield
    finally:
        with context():
            call("cuMemHostUnregister", c_void_p(address))


@contextlib.contextmanager
def other_context(kind):
    """Makes a new context of GPU 0 current: "regular", or "green" with all of the GPU."""
    primary_context(0)
    if kind == "regular":
        made = c_void_p(make("cuCtxCreate_v2", 0, 0))
        try:
            yield
        finally:
            call("cuCtxDestroy_v2", made)
        return
    resource = ctypes.create_string_buffer(1024)
    call("cuDeviceGetDevResource", 0, resource, 1)
    description = c_void_p(make("cuDevResourceGenerateDesc", resource, 1))
    green = c_void_p(make("cuGreenCtxCreate", description, 0, 1))
    call("cuCtxPushCurrent_v2", c_void_p(make("cuCtxFromGreenCtx", green)))
    try:
        yield
    finally:
        make("cuCtxPopCurrent_v2")
        call("cuGreenCtxDestroy", green)


@contextlib.contextmanager
def host_mapping(size, access):
    """Host memory from cuMemCreate, to which every GPU has those CUmemAccess_flags."""
    pinned, device, host_numa, size = 1, 1, 3, c_size_t(size)
    with context():
        handle = c_uint64(make("cuMemCreate", size, (c_int * 8)(pinned, 0, host_numa), c_uint64(0)))
        start = c_uint64(make("cuMemAddressReserve", size, c_size_t(0), c_uint64(0), c_uint64(0)))
        call("cuMemMap", start, size, c_size_t(0), handle, c_uint64(0))
        grants = [(device, i, access) for i in range(len(devbuf.devices())) if access]
        for grant in [(host_numa, 0, 3), *grants]:
            call("cuMemSetAccess", start, size, (c_int * 3)(*grant), c_size_t(1))
    try:
        yield (ctypes.c_ubyte * size.value).from_address(start.value)
    finally:
        call("cuMemUnmap", start, size)
        call("cuMemRelease", handle)
        call("cuMemAddressFree", start, size)


class ForeignStream:
    def __init__(self, handle=None, *, blocking=False):
        self.owned = handle is None
        with context():
            self.handle = (make("cuStreamCreate", int(not blocking)) if self.owned else handle) or 0

    def __cuda_stream__(self):
        return 0, self.handle

    def call(self, name, *before, after=()):
        with context():
            call(name, *before, c_void_p(self.handle), *after)

    def memset(self, address, value, size):
        self.call("cuMemsetD8Async", c_uint64(address), value, c_size_t(size))

    def memcpy(self, dst, src, size):
        self.call("cuMemcpyAsync", c_uint64(dst), c_uint64(src), c_size_t(size))

    def synchronize(self):
        self.call("cuStreamSynchronize")

    def wait(self, other):
        with context():
            event = c_void_p(make("cuEventCreate", 2))
        other.call("cuEventRecord", event)
        self.call("cuStreamWaitEvent", after=(event, 0))

    def destroy(self):
        if self.owned:
            self.owned = False
            self.call("cuStreamDestroy_v2")


@functools.cache
def gate_flags():
    with context():
        flags = (c_uint * 65536).from_address(make("cuMemHostAlloc", c_size_t(4 * 65536), 3))
    return flags, iter(range(len(flags)))


class Gate:
    """Stalls streams until it is opened. A call that wrongly waits for it fails the test.

    A devbuf Stream is stalled through an event, so that its handle stays private.
    """

    def __init__(self, *streams):
        self.flags, numbers = gate_flags()
        self.number = next(numbers)
        self.flags[self.number] = 0
        self.forced = False
        self.watchdog = threading.Timer(PATIENCE / 2, self.force)
        self.watchdog.daemon = True
        self.watchdog.start()
        self.helper = ForeignStream()
        self.stall(self.helper)
        for stream in streams:
            stream.wait(self.helper) if isinstance(stream, devbuf.Stream) else self.stall(stream)

    def stall(self, stream):
        flag = c_uint64(ctypes.addressof(self.flags) + 4 * self.number)
        stream.call("cuStreamWaitValue32_v2", after=(flag, 1, 0))

    @property
    def is_open(self):
        return bool(self.flags[self.number])

    def open(self):
        self.flags[self.number] = 1

    def open_soon(self):
        """For a call that has to wait: it is still closed when that begins."""
        threading.Timer(0.05, self.open).start()

    def force(self):
        self.forced = not self.is_open
        self.open()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.open()
        self.watchdog.cancel()
        self.helper.destroy()
        assert not self.forced, "something waited for a stalled stream"


class Graph:
    """Captures a stream in the strictest mode. A spoilt capture fails the test."""

    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        self.stream.call("cuStreamBeginCapture_v2", after=(0,))
        return self

    def __exit__(self, *exception):
        graph = c_void_p()
        self.stream.call("cuStreamEndCapture", after=(byref(graph),))
        with context():
            self.executable = c_void_p(make("cuGraphInstantiateWithFlags", graph, c_uint64(0)))
            call("cuGraphDestroy", graph)

    def replay(self):
        self.stream.call("cuGraphLaunch", self.executable)
        self.stream.synchronize()

    def destroy(self):
        with context():
            call("cuGraphExecDestroy", self.executable)


class Controls:
    """The test driver's log and faults."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.library.test_take_violations.restype = ctypes.c_char_p
        for name in ("test_calls", "test_set_capacity", "test_bytes_in_use"):
            getattr(self.library, name).restype = ctypes.c_long

    def calls(self, prefix, *, main_thread=False):
        return self.library.test_calls(prefix.encode(), c_int(main_thread))

    @contextlib.contextmanager
    def counting(self, *prefixes, main_thread=True):
        """Gives a dict that holds the number of calls afterwards."""
        counts = {name: self.calls(name, main_thread=main_thread) for name in prefixes}
        yield counts
        for name in prefixes:
            counts[name] = self.calls(name, main_thread=main_thread) - counts[name]

    def fail(self, function="", *, after=0, code=999):
        """Fails one call: of that function, or else any on this thread."""
        self.library.test_fail(function.encode(), ctypes.c_long(after), code)

    def fail_anywhere(self, after, *, code=999, sticky=False):
        """Fails one call, counting those of every thread, or begins a device fault there."""
        self.library.test_fail_anywhere(ctypes.c_long(after), code, sticky)

    def stop_failing(self):
        """Returns whether the failure happened."""
        return bool(self.library.test_fail(b"", ctypes.c_long(-1), 0))

    def fault(self, code=700):
        self.library.test_fault(code)

    @contextlib.contextmanager
    def stalled(self):
        """Meanwhile no query finds queued work over."""
        self.library.test_stall(True)
        try:
            yield
        finally:
            self.library.test_stall(False)

    def hold_compiler(self, held):
        """While it is held, compiling PTX does not end."""
        self.library.test_hold_compiler(held)

    def drain(self):
        """Runs all queued work, unknown to devbuf."""
        self.library.test_drain()

    def events(self, ordinal, *, timing):
        return self.library.test_events(ordinal, timing)

    def handles_and_reservations(self):
        return self.library.test_handles_and_reservations()

    def streams_and_user_objects(self):
        return self.library.test_streams_and_user_objects()

    @contextlib.contextmanager
    def capacity(self, size):
        before = self.library.test_set_capacity(c_size_t(size))
        try:
            yield
        finally:
            self.library.test_set_capacity(c_size_t(before))

    def bytes_in_use(self, ordinal=0, *, pinned=False):
        return self.library.test_bytes_in_use(ordinal, c_int(pinned))

    def widest_launch(self):
        return self.library.test_take_widest_launch()

    def violations(self):
        return self.library.test_take_violations().decode()
