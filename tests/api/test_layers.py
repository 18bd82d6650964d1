"""What a layer on top of devbuf relies on: progress, error.piece, paths, and an Array's methods."""

import collections.abc

import numpy as np
import pytest

import devbuf
from devbuf import Array, Buffer, copy_batch, safetensors
from support import MIB, noise
from support.conversions import read, typed

GRID = np.arange(24, dtype="f4").reshape(2, 3, 4)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(noise(8 * MIB))
    return tmp_path / "data"


def test_progress_rises_and_ends_at_the_total_once_the_bytes_have_landed(path, device):
    dst, small, calls = Buffer(8 * MIB, device), bytearray(3), []

    def progress(done, total):
        calls.append((done, total))
        assert done < total or dst.tobytes() == path.read_bytes()

    copy_batch([dst, small], [Buffer.open(path), b"abc"], progress=progress)
    done, totals = zip(*calls)
    assert set(totals) == {8 * MIB + 3} and list(done) == sorted(set(done))
    assert 0 < done[0] < done[-1] == totals[0] and small == b"abc"


@pytest.mark.parametrize("srcs", [[], [b""], [b"ab", b"cde"]])
def test_progress_without_a_file_is_called_once(srcs):
    calls, total = [], sum(map(len, srcs))
    copy_batch([bytearray(len(it)) for it in srcs], srcs, progress=lambda *it: calls.append(it))
    assert calls == [(total, total)]


def test_progress_can_end_the_call(path, device):
    with pytest.raises(ZeroDivisionError):
        copy_batch(Buffer(8 * MIB, device), Buffer.open(path), progress=lambda *_: 1 / 0)


def test_bad_progress_writes_nothing(device):
    dst = bytearray(1)
    with pytest.raises(TypeError, match="progress must be callable, not int"):
        copy_batch(dst, b"a", progress=1)
    with pytest.raises(ValueError, match="leave out stream"):
        copy_batch(dst, b"a", progress=print, stream=devbuf.Stream(device))
    assert dst == bytes(1)


def test_plain_bytes_stand_beside_a_conversion():
    half, raw, calls = np.zeros(GRID.shape, "f2"), bytearray(3), []
    dst, src = (Buffer.wrap(it).view("uint8") for it in (raw, b"abc"))
    copy_batch([half, dst], [GRID, src], cast=True, progress=lambda *it: calls.append(it))
    assert (half == GRID).all() and raw == b"abc" and calls == [(99, 99)]
    safetensors.load_into({"a": half, "b": raw}, {"a": -GRID, "b": b"xyz"}, cast=True)
    assert (half == -GRID).all() and raw == b"xyz"


class Broken:
    @property
    def __array_interface__(self):
        raise LookupError("its own")


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: copy_batch([bytearray(1), bytearray(2)], [b"a", b"b"]), ValueError),
        (lambda: copy_batch([bytearray(1), b"b"], [b"a", b"b"]), ValueError),
        (lambda: copy_batch([bytearray(1), bytearray(1)], [b"a", "b"]), TypeError),
        (lambda: copy_batch([bytearray(1), bytearray(1)], [b"a", Broken()]), LookupError),
        (lambda: devbuf.Batch([bytearray(1), bytearray(2)], [b"a", b"b"]), ValueError),
        (lambda: devbuf.gather(bytearray(2), [b"a", b"bc", b"d"]), ValueError),
        (lambda: devbuf.gather(np.zeros(48, "f2"), [GRID, b"a"], cast=True), TypeError),
        (lambda: devbuf.scatter([bytearray(1), None], b"ab"), TypeError),
    ],
)
def test_an_error_has_the_index_of_its_piece(call, error):
    with pytest.raises(error) as caught:
        call()
    assert caught.value.piece == 1


def test_an_error_of_the_whole_call_has_no_piece():
    with pytest.raises(ValueError, match="0 destinations") as caught:
        copy_batch([], [b"a"])
    assert not hasattr(caught.value, "piece")


def test_path(path, device, monkeypatch):
    with Buffer.open(path) as file:
        assert {file.path, file[1:].path, file.view("int16")[::2].path} == {str(path)}
    with pytest.raises(ValueError, match="closed"):
        _ = file.path
    monkeypatch.chdir(path.parent)
    assert Buffer.open(b"\xff", "x", nbytes=0).path == "\udcff"
    assert Buffer(1, device).path is None and Array(b"a").path is None


@pytest.mark.parametrize("key", [..., (1, 2), np.s_[:, ::-2], np.s_[:0], (0, 0, 0, ...)])
def test_an_array_measures_and_copies_itself_as_numpys_does(device, kind, key):
    array, model = typed(GRID, device, kind)[key].T, GRID[key].T
    assert (array.size, array.tobytes(), bool(array)) == (model.size, model.tobytes(), True)
    if model.ndim:
        assert len(array) == len(model)
    else:
        with pytest.raises(TypeError, match="no axes"):
            len(array)
    copied = array.copy_to()
    assert (copied.dtype, copied.shape, copied.kind) == (array.dtype, array.shape, array.kind)
    assert copied.c_contiguous and copied.device == array.device
    devbuf.fill(array, 0)
    assert copied.tobytes() == model.tobytes()


def test_copy_to_from_files_and_other_libraries(path, device):
    stored = Buffer.open(path).view("int16", (2, 3)).copy_to()
    assert (stored.kind, stored.path, stored.readonly) == ("host", None, False)
    assert stored.tobytes() == path.read_bytes()[:12]
    assert (np.asarray(Array(GRID.T).copy_to()) == GRID.T).all()
    assert Array(b"abc").copy_to().tobytes() == Array(b"abc").tobytes() == b"abc"
    assert Array(GRID[:0]).copy_to().shape == (0, 3, 4)
    dst, stream = typed(np.zeros_like(GRID), device), devbuf.Stream(device)
    assert Array(GRID).copy_to(dst, stream=stream) is dst
    assert (read(dst.copy_to(stream=stream)) == GRID).all()


def test_an_array_is_still_one_operand_and_no_sequence():
    array, dst = Array(GRID), np.zeros_like(GRID)
    assert not isinstance(array, (collections.abc.Sequence, collections.abc.Iterable))
    with pytest.raises(TypeError):
        iter(array)
    copy_batch([dst], array)
    assert (dst == GRID).all() and (np.array([array, array]) == GRID).all()
