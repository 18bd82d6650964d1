"""The stored forms of Buffer and Array, and the libraries that carry them."""

import base64
import copy
import json
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import devbuf
from support import ROOT, holding, noise, output_of
from support.driver import Gate

DATA = noise(1000)


def facts(buffer):
    return buffer.tobytes(), buffer.kind, buffer.device, buffer.readonly


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("part", [slice(None), slice(3, 10), slice(0)])
def test_round_trip_is_an_equal_and_separate_buffer(device, kind, protocol, part):
    buffer = holding(DATA, device, kind)[part]
    loaded = pickle.loads(pickle.dumps(buffer, protocol))
    assert facts(loaded) == facts(buffer)
    loaded.fill(0)
    assert buffer.tobytes() == DATA[part]


@pytest.mark.parametrize("protocol", [4, 5])
def test_read_only_stays_so(protocol):
    buffer = devbuf.Buffer.wrap(DATA)
    assert facts(pickle.loads(pickle.dumps(buffer, protocol))) == facts(buffer)


@pytest.mark.parametrize("received", [bytes, bytearray, lambda it: it])
def test_bytes_travel_out_of_band(device, kind, received):
    buffer, frames = holding(DATA, device, kind), []
    stored = pickle.dumps(buffer, 5, buffer_callback=frames.append)
    assert len(stored) < 200 and [bytes(it) for it in frames] == [DATA]
    assert facts(pickle.loads(stored, buffers=map(received, frames))) == facts(buffer)


def test_host_memory_is_not_copied_out_of_band():
    buffer, frames = holding(DATA, "cpu"), []
    stored = pickle.dumps(buffer, 5, buffer_callback=frames.append)
    assert pickle.loads(stored, buffers=frames).ptr == buffer.ptr


def test_copies_are_separate(device):
    buffer = holding(DATA, device)
    copies = [copy.copy(buffer), copy.deepcopy(buffer)]
    buffer.fill(0)
    assert [it.tobytes() for it in copies] == [DATA, DATA]


@pytest.mark.parametrize("kind", ["device", "pinned"])
def test_pickle_comes_after_queued_work(gpu, kind):
    buffer, stream = holding(DATA, gpu, kind), devbuf.Stream(gpu)
    with Gate(stream) as gate:
        buffer.fill(7, stream=stream)
        gate.open_soon()
        stored = pickle.dumps(buffer, 5)
    assert pickle.loads(stored).tobytes() == b"\7" * len(DATA)


def released(name):
    """Loads what commit 9fd74a9 wrote, under pickle protocols 0, 2, 4 and 5."""
    stored = json.loads((ROOT / "tests/api/released_pickles.json").read_text())
    return [pickle.loads(base64.b64decode(stored[f"{name} {it}"])) for it in (0, 2, 4, 5)]


@pytest.mark.parametrize("name", ["host", "readonly"])
def test_released_host_pickles_open(name):
    expected = b"\0devbuf\xff", "host", devbuf.Device("cpu"), name == "readonly"
    assert list(map(facts, released(name))) == [expected] * 4


@pytest.mark.parametrize("kind", ["device", "pinned", "managed"])
def test_released_gpu_pickles_open(gpu, kind):
    assert list(map(facts, released(kind))) == [(b"\0devbuf\xff", kind, gpu, False)] * 4


def test_released_ssize_array_pickles_open():
    assert released("SsizeArray") == [devbuf.SsizeArray([0, -1, 2**63 - 1, -(2**63)])] * 4


def test_format_version_1_still_opens():
    stored = (
        b"\x80\x03cbuiltins\ngetattr\ncdevbuf\nBuffer\nX\x05\x00\x00\x00_load\x86R"
        b"K\x01(K\x03X\x03\x00\x00\x00cpuX\x04\x00\x00\x00host\x89tC\x03abc\x87R."
    )
    loaded = pickle.loads(stored)
    assert facts(loaded) == (b"abc", "host", devbuf.Device("cpu"), False)
    assert loaded.__reduce_ex__(3)[1] == (1, (3, "cpu", "host", False), b"abc")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2, (3, "cpu", "host", False), b"abc"), "format version 2, .* upgrade devbuf"),
        ((1, (3, "cpu", "host"), b"abc"), "damaged"),
        ((1, (4, "cpu", "host", False), b"abc"), "of 4 bytes, but its data has 3"),
        ((1, (3, "cuda:99", "device", False), b"abc"), "pickle is of device memory on cuda:99: "),
    ],
)
def test_load_says_what_is_wrong(arguments, message):
    with pytest.raises((ValueError, devbuf.CudaError), match=message):
        devbuf.Buffer._load(*arguments)


def test_closed_buffer_is_refused():
    with devbuf.Buffer(1, "cpu") as buffer:
        pass
    with pytest.raises(ValueError, match="closed"):
        pickle.dumps(buffer)


JUNK = st.none() | st.integers() | st.text(max_size=4) | st.binary(max_size=4) | st.tuples()
FIELDS = [st.integers(0, 2), st.just("cpu"), st.sampled_from(["host", "device"]), st.booleans()]


@given(st.just(1) | JUNK, st.tuples(*(it | JUNK for it in FIELDS)) | JUNK, JUNK)
def test_any_stored_form_loads_whole_or_is_refused(version, header, data):
    try:
        loaded = devbuf.Buffer._load(version, header, data)
    except (TypeError, ValueError, OverflowError, devbuf.CudaError) as error:
        assert str(error).startswith("Buffer._load: ")
    else:
        assert (loaded.tobytes(), loaded.nbytes, loaded.readonly) == (data, header[0], header[3])


def array_facts(array):
    content = bytearray(array.nbytes)
    devbuf.copy(content, array)
    return content, array.dtype, array.shape, array.kind, array.device, array.readonly


@pytest.mark.parametrize("protocol", [0, 4, 5])
def test_an_array_loads_equal_separate_and_in_c_order(device, kind, protocol):
    buffer = holding(DATA, device, kind)
    table = buffer.view("bfloat16", (20, 25))
    arrays = [devbuf.Array(buffer), table, table.T, table[::-3, 2:], table[1, 2], table[:0]]
    arrays += [buffer.view(it) for it in (">i4", "datetime64[ms]", "V10", "<U2", "bool", "c8")]
    expected = list(map(array_facts, arrays))
    loaded = pickle.loads(pickle.dumps(arrays, protocol))
    buffer.fill(0)
    assert list(map(array_facts, loaded)) == expected and all(it.c_contiguous for it in loaded)


@pytest.mark.parametrize("protocol", [4, 5])
def test_an_array_over_another_librarys_memory_loads_without_it(protocol):
    for theirs in (DATA, np.arange(6.0).reshape(2, 3).T, np.broadcast_to(np.int8(1), (2, 2))):
        array = devbuf.Array(theirs)
        stored = pickle.dumps(array, protocol)
        assert b"numpy" not in stored and array_facts(pickle.loads(stored)) == array_facts(array)


def test_an_array_of_plain_bytes_stays_untyped():
    with pytest.raises(TypeError, match="type"):
        devbuf.copy(np.zeros(2, "f4"), copy.copy(devbuf.Array(b"ab")), cast=True)


def test_array_format_version_1_still_opens():
    stored = (
        b"\x80\x03cbuiltins\ngetattr\ncdevbuf\nArray\nX\x05\x00\x00\x00_load\x86R"
        b"(K\x01(K\x04X\x03\x00\x00\x00cpuX\x04\x00\x00\x00host\x89t"
        b"X\x05\x00\x00\x00int16K\x02K\x01\x86\x86C\x04\x01\x00\x02\x00tR."
    )
    loaded = pickle.loads(stored)
    assert np.asarray(loaded).tolist() == [[1], [2]]
    arguments = 1, (4, "cpu", "host", False), ("int16", (2, 1)), b"\1\0\2\0"
    assert loaded.__reduce_ex__(3)[1] == arguments


@pytest.mark.parametrize(
    ("version", "layout", "message"),
    [
        (2, ("int16", (2,)), "format version 2"),
        (1, ("int16",), "damaged"),
        (1, ("int16", (3,)), "needs 6 bytes, but it has 4"),
        (1, ("int17", (2,)), "int17"),
        (1, ("int16", (-2, -1)), "negative"),
    ],
)
def test_an_arrays_load_says_what_is_wrong(version, layout, message):
    with pytest.raises((ValueError, TypeError), match=message):
        devbuf.Array._load(version, (4, "cpu", "host", False), layout, b"abcd")


@pytest.mark.starts_programs
def test_multiprocessing_carries_a_buffer(device):
    buffer = holding(DATA, device)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert facts(pool.submit(copy.copy, buffer).result()) == facts(buffer)


@pytest.mark.starts_programs
def test_dask_carries_a_buffer(device):
    pytest.importorskip("distributed")
    code = """
        import copy, devbuf, distributed, logging
        from support import holding, noise
        buffer = holding(noise(1 << 20), None)
        options = dict(host="127.0.0.1", dashboard_address=None, silence_logs=logging.CRITICAL)
        with distributed.LocalCluster(n_workers=1, **options) as it, it.get_client() as client:
            back = client.submit(copy.copy, client.scatter(buffer)).result()
        print(back.device, back.tobytes() == noise(1 << 20))
    """
    assert output_of(code, DEVBUF_DEVICE=str(device)) == f"{device} True"
