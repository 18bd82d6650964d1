"""Each operation on each of its routes, in a form that can be failed and tried again.

A function here sets its operands up on a Bench, and returns the call and its destination, which
must then hold DATA. None uses NumPy, which would slow the start of every process that runs them.
"""

import asyncio
import contextlib
import io
import os
import tempfile
import weakref
import zlib

import devbuf.safetensors
from support import KIB, KINDS, noise, tuned
from support.driver import ForeignStream, Graph
from support.producers import CudaArray, Only

SIZE = 3 * KIB
DATA = noise(SIZE)
# So that these few bytes fill a ring of chunks, and are shared among threads.
THRESHOLDS = {
    "direct_upload_max": 64,
    "chunk_min": KIB,
    "chunk_max": KIB,
    "ring_bytes": 2 * KIB,
    "grain_min": 512,
    "threaded_min": KIB,
    "gil_bytes_max": 64,
    "loop_bytes_max": KIB,
    "pitched_row_min": KIB,
    "staged_two_hops_min": KIB,
    "pinned_two_hops_min": KIB,
    "scratch_round": KIB,
    "scratch_box_run": 16,
    "engine_run_min": 256,
    "two_hops_run_max": 8,
    "tiled_min": 0,
    "cached_segment": KIB,
    "cached_segment_max": KIB,
    "file_fill_block": KIB,
    "crc_copy_max": 2 * KIB,
}
OPERATIONS = {}


class Host(bytearray):
    """Can be referred to weakly."""


class Bench:
    """Makes operands, and remembers them weakly."""

    def __init__(self, device, stream, loop):
        self.device, self.stream, self.loop = device, stream, loop
        self.operands, self.pageable, self.files = [], [], []
        self.expected = DATA
        self.around_call = contextlib.nullcontext

    def track(self, operand):
        self.operands.append(weakref.ref(operand))
        return operand

    def host(self, data=bytes(SIZE)):
        """Pageable memory that is passed as it is, so that no call may keep its export."""
        made = self.track(Host(data))
        self.pageable.append(weakref.ref(made))
        return made

    def buffer(self, data=bytes(SIZE), kind="device", device=None):
        made = devbuf.Buffer(len(data), self.device if device is None else device, kind=kind)
        made.copy_from(data)
        return self.track(made)

    def file(self, data=bytes(SIZE)):
        with tempfile.TemporaryFile() as theirs:
            theirs.write(data)
            made = self.track(devbuf.Buffer.open(theirs, "r+"))
        self.files.append(weakref.ref(made))
        return made

    def run(self, start):
        async def main():
            await start()

        self.loop.run_until_complete(main())


def operation(*variants, gpu=False, stream=False, foreign=False):
    """`gpu`, `stream` and `foreign` say what it needs."""

    def register(make):
        for variant in variants or [()]:
            given = variant if isinstance(variant, tuple) else (variant,)
            name = " ".join([make.__name__, *map(str, given)])
            OPERATIONS[name] = make, given, {"gpu": gpu, "stream": stream, "foreign": foreign}
        return make

    return register


def slices(buffer, size):
    return [buffer[i : i + size] for i in range(0, SIZE, size)]


def backwards(buffer, rows):
    return buffer.view("u1", (rows, -1))[::-1]


@operation(("device", 1), ("pinned", 4), ("device", 3), ("host", 3))
def fill(on, kind, width):
    dst, on.expected = on.buffer(kind=kind), DATA[:width] * (SIZE // width)
    return lambda: dst.fill(DATA[:width], stream=on.stream), dst


@operation()
def fill_strided(on):
    dst, on.expected = on.buffer(), b"ab\0\0" * (SIZE // 4)
    columns = dst.view("u1", (-1, 4))[:, :2]
    return lambda: devbuf.fill(columns, b"ab", stream=on.stream), dst


@operation(("device", "device"), ("managed", "pinned"), ("pinned", "pinned"), ("host", "pinned"))
def copy(on, to, source):
    dst, src = on.buffer(kind=to), on.buffer(DATA, source)
    return lambda: dst.copy_from(src, stream=on.stream), dst


@operation(64, SIZE)
def upload(on, size):
    dst, src, on.expected = on.buffer(bytes(size)), on.host(DATA[:size]), DATA[:size]
    return lambda: dst.copy_from(src, stream=on.stream), dst


@operation()
def download(on):
    dst, src = on.host(), on.buffer(DATA)
    return lambda: src.copy_to(dst, stream=on.stream), dst


@operation()
def tobytes(on):
    got, src = [], on.buffer(DATA)

    def call():
        got[:] = [src.tobytes()]

    return call, got


@operation("device", "host")
def copy_strided(on, source):
    dst, src = on.buffer(), on.buffer(DATA, source)
    return lambda: devbuf.copy(backwards(dst, 2), backwards(src, 2), stream=on.stream), dst


@operation()
def copy_pitched(on):
    dst, src = on.buffer(), on.buffer(DATA[: SIZE // 2] * 2 + DATA[SIZE // 2 :] * 2, "pinned")
    rows = src.view("u1", (2, SIZE))[:, : SIZE // 2]
    return lambda: devbuf.copy(dst, rows, stream=on.stream), dst


@operation()
def copy_many_axes(on):
    dst, src = on.buffer(), on.buffer(DATA)
    layout = {"shape": (2,) * 7 + (24,), "strides": (*(24 << i for i in range(7)), 1)}
    to, source = (each.view("u1", **layout) for each in (dst, src))
    return lambda: devbuf.copy(to, source, stream=on.stream), dst


HOPS = [("device", "pinned"), ("pinned", "device"), ("device", "host"), ("host", "device")]


@operation(("device", "device"), *HOPS)
def copy_transposed(on, to, source):
    dst, src = on.buffer(kind=to), on.buffer(b"".join(DATA[i::48] for i in range(48)), source)
    return lambda: devbuf.copy(dst, src.view("u1", (48, -1)).T, stream=on.stream), dst


@operation(("device", "device"), ("device", "host"))
def copy_batch_cast(on, to, source):
    dst, src = on.buffer(kind=to), on.buffer(DATA[: SIZE // 2], source)
    on.expected = b"".join(bytes([it, 0]) for it in DATA[: SIZE // 2])
    dsts, srcs = (
        [whole[:100], whole[100:200], whole[200:]] for whole in (dst.view("u2"), src.view("u1"))
    )
    return lambda: devbuf.copy_batch(dsts, srcs, cast=True, stream=on.stream), dst


@operation()
def copy_overlapped(on):
    both = on.buffer(DATA + b"\0")

    def call():
        both[:-1].copy_from(DATA)
        both[1:].copy_from(both[:-1], stream=on.stream)

    return call, both[1:]


@operation(("device", 768), ("pinned", 16), ("pageable", 256))
def gather(on, source, size):
    dst = on.buffer()
    if source == "pageable":
        pieces = [on.host(part) for part in slices(DATA, size)]
    else:
        pieces = slices(on.buffer(b"".join(slices(DATA, size)[::-1]), source), size)[::-1]
    return lambda: devbuf.gather(dst, iter(pieces), stream=on.stream), dst


@operation()
def scatter(on):
    dsts, src = [on.host(bytes(KIB)), on.buffer(bytes(KIB)), on.host(bytes(KIB))], on.buffer(DATA)
    return lambda: devbuf.scatter(dsts, src, stream=on.stream), dsts


@operation()
def copy_batch(on):
    dsts = [on.buffer(bytes(768), kind) for kind in KINDS]
    srcs = [on.buffer(part, kind) for part, kind in zip(slices(DATA, 768), KINDS[::-1])]
    return lambda: devbuf.copy_batch(dsts, srcs, stream=on.stream), dsts


@operation("device", "host")
def copy_blocks(on, source):
    dst, src, order = on.buffer(), on.buffer(DATA, source), [7, 0, 5, 2, 3, 1, 6, 4]
    to, layers = ([half.view("V192") for half in slices(each, SIZE // 2)] for each in (dst, src))
    return lambda: devbuf.copy_blocks(to, order, layers, order, stream=on.stream), dst


def checksum_of(on, srcs):
    got, on.expected = [], zlib.crc32(DATA).to_bytes(4, "little") * len(srcs)

    def call():
        got[:] = [it.to_bytes(4, "little") for it in devbuf.crc32_batch(srcs, stream=on.stream)]

    return call, got


@operation("contiguous", "strided", "file")
def crc32(on, source):
    if source == "strided":
        src = backwards(on.buffer(b"".join(slices(DATA, KIB)[::-1])), 3)
    else:
        src = on.file(DATA) if source == "file" else on.host(DATA)
    return checksum_of(on, [src, on.buffer(DATA)])


@operation(gpu=True)
def crc32_other_gpu(on):
    return checksum_of(on, [on.buffer(DATA), on.buffer(DATA, device=1)])


@operation("device", "pinned", "pageable")
def file_read(on, to):
    dst, src = on.host() if to == "pageable" else on.buffer(kind=to), on.file(DATA)
    return lambda: devbuf.copy(
        backwards(devbuf.Buffer.wrap(dst), 2), backwards(src, 2), stream=on.stream
    ), dst


@operation("device", "pageable", "file")
def file_write(on, source):
    dst, src = on.file(), {"device": on.buffer, "pageable": on.host, "file": on.file}[source](DATA)
    return lambda: dst.copy_from(src, stream=on.stream), dst


@operation()
def file_opened_and_filled(on):
    dst, on.expected = on.buffer(), DATA[:3] * KIB

    def call():
        with (
            tempfile.TemporaryFile(buffering=0) as theirs,
            devbuf.Buffer.open(theirs, "w", nbytes=SIZE) as file,
        ):
            file.fill(DATA[:3], stream=on.stream)
            file.flush()
            devbuf.safetensors.load_into({"a": dst}, {"a": file})

    return call, dst


@operation()
def file_awaited(on):
    dst, src = on.file(), on.buffer(DATA)

    def call():
        writer = devbuf.aio.Writer(dst, stream=on.stream)
        on.run(lambda: writer.write(src))

    return call, dst


@operation(stream=True)
def file_several(on):
    files, src = [on.file(bytes(KIB)) for _ in range(3)], on.buffer(DATA)

    def call():
        handles, problems = [file[:] for file in files], []
        for handle, part in zip(handles, slices(src, KIB)):
            handle.copy_from(part, stream=on.stream)
        for handle in handles:
            try:
                handle.close()
            except Exception as error:
                problems.append(error)
        if problems:
            raise problems[0]

    return call, files


@operation(*KINDS)
def allocate(on, kind):
    got, src = [], on.buffer(DATA)
    on.device.trim()

    def call():
        made = devbuf.Buffer(SIZE, on.device, kind=kind, stream=on.stream)
        got[:] = [src.copy_to(made, stream=on.stream)]
        devbuf.Buffer(1, on.device, kind=kind).close(on.stream)

    return call, got


@operation(gpu=True)
def pin(on):
    dst, src = on.buffer(), on.track(Host(DATA))

    def call():
        with devbuf.Buffer.pin(src) as whole:
            dst.copy_from(devbuf.Buffer.pin(memoryview(src)[:]), stream=on.stream)
            assert whole.kind == "pinned"

    return call, dst


@operation(gpu=True)
def from_cuda_interface(on):
    dst, src = on.buffer(), on.track(CudaArray(on.buffer(DATA), stream=2))
    return lambda: dst.copy_from(src, stream=on.stream), dst


@operation("Array", "wrap", gpu=True)
def from_dlpack(on, how):
    dst, memory = on.buffer(), on.buffer(DATA)
    src = on.track(Only(memory, "__dlpack__", "__dlpack_device__"))
    describe = devbuf.Array if how == "Array" else devbuf.Buffer.wrap
    return lambda: dst.copy_from(describe(src), stream=on.stream), dst


@operation()
def from_array_interface(on):
    dst, src = on.buffer(), on.track(Only(None))
    src.__array_interface__ = {
        "shape": (SIZE,),
        "typestr": "|u1",
        "data": on.host(DATA),
        "version": 3,
    }
    return lambda: dst.copy_from(src, stream=on.stream), dst


@operation("peer", "bounce", "elsewhere", gpu=True)
def other_gpu(on, route):
    dst = on.buffer(device=1 if route == "elsewhere" else None)
    src = on.buffer(b"".join(slices(DATA, KIB)[::-1]) if route == "bounce" else DATA, device=1)
    source = backwards(src, 3) if route == "bounce" else src
    return lambda: devbuf.copy(dst, source, stream=on.stream), dst


EXPORTS = {
    "dlpack": lambda buffer: buffer.__dlpack__(max_version=(1, 0)),
    "dlpack copy": lambda buffer: buffer.__dlpack__(copy=True),
    "cuda interface": lambda buffer: buffer.__cuda_array_interface__,
    "memoryview": lambda buffer: memoryview(buffer.view("f4", (3, -1))),
}


@operation(*EXPORTS, gpu=True)
def export(on, protocol):
    dst, src = on.buffer(kind="managed"), on.buffer(DATA)

    def call():
        dst.copy_from(src, stream=on.stream)
        assert EXPORTS[protocol](dst)

    return call, dst


@operation("event", "stream", "handle", stream=True)
def order_by(on, way):
    dst, src, between = on.buffer(), on.buffer(DATA), on.buffer()

    def call():
        other = devbuf.Stream(on.device)
        between.copy_from(src, stream=other)
        if way == "handle" and on.device.is_cuda:
            other = devbuf.Stream.wrap(other.handle)
        on.stream.wait(other.record() if way == "event" else other)
        dst.copy_from(between, stream=on.stream)

    return call, dst


@operation(stream=True)
def timing(on):
    dst, src = on.buffer(), on.buffer(DATA)

    def call():
        start = on.stream.record(timing=True)
        dst.copy_from(src, stream=on.stream)
        end = on.stream.record(timing=True)
        end.synchronize()
        assert start.elapsed(end) >= 0 and end.done and on.stream.done

    return call, dst


@operation()
def describe(on):
    src = on.buffer(DATA)

    def call():
        array = devbuf.Array(src.view("f4", (3, -1)))[1:, ::2]
        numbers = devbuf.SsizeArray(range(9))
        assert array.shape == (2, 128) and numbers.__reduce__()
        assert all(map(repr, (array, numbers, src, on.stream, on.device)))
        assert on.device.name and on.device.memory_info()

    return call, src


@operation()
def refuse(on):
    dst = on.buffer(DATA)

    def pieces():
        yield b""
        raise KeyError

    def call():
        for bad in ([b"a", None], [bytes(SIZE + 1)], pieces(), [Only(dst, "__dlpack__")]):
            with contextlib.suppress(TypeError, ValueError, KeyError, AttributeError):
                devbuf.gather(dst, bad, stream=on.stream)

    return call, dst


@operation("pinned", "pageable")
def write(on, source):
    dst = on.buffer()
    src = on.host(DATA) if source == "pageable" else on.buffer(DATA, source)

    def call():
        writer = devbuf.aio.Writer(dst, stream=on.stream)
        on.run(lambda: writer.write(src))

    return call, dst


@operation()
def read(on):
    dsts, src = [on.host(bytes(KIB)), on.buffer(bytes(2 * KIB), "pinned")], on.buffer(DATA)

    def call():
        reader = devbuf.aio.Reader(src, stream=on.stream)
        on.run(lambda: reader.read(dsts))

    return call, dsts


@operation(stream=True)
def behind_a_job(on):
    dst, src, between = on.buffer(), on.host(DATA), on.buffer()

    async def start():
        written = devbuf.aio.Writer(between, stream=on.stream).write(src)
        try:
            dst.copy_from(between, stream=on.stream)
            await on.stream.record()
        finally:
            await written

    return lambda: on.run(start), dst


def batch_for(on, dst, kind):
    """Many short copies, a short fill and a strided one."""
    pieces = slices(on.buffer(DATA, kind), 32)[4:]
    fills = [(dst[:64], DATA[:64]), (dst[64:128].view("u1", (2, 32))[::-1], DATA[:32])]
    on.expected = DATA[:64] + DATA[:32] * 2 + b"".join(slices(DATA, 32)[4:][::-1])
    dsts = slices(dst, 32)[4:]
    return lambda: devbuf.Batch(dsts, pieces[::-1], fills=fills)


@operation("pinned", "host")
def prepare(on, kind):
    make = batch_for(on, dst := on.buffer(), kind)
    return lambda: make().run(stream=on.stream), dst


@operation("device", "host")
def prepared(on, kind):
    batch = batch_for(on, dst := on.buffer(), kind)()
    return lambda: [batch.run(stream=on.stream) for _ in range(2)], dst


@operation("device", "pinned")
def share(on, kind):
    """The descriptor outlives the first mapping, so the memory is mapped anew."""
    got, src, carrier = [], on.buffer(DATA), io.FileIO(os.devnull)

    def call():
        with devbuf.Buffer(SIZE, on.device, kind=kind, shareable=True) as first:
            first.copy_from(src)
            memory = devbuf._native._arguments_to_send(first)[0].memory
            os.dup2(memory.descriptor, carrier.fileno())
            facts = memory.facts
            del memory
        got[:] = [on.track(devbuf._native._map_shared(carrier.fileno(), facts)[:SIZE])]

    devbuf.Buffer(1, "cpu", shareable=True)  # imports the glue
    return call, got


@operation()
def suspend(on):
    dst, src = on.track(devbuf.Buffer(SIZE, on.device, suspendable=True)), on.buffer(DATA)
    dst.copy_from(src, stream=on.stream)

    def call():
        dst.suspend()
        dst.resume()

    return call, dst


@operation()
def prefetch(on):
    dst = on.buffer(DATA, "managed")

    def call():
        dst.advise(read_mostly=True, preferred="cpu")
        dst.prefetch(stream=on.stream)

    return call, dst


@operation()
def registered(on):
    got = []

    def call():
        with tuned(registered_min=0):
            got[:] = [on.buffer(DATA, "pinned")]

    return call, got


@operation("synchronize", "await", "download", "another stream", stream=True)
def mixed(on, wait):
    """Only the last wait and the Futures are heard, so they must raise if any byte is missing."""
    third = SIZE // 3
    dst, first, last = on.buffer(), on.host(DATA[:third]), on.host(DATA[2 * third :])
    middle = on.buffer(DATA[third : 2 * third])

    async def start():
        transfers = [devbuf.aio.Writer(dst, stream=on.stream).write(first)]
        try:
            dst[third : 2 * third].copy_from(middle, stream=on.stream)
            on.stream.record()
            transfers.append(devbuf.aio.Writer(dst[2 * third :], stream=on.stream).write(last))
            if wait == "synchronize":
                on.stream.synchronize()
            elif wait == "await":
                await on.stream
            elif wait == "download":
                dst[:1].copy_to(bytearray(1), stream=on.stream)
            else:
                other = devbuf.Stream(on.device)
                other.wait(on.stream)
                await other
        finally:
            outcomes = await asyncio.gather(*transfers, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome

    return lambda: on.run(start), dst


@operation("stream", "event", stream=True)
def await_(on, what):
    dst, src = on.buffer(), on.buffer(DATA)

    def call():
        dst.copy_from(src, stream=on.stream)
        on.run(lambda: on.stream if what == "stream" else on.stream.record())

    return call, dst


@operation(SIZE, 16, gpu=True, foreign=True)
def capture(on, size):
    dst, src = on.buffer(), on.buffer(b"".join(slices(DATA, size)[::-1]), "pinned")
    pieces = slices(src, size)[::-1]

    @contextlib.contextmanager
    def captured_and_replayed():
        with Graph(ForeignStream(on.stream.handle)) as graph:
            yield
        graph.replay()
        graph.destroy()

    on.around_call = captured_and_replayed
    return lambda: devbuf.gather(dst, pieces, stream=on.stream), dst
