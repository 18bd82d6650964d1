"""Each route, forced in turn, against a NumPy model, with guard bytes round every piece."""

import math
import re
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import devbuf
from support import KIB, KINDS, ON_TEST_DRIVER, ROOT, holding, noise, python, tuned
from support.layouts import DTYPES, REARRANGING, draw_array, draw_stream, shapes

NEVER = 1 << 62
ROUTES = {
    "as built": {},
    "driver": {
        "bus_direct_min": 0,
        "local_direct_min": 0,
        "pitched_row_min": 0,
        "direct_upload_max": 64 * KIB,
    },
    "kernel": {
        "bus_kernel_pieces": 1,
        "local_kernel_pieces": 1,
        "direct_upload_max": 0,
        "pitched_row_min": NEVER,
        "bus_blocks": 1,
        **dict.fromkeys(["crc_tile_min", "crc_tile_max"], 256),
    },
    "small chunks on threads": {
        **dict.fromkeys(["chunk_min", "chunk_max"], KIB),
        **dict.fromkeys(["grain_min", "grain_max"], 512),
        **dict.fromkeys(["direct_upload_max", "threaded_min", "gil_bytes_max"], 0),
        **dict.fromkeys(["streaming_up_min", "streaming_down_min", "streaming_host_min"], 0),
        "ring_bytes": 3 * KIB,
        "crc_copy_max": 700,
    },
    "tiles, boxes and two hops": REARRANGING,
}


@pytest.fixture(params=ROUTES)
def route(request):
    with tuned(**ROUTES[request.param]):
        yield


@given(data=st.data(), dtype=st.sampled_from(DTYPES), shape=shapes)
def test_copy(device, route, data, dtype, shape):
    dst = draw_array(data, device, dtype, shape)
    if data.draw(st.booleans()):
        src = draw_array(data, device, dtype, shape, broadcast=True)
    else:  # raw bytes in another shape
        src = draw_array(
            data,
            device,
            "u1",
            [dst.model.itemsize, *reversed(shape)] if dtype != "u1" else [math.prod(shape)],
            broadcast=True,
        )
    devbuf.copy(dst.array, src.array, stream=draw_stream(data, device))
    dst.store(src.bytes())
    assert dst.agrees() and src.agrees()


@given(data=st.data(), dtype=st.sampled_from(DTYPES), shape=shapes)
def test_copy_onto_itself(device, route, data, dtype, shape):
    it = draw_array(data, device, dtype, shape)
    key = tuple(slice(None, None, data.draw(st.sampled_from([1, -1]))) for _ in shape)
    devbuf.copy(it.array, it.array[key], stream=draw_stream(data, device))
    it.store(it.model.view(f"V{it.model.itemsize}")[(*key, ...)].tobytes())
    assert it.agrees()


@given(data=st.data(), dtype=st.sampled_from(DTYPES), shape=shapes)
def test_fill(device, route, data, dtype, shape):
    dst = draw_array(data, device, dtype, shape)
    width = data.draw(st.sampled_from([n for n in range(1, 257) if dst.model.nbytes % n == 0]))
    devbuf.fill(dst.array, noise(width), stream=draw_stream(data, device))
    dst.store(noise(width) * (dst.model.nbytes // width))
    assert dst.agrees()


sizes = st.lists(
    st.sampled_from([0, 1, 16, 63, 64, 65, 256, 4099]) | st.integers(0, 300), max_size=60
)


class Pieces:
    """Slices of a few Buffers, some touching and some apart, with an occasional strided one."""

    def __init__(self, data, device, lengths):
        kinds = data.draw(st.lists(st.sampled_from(KINDS), min_size=1, max_size=3))
        seed = data.draw(st.integers(0, 1000))
        room = 2 * sum(lengths) + 20 * len(lengths) + 16
        self.shadows = [
            np.frombuffer(bytearray(noise(room, seed + i)), np.uint8) for i in range(len(kinds))
        ]
        self.buffers = [holding(shadow, device, kind) for shadow, kind in zip(self.shadows, kinds)]
        self.operands, self.models, rng, at = [], [], np.random.default_rng(seed), 0
        for length in lengths:
            at += rng.choice([0, 0, 1, 16 - at % 16])
            which, step = rng.integers(len(kinds)), rng.choice([1] * 9 + [2])
            key = slice(at, at + length * step, step)
            self.operands.append(
                self.buffers[which][key] if step == 1 else self.buffers[which].view("u1")[key]
            )
            self.models.append(self.shadows[which][key])
            at += length * step

    def agrees(self):
        return [it.tobytes() for it in self.buffers] == [it.tobytes() for it in self.shadows]


@given(data=st.data(), lengths=sizes)
def test_copy_batch(device, route, data, lengths):
    dsts, srcs = Pieces(data, device, lengths), Pieces(data, device, lengths)
    devbuf.copy_batch(dsts.operands, srcs.operands, stream=draw_stream(data, device))
    for dst, src in zip(dsts.models, srcs.models):
        dst[:] = src
    assert dsts.agrees() and srcs.agrees()


@given(data=st.data(), dtype=st.sampled_from(DTYPES), shape=shapes)
def test_crc32(device, route, data, dtype, shape):
    src = draw_array(data, device, dtype, shape, broadcast=True)
    assert devbuf.crc32(src.array, stream=draw_stream(data, device)) == zlib.crc32(src.bytes())
    assert src.agrees()


@given(data=st.data(), lengths=sizes)
def test_crc32_batch(device, route, data, lengths):
    srcs = Pieces(data, device, lengths)
    found = devbuf.crc32_batch(srcs.operands, stream=draw_stream(data, device))
    assert found == [zlib.crc32(it.tobytes()) for it in srcs.models] and srcs.agrees()


@given(data=st.data(), lengths=sizes, kind=st.sampled_from(KINDS), start=st.integers(0, 17))
def test_gather_then_scatter(device, route, data, lengths, kind, start):
    srcs, dsts, total = Pieces(data, device, lengths), Pieces(data, device, lengths), sum(lengths)
    expected = bytearray(noise(start + total + 9))
    whole, stream = holding(expected, device, kind), draw_stream(data, device)
    assert devbuf.gather(whole[start:], srcs.operands, stream=stream) == total
    assert devbuf.scatter(dsts.operands, whole[start:], stream=stream) == total
    expected[start : start + total] = b"".join(it.tobytes() for it in srcs.models)
    for dst, src in zip(dsts.models, srcs.models):
        dst[:] = src
    assert whole.tobytes() == expected and dsts.agrees() and srcs.agrees()


@given(data=st.data(), dtype=st.sampled_from(["u1", "f4", "V24"]), count=st.integers(0, 6))
def test_copy_blocks(device, route, data, dtype, count):
    dst_index = data.draw(st.permutations(range(6)))[:count]
    src_index = data.draw(st.lists(st.integers(0, 5), min_size=count, max_size=count))
    dsts, srcs = [], []
    for inner in data.draw(st.lists(st.sampled_from([[], [0], [64], [2, 33], [700]]), max_size=4)):
        dsts.append(draw_array(data, device, dtype, [6, *inner]))
        within = data.draw(st.integers(0, 4)) == 0
        srcs.append(
            dsts[-1] if within else draw_array(data, device, dtype, [7, *inner], broadcast=True)
        )
    devbuf.copy_blocks(
        [it.array for it in dsts],
        dst_index,
        [it.array for it in srcs],
        src_index,
        stream=draw_stream(data, device),
    )
    for dst, src in zip(dsts, srcs):
        raw = f"V{dst.model.itemsize}"
        dst.model.view(raw)[dst_index] = src.model.view(raw)[src_index]
    assert all(it.agrees() for it in dsts + srcs)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "setting",
    [{"DEVBUF_KERNELS": "0"}, {"TEST_DRIVER_HOST_POINTERS": "0"}],
    ids=["everywhere", "over the bus"],
)
def test_driver_calls_alone_give_the_same_bytes(gpu, setting):
    if "DEVBUF_KERNELS" not in setting and not ON_TEST_DRIVER:
        pytest.skip("needs the test driver")
    selection = (
        "cuda and (built or chunks or exactly or large_fill or pairs_of_types) and not alone"
    )
    files = [
        __file__,
        ROOT / "tests/api/test_fill.py",
        ROOT / "tests/api/test_cast.py",
        ROOT / "tests/stress/test_permutations.py",
    ]
    result = python(
        "-m",
        "pytest",
        "-qx",
        "-pno:cacheprovider",
        "--examples=40",
        "-k",
        selection,
        *files,
        **setting,
    )
    assert result.returncode == 0 and re.search(r"\b\d\d+ passed", result.stdout), result.stdout
