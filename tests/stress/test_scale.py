"""Sizes past 32 bits, and millions of calls."""

import itertools
import sys

import numpy as np
import pytest

import devbuf
from support import MIB, ON_TEST_DRIVER, SANITIZER, output_of, resident_bytes, slow, zeros
from support.producers import CudaArray

SIZE = 5 << 30
ROW = 5 * MIB
# Five bytes do not divide 2**32, but take a kernel, which the test driver runs far too slowly.
PATTERN = b"abcd" if ON_TEST_DRIVER else b"abcde"


def rows_of(buffer):
    return [buffer[i : i + ROW] for i in range(0, SIZE, ROW)]


def wrong_rows(host, numbers):
    """The rows that are not the pattern behind their number."""
    expected = np.frombuffer(bytearray(PATTERN * (ROW // len(PATTERN))), np.uint64)
    wrong = []
    for i, (row, number) in enumerate(zip(host.view(np.uint64).reshape(-1, ROW // 8), numbers)):
        expected[0] = number
        if not np.array_equal(row, expected):
            wrong.append(i)
    return wrong


def fill_and_number(buffer):
    buffer.fill(PATTERN)
    numbers = np.arange(SIZE // ROW, dtype=np.uint64)
    devbuf.copy(buffer.view("uint64", [len(numbers)], strides=[ROW]), numbers)
    return numbers


@slow
def test_five_gibibytes_to_and_from_the_host(device):
    buffer, host = devbuf.Buffer(SIZE, device), np.empty(SIZE, np.uint8)
    numbers = fill_and_number(buffer)
    buffer.copy_to(host)
    assert wrong_rows(host, numbers) == []

    buffer.fill(0)
    assert buffer[2**32 - 2 : 2**32 + 2].tobytes() + buffer[-2:].tobytes() == bytes(6)
    assert devbuf.gather(buffer, rows_of(host)[::-1], stream=devbuf.Stream(device)) == SIZE
    devbuf.fill(host, 0)
    assert not host.view(np.uint64).any()
    assert devbuf.scatter([host[:9], host[9:]], buffer) == SIZE  # one piece of over 4 GiB
    assert wrong_rows(host, numbers[::-1]) == []

    host[2**32 + 1 : 2**32 + 4] = 1, 2, 3
    buffer.copy_from(host)
    assert buffer[2**32 + 1 : 2**32 + 4].tobytes() == b"\1\2\3"


def test_five_gibibytes_within_a_gpu(real_gpu):
    first, second = devbuf.Buffer(SIZE, real_gpu), devbuf.Buffer(SIZE, real_gpu)
    numbers = fill_and_number(first)
    second.copy_from(first)
    devbuf.gather(first, rows_of(second)[::-1])
    assert wrong_rows(first.copy_to(np.empty(SIZE, np.uint8)), numbers[::-1]) == []


def growth_over_ten_million_calls(device, stream):
    """Holds of Buffers, of foreign exports and of staging memory, none of them ever waited for."""
    buffer, pinned = zeros(64, device), zeros(64, device, "pinned")
    array = CudaArray(buffer) if device.is_cuda else np.zeros(64, np.uint8)
    pieces, resident = [pinned[:4], b"ab", pinned[8:12]], []
    for _ in range(100):
        for _ in itertools.repeat(None, 20_000):
            buffer.fill(1, stream=stream)
            devbuf.fill(array, 2, stream=stream)
            buffer.copy_from(pinned, stream=stream)
            pinned[:8].copy_to(buffer[8:16], stream=stream)
            devbuf.gather(buffer, pieces, stream=stream)
        assert sys.getrefcount(array) < 10_000
        resident.append(resident_bytes())
    assert buffer.tobytes() == b"\0\0\0\0ab" + bytes(58)
    return max(resident) - resident[4]


@slow
@pytest.mark.parametrize("given_out", [False, True])
def test_ten_million_calls_that_nobody_waits_for(device, given_out):
    stream = devbuf.Stream(device)
    if given_out and not stream.handle:
        pytest.skip("a cpu stream has no handle")
    assert growth_over_ten_million_calls(device, stream) < 32 * MIB  # 3 bytes a call


def test_layers_that_all_differ_cost_no_more_memory_than_a_batch():
    code = """
        import re, devbuf
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        count, whole = 20_000, devbuf.Buffer(1 << 20, "cpu")
        whole.fill(b"abcd")
        out = devbuf.Buffer(8 * count, "cpu")
        dsts = [out[8 * i : 8 * i + 8].view("u4") for i in range(count)]
        srcs = [whole.view("u4", 2, strides=(4 * i + 4,)) for i in range(count)]
        before = peak()
        devbuf.copy_blocks(dsts, [0, 1], srcs, [1, 0])
        print((peak() - before) // count, out.tobytes() == b"abcd" * 2 * count)
    """
    per_layer, right = output_of(code).split()
    assert right == "True" and (SANITIZER or int(per_layer) < 2000)


@pytest.mark.skip_under("old qemu", reason="it misreports memory use")
def test_trim_gives_back_the_memory_of_a_long_batch():
    if SANITIZER:
        pytest.skip("the sanitizer replaces malloc")
    code = """
        import devbuf
        from support import MIB, resident_bytes
        pieces, out = [bytearray(b"x")] * (1 << 20), bytearray(1 << 20)
        before = resident_bytes()
        devbuf.gather(out, pieces)
        devbuf.Device("cpu").trim()
        print((resident_bytes() - before) // MIB)
    """
    assert int(output_of(code)) < 48
