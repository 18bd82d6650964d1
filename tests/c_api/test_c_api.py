"""The C interface's table: memory, streams, operations and callbacks."""

import ctypes
import errno
import gc
import itertools
import threading
from ctypes import byref, c_int, c_ssize_t, c_void_p

import numpy as np
import pytest

import devbuf
from support import MIB, eventually, holding, is_exported, noise, output_of, zeros
from support import c_api as c
from support.c_api import (
    API,
    array_of,
    call,
    contents,
    inspect,
    integers,
    ordinal_of,
    part,
    pieces,
    raw,
    table,
    whole,
)
from support.driver import ForeignStream, Gate, Graph
from support.producers import CudaArray


@pytest.fixture
def made():
    handles = c.Handles()
    yield handles
    handles.close()


@pytest.fixture(params=["no stream", "stream"])
def stream(request, device, made):
    return made.stream(ordinal_of(device)) if request.param == "stream" else None


def test_table_opens_with_its_version_and_size():
    assert (table.abi_major, table.version.decode()) == (1, devbuf.__version__)
    assert table.size >= ctypes.sizeof(c.Table)


def test_allocated_memory_becomes_a_buffer(device, kind, stream, made):
    memory = made.memory("allocate", 24, ordinal_of(device), c.KIND_NUMBERS[kind])
    call("fill", whole(memory), b"abc", 3, stream)
    buffer, info, model = table.make_buffer(API, memory), inspect(memory), zeros(1, device, kind)
    assert (info.kind, info.device) == (c.KIND_NUMBERS[model.kind], ordinal_of(model.device))
    assert (buffer.kind, buffer.device, buffer.ptr) == (model.kind, model.device, info.data)
    made.close()
    assert buffer.tobytes() == b"abc" * 8


def test_default_device_is_pythons(device, made, monkeypatch):
    monkeypatch.setenv("DEVBUF_DEVICE", str(device))
    assert inspect(made.memory("allocate", 1, c.DEFAULT_DEVICE, 3)).device == ordinal_of(device)
    for stream in (None, made.stream(c.DEFAULT_DEVICE)):
        assert c.result_of("stream_device", stream, kind=c_int) == ordinal_of(device)


def test_any_operand_is_described_and_held(made):
    array = np.arange(24, dtype=">i2").reshape(4, 6)[::-1, 1::2]
    memory = made.describe(array)
    info = inspect(memory)
    assert (info.data, info.nbytes, info.itemsize) == (array.ctypes.data, 24, 2)
    assert (info.shape[: info.ndim], info.strides[: info.ndim]) == ([4, 3], [-12, 4])
    assert (info.dtype, info.readonly, info.contiguous, info.device) == (b">i2", 0, 0, c.CPU)
    assert contents(memory) == array.tobytes() and inspect(made.describe(b"x")).readonly

    data = bytearray(4)
    memory = table.describe(API, data, None, 0)
    assert is_exported(data)
    table.release_now(memory)
    assert not is_exported(data)
    table.release(table.describe(API, data, None, 0))
    assert eventually(lambda: not is_exported(data))


def test_describe_finds_out_what_memory_it_is(gpu, made):
    pinned = np.asarray(zeros(8, gpu, "pinned"))
    assert [inspect(made.describe(pinned, None, it)).kind for it in (0, c.FIND_PINNED)] == [0, 1]
    info = inspect(made.describe(CudaArray(zeros(8, gpu, "managed"))))
    assert (info.kind, info.device) == (2, 0)
    with pytest.raises(ValueError, match="cpu stream"):
        made.describe(zeros(8, gpu), made.stream(c.CPU))


def test_every_operation(device, stream, made):
    memory = made.memory("allocate", 12, ordinal_of(device), 3)
    moved, head, tail = c_ssize_t(), bytearray(2), bytearray(3)
    call("fill", whole(memory), b".", 1, stream)
    call("copy", part(memory, 10, 2), raw(b"yz"), stream)
    strided = made.describe(np.frombuffer(b"c-d-e-", "u1")[::2])
    call("gather", whole(memory), pieces(raw(b"ab"), whole(strided)), 2, stream, byref(moved))
    call("scatter", pieces(raw(head), raw(tail)), 2, whole(memory), stream, None)
    assert (moved.value, head, tail) == (5, b"ab", b"cde")
    dsts, srcs = pieces(part(memory, 6, 1), raw(head)), pieces(raw(b"!"), part(memory, 10, 2))
    call("copy_batch", dsts, srcs, 2, stream)
    assert (contents(memory), head) == (b"abcde.!...yz", b"yz")

    blocks = made.memory("view", whole(memory), b"uint16", 2, integers(3, 2), None)
    source = made.describe(np.frombuffer(b"0123456789AB", "u2").reshape(3, 2))
    call("copy_blocks", whole(blocks), integers(2, 0), whole(source), integers(0, 1), 1, 2, stream)
    call("gather", whole(memory), None, 0, stream, byref(moved))
    assert (contents(memory), moved.value) == (b"4567e.!.0123", 0)


def test_bare_addresses_of_any_kind(device, kind, stream):
    buffer = zeros(2 * MIB, device, kind)
    call("copy", raw(buffer), raw(noise(2 * MIB)), stream)
    call("fill", raw(buffer[:4]), b"\1\2", 2, stream)
    assert buffer.tobytes() == b"\1\2\1\2" + noise(2 * MIB)[4:]


def test_bare_gpu_address_before_devbuf_has_started_the_driver(gpu):
    code = """
        import ctypes
        from support import c_api as c
        driver, context, at = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_size_t()
        driver.cuInit(0)
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        driver.cuCtxPushCurrent_v2(context)
        driver.cuMemAlloc_v2(ctypes.byref(at), ctypes.c_size_t(4))
        there, back = c.Piece(1, None, at.value, 4), bytearray(4)
        c.call("fill", there, b"ok", 2, None)
        c.call("copy", c.raw(back), there, None)
        print(back.decode())
    """
    assert output_of(code) == "okok"


def test_pieces_from_a_later_header_are_read(device, made):
    class Longer(c.Piece):
        _fields_ = (("later", ctypes.c_uint64),)

    memory, data = made.memory("allocate", 4, ordinal_of(device), 3), raw(b"abcd")
    halves = array_of(Longer, Longer(2, None, data.start + 2, 2), Longer(2, None, data.start, 2))
    call("gather", whole(memory), halves, 2, None, None)
    assert contents(memory) == b"cdab"


def test_queued_work_holds_what_the_caller_has_released(gpu, any_stream, made):
    stream, data, dst = made.stream(any_stream), bytearray(b"abcd"), zeros(4, gpu)
    source, target = table.describe(API, devbuf.Buffer.pin(data), stream, 0), made.describe(dst)
    with Gate(any_stream):
        call("copy", whole(target), whole(source), stream)
        table.release(source)
        assert is_exported(data) and not c.result_of("stream_done", stream, kind=c_int)
    call("stream_synchronize", stream)
    assert dst.tobytes() == b"abcd" and eventually(lambda: not is_exported(data))


def test_release_after_covers_the_callers_own_work(gpu, any_stream, made):
    stream, data = made.stream(any_stream), bytearray(4)
    memory = table.describe(API, data, stream, 0)
    with Gate(any_stream):
        call("release_after", memory, stream)
        assert not any_stream.done and is_exported(data)
    assert eventually(lambda: not is_exported(data))


@pytest.mark.parametrize("pending_on", ["producer", "devbuf"])
@pytest.mark.parametrize("ordered", [True, False])
def test_describe_orders_the_stream(gpu, foreign, made, pending_on, ordered):
    src, dst, user = zeros(4, gpu), zeros(4, gpu, "pinned"), made.stream(0)
    operand = CudaArray(src, stream=foreign.handle) if pending_on == "producer" else src
    target, address = made.describe(dst), src.ptr
    with Gate(foreign):
        foreign.memset(address, 7, 4) if operand is not src else src.fill(7, stream=foreign)
        memory = made.describe(operand, user, 0 if ordered else c.UNORDERED)
        call("copy", whole(target), whole(memory), user)
        if not ordered:
            call("stream_synchronize", user)
    assert dst.tobytes() == bytes([7 * ordered] * 4)
    foreign.synchronize()


def test_describe_without_a_stream_waits(gpu, foreign, made):
    operand = CudaArray(zeros(4, gpu), stream=foreign.handle)
    with Gate(foreign) as gate:
        gate.open_soon()
        made.describe(operand)
        assert gate.is_open


def test_streams_are_wrapped_and_ordered(gpu, foreign, made):
    wrapped = c.result_of("stream_wrap", foreign.handle, c.DEFAULT_DEVICE)
    made.streams.append(wrapped)
    own, memory = made.stream(0), made.describe(zeros(4, gpu))
    assert c.result_of("stream_handle", wrapped) == foreign.handle and made.stream(None) is None
    assert c.result_of("stream_handle", own) not in (None, foreign.handle)
    with Gate(foreign):
        call("fill", whole(memory), b"a", 1, wrapped)
        call("stream_wait", own, wrapped)
        call("fill", part(memory, 0, 2), b"b", 1, own)
    assert contents(memory) == b"bbaa"
    assert b"cannot be on cpu" in c.attempt("stream_wrap", 0, c.CPU, byref(c_void_p())).message


def test_calls_can_be_captured(gpu, foreign, made):
    buffer, stream = zeros(4, gpu), made.stream(foreign)
    with Graph(foreign) as graph:
        call("fill", whole(made.describe(buffer, stream)), b"g", 1, stream)
        refused = c.attempt("stream_notify", stream, c.Recorder().callback, None)
    graph.replay()
    graph.destroy()
    assert (buffer.tobytes(), refused.cuda_code) == (b"gggg", 900)


def test_deleter_runs_once_after_the_last_use(device, kind):
    backing, noted, stream = zeros(4, device, kind), c.Recorder(), devbuf.Stream(device)
    buffer = table.wrap_buffer(API, byref(raw(backing)), noted.deleter, 5)
    assert (buffer.kind, buffer.device) == (backing.kind, backing.device)
    buffer.fill(9, stream=stream)
    stream.synchronize()
    piece = buffer[:2]
    buffer.close()
    assert noted.calls == []
    del piece
    assert noted.calls == [5] and backing.tobytes() == b"\x09" * 4


def test_deleter_waits_for_queued_work(gpu, any_stream, made):
    backing, noted = zeros(4, gpu), c.Recorder()
    memory = c.result_of("wrap", raw(backing), noted.deleter, 5)
    with Gate(any_stream):
        call("fill", whole(memory), b"x", 1, made.stream(any_stream))
        table.release_now(memory)
        assert noted.calls == []
    assert noted.wait() == [5] and backing.tobytes() == b"xxxx"


def test_deleter_waits_for_the_legacy_stream_and_its_caller_does_not(gpu):
    backing, noted, legacy = zeros(4, gpu), c.Recorder(), ForeignStream(1)
    buffer = table.wrap_buffer(API, byref(raw(backing)), noted.deleter, 5)
    with Gate(legacy):
        legacy.memset(buffer.ptr, 7, 4)
        buffer.close()
        assert noted.calls == []
    assert noted.wait() == [5] and backing.tobytes() == b"\7" * 4


def test_deleter_waits_while_a_capture_bars_the_legacy_stream(gpu):
    backing, noted, capturing = zeros(4, gpu), c.Recorder(), ForeignStream(blocking=True)
    buffer = table.wrap_buffer(API, byref(raw(backing)), noted.deleter, 5)
    with Graph(capturing) as graph:
        capturing.memset(buffer.ptr, 7, 4)
        buffer.close()
        assert noted.calls == []
    assert noted.wait() == [5]
    graph.destroy()
    capturing.destroy()


def test_releasing_lent_memory_never_opens_the_gpu(driver):
    code = """
        import ctypes
        from support import c_api as c, driver as d
        with d.context():
            lent = c.Piece(1, None, d.make("cuMemAlloc_v2", ctypes.c_size_t(4)), 4)
        noted = c.Recorder()
        buffer = c.table.wrap_buffer(c.API, ctypes.byref(lent), noted.deleter, 5)
        assert buffer.ptr
        with d.Controls().counting("cuModuleLoad", main_thread=False) as counts:
            buffer.close()
        print(noted.wait(), *counts.values())
    """
    assert output_of(code) == "[5] 0"


def test_deleter_runs_once_when_wrapping_fails():
    noted, null = c.Recorder(), c.Piece(1, None, 0, 4)
    assert c.attempt("wrap", null, noted.deleter, 1, byref(c_void_p())).status == c.VALUE_ERROR
    assert c.attempt("wrap", raw(b"x"), noted.deleter, 2, None).status == c.VALUE_ERROR
    with pytest.raises(ValueError, match="null"):
        table.wrap_buffer(API, byref(null), noted.deleter, 3)
    assert noted.calls == [1, 2, 3]


def test_callback_comes_after_the_work_and_may_use_devbuf(gpu, any_stream, made):
    buffer, stream, seen = zeros(4, gpu), made.stream(any_stream), []
    noted = c.Recorder(lambda: seen.append(buffer.tobytes()))
    with Gate(any_stream):
        buffer.fill(1, stream=any_stream)
        call("stream_notify", stream, noted.callback, 7)
        assert noted.calls == []
    assert noted.wait() == [(7, 0, 0)] and seen == [b"\1" * 4]


def test_callback_never_runs_inside_the_call(device, made):
    noted = c.Recorder()
    call("stream_notify", made.stream(ordinal_of(device)), noted.callback, 7)
    assert noted.wait() == [(7, 0, 0)] and noted.thread != threading.get_ident()


@pytest.mark.parametrize("size", [8, 3 * MIB])
def test_started_writes_and_reads_stop_short_at_the_end(device, made, size):
    memory = made.memory("allocate", size + 2, ordinal_of(device), 3)
    stream, position, noted = made.stream(ordinal_of(device)), c_ssize_t(), c.Recorder()
    data, back = noise(size), bytearray(size + 9)
    for context in (1, 2, 3):
        arguments = byref(position), raw(data), 1, stream, noted.callback, context
        call("start_write", whole(memory), *arguments)
    assert position.value == size + 2
    position.value = 1
    call("start_read", whole(memory), byref(position), raw(back), 1, stream, noted.callback, 4)
    assert eventually(lambda: len(noted.calls) == 4)
    assert noted.calls == [(1, size, 0), (2, 2, 0), (3, 0, 0), (4, size + 1, 0)]
    assert back == data[1:] + data[:2] + bytes(8)


def test_write_is_one_completion_and_never_waits(driver, gpu, any_stream, made):
    dst, noted, data = zeros(MIB, gpu), c.Recorder(), noise(MIB)
    memory, stream = made.describe(dst), made.stream(any_stream)
    frames = [raw(data[i : i + 4096]) for i in range(0, MIB, 4096)]
    with driver.counting("cuStreamAddCallback", main_thread=False) as counts:
        with Gate(any_stream):
            arguments = pieces(*frames), len(frames), stream, noted.callback, 1
            call("start_write", whole(memory), byref(c_ssize_t()), *arguments)
        assert noted.wait() == [(1, MIB, 0)]
    assert dst.tobytes() == data and counts["cuStreamAddCallback"] == 1


def test_deleter_and_callbacks_run_once_after_a_fault(driver):
    code = """
        import ctypes, devbuf
        from support import c_api as c, eventually
        from support.driver import Controls, Gate
        made, stream, backing = c.Handles(), devbuf.Stream(), devbuf.Buffer(1 << 20)
        noted, handle, data = c.Recorder(), made.stream(stream), bytes(1 << 20)
        memory, gate = c.result_of("wrap", c.raw(backing), noted.deleter, 9), Gate(stream)
        c.inspect(memory)
        c.call("fill", c.whole(memory), b"x", 1, handle)
        c.call("stream_notify", handle, noted.callback, 1)
        position = ctypes.byref(ctypes.c_ssize_t())
        c.call("start_write", c.whole(memory), position, c.raw(data), 1, handle, noted.callback, 2)
        c.table.release(memory)
        Controls().fault(719)
        eventually(lambda: len(noted.calls) == 3)
        print(c.attempt("stream_synchronize", handle).cuda_name, sorted(map(str, noted.calls)))
    """
    assert output_of(code) == "b'CUDA_ERROR_LAUNCH_FAILED' ['(1, 0, 719)', '(2, 0, 719)', '9']"


def test_failed_start_never_calls_back(driver, gpu, made):
    memory, stream, noted = made.describe(zeros(4, gpu)), made.stream(0), c.Recorder()
    position, source = c_ssize_t(), whole(made.describe(holding(b"abcd", gpu, "pinned")))
    arguments = whole(memory), byref(position), source, 1, stream, noted.callback
    driver.fail("cuStreamAddCallback")
    with pytest.raises(devbuf.CudaError) as raised:
        call("start_write", *arguments, 1)
    assert (raised.value.code, raised.value.name, position.value) == (999, "CUDA_ERROR_UNKNOWN", 0)
    call("start_write", *arguments, 2)
    assert noted.wait() == [(2, 4, 0)]


def test_exit_with_callbacks_in_flight(device):
    code = """
        from support import c_api as c
        stream = c.Handles().stream(c.DEFAULT_DEVICE)
        noted = c.Recorder(lambda: c.attempt("stream_notify", stream, noted.callback, None))
        c.call("stream_notify", stream, noted.callback, None)
        print(len(noted.wait()) > 0)
    """
    assert output_of(code, DEVBUF_DEVICE=str(device)) == "True"


def test_each_driver_call_fails_in_turn(driver, gpu):
    backing, data = zeros(MIB, gpu), noise(MIB)

    def use(made, noted, expected):
        expected.append(9)
        lent = made.memory("wrap", raw(backing), noted.deleter, 9)
        stream, own = made.stream(0), made.memory("allocate", MIB, 0, 3)
        call("start_write", whole(own), byref(c_ssize_t()), raw(data), 1, stream, noted.callback, 1)
        expected.append(1)
        call("copy", whole(lent), whole(own), stream)
        call("stream_notify", stream, noted.callback, 2)
        expected.append(2)
        call("stream_synchronize", stream)

    for step in itertools.count():
        made, noted, expected = c.Handles(), c.Recorder(), []
        backing.fill(0)
        driver.fail(after=step)
        try:
            use(made, noted, expected)
            assert eventually(lambda noted=noted: len(noted.calls) == 2)
            assert (1, 0, 999) in noted.calls or backing.tobytes() == data
        except devbuf.CudaError as error:
            assert error.code == 999
        failed = driver.stop_failing()
        made.close()
        assert eventually(lambda n=noted, e=expected: gpu.trim() or len(n.calls) == len(e)), step
        assert sorted(it if it == 9 else it[0] for it in noted.calls) == sorted(expected)
        if not failed:
            break
    assert step > 20


def test_no_stream_means_the_legacy_one_for_the_callers_own_work(gpu, made):
    data = bytearray(4)
    assert c.result_of("stream_handle", None) is None
    with Gate(ForeignStream(1)):
        call("release_after", table.describe(API, data, None, 0), None)
        gc.collect()
        assert is_exported(data)
    assert eventually(lambda: not is_exported(data))
    refused = c.attempt("release_after", made.describe(zeros(4, gpu)), made.stream(c.CPU))
    assert b"cpu stream" in refused.message


def test_release_needs_no_python_to_run_on_the_main_thread():
    code = """
        import ctypes, itertools, operator, threading, weakref
        from support import c_api as c
        from concurrent.futures import ThreadPoolExecutor
        # Free-threaded Python frees an object on the thread that made it, while that lives.
        with ThreadPoolExecutor(1) as pool:
            data = pool.submit(type("Mine", (bytearray,), {}), 1).result()
        gone = threading.Lock()
        gone.acquire()
        weakref.finalize(data, gone.release)
        memory = c.table.describe(c.API, data, None, 0)
        del data
        steps = [(c.table.release, "__call__", memory), (gone, "acquire", True, 10)]
        calls = [(operator.methodcaller(name, *given), it) for it, name, *given in steps]
        print(list(itertools.starmap(type(calls[0][0]).__call__, calls))[1])
    """
    assert output_of(code) == "True"


def test_typed_pieces_are_converted(device, stream, made):
    values, buffer, moved = np.arange(6, dtype="i2").reshape(2, 3), zeros(52, device), c_ssize_t()
    dst, src = whole(made.describe(buffer.view("f4"))), whole(made.describe(values.T))
    call("gather_cast", dst, pieces(src, src), 2, stream, byref(moved))
    assert (
        moved.value == 48
        and buffer.tobytes() == np.array([0, 3, 1, 4, 2, 5] * 2 + [0], "f4").tobytes()
    )
    wide = np.zeros(13)
    call("copy_cast", whole(made.describe(wide)), dst, 1, stream)
    assert wide.tolist() == [0, 3, 1, 4, 2, 5] * 2 + [0]
    with pytest.raises(TypeError, match="piece 0: cast=True needs the source's element type"):
        call("copy_cast", dst, whole(made.describe(bytes(13))), 1, stream)


def test_files(device, stream, made, tmp_path):
    path, data = tmp_path / "a", noise(100)
    file = made.memory("open_file", bytes(path), -1, c.CREATE, 100, 0)
    call("copy", whole(file), whole(made.describe(holding(data, device))), stream)
    call("fill", part(file, 10, 4), b"ab", 2, stream)
    call("flush", file, 1)
    assert path.read_bytes() == data[:10] + b"abab" + data[14:]
    info = inspect(file)
    assert (info.kind, info.device, info.data) == (c.KIND_NUMBERS["file"], c.CPU, 0)

    with open(path, "rb") as theirs:
        again = made.memory("open_file", None, theirs.fileno(), c.READ, -1, 0)
    buffer = table.make_buffer(API, again)
    assert (buffer.kind, buffer.readonly, buffer.tobytes()) == ("file", True, path.read_bytes())
    with pytest.raises(BufferError, match="DEVBUF_ALLOW_FILES"):
        made.describe(buffer)
    assert (
        contents(made.describe(buffer.view("u1")[::-2], flags=c.ALLOW_FILES))
        == (path.read_bytes()[::-2])
    )


def test_a_files_error_has_its_errno_and_path(tmp_path):
    error = c.attempt("open_file", bytes(tmp_path / "a"), -1, c.READ, -1, 0, byref(c_void_p()))
    assert (error.status, error.cuda_code) == (c.OS_ERROR, errno.ENOENT)
    with pytest.raises(FileNotFoundError, match=str(tmp_path / "a")):
        table.raise_error(API, byref(error))
    for mode, nbytes, cache in [(4, -1, 0), (0, -2, 0), (0, -1, 3), (c.CREATE, -1, 0)]:
        arguments = bytes(tmp_path / "a"), -1, mode, nbytes, cache, byref(c_void_p())
        assert c.attempt("open_file", *arguments).status == c.VALUE_ERROR
