import array
import itertools
import mmap
import re
import sys

import numpy as np
import pytest

import devbuf
from support import KIB, MIB, holding, is_exported, noise, python, tuned, zeros
from support.driver import Gate, registered
from support.producers import Only


@pytest.mark.parametrize("container", [list, tuple, iter, lambda it: dict(enumerate(it)).values()])
def test_pieces_come_as_any_iterable(device, container):
    buffer = zeros(12, device)
    pieces = [
        b"ab",
        b"",
        np.frombuffer(b"c.d.", np.uint8)[::2],
        holding(b"ef", device),
        np.zeros((2, 0)),
    ]
    assert devbuf.gather(buffer, container(pieces)) == 6
    assert buffer.tobytes() == b"abcdef" + bytes(6)
    parts = [bytearray(1), np.zeros(2, np.uint16)]
    assert devbuf.scatter(container(parts), buffer) == 5
    assert [bytes(it) for it in parts] == [b"a", b"bcde"]


def test_lone_operand_is_one_piece_and_empty_batches_are_fine(device):
    buffer, values = zeros(8, device), np.arange(8, dtype=np.uint8).reshape(2, 4)
    assert devbuf.gather(buffer, Only(values, "__array_interface__")) == 8
    assert devbuf.gather(buffer, []) == devbuf.scatter((), buffer) == 0
    devbuf.copy_batch([], [], stream=devbuf.Stream(device))
    devbuf.copy_batch(buffer[:2], b"xy")
    devbuf.copy_blocks(buffer, [], buffer, np.array([]))
    assert buffer.tobytes() == b"xy" + bytes(range(2, 8))


@pytest.mark.parametrize("kind", ["device", "pinned", "host"])
def test_a_hundred_thousand_pieces(device, kind):
    data = np.frombuffer(noise(100_000 * 8), np.uint8).reshape(-1, 8)
    source, buffer = holding(data, device, kind), devbuf.Buffer(100_000 * 5, device)
    devbuf.gather(
        buffer, [source[i : i + 5] for i in range(0, data.size, 8)], stream=devbuf.Stream(device)
    )
    assert buffer.tobytes() == data[:, :5].tobytes()
    assert device._report()["staging_bytes"] <= 128 * MIB


@pytest.mark.parametrize(
    "spell",
    [
        list,
        tuple,
        iter,
        devbuf.SsizeArray,
        lambda it: array.array("H", it),
        lambda it: [np.int8(i) for i in it],
    ]
    + [
        lambda it, dtype=dtype: np.repeat(np.array(it, dtype), 2)[::2]
        for dtype in ("i1", "u2", ">i4", "u8")
    ],
)
def test_indices_in_every_spelling(device, spell):
    buffer = zeros(8, device)
    devbuf.copy_blocks(
        buffer.view("u1", (4, 2)),
        spell([3, 0]),
        np.frombuffer(b"aabbcc", "u1").reshape(3, 2),
        range(1, 3),
    )
    assert buffer.tobytes() == b"cc\0\0\0\0bb"


@pytest.mark.parametrize("host_kind", ["pinned", "host"])
def test_kv_cache_layouts(device, host_kind):
    layers, blocks, half = 3, 9000, 8
    model = np.frombuffer(noise(layers * 2 * blocks * half), np.uint8).reshape(
        layers, 2, blocks, half
    )
    strides = (2 * blocks * half, half, blocks * half, 1)
    cache = holding(model, device).view("u1", (layers, blocks, 2, half), strides=strides)
    pool = zeros(model.size, device, host_kind).view("u1", (blocks, layers, 2 * half))
    order = np.random.default_rng(0).permutation(blocks)
    gpu_side, host_side = [cache[i] for i in range(layers)], [pool[:, i] for i in range(layers)]
    stream, back = devbuf.Stream(device), np.zeros((layers, blocks, 2, half), np.uint8)
    devbuf.copy_blocks(host_side, order, gpu_side, range(blocks), stream=stream)
    assert np.array_equal(
        np.asarray(pool)[order], model.transpose(2, 0, 1, 3).reshape(blocks, layers, -1)
    )
    devbuf.copy_blocks(gpu_side, range(blocks), host_side, order[::-1], stream=stream)
    devbuf.copy(back, cache)
    assert np.array_equal(back, model.transpose(0, 2, 1, 3)[:, ::-1])


def test_small_pieces_take_one_launch_on_few_multiprocessors(driver, gpu):
    source, buffer, stream = zeros(MIB, gpu, "pinned"), zeros(MIB, gpu), devbuf.Stream(gpu)
    layers = [[whole.view("u1", (4, 256, KIB))[i] for i in range(4)] for whole in (buffer, source)]
    driver.widest_launch()
    with driver.counting("cuLaunchKernel", "cuMemcpy") as counts:
        devbuf.gather(buffer, [source[i : i + 256] for i in range(0, MIB, KIB)], stream=stream)
        devbuf.copy_blocks(layers[0], range(256), layers[1], range(255, -1, -1), stream=stream)
    assert list(counts.values()) == [2, 0] and driver.widest_launch() <= 8


@pytest.mark.parametrize("kind", ["pinned", "host"])
def test_neighbours_and_small_pageable_pieces_take_one_copy(driver, gpu, kind):
    source, buffer = zeros(10_000, gpu, kind), zeros(10_000, gpu)
    pieces = [
        source[i : i + 100] if kind == "pinned" else noise(100, i) for i in range(0, 10_000, 100)
    ]
    with driver.counting("cuLaunchKernel", "cuMemcpy") as counts:
        devbuf.gather(buffer, pieces)
    assert list(counts.values()) == [0, 1]


@pytest.mark.parametrize("kind", ["device", "pinned", "managed"])
@pytest.mark.parametrize("count", [2, 8, 500])
def test_batch_reads_its_sources_in_stream_order(gpu, any_stream, kind, count):
    source, target = zeros(16 * count, gpu, kind), zeros(8 * count, gpu)
    with Gate(any_stream):
        source.fill(7, stream=any_stream)
        pieces = [source[i : i + 8] for i in range(0, len(source), 16)]
        devbuf.gather(target, pieces, stream=any_stream)
        source.fill(9, stream=any_stream)
    assert target.tobytes() == b"\7" * len(target)


@pytest.mark.parametrize("size", [10, 40 * KIB])
@pytest.mark.skip_under("tsan", reason="its pieces race on purpose")
def test_dependent_pieces_give_one_of_the_competing_bytes_and_touch_no_other(device, kind, size):
    buffer = holding(b"".join(bytes([i]) * size for i in range(9)), device, kind)

    def blocks(first, count=1):
        return buffer[first * size : (first + count) * size]

    # Block 2 is written twice, and block 4 is written by one piece and read by another.
    dsts = [blocks(1, 2), blocks(2), blocks(4), blocks(5)]
    srcs = [blocks(6, 2), blocks(8), blocks(0), blocks(4)]
    devbuf.copy_batch(dsts, srcs, stream=devbuf.Stream(device))
    allowed = [{0}, {6}, {7, 8}, {3}, {0}, {0, 4}, {6}, {7}, {8}]
    assert [set(blocks(i).tobytes()) - it for i, it in enumerate(allowed)] == [set()] * 9


@pytest.mark.parametrize("ours", [False, True])
def test_batch_over_adjacent_registrations(gpu, any_stream, ours):
    host, data = np.frombuffer(mmap.mmap(-1, 12 * KIB), np.uint8), noise(12 * KIB)
    host[:] = np.frombuffer(data, np.uint8)
    keys = [slice(i, i + 300) for i in range(0, 11_900, 397)]  # some straddle a boundary
    buffer = zeros(300 * len(keys), gpu)

    def pin(start):
        part = host[start : start + 4 * KIB]
        return devbuf.Buffer.pin(part) if ours else registered(part.ctypes.data, 4 * KIB)

    with pin(0), pin(4 * KIB):
        devbuf.gather(buffer, [host[key] for key in keys], stream=any_stream)
        devbuf.scatter([host[key] for key in keys[::-1]], buffer, stream=any_stream)
        any_stream.synchronize()
    assert [host[key].tobytes() for key in keys[::-1]] == [data[key] for key in keys]


def closed_buffer():
    buffer = devbuf.Buffer(2, "cpu")
    buffer.close()
    return buffer


def raising(first):
    yield first
    raise KeyError("from the iterator")


BAD_BATCHES = [
    (
        lambda d, s: devbuf.copy_batch([d[:2], d[2:4]], [s]),
        ValueError,
        "2 destinations but 1 sources",
    ),
    (
        lambda d, s: devbuf.copy_batch([d[:2], d[2:5]], [s, s]),
        ValueError,
        "piece 1: .* 3 bytes .* has 2",
    ),
    (
        lambda d, s: devbuf.copy_batch([d[:2], b"ro"], [s, s]),
        ValueError,
        "piece 1 of dsts: .*read-only",
    ),
    (
        lambda d, s: devbuf.copy_batch([d[:2], d[2:4].view("i2")], [s, np.ones(1, "f2")]),
        TypeError,
        "piece 1: .*int16",
    ),
    (
        lambda d, s: devbuf.gather(d, [s] * 5),
        ValueError,
        "piece 4 does not fit: .* 10 bytes .* has 8",
    ),
    (lambda d, s: devbuf.scatter([d[:1], s, d[1:]], b"x" * 8), ValueError, "piece 2 does not fit"),
    (lambda d, s: devbuf.gather(d, [s, closed_buffer()]), ValueError, "piece 1 of srcs: .*closed"),
    (
        lambda d, s: devbuf.gather(d, [s, "text"]),
        TypeError,
        "piece 1 of srcs: str is not an operand",
    ),
    (lambda d, s: devbuf.gather(d, ""), TypeError, "srcs must be an operand or an iterable"),
    (lambda d, s: devbuf.gather(d, 3), TypeError, "srcs must be an operand or an iterable"),
    (lambda d, s: devbuf.gather(d, raising(s)), KeyError, "(?s)from the iterator.*piece 1 of srcs"),
    (lambda d, s: devbuf.gather(d, itertools.repeat(s)), ValueError, "at most 4194304"),
    (
        lambda d, s: devbuf.gather(d.view("u1")[::2], [s]),
        ValueError,
        "destination must be C-contiguous",
    ),
    (
        lambda d, s: devbuf.gather(d, [np.broadcast_to(np.uint8(0), 2**62)] * 4),
        ValueError,
        "overflows",
    ),
    (
        lambda d, s: devbuf.copy_blocks(d, [0, 8], s, [0, 1]),
        IndexError,
        r"dst_index\[1\] is 8, .* 8 blocks",
    ),
    (
        lambda d, s: devbuf.copy_blocks([d, d], [0], [d, s], [2]),
        IndexError,
        r"piece 1: src_index\[0\] is 2",
    ),
    (lambda d, s: devbuf.copy_blocks(d, [0, 1], s, [0, -1]), IndexError, r"src_index\[1\] is -1"),
    (lambda d, s: devbuf.copy_blocks(d, [2**70], s, [0]), IndexError, r"dst_index\[0\]"),
    (
        lambda d, s: devbuf.copy_blocks(d, np.array([2**63], "u8"), s, [0]),
        IndexError,
        "out of range",
    ),
    (
        lambda d, s: devbuf.copy_blocks(d, [3, 1, 3], s, [0, 0, 0]),
        ValueError,
        r"dst_index\[2\] repeats .* 3",
    ),
    (
        lambda d, s: devbuf.copy_blocks(d, [2**40] * 2, s, [0, 0]),
        ValueError,
        r"dst_index\[1\] repeats",
    ),
    (lambda d, s: devbuf.copy_blocks(d, [0, 1], s, [0]), ValueError, "2 destination indices but 1"),
    (
        lambda d, s: devbuf.copy_blocks(d.view("u1", (4, 2)), [0], s, [0]),
        ValueError,
        "block has 2 bytes .* has 1",
    ),
    (
        lambda d, s: devbuf.copy_blocks(d, np.array([0.0]), s, [0]),
        TypeError,
        "integers, not float64",
    ),
    (lambda d, s: devbuf.copy_blocks(d, np.array([True]), s, [0]), TypeError, "integers, not bool"),
    (lambda d, s: devbuf.copy_blocks(d, [True], s, [0]), TypeError, r"dst_index\[0\]"),
    (lambda d, s: devbuf.copy_blocks(d, 0, s, 0), TypeError, "sequence of integers"),
    (lambda d, s: devbuf.copy_blocks(d, np.zeros((1, 1), int), s, [0]), ValueError, "one axis"),
    (lambda d, s: devbuf.copy_blocks(d, itertools.count(), s, [0]), ValueError, "at most 4194304"),
    (lambda d, s: devbuf.copy_blocks(d, [0], np.uint8(1), [0]), ValueError, "at least one axis"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_BATCHES)
def test_bad_batch_writes_nothing_and_holds_nothing(device, call, error, message):
    buffer, source = zeros(8, device), bytearray(b"ab")
    with pytest.raises(error, match=message):
        call(buffer, source)
    assert buffer.tobytes() == bytes(8) and source == b"ab" and not is_exported(source)


def test_indices_on_the_gpu_are_refused(gpu):
    buffer = zeros(8, gpu)
    with pytest.raises(TypeError, match="GPU memory"):
        devbuf.copy_blocks(buffer, buffer.view("int64"), buffer, [0])


@pytest.fixture(
    params=["__array_interface__", "__cuda_array_interface__", "__dlpack__", "__buffer__"]
)
def meddler_of(request, device):
    """Makes an operand of two ones, which acts as it is asked for its memory."""
    hook = request.param
    if hook == "__buffer__" and sys.version_info < (3, 12):
        pytest.skip("needs Python 3.12")
    if hook == "__cuda_array_interface__" and not device.is_cuda:
        pytest.skip("needs a GPU operand")

    def make(action):
        array = holding(b"\1\1", device, "device" if "cuda" in hook else "host").view("u1")

        def answer(_, *flags, **keywords):
            action()
            if hook == "__buffer__":
                return memoryview(array)
            return array.__dlpack__(**keywords) if hook == "__dlpack__" else getattr(array, hook)

        member = property(answer) if "interface" in hook else answer
        return type("Meddler", (), {hook: member, "array": array})()

    return make


@pytest.mark.parametrize(
    "change", [list.clear, lambda it: it.append(b""), lambda it: it.__setitem__(2, b"zz")]
)
def test_list_that_changes_while_it_is_read_is_refused(device, meddler_of, change):
    buffer, pieces = zeros(8, device), [bytearray(b"ab"), None, bytearray(b"cd")]
    pieces[1] = meddler_of(lambda: change(pieces))
    with pytest.raises(ValueError, match=r"piece \d of srcs: the list changed"):
        devbuf.gather(buffer, pieces)
    assert buffer.tobytes() == bytes(8)


@pytest.mark.parametrize(
    "call",
    [
        lambda it, meddler: devbuf.gather(it, [meddler]),
        lambda it, meddler: devbuf.copy(it, meddler),
        lambda it, meddler: devbuf.copy(meddler, it),
        lambda it, meddler: devbuf.copy_batch([it, bytearray(2)], [b"ab", meddler]),
    ],
)
def test_operand_that_closes_another_is_refused(device, meddler_of, call):
    buffer = zeros(2, device)
    witness, meddler = buffer[:], meddler_of(buffer.close)
    with pytest.raises(ValueError, match="closed"):
        call(buffer, meddler)
    assert witness.tobytes() == bytes(2) and devbuf.Buffer.wrap(meddler.array).tobytes() == b"\1\1"


class MeddlingIndex:
    def __init__(self, action):
        self.action = action

    def __index__(self):
        self.action()
        return 1


@pytest.mark.parametrize(
    "call",
    [
        lambda it, index: devbuf.copy_blocks(it, [0, index], b"ab", [0, 1]),
        lambda it, index: devbuf.copy_blocks([it], [0, 1], [b"ab"], [index, 0]),
        lambda it, index: it[index:].fill(1),
        lambda it, index: it.fill(1, stream=Only(index, "__cuda_stream__")),
    ],
)
def test_index_or_stream_that_closes_the_buffer_is_refused(gpu, call):
    buffer = zeros(2, gpu)
    witness, index = buffer[:], MeddlingIndex(buffer.close)
    index.__cuda_stream__ = lambda: (0, index.__index__())
    with pytest.raises(ValueError, match="closed"):
        call(buffer, index)
    assert witness.tobytes() == bytes(2)


def test_view_keeps_the_memory_of_a_buffer_that_its_shape_closes(device):
    buffer = holding(b"ab", device)
    view = buffer.view("u1", [MeddlingIndex(buffer.close)])
    successor = zeros(2, device)
    assert holding(view, device).tobytes() == b"a" and successor.ptr != view.ptr


def test_index_that_empties_its_list_writes_nothing(device):
    buffer, indices = zeros(4, device), [0, None, 3]
    indices[1] = MeddlingIndex(indices.clear)
    with pytest.raises(ValueError, match="2 destination indices but 3"):
        devbuf.copy_blocks(buffer, indices, b"abc", range(3))
    assert buffer.tobytes() == bytes(4)


def test_trace_prints_one_line_for_each_operation(device):
    code = "import devbuf; b = devbuf.Buffer(600); b.fill(1); b.fill(b'abc'); "
    code += "devbuf.gather(b, [b'ab', b'c'])"
    lines = python("-c", code, DEVBUF_TRACE="1", DEVBUF_DEVICE=str(device)).stderr.splitlines()
    routes = ["memset", "kernel", "memcpy x1 .*staged"] if device.is_cuda else ["host"] * 3
    expected = zip(["fill", "fill", "gather"], routes, [600, 600, 3])
    assert len(lines) == 3
    for line, (name, route, size) in zip(lines, expected):
        assert re.fullmatch(rf"devbuf: {name} on {device}: {route} x1 \({size} B\)", line)


def test_narrow_launch_to_the_host_gives_the_same_bytes(gpu):
    data, order = noise(40 * 4 * KIB), list(range(39, -1, -1))
    src, dst = holding(data, gpu).view("uint8", (40, -1)), zeros(len(data), gpu, "pinned")
    with tuned(to_host_bytes_min=0, to_host_threads=64):
        devbuf.copy_blocks(dst.view("uint8", (40, -1)), order, src, range(40))
    assert dst.tobytes() == b"".join(data[4 * KIB * i :][: 4 * KIB] for i in order)


@pytest.mark.parametrize("joined_bytes_max", [0, 1 << 20])
@pytest.mark.parametrize("longest", [3, 900])
def test_many_short_bytes_land_the_same_joined_or_not(device, kind, joined_bytes_max, longest):
    pieces = [noise(i * 7 % longest, i) for i in range(300)]
    whole, stream = b"".join(pieces), devbuf.Stream(device)
    dst = zeros(len(whole) + 2, device, kind)
    with tuned(joined_bytes_max=joined_bytes_max):
        with pytest.raises(ValueError, match="piece 299 does not fit"):
            devbuf.gather(dst[3:], pieces)
        assert dst.tobytes() == bytes(len(dst))
        assert devbuf.gather(dst[1:], pieces, stream=stream) == len(whole)
        devbuf.gather(zeros(len(whole), device), pieces[::-1])  # reuses the scratch memory
    assert dst.tobytes() == b"\0" + whole + b"\0"
