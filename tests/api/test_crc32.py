"""crc32 and crc32_batch. zlib is the oracle. stress/test_routes.py has the random layouts."""

import asyncio
import os
import zlib

import numpy as np
import pytest

import devbuf
from devbuf import Buffer, crc32, crc32_batch
from support import (
    KIB,
    KINDS,
    MIB,
    eventually,
    holding,
    is_exported,
    noise,
    output_of,
    tuned,
    zeros,
)
from support import c_api as c
from support.disk import SMALL_CHUNKS, file_of
from support.driver import ForeignStream, Gate, Graph
from support.layouts import EVERYDAY
from support.producers import CudaArray
from support.signals import interrupting, press_ctrl_c

DATA = noise(64 * KIB + 64)
CRC = zlib.crc32(DATA)


def crcs_of(pieces):
    return [zlib.crc32(it) for it in pieces]


def routes_of(call):
    with devbuf.profile() as seen:
        call()
    (record,) = seen.records
    return record.route


def test_known_values():
    assert crc32(b"123456789") == crc32(src=bytearray(b"123456789"), stream=None) == 0xCBF43926
    assert crc32(b"") == 0 and crc32_batch([]) == []
    assert crc32_batch(iter([b"a", b"", b"\xff" * 4])) == [0xE8B7BE43, 0, 0xFFFFFFFF]


@pytest.mark.parametrize("width", [0, 16, 32], ids=["table", "narrow", "wide"])
def test_each_length_on_the_host(width):
    lengths = [*range(700), *(12 * KIB * n + more for n in (1, 2) for more in (-1, 0, 9))]
    pieces = [memoryview(DATA)[n % 17 :][:n] for n in lengths] + [DATA]
    with tuned(crc_vector_max=width):
        assert crc32_batch(pieces) == crcs_of(pieces)
        with tuned(threaded_min=0, grain_min=1000, grain_max=1000):
            assert crc32_batch(pieces) == crcs_of(pieces)


def test_each_start_and_end_within_a_word(gpu):
    memory = holding(DATA, gpu)
    keys = [slice(start, end) for start in range(17) for end in range(start, 50)]
    assert crc32_batch([memory[it] for it in keys]) == crcs_of(DATA[it] for it in keys)


@pytest.mark.parametrize("start", [0, 1, 15, 16])
def test_lengths_round_the_kernels_rows_and_tiles(gpu, start):
    lengths = [n * KIB + more for n in (4, 16, 20, 32) for more in (-17, -1, 0, 1, 16)]
    # Each ends with its allocation, so the test driver would catch a read beyond it.
    pieces = [holding(DATA[: start + n], gpu)[start:] for n in lengths]
    assert crc32_batch(pieces) == crcs_of(DATA[start : start + n] for n in lengths)


def test_large_pieces_at_any_byte(real_gpu):
    data = np.random.default_rng(0).bytes(96 * MIB)
    memory = holding(data, real_gpu)
    keys = [slice(None), slice(1, -2), slice(16, 3 * MIB + 16), slice(7, 391)] * 8
    expected = crcs_of(memoryview(data)[it] for it in keys[:4])
    assert crc32_batch([memory[it] for it in keys]) == expected * 8
    assert [crc32(memory[it]) for it in keys[:4]] == expected
    assert crc32(memory.view("u2", (6 * KIB, -1)).T) == zlib.crc32(
        np.frombuffer(data, "u2").reshape(6 * KIB, -1).T.tobytes()
    )


def test_a_piece_of_over_4_gib(real_gpu):
    block, count = DATA[:251] * 4 * KIB, 4200
    memory, expected = Buffer(len(block) * count, real_gpu), 0
    memory.fill(DATA[:251])
    for _ in range(count):
        expected = zlib.crc32(block, expected)
    assert len(memory) > 1 << 32 and crc32(memory) == expected


def test_more_tiles_than_one_table_holds(gpu):
    memory, count = holding(DATA, gpu), 16 * KIB + 1
    with tuned(crc_tile_min=1, crc_tile_max=1):
        assert crc32_batch([memory[:count], memory[5:9]]) == crcs_of([DATA[:count], DATA[5:9]])


@pytest.mark.parametrize("name", EVERYDAY)
def test_everyday_layouts_in_parts(device, name):
    shape, key, order = EVERYDAY[name]
    values = np.frombuffer(noise(int(np.prod(shape))), "u1").reshape(shape)
    array = holding(values, device).view("u1", shape)[key].transpose(*order)
    with tuned(crc_copy_max=5000):
        assert crc32(array) == zlib.crc32(values[key].transpose(order).tobytes())


def test_a_batch_of_every_kind_of_memory(device, tmp_path):
    memories = [holding(DATA, device, kind) for kind in KINDS]
    memories += [file_of(tmp_path / "a", DATA, "r"), Buffer.wrap(bytearray(DATA))]
    memories += [holding(DATA, it) for it in devbuf.devices()[1:2] if device.is_cuda]
    keys = [slice(3, 9001), slice(0), slice(700, 7, -3), slice(20, 21)]
    # From 128 pieces on, a stream holds them as one.
    pieces = [it.view("u1")[key] for key in keys + keys[1:] * 7 for it in memories]
    expected = crcs_of(DATA[key] for key in keys + keys[1:] * 7 for _ in memories)
    for stream in (None, devbuf.Stream(device)):
        assert crc32_batch(pieces, stream=stream) == expected


def test_a_second_gpu_reads_its_own_memory(gpu, second_gpu):
    memory = holding(DATA, second_gpu)
    for stream in (None, devbuf.Stream(gpu)):
        assert crc32(memory, stream=stream) == CRC
        assert crc32(memory.view("u1")[::-1], stream=stream) == zlib.crc32(DATA[::-1])
        assert routes_of(lambda stream=stream: crc32(memory[:99], stream=stream)) == "crc"


@pytest.mark.parametrize("direct", [False, True])
def test_a_file_is_read_in_parts(tmp_path, direct):
    file = file_of(tmp_path / "a", DATA, "r", direct=direct)
    keys = [slice(None), slice(4097, 50_001), slice(1, 2), slice(-5, None)]
    with tuned(**SMALL_CHUNKS, crc_copy_max=20 * KIB):
        assert crc32_batch([file[it] for it in keys]) == crcs_of(DATA[it] for it in keys)


def test_a_file_that_has_shrunk(tmp_path):
    file = file_of(tmp_path / "short", DATA)
    os.truncate(tmp_path / "short", 100)
    with pytest.raises(OSError, match="short"):
        crc32(file)
    assert crc32(file[:100]) == zlib.crc32(DATA[:100])


def test_a_batch_is_one_launch_and_takes_no_gpu_memory(gpu, driver):
    memory = holding(DATA, gpu)
    pieces = [memory[i : i + 384] for i in range(200)] + [memory]
    gpu.trim()
    before = driver.bytes_in_use()
    with driver.counting("cuLaunchKernel", "cuMemcpy", "cuMemset") as calls:
        assert crc32_batch(pieces)[-1] == CRC
    assert list(calls.values()) == [1, 0, 0] and driver.bytes_in_use() == before


def test_the_copy_of_a_strided_source_is_bounded(gpu, driver):
    array = holding(DATA, gpu).view("u1")[::-1]
    gpu.trim()
    before = driver.bytes_in_use()
    with tuned(crc_copy_max=4 * KIB):
        assert crc32(array) == zlib.crc32(DATA[::-1])
    assert driver.bytes_in_use() - before <= 4 * KIB


def test_a_call_is_one_record(device, tmp_path):
    memory, file = holding(DATA, device), file_of(tmp_path / "a", DATA)
    with devbuf.profile() as seen:
        crc32(memory)
        crc32_batch([memory.view("u1")[:200:2], file[:50], b"abc"])
    whole, mixed = seen.records
    route = "crc" if device.is_cuda else "host"
    assert whole[:6] == ("crc32", route, memory.kind, "", len(DATA), 1) and whole.reason == ""
    assert (mixed.operation, mixed.nbytes, mixed.pieces) == ("crc32_batch", 153, 3)
    assert {route, "file"} <= set(mixed.route.split(", ")) and "pageable" not in mixed.reason


def test_the_same_without_kernels(gpu):
    code = """
        import zlib, devbuf
        from support import MIB, holding, noise
        data = noise(5 * MIB)
        array = holding(data, "cuda:0").view("u1")
        keys = [slice(3, 90), slice(None), slice(1, 999, 3), slice(MIB + 1, None)]
        with devbuf.profile() as seen:
            crcs = devbuf.crc32_batch([array[it] for it in keys])
        assert crcs == [zlib.crc32(data[it]) for it in keys]
        print(seen.records[0].reason)
    """
    assert output_of(code, DEVBUF_KERNELS="0") == "kernels not loaded"


def test_host_memory_starts_no_driver():
    code = """
        import devbuf
        assert devbuf.crc32(bytearray(b"a")) == 0xE8B7BE43
        print("libcuda" in open("/proc/self/maps").read())
    """
    assert output_of(code) == "False"


def test_bad_operands_are_named(device):
    closed, asleep = zeros(8, device), Buffer(8, device, suspendable=True)
    closed.close()
    asleep.suspend()
    for bad, error in [("text", TypeError), (closed, ValueError)]:
        with pytest.raises(error):
            crc32(bad)
        with pytest.raises(error, match="piece 1 of srcs") as caught:
            crc32_batch([b"a", bad])
        assert caught.value.piece == 1
    with pytest.raises(ValueError, match="suspended"):
        crc32_batch([b"a", asleep])


def test_a_cpu_stream_cannot_read_a_gpu(gpu):
    with pytest.raises(ValueError, match="cpu"):
        crc32(zeros(8, gpu), stream=devbuf.Stream("cpu"))


@pytest.fixture
def warm(gpu):
    """Takes first what a checksum needs, since a real driver may wait for a stalled stream then."""
    array = holding(DATA, gpu).view("u1")
    crc32_batch([array, array[::-1]])


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("kind", ["device", "pinned"])
@pytest.mark.parametrize("same_stream", [False, True])
def test_queued_work_comes_first(gpu, warm, any_stream, kind, step, same_stream):
    memory, source = zeros(len(DATA), gpu, kind), holding(DATA, gpu)
    with Gate(any_stream) as gate:
        memory.copy_from(source, stream=any_stream)
        gate.open_soon()
        found = crc32(memory.view("u1")[::step], stream=any_stream if same_stream else None)
    assert found == zlib.crc32(DATA[::step])


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("with_stream", [False, True])
def test_the_producer_comes_first(gpu, warm, foreign, step, with_stream):
    memory, stream = zeros(64, gpu), devbuf.Stream(gpu) if with_stream else None
    theirs = CudaArray(memory, stream=foreign.handle, shape=(64 // step,), strides=(step,))
    with Gate(foreign) as gate:
        foreign.memset(memory.ptr, 7, 64)
        gate.open_soon()
        assert crc32(theirs, stream=stream) == zlib.crc32(b"\7" * (64 // step))


@pytest.mark.parametrize("same_stream", [False, True])
def test_pending_transfers_come_first(device, tmp_path, same_stream):
    file, stream = file_of(tmp_path / "a", bytes(len(DATA))), devbuf.Stream(device)

    async def main():
        written = devbuf.aio.Writer(file, stream=stream).write(DATA)
        assert crc32(file, stream=stream if same_stream else None) == CRC
        await written

    asyncio.run(main())


def test_a_capture_is_refused_and_stays_valid(gpu, foreign):
    memory = zeros(64, gpu)
    with Graph(foreign) as graph:
        memory.fill(7, stream=foreign)
        for source in (memory, b"abc"):
            with pytest.raises(devbuf.CudaError) as caught:
                crc32(source, stream=foreign)
            assert caught.value.code == 900
    graph.replay()
    graph.destroy()
    assert crc32(memory, stream=foreign) == zlib.crc32(b"\7" * 64)


def test_ctrl_c_ends_the_wait_and_the_kernel_keeps_its_memory(gpu, warm):
    memory, host = holding(DATA, gpu), bytearray(DATA)
    with Gate(ForeignStream(0)):
        with pytest.raises(KeyboardInterrupt), interrupting(press_ctrl_c):
            crc32_batch([memory, host])
        assert not is_exported(host)
        before = gpu.stats()["device"]["in_use"]
        memory.close()
        assert gpu.stats()["device"]["in_use"] == before
    assert eventually(lambda: gpu.stats()["device"]["in_use"] < before)
    assert crc32(holding(DATA, gpu)) == CRC


def test_ctrl_c_ends_a_source_that_is_all_but_endless(device):
    endless = zeros(64, device).view("u1", (1 << 50, 64), strides=(0, 1))
    with tuned(crc_copy_max=4 * KIB), pytest.raises(KeyboardInterrupt), interrupting(press_ctrl_c):
        crc32(endless)


def test_through_the_c_table(device, tmp_path):
    memory, made = holding(DATA, device), c.Handles()
    backwards = made.describe(memory.view("u1")[::-1])
    file = made.describe(file_of(tmp_path / "a", DATA), flags=c.ALLOW_FILES)
    pieces = c.pieces(c.raw(memory), c.whole(backwards), c.part(file, 3, 50), c.raw(b""))
    expected = crcs_of([DATA, DATA[::-1], DATA[3:53], b""])
    for stream in (None, made.stream(c.ordinal_of(device))):
        crcs = c.array_of(c.c_uint32, 9, 9, 9, 9, 9)
        c.call("crc32_batch", pieces, 4, stream, crcs)
        assert list(crcs) == [*expected, 9]
        assert c.result_of("crc32", pieces[1], stream, kind=c.c_uint32) == expected[1]
    c.call("crc32_batch", None, 0, None, None)
    assert c.attempt("crc32", pieces[0], None, None).status == c.VALUE_ERROR
    os.truncate(tmp_path / "a", 10)
    assert c.attempt("crc32_batch", pieces, 4, None, crcs).status == c.OS_ERROR
    assert list(crcs) == [*expected, 9]
    made.close()
