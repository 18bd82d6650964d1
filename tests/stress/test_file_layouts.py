"""Any layout, in a file or in memory, against NumPy. The bytes round it must not change."""

import itertools
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import devbuf
from support import KIB, KINDS, MIB, holding, noise, tuned, zeros
from support.conversions import converted, dtype_of, same_values
from support.disk import SMALL_CHUNKS, evict, file_of, has_direct_io
from support.layouts import DTYPES, EVERYDAY, draw_array, draw_stream, shapes

long_shapes = shapes | st.sampled_from([[30_000], [3, 9000], [300, 70], [9, 5, 700]])


@pytest.fixture(params=["cached", "cold", "direct"])
def store(request, tmp_path):
    """Makes a file Buffer of the given bytes."""
    if request.param == "direct" and not has_direct_io(tmp_path):
        pytest.skip("this file system has no direct I/O")
    numbers = itertools.count()

    def store(data):
        path = tmp_path / str(next(numbers))
        file = file_of(path, data, direct=True if request.param == "direct" else None)
        if request.param == "cold":
            evict(path)
        path.unlink()
        return file

    return store


@pytest.fixture
def small_chunks():
    with tuned(**SMALL_CHUNKS):
        yield


def draw_pair(data, device, store, dtypes, shapes):
    """The destination and the source. At least one is in a file."""
    in_file = data.draw(st.sampled_from([(True, False), (False, True), (True, True)]))
    return [
        draw_array(data, device, dtype, shape, broadcast=source, store=store if stored else None)
        for dtype, shape, stored, source in zip(dtypes, shapes, in_file, (False, True))
    ]


@given(st.data(), st.sampled_from(DTYPES), long_shapes, st.booleans())
def test_copy(device, store, small_chunks, data, dtype, shape, flatten):
    other = [int(np.prod(shape))] if flatten else shape
    dst, src = draw_pair(
        data, device, store, [dtype] * 2, data.draw(st.permutations([shape, other]))
    )
    devbuf.copy(dst.array, src.array, stream=draw_stream(data, device))
    dst.store(src.bytes())
    assert dst.agrees() and src.agrees()


@given(
    st.data(),
    st.sampled_from([("f2", "f4"), ("f4", "f2"), ("f8", "u1"), ("i8", "i2")]),
    long_shapes,
)
def test_cast(device, store, small_chunks, data, dtypes, shape):
    dst, src = draw_pair(data, device, store, dtypes, [shape] * 2)
    devbuf.copy(dst.array, src.array, cast=True, stream=draw_stream(data, device))
    actual = np.empty(shape, dtypes[0])
    devbuf.copy(actual, dst.array)
    assert same_values(actual, converted(src.model.copy(), dtype_of(dtypes[0]).name))
    dst.store(actual.tobytes())
    assert dst.agrees()


@given(st.data(), long_shapes, st.sampled_from([1, 2, 3, 12]))
def test_fill(device, store, small_chunks, data, shape, width):
    dst = draw_array(data, device, "V12", shape, store=store)
    devbuf.fill(dst.array, noise(width), stream=draw_stream(data, device))
    dst.store(noise(width) * (dst.model.nbytes // width))
    assert dst.agrees()


@given(st.data(), st.lists(long_shapes, max_size=8))
@pytest.mark.sweep
def test_batch_over_several_files(device, store, small_chunks, data, shapes):
    pairs = [draw_pair(data, device, store, ["i2"] * 2, [shape] * 2) for shape in shapes]
    dsts, srcs = ([pair[side].array for pair in pairs] for side in (0, 1))
    devbuf.copy_batch(dsts, srcs, stream=draw_stream(data, device))
    for dst, src in pairs:
        dst.store(src.bytes())
        assert dst.agrees()


@given(st.data(), st.lists(long_shapes, max_size=8), st.integers(0, 5000))
def test_gather_and_scatter(device, store, small_chunks, data, shapes, offset):
    pieces = [draw_array(data, device, "u1", shape) for shape in shapes]
    joined = b"".join(it.bytes() for it in pieces)
    before = noise(offset + len(joined) + 100)
    file, stream = store(before), draw_stream(data, device)
    devbuf.gather(file[offset:], [it.array for it in pieces], stream=stream)
    assert file.tobytes() == before[:offset] + joined + before[-100:]
    devbuf.scatter([it.array for it in pieces], store(before)[offset:], stream=stream)
    for each in pieces:
        each.store(before[offset : (offset := offset + each.model.nbytes)])
        assert each.agrees()


@given(st.data(), st.integers(1, 4), st.sampled_from([1, 24, 4096, 9000]), st.booleans())
def test_blocks(device, store, small_chunks, data, layers, size, layers_inside):
    order = data.draw(st.permutations(range(12)))[: data.draw(st.integers(0, 12))]
    slots = data.draw(st.permutations(range(12)))[: len(order)]
    model = np.frombuffer(noise(layers * 12 * size), "u1").reshape(layers, 12, size).copy()
    memory = holding(model, device, data.draw(st.sampled_from(KINDS)))
    raw = np.frombuffer(noise(model.nbytes, 1), "u1").copy()
    file, stream = store(raw.tobytes()), draw_stream(data, device)

    def arranged(flat):
        by_slot = flat.reshape(12, layers, size).transpose(1, 0, 2)
        return by_slot if layers_inside else flat.reshape(model.shape)

    ours, stored = (
        [whole[i] for i in range(layers)]
        for whole in (memory.view("u1", model.shape), arranged(file.view("u1")))
    )
    devbuf.copy_blocks(stored, slots, ours, order, stream=stream)
    arranged(raw)[:, slots] = model[:, order]
    devbuf.copy_blocks(ours, slots, stored, order, stream=stream)
    model[:, slots] = arranged(raw)[:, order]
    assert (file.tobytes(), memory.tobytes()) == (raw.tobytes(), model.tobytes())


@pytest.mark.parametrize("name", EVERYDAY)
def test_everyday_layouts(device, store, name):
    shape, key, axes = EVERYDAY[name]
    model = np.frombuffer(noise(2 * int(np.prod(shape))), "u2").reshape(shape)
    expected = model[key].transpose(axes)
    memory, blank = zeros(expected.nbytes, device), store(bytes(model.nbytes))
    devbuf.copy(memory, store(model.tobytes()).view("u2", shape)[key].transpose(axes))
    assert memory.tobytes() == expected.tobytes()
    devbuf.copy(blank.view("u2", shape)[key].transpose(axes), memory)
    written = np.zeros_like(model)
    written[key] = model[key]
    assert blank.tobytes() == written.tobytes()


@pytest.mark.parametrize("offset", [0, 1, 4 * KIB])
@pytest.mark.sweep
def test_more_than_the_ring_holds(device, kind, store, offset):
    data = np.random.default_rng(0).bytes(40 * MIB + 5)
    file, back = store(bytes(offset + len(data))), devbuf.Buffer(len(data), device, kind=kind)
    file[offset:].copy_from(holding(data, device, kind))
    assert file[offset:].copy_to(back).tobytes() == data
    assert file[:offset].tobytes() == bytes(offset)


def test_more_files_than_are_written_at_once(device, store, small_chunks):
    parts = [noise(1 + 3001 * i, i) for i in range(20)]
    files = [store(bytes(len(part) + 1)) for part in parts]
    devbuf.copy_batch([it[1:] for it in files], [holding(part, device) for part in parts])
    assert [it.tobytes() for it in files] == [b"\0" + part for part in parts]


def test_neighbours_that_share_a_block_are_written_at_once(device, store, small_chunks):
    size, count = 9001, 6
    file = store(bytes(size * count))

    def write(number):
        for value in range(20):
            part = holding(bytes([number + value]) * size, device)
            file[number * size :][:size].copy_from(part)

    threads = [threading.Thread(target=write, args=[i]) for i in range(count)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert file.tobytes() == b"".join(bytes([i + 19]) * size for i in range(count))
