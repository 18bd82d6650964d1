"""Permuted and converting copies that are large enough for tiles, boxes and two hops."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import devbuf
from support import KIB, KINDS, noise, output_of, tuned
from support.conversions import PAIRS, converted, dtype_of, same_values
from support.layouts import EVERYDAY, REARRANGING, draw_array, draw_stream, mirrored

SETTINGS = {
    "as built": {},
    "small": REARRANGING,
    "plain vectors, large tiles": {
        **REARRANGING,
        "wide_vectors": 0,
        "tiled_tile": 32 * KIB,
        "tiled_row": 256,
        "host_box": 32 * KIB,
        "scratch_round": 8 * KIB,
    },
}
LENGTHS = [2, 2, 3, 3, 4, 5, 8, 16, 17, 32, 63, 64, 130, 256, 700]
shapes = st.lists(st.sampled_from(LENGTHS), min_size=1, max_size=5).filter(
    lambda it: 60 <= math.prod(it) <= 24_000
) | st.sampled_from([[2] * 12, [3] * 7])


@pytest.fixture(params=SETTINGS)
def setting(request):
    with tuned(**SETTINGS[request.param]):
        yield


@given(
    data=st.data(),
    dtype=st.sampled_from(["u1", "u1", "u2", "f4", "f8", "c16", "S3", "V12", "V64"]),
    shape=shapes,
)
def test_copy(device, setting, data, dtype, shape):
    dst = draw_array(data, device, dtype, shape, permuted=True)
    src = draw_array(data, device, dtype, shape, broadcast=True, permuted=True)
    devbuf.copy(dst.array, src.array, stream=draw_stream(data, device))
    dst.store(src.bytes())
    assert dst.agrees() and src.agrees()


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4"])
def test_channels_are_reversed_on_the_host_at_every_length(setting, dtype):
    for channels, pixels in itertools.product([2, 3, 4], range(256, 273)):
        src = mirrored("cpu", "host", dtype, (pixels, channels), seed=1)
        dst = mirrored("cpu", "host", dtype, (pixels, channels))
        devbuf.copy(dst.array, src.array[:, ::-1])
        dst.store(src.model[:, ::-1].tobytes())
        assert dst.agrees()


@given(data=st.data(), pair=st.sampled_from(PAIRS[:16]) | st.sampled_from(PAIRS), shape=shapes)
def test_cast(device, setting, data, pair, shape):
    to, source = map(dtype_of, pair)
    flat = data.draw(st.sampled_from([None, None, None, "dst", "src"]))
    dst = draw_array(data, device, to, [math.prod(shape)] if flat == "dst" else shape)
    src = draw_array(
        data, device, source, [math.prod(shape)] if flat == "src" else shape, broadcast=True
    )
    devbuf.copy(dst.array, src.array, cast=True, stream=draw_stream(data, device))
    check_cast(dst, src)


def check_cast(dst, src):
    """A dense conversion on the host gives the bits of the NaNs, which NumPy does not."""
    values, dense = (
        np.frombuffer(src.bytes(), src.model.dtype),
        np.empty(src.model.size, dst.model.dtype),
    )
    devbuf.copy(dense, values, cast=True)
    assert same_values(dense, converted(values, dense.dtype.name))
    dst.store(dense.tobytes())
    assert dst.agrees() and src.agrees()


@pytest.mark.parametrize("types", ["u1", "u2", "f4", "f8", "f4 u1", "f2 f4"])
@pytest.mark.parametrize("name", EVERYDAY)
def test_everyday_layouts(device, name, types):
    shape, key, order = EVERYDAY[name]
    to, source = types.split()[0], types.split()[-1]
    kinds = [("device", "device"), ("device", "host"), ("pinned", "device")][
        : 3 if device.is_cuda else 1
    ]
    for (dst_kind, src_kind), offset in zip(kinds + kinds[:1], (0, 0, 0, 8)):
        src = mirrored(device, src_kind, source, shape, offset)
        src.array, src.model = (it[key].transpose(order) for it in (src.array, src.model))
        dst = mirrored(device, dst_kind, to, src.model.shape, offset)
        with tuned(staged_two_hops_min=0, pinned_two_hops_min=0):
            devbuf.copy(dst.array, src.array, cast=True)
        check_cast(dst, src)


def test_everyday_layouts_take_the_tiled_kernel(gpu):
    code = """
        import devbuf, os
        from support.layouts import EVERYDAY
        os.dup2(1, 2)
        for shape, key, order in EVERYDAY.values():
            src = devbuf.Buffer(1 << 20).view("u2", shape)[key].transpose(order)
            devbuf.copy(devbuf.Buffer(src.nbytes), src)
    """
    routes = [line.split()[4] for line in output_of(code, DEVBUF_TRACE="1").splitlines()]
    assert routes == ["tiled"] * len(EVERYDAY)


@pytest.mark.parametrize(("dst_kind", "src_kind"), list(itertools.product(KINDS, repeat=2)))
def test_batch_of_images_shares_its_rounds(gpu, dst_kind, src_kind):
    srcs = [mirrored(gpu, src_kind, "u1", (7 + i, 33, 3)) for i in range(9)]
    expected = np.concatenate([it.model.transpose(2, 0, 1).ravel() for it in srcs]).astype("f2")
    dst = mirrored(gpu, dst_kind, "f2", expected.shape)
    with tuned(**{**REARRANGING, "scratch_round": 4 * KIB}):
        devbuf.gather(dst.array, [it.array.transpose(2, 0, 1) for it in srcs], cast=True)
    dst.store(expected.tobytes())
    assert dst.agrees()


@pytest.mark.parametrize("host_kind", ["pinned", "host"])
@pytest.mark.parametrize("round_size", [400, 4 * KIB, 64 * KIB])
@pytest.mark.parametrize(("count", "width"), [(1, 40), (7, 40), (7, 300)])
def test_blocks_whose_layers_lie_side_by_side(gpu, any_stream, host_kind, round_size, count, width):
    pool = mirrored(gpu, host_kind, "u1", (9, 5, 4 * width))
    layers = [mirrored(gpu, "device", "u2", (2, 11, width), seed=i) for i in range(5)]
    pages = [pool.array[:, i] for i in range(5)]
    caches = [it.array.transpose(1, 0, 2) for it in layers]
    slots, blocks = [4, 8, 0, 1, 2, 7, 5][:count], [10, 3, 4, 0, 9, 1, 6][:count]
    with tuned(**{**REARRANGING, "scratch_round": round_size}):
        devbuf.copy_blocks(pages, slots, caches, blocks, stream=any_stream)
        devbuf.copy_blocks(caches, range(count), pages, range(count), stream=any_stream)
    for i, layer in enumerate(layers):
        cache, page = (
            layer.model.transpose(1, 0, 2),
            pool.model[:, i].view("u2").reshape(9, 2, width),
        )
        page[slots] = cache[blocks]
        cache[:count] = page[:count]
    assert pool.agrees() and all(it.agrees() for it in layers)


@pytest.mark.parametrize(
    ("dst_kind", "src_kind"),
    [
        ("device", "device"),
        ("device", "host"),
        ("host", "device"),
        ("device", "pinned"),
        ("pinned", "device"),
        ("host", "host"),
    ],
)
def test_transpose_of_several_rounds(real_gpu, dst_kind, src_kind):
    values = np.frombuffer(noise(1 << 24) * 11, "u4", 6007 * 7001).reshape(6007, 7001)
    dst, src = (devbuf.Buffer(values.nbytes, real_gpu, kind=it) for it in (dst_kind, src_kind))
    stream = devbuf.Stream(real_gpu)
    src.copy_from(values)
    devbuf.copy(dst, src.view("u4", values.shape).T, stream=stream)
    assert dst.tobytes() == values.T.tobytes()
