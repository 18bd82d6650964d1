"""Batch."""

import asyncio
import gc
import itertools
import mmap
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import devbuf
from devbuf import Batch, Buffer
from support import KIB, KINDS, MIB, eventually, holding, is_exported, noise, output_of, zeros
from support import c_api as c
from support.driver import Gate, Graph, registered
from support.producers import CudaArray

DATA = noise(4 * KIB)


def parts(buffer, size=64):
    return [buffer[i : i + size] for i in range(0, len(buffer), size)]


def reversed_parts(data):
    return b"".join(parts(data)[::-1])


@pytest.mark.parametrize(("to", "source"), list(itertools.product(KINDS, repeat=2)))
def test_each_run_takes_the_present_contents(device, to, source):
    dst, src, other = (
        zeros(len(DATA), device, to),
        zeros(len(DATA), device, source),
        Buffer(6, device, kind=to),
    )
    batch = Batch(parts(dst), parts(src)[::-1], fills=[(other, b"abc")])
    assert (len(batch), batch.nbytes) == (65, len(DATA) + 6) and "65 pieces" in repr(batch)
    assert dst.tobytes() == bytes(len(DATA))
    for seed, stream in enumerate([None, devbuf.Stream(device), None]):
        src.copy_from(noise(len(DATA), seed))
        other.fill(0)
        assert batch.run(stream=stream) is None
        assert (dst.tobytes(), other.tobytes()) == (
            reversed_parts(noise(len(DATA), seed)),
            b"abcabc",
        )


SHAPES = {
    "flat": lambda it: it,
    "part": lambda it: it[3:-5],
    "rows": lambda it: it.reshape(4, -1)[:, 2:],
    "transposed": lambda it: it.reshape(-1, 8).T,
    "backwards": lambda it: it[::-3],
    "empty": lambda it: it[:0],
}
PIECES = st.tuples(
    st.sampled_from(["copy", "cast", "fill", "overlap"]),
    st.sampled_from([16, 2 * KIB, 80 * KIB]),
    st.sampled_from(list(SHAPES)),
    st.sampled_from(["device", "device", "pinned", "managed"]),
    st.sampled_from(["device", "pinned", "pinned", "host"]),
)


@given(st.lists(PIECES, max_size=6), st.booleans())
def test_any_mixture_agrees_with_numpy(device, pieces, on_stream):
    dsts, srcs, fills, checks = [], [], [], []
    for seed, (what, count, shape, to, source) in enumerate(pieces):
        model, cut = np.arange(count, dtype="f4") % 251, SHAPES[shape]
        dst = holding(model, device, to)
        if what == "fill":
            fills.append((cut(dst.view("f4")), seed + 0.5))
            cut(model)[...] = seed + 0.5
        elif what == "overlap":
            dsts.append(dst[4:].view("f4"))
            srcs.append(dst[:-4].view("f4"))
            for _ in range(2):
                model[1:] = model[:-1].copy()
        else:
            values = np.frombuffer(noise(cut(model).size, seed), "u1").reshape(cut(model).shape)
            values = values.astype("f4" if what == "copy" else "f2")
            dsts.append(cut(dst.view("f4")))
            srcs.append(holding(values, device, source).view(values.dtype, values.shape))
            cut(model)[...] = values
        checks.append((dst, model))
    stream = devbuf.Stream(device) if on_stream else None
    with Batch(dsts, srcs, fills=iter(fills), cast=True) as batch:
        batch.run(stream=stream)
        batch.run(stream=stream)
    assert all(dst.tobytes() == model.tobytes() for dst, model in checks)


def test_it_takes_files_pageable_memory_and_bytes(device, tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    file, on_device, host = Buffer.open(tmp_path / "a", "r+"), zeros(16, device), np.zeros(4, "u2")
    dsts, srcs = [on_device[:8], on_device[8:], file[8:16]], [file[:8], b"constant", host]
    batch = Batch(dsts, srcs, fills=[(file[16:20], 7), (back := bytearray(2), 9)])
    file.close()
    for value, stream in enumerate([None, devbuf.Stream(device)]):
        host[:] = value
        batch.run(stream=stream)
        assert on_device.tobytes() == DATA[:8] + b"constant" and back == b"\t\t"
        assert (tmp_path / "a").read_bytes()[8:21] == host.tobytes() + b"\7" * 4 + DATA[20:21]


def test_an_empty_batch_does_nothing(device):
    for batch in (Batch(), Batch([], [], fills=[]), Batch(fills=[(Buffer(0), 1)])):
        batch.run(stream=devbuf.Stream(device))
        assert batch.nbytes == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dsts": [bytearray(1)]}, ValueError, "1 destinations but 0 sources"),
        ({"dsts": [bytearray(1)], "srcs": [b"ab"]}, ValueError, "piece 0"),
        ({"dsts": [b"a"], "srcs": [b"b"]}, ValueError, "piece 0 of dsts: .*read-only"),
        ({"dsts": [np.zeros(1, "f4")], "srcs": [np.zeros(1, "i4")]}, TypeError, "float32"),
        ({"dsts": [3], "srcs": [b"b"]}, TypeError, "not an operand"),
        ({"fills": 3}, TypeError, "iterable of"),
        ({"fills": (bytearray(2), 0)}, TypeError, r"piece 0 of fills: .*\(dst, value\) pair"),
        ({"fills": [(bytearray(2), 0), (b"a", 0)]}, ValueError, "piece 1 of fills: .*read-only"),
        ({"fills": [(bytearray(2), 256)]}, OverflowError, "piece 0 of fills"),
        ({"fills": [(bytearray(4), b"abc")]}, ValueError, "does not divide"),
    ],
)
def test_bad_pieces_are_refused_as_it_is_made(arguments, error, message):
    with pytest.raises(error, match=f"^Batch: .*{message}"):
        Batch(**arguments)


def test_it_holds_its_operands_until_it_is_closed(device):
    dst, src = zeros(4, device), bytearray(b"abcd")
    seen = dst[:]
    with Batch([dst], [src]) as batch:
        dst.close()
        batch.run()
        assert is_exported(src) and seen.tobytes() == b"abcd"
    assert not is_exported(src) and "closed" in repr(batch)
    batch.close()
    for use in (batch.run, batch.__len__, lambda: batch.nbytes, lambda: Batch([dst], [src])):
        with pytest.raises(ValueError, match="closed"):
            use()


def test_closing_everything_under_queued_runs_is_safe(gpu, any_stream):
    dst, data = zeros(len(DATA), gpu), bytearray(DATA)
    src = Buffer.pin(data)
    batch = Batch(parts(dst), parts(src)[::-1], fills=[(Buffer(64, gpu), 1)])
    with Gate(any_stream):
        for _ in range(3):
            batch.run(stream=any_stream)
        batch.close()
        src.close()
        gc.collect()
        assert is_exported(data)
    assert dst.tobytes() == reversed_parts(DATA)
    any_stream.synchronize()
    assert eventually(lambda: not is_exported(data))


def test_a_run_without_a_stream_comes_after_queued_work(gpu):
    dst, src, stream = zeros(len(DATA), gpu, "pinned"), zeros(len(DATA), gpu), devbuf.Stream(gpu)
    batch, seen = Batch(parts(dst), parts(src)[::-1]), memoryview(dst)
    with Gate(stream) as gate:
        src[:64].fill(7, stream=stream)
        gate.open_soon()
        batch.run()
    assert seen[-65:] == b"\0" + b"\7" * 64


def test_each_run_comes_after_the_producer(gpu, foreign):
    src, dst, stream = zeros(64, gpu), zeros(64, gpu), devbuf.Stream(gpu)
    theirs = CudaArray(src, **{**src.__cuda_array_interface__, "stream": foreign.handle})
    for extra in ([], [(bytearray(1), 0)]):
        batch = Batch([dst], [theirs], fills=extra)
        for value, on in enumerate([stream, None], 1):
            with Gate(foreign) as gate:
                foreign.memset(src.ptr, value, 64)
                gate.open_soon()
                batch.run(stream=on)
                assert dst.tobytes() == bytes([value]) * 64


def test_a_run_does_not_overtake_a_pending_transfer(gpu):
    src, dst, stream = zeros(MIB, gpu), zeros(64, gpu), devbuf.Stream(gpu)
    batch = Batch([dst], [src[-64:]])

    async def main():
        with Gate(stream):
            written = devbuf.aio.Writer(src, stream=stream).write(noise(MIB))
            batch.run(stream=stream)
        await written

    asyncio.run(main())
    assert dst.tobytes() == noise(MIB)[-64:]


def test_threads_run_one_batch_at_once(device):
    dst = zeros(len(DATA), device)
    batch = Batch(parts(dst), parts(holding(DATA, device, "pinned"))[::-1])

    def run_often(stream):
        for _ in range(20):
            batch.run(stream=stream)

    # On cpu the threads themselves would race to write the same bytes.
    streams = [devbuf.Stream(device) for _ in range(3 if device.is_cuda else 1)]
    threads = [threading.Thread(target=run_often, args=(it,)) for it in streams]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert dst.tobytes() == reversed_parts(DATA)


def test_small_copies_and_fills_take_one_launch_and_no_table(gpu, driver):
    dst, stream = zeros(3 * len(DATA), gpu), devbuf.Stream(gpu)
    srcs = [parts(holding(DATA, gpu, kind))[::-1] for kind in ("pinned", "device")]
    fills = [(it, bytes([i, 1])) for i, it in enumerate(parts(dst)[128:])]
    batch = Batch(parts(dst)[:128], srcs[0] + srcs[1], fills=fills)
    gpu.trim()
    with driver.counting("cuLaunchKernel", "cuMem", "cuPointer") as counts:
        batch.run(stream=stream)
    assert counts == {"cuLaunchKernel": 1, "cuMem": 0, "cuPointer": 0}
    assert dst.tobytes() == reversed_parts(DATA) * 2 + b"".join(it * 32 for _, it in fills)


def test_a_graph_keeps_a_captured_run(gpu, foreign):
    dst, src = zeros(len(DATA) + 8, gpu), zeros(len(DATA), gpu, "pinned")
    with Graph(foreign) as graph:
        with Batch(parts(dst[8:]), parts(src)[::-1], fills=[(dst[:8].view("u1")[::2], 1)]) as batch:
            batch.run(stream=foreign)
        del batch
    assert dst.tobytes() == bytes(len(dst))
    gpu.trim()
    src.copy_from(DATA)
    graph.replay()
    assert dst.tobytes() == b"\1\0" * 4 + reversed_parts(DATA)
    graph.destroy()


def test_a_refused_run_writes_nothing(gpu, foreign):
    dst, pinned, host = zeros(8, gpu), zeros(8, gpu, "pinned"), np.zeros(8, "u1")
    batch = Batch(
        [pinned],
        [holding(DATA[:8], gpu, "pinned")],
        fills=[(dst.view("u1")[::2], 1), (host[::2], 1)],
    )
    with Graph(foreign) as graph, pytest.raises(devbuf.CudaError, match="pageable"):
        batch.run(stream=foreign)
    graph.replay()
    graph.destroy()
    with pytest.raises(ValueError, match="cpu stream"):
        batch.run(stream=devbuf.Stream("cpu"))
    assert dst.tobytes() == pinned.tobytes() == host.tobytes() == bytes(8)


def test_memory_that_another_library_unpins_still_works(gpu):
    host, dst = np.frombuffer(mmap.mmap(-1, len(DATA)), "u1"), zeros(len(DATA), gpu)
    with registered(host.ctypes.data, host.nbytes):
        batch = Batch(parts(dst), parts(host)[::-1])
        with devbuf.profile() as seen:
            batch.run()
    host[:] = np.frombuffer(DATA, "u1")
    batch.run()
    assert seen.records[0].route == "kernel" and dst.tobytes() == reversed_parts(DATA)


def test_it_runs_on_any_gpus_stream(gpu, second_gpu):
    src, dsts = holding(DATA, gpu), [zeros(len(DATA), it) for it in (gpu, gpu, second_gpu)]
    Batch(parts(dsts[0]), parts(src)[::-1]).run(stream=devbuf.Stream(second_gpu))
    Batch(parts(dsts[1]) + parts(dsts[2]), parts(src)[::-1] * 2).run()
    assert [it.tobytes() for it in dsts] == [reversed_parts(DATA)] * 3


def test_without_kernels_it_gives_the_same_bytes(gpu):
    code = """
        import devbuf
        dst, src = devbuf.Buffer(12), devbuf.Buffer(4, kind="pinned")
        src.fill(b"ab")
        fills = [(dst[4:10], b"xyz"), (dst[10:].view("u1")[::-1], b"12")]
        devbuf.Batch([dst[2:4], dst[:2]], [src[1:3], src[:2]], fills=fills).run()
        print(dst.tobytes())
    """
    assert output_of(code, DEVBUF_KERNELS="0") == "b'abbaxyzxyz21'"


def test_a_tensor_that_has_moved_is_refused(device):
    torch = pytest.importorskip("torch")
    place = str(device) if torch.cuda.is_available() else "cpu"
    dsts, src = [torch.zeros(4, device=place) for _ in range(3)], torch.ones(4, device=place)
    batch = Batch(dsts[:2], [src, src], fills=[(dsts[2], 2.5)])
    batch.run()
    assert [it.tolist() for it in dsts] == [[1] * 4, [1] * 4, [2.5] * 4]
    dsts[0].zero_()
    dsts[2].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="anew"):
        batch.run()
    assert not dsts[0].any()


@pytest.mark.parametrize("cast", [False, True])
def test_the_c_interface_has_batches(device, cast):
    made, values = c.Handles(), np.arange(4, dtype="f2" if cast else "f4")
    dst, src = zeros(22, device), holding(values, device, "pinned").view(values.dtype)
    copied = (
        c.pieces(c.whole(made.describe(dst[:16].view("f4")))),
        c.pieces(c.whole(made.describe(src))),
    )
    filled, pattern = c.pieces(c.part(made.describe(dst), 16, 6)), bytearray(b"abc")
    batch = c.result_of("batch_create", *copied, 1, cast, filled, c.pieces(c.raw(pattern)), 1)
    refusals = [
        c.attempt("batch_create", *copied, 1, cast, filled, it, 1, c.byref(c.c_void_p()))
        for it in (filled, None)
    ]
    refusals.append(c.attempt("batch_run", None, None))
    assert [it.status for it in refusals] == [c.VALUE_ERROR] * 3
    made.close()
    pattern[:] = b"xyz"
    for stream in (None, made.stream(devbuf.Stream(device))):
        dst.fill(0)
        c.call("batch_run", batch, stream)
        assert dst.tobytes() == values.astype("f4").tobytes() + b"abcabc"
    c.table.batch_release(batch)
    c.table.batch_release(None)
    made.close()
