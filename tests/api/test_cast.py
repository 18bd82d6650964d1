"""cast=True: the values, the rules and the order."""

import ctypes
import platform

import numpy as np
import pytest

import devbuf
from support import KINDS, holding, noise, output_of, tuned, zeros
from support.conversions import PAIRS, TYPES, converted, dtype_of, read, same_values, typed
from support.driver import Gate, Graph


def float32_edges():
    """Every exponent, with the mantissas at and next to each place where a rounding can tie."""
    ties = [odd << place for place in range(23) for odd in (1, 3)] + [0x7FE000, 0x7FF000, 0x7F8000]
    mantissas = np.add.outer([0, *ties], [-1, 0, 1]).ravel() & 0x7FFFFF
    return np.add.outer(np.arange(512) << 23, mantissas).ravel().astype("u4").view("f4")


def float64_edges():
    """Just below, at and just above the ties between neighbouring float32 values."""
    with np.errstate(all="ignore"):
        low = float32_edges()[::5]
        halfway = (low.astype("f8") + np.nextafter(low, np.float32("inf")).astype("f8")) / 2
    near = np.add.outer(halfway.view("i8"), [-1, 0, 1]).ravel().view("f8")
    return np.concatenate([near, [1e300, -1e300, 5e-324, 2.0**128 - 2.0**103, 2.0**-150]])


def values_of(name):
    """All of a type of up to 16 bits; of a wider one, its edges and some at random."""
    size = dtype_of(name).itemsize
    if size <= 2:
        return np.arange(1 << 8 * size).astype(f"u{size}").view(dtype_of(name))
    edges = {"float32": float32_edges, "float64": float64_edges}.get(
        name, lambda: np.array([0, 1, np.iinfo(name).min, np.iinfo(name).max], name)
    )
    return np.concatenate([edges(), np.frombuffer(noise(4001 * size), name)])


def cast(values, to, device, dst_kind="device", src_kind="device"):
    dst = devbuf.Buffer(values.size * dtype_of(to).itemsize, device, kind=dst_kind).view(to)
    devbuf.copy(dst, typed(values, device, src_kind), cast=True)
    return read(dst)


@pytest.mark.parametrize(("to", "source"), PAIRS)
def test_values_are_numpys_and_the_same_on_every_route(device, to, source):
    values = values_of(source)
    with tuned(wide_vectors=0):
        plain = cast(values, to, "cpu")
    assert same_values(plain, converted(values, to))
    kinds = [("device", "device"), ("device", "host"), ("host", "device")]
    for dst_kind, src_kind in kinds if device.is_cuda else kinds[:1]:
        assert cast(values, to, device, dst_kind, src_kind).tobytes() == plain.tobytes()


@pytest.mark.parametrize(("to", "source"), PAIRS)
def test_values_are_pytorchs(real_gpu, to, source):
    torch = pytest.importorskip("torch")
    values = values_of(source) if source != "bool" else np.array([False, True])
    src = torch.from_dlpack(holding(values.tobytes(), real_gpu)).view(getattr(torch, source))
    dst = torch.empty(src.shape, dtype=getattr(torch, to), device=src.device)
    devbuf.copy(dst, src, cast=True)
    ours, theirs = (read(devbuf.Array(it)) for it in (dst, src.to(dst.dtype)))
    with np.errstate(all="ignore"):
        nan = np.isnan(theirs.astype("f8"))
        assert np.array_equal(np.isnan(ours.astype("f8")), nan)
    assert ours[~nan].tobytes() == theirs[~nan].tobytes()


# Which word of a fenv_t holds the modes, and the bits that make subnormals zero and round towards
# zero. Arm's also drop NaNs' payloads and choose another float16.
ODD_MODES = {"x86_64": (7, 0x8040 | 0x6000), "aarch64": (0, 0x1F << 22)}


@pytest.mark.skipif(platform.machine() not in ODD_MODES, reason="sets the control register")
def test_threads_floating_point_mode_is_neither_heeded_nor_changed():
    word, modes = ODD_MODES[platform.machine()]
    libm, usual = ctypes.CDLL("libm.so.6"), (ctypes.c_uint * 8)()
    values = {
        to: values_of(source)
        for to, source in [("float16", "float32"), ("float32", "float64"), ("float64", "float32")]
    }
    expected = {to: cast(it, to, "cpu").tobytes() for to, it in values.items()}
    libm.fegetenv(usual)
    odd, after = (ctypes.c_uint * 8)(*usual), (ctypes.c_uint * 8)()
    odd[word] |= modes
    libm.fesetenv(odd)
    try:
        actual = {to: cast(it, to, "cpu").tobytes() for to, it in values.items()}
        libm.fegetenv(after)
    finally:
        libm.fesetenv(usual)
    assert actual == expected and after[word] >> 6 == odd[word] >> 6


def test_every_other_pair_is_refused():
    others = ["complex64", "float8_e4m3fnuz", ">f4", ">i2", "M8[s]", "V4", "S4"]
    for to in [*TYPES, *others]:
        for source in [*TYPES, *others]:
            dst, src = zeros(8, "cpu").view(to, 1), holding(b"\1" * 8, "cpu").view(source, 1)
            if to == source or (to, source) in PAIRS:
                devbuf.copy(dst, src, cast=True)
                assert any(dst.obj.tobytes()) or "float" in source
                continue
            with pytest.raises(TypeError, match="there is no conversion from"):
                devbuf.copy(dst, src, cast=True)
            assert dst.obj.tobytes() == bytes(8)


def floats(*shape):
    return np.ones(shape, "f4")


@pytest.mark.parametrize(
    ("dst", "src", "error", "message"),
    [
        (np.zeros(4, "f2"), bytes(4), TypeError, "source's element type, but it is raw bytes"),
        (np.zeros(4, "u1"), bytearray(4), TypeError, "source's element type"),
        (bytearray(4), np.ones(4, "u1"), TypeError, "destination's element type"),
        (np.zeros(4, "f2"), floats(2), ValueError, "has 4 elements but the source has 2"),
        (np.zeros((2, 3), "f2"), floats(3, 2), ValueError, "transpose or flatten"),
        (np.zeros(4, "f4"), np.ones(4, "i4"), TypeError, "cannot hold all its values"),
        (np.zeros(4, "f2"), np.ones(4, ">f4"), TypeError, "foreign byte order"),
    ],
)
def test_refusal_names_its_cause_and_writes_nothing(dst, src, error, message):
    first = np.zeros(4, "f2")
    with pytest.raises(error, match=message):
        devbuf.copy(dst, src, cast=True)
    with pytest.raises(error, match=f"piece 1.*{message}"):
        devbuf.copy_batch([first, dst], [floats(4), src], cast=True)
    assert not first.any() and not any(bytes(dst))


def test_nothing_is_converted_unasked():
    for flag in ({}, {"cast": False}):
        with pytest.raises(TypeError, match="pass cast=True"):
            devbuf.copy(np.zeros(4, "f2"), floats(4), **flag)
    as_bytes = np.zeros(4, "u1")
    devbuf.copy(as_bytes, floats(1))
    assert as_bytes.tobytes() == floats(1).tobytes()


@pytest.mark.parametrize("src_kind", KINDS)
def test_gather_converts_each_piece_and_counts_the_bytes_written(device, kind, src_kind):
    pieces = [np.arange(n).astype(it) for n, it in [(3, "i4"), (0, "i2"), (700, "i4"), (5, "i8")]]
    pieces += [np.arange(12, dtype="u1").reshape(3, 4), np.array(True)]
    srcs = [typed(it, device, src_kind) for it in pieces]
    srcs[4], pieces[4] = srcs[4].T, pieces[4].T
    dst = typed(np.full(725, -1), device, kind)
    assert devbuf.gather(dst, srcs, cast=True) == 8 * 721
    assert read(dst).tolist() == [*np.concatenate([it.ravel() for it in pieces]), -1, -1, -1, -1]
    assert devbuf.gather(dst, [], cast=True) == 0


def test_gather_is_refused_whole():
    dst = np.zeros(4, "f8")
    for srcs, error, message in [
        ([floats(3), floats(2)], ValueError, "piece 1 does not fit: the pieces hold 40 bytes"),
        ([floats(1), np.broadcast_to(np.uint8(1), 1 << 62)], ValueError, "piece 1 does not fit"),
        ([floats(1), np.ones(1, "i8")], TypeError, "piece 1 of srcs: there is no conversion"),
        ([floats(1), b"1234"], TypeError, "piece 1 of srcs: .* raw bytes"),
    ]:
        with pytest.raises(error, match=message):
            devbuf.gather(dst, srcs, cast=True)
    with pytest.raises(TypeError, match="destination's element type"):
        devbuf.gather(devbuf.Buffer(8, "cpu"), [floats(1)], cast=True)
    assert not dst.any()


@pytest.mark.parametrize("src_kind", KINDS)
def test_batch_of_many_pairs_of_types(device, kind, src_kind):
    pairs = [*PAIRS[::3], ("int8", "int8")] * 3
    values = [values_of(source)[: 37 * i % 200] for i, (_, source) in enumerate(pairs)]
    expected = [converted(it, to) for it, (to, _) in zip(values, pairs)]
    dsts = [typed(np.zeros_like(it), device, kind) for it in expected]
    devbuf.copy_batch(dsts, [typed(it, device, src_kind) for it in values], cast=True)
    assert all(same_values(read(dst), it) for dst, it in zip(dsts, expected))


def test_batch_longer_than_a_table_is_one_launch_for_each(driver, gpu):
    values = np.arange(12_000 * 4, dtype="f4").reshape(-1, 4)
    dst, src = typed(np.zeros(values.shape), gpu), typed(values, gpu)
    with driver.counting("cuLaunchKernel") as calls:
        devbuf.copy_batch(
            *([it[i, :3] for i in range(len(values))] for it in (dst, src)), cast=True
        )
    assert calls == {"cuLaunchKernel": 2} and np.array_equal(read(dst), values * [1, 1, 1, 0])


@pytest.mark.parametrize(("to", "source"), [("float32", "float16"), ("float16", "float32")])
def test_overlap_acts_as_if_the_source_were_read_first(device, kind, to, source):
    values, both = np.arange(2000).astype(source), zeros(8000, device, kind)
    both[: values.nbytes].copy_from(values)
    devbuf.copy(both.view(to, 2000), both.view(source, 2000), cast=True)
    assert read(both.view(to, 2000)).tolist() == list(range(2000))


def test_conversion_between_gpus(gpu, second_gpu):
    values = np.arange(6000, dtype="f4").reshape(60, 100)
    dst = typed(np.zeros((100, 60)), second_gpu)
    for stream in (None, devbuf.Stream(gpu), devbuf.Stream(second_gpu)):
        devbuf.fill(dst, 0)
        devbuf.copy(dst, typed(values, gpu).T, cast=True, stream=stream)
        assert np.array_equal(read(dst), values.T)


@pytest.mark.parametrize("count", [100, 600_000])
def test_pinned_source_is_read_in_stream_order(gpu, any_stream, kind, count):
    values = (np.arange(count) % 2000).astype("f4")
    origin, pinned = typed(values, gpu), typed(0 * values, gpu, "pinned")
    dst = typed(np.zeros(count, "f2"), gpu, kind)
    devbuf.copy(dst, pinned, cast=True)  # so that scratch is not first allocated behind the gate
    with Gate(any_stream) as gate:
        devbuf.copy(pinned, origin, stream=any_stream)
        if kind == "host":
            gate.open_soon()
        devbuf.copy(dst, pinned, cast=True, stream=any_stream)
    assert np.array_equal(read(dst), values)


def test_graph_converts_what_the_source_holds_at_each_replay(gpu, foreign):
    src = typed(np.zeros((600, 1000), "u2"), gpu, "pinned")
    dsts = [typed(np.zeros(shape, "f4"), gpu) for shape in [(600, 1000), (1000, 600)]]
    gpu.trim()
    with Graph(foreign) as graph:
        devbuf.copy_batch(dsts, [src, src.T], cast=True, stream=foreign)
    values = np.frombuffer(noise(src.nbytes), "u2").reshape(src.shape)
    devbuf.copy(src, values)
    graph.replay()
    graph.destroy()
    assert np.array_equal(read(dsts[0]), values) and np.array_equal(read(dsts[1]), values.T)
    assert gpu._report()["scratch_bytes"] == 0


def test_graph_cannot_convert_without_kernels(gpu):
    code = """
        import devbuf
        from support.driver import ForeignStream, Graph
        dst, src, stream = devbuf.Buffer(8).view("f8"), devbuf.Buffer(4).view("f4"), ForeignStream()
        with Graph(stream):
            try:
                devbuf.copy(dst, src, cast=True, stream=stream)
            except devbuf.CudaError as error:
                print(error.code, error)
    """
    assert output_of(code, DEVBUF_KERNELS="0").startswith("900 copy: cast=True cannot be used")
