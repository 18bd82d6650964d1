"""Buffer.open, and files as operands."""

import asyncio
import codecs
import contextlib
import errno
import fcntl
import gzip
import io
import os
import pickle
import resource
import signal
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import devbuf
from devbuf import Buffer
from support import KIB, MIB, eventually, holding, noise, output_of, zeros
from support.conversions import converted, read, typed
from support.disk import file_of
from support.driver import ForeignStream, Graph

DATA = noise(10_000)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return tmp_path / "data"


def test_a_file_is_a_buffer(path):
    with Buffer.open(path) as file:
        assert (file.kind, file.nbytes, file.readonly) == ("file", len(DATA), True)
        assert file.device == devbuf.Device("cpu") and str(path) in repr(file)
        assert file[5:50][1:].tobytes() == DATA[6:50]
        copy, array = file.copy_to(), file.view("int16", (50, -1))[::-2, 3]
    assert (copy.kind, copy.readonly, bytes(copy)) == ("host", False, DATA)
    assert (array.kind, array.cuda, file.closed) == ("file", False, True)
    assert np.array_equal(read(array), np.frombuffer(DATA, "i2").reshape(50, -1)[::-2, 3])


@pytest.mark.parametrize("spell", [str, os.fsencode, lambda it: it])
def test_any_path_will_do(tmp_path, spell):
    path = tmp_path / os.fsdecode(b"caf\xc3\xa9 \xff")
    path.write_bytes(b"abc")
    with Buffer.open(spell(path), "rb") as file:
        assert file.tobytes() == b"abc" and "caf" in repr(file) + repr(file.view("u1"))
    path.unlink()
    with pytest.raises(FileNotFoundError) as caught:
        Buffer.open(spell(path))
    assert caught.value.filename == str(path)


def test_modes(path, tmp_path):
    with pytest.raises(ValueError, match="read-only"):
        Buffer.open(path).fill(0)
    with Buffer.open(path, "r+", nbytes=4) as file:
        file.fill(b"ab")
    assert path.read_bytes() == b"abab" + DATA[4:]
    with pytest.raises(FileExistsError):
        Buffer.open(path, "x", nbytes=1)
    for mode, target in [("w", path), ("w", tmp_path / "a"), ("x", tmp_path / "b")]:
        with Buffer.open(target, mode, nbytes=5) as file:
            file[1:3].copy_from(b"hi")
            assert file.tobytes() == b"\0hi\0\0"
        assert target.read_bytes() == b"\0hi\0\0"


def test_space_is_reserved(tmp_path):
    Buffer.open(tmp_path / "new", "x", nbytes=MIB).close()
    assert (tmp_path / "new").stat().st_blocks * 512 >= MIB


def test_an_empty_file(tmp_path, device):
    with Buffer.open(tmp_path / "new", "w", nbytes=0) as file:
        file.copy_from(Buffer(0, device))
        file.flush()
        assert (file.tobytes(), len(file.copy_to())) == (b"", 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mode": "a"}, ValueError, "unknown mode 'a'"),
        ({"mode": 1}, TypeError, "mode"),
        ({"mode": "w"}, ValueError, "need nbytes"),
        ({"mode": "w", "nbytes": -1}, ValueError, "nbytes"),
        ({"mode": "w", "nbytes": 1 << 48}, ValueError, "the most is"),
        ({"nbytes": len(DATA) + 1}, ValueError, "has 10000 bytes, but nbytes is 10001"),
    ],
)
def test_a_refused_opening_leaves_the_file_alone(path, options, error, message):
    with pytest.raises(error, match=message):
        Buffer.open(path, **options)
    assert path.read_bytes() == DATA


def test_what_is_no_plain_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for special in (tmp_path / "pipe", "/dev/null"):
        with pytest.raises(ValueError, match="a pipe, a socket or a device"):
            Buffer.open(special)
    with pytest.raises(IsADirectoryError):
        Buffer.open(tmp_path)
    with gzip.open(tmp_path / "packed", "wb") as packed:
        for other in (packed, io.BytesIO(b"a"), None, 1.5, True):
            with pytest.raises(TypeError):
                Buffer.open(other)
    with tarfile.open(tmp_path / "tar", "w") as archive:
        archive.add(tmp_path / "packed", "member")
    with gzip.open(tmp_path / "packed") as packed, tarfile.open(tmp_path / "tar") as archive:
        wrappers = [io.BufferedReader, io.TextIOWrapper, codecs.getreader("utf8")]
        for other in [*(wrap(packed) for wrap in wrappers), archive.extractfile("member")]:
            with pytest.raises(TypeError, match="not those of a plain file"):
                Buffer.open(other)
    with pytest.raises(OSError, match="Bad file descriptor"):
        Buffer.open(1 << 20)


def test_an_open_file_is_flushed_and_otherwise_left_as_it_is(path):
    with open(path, "r+b") as theirs:
        theirs.write(b"buffered")
        with Buffer.open(theirs, "r+") as file, Buffer.open(theirs.fileno()) as again:
            file[8:12].copy_from(b"more")
            assert again[:12].tobytes() == b"bufferedmore"
        assert os.lseek(theirs.fileno(), 0, os.SEEK_CUR) == 8
        kept = Buffer.open(theirs)
    assert kept[12:].tobytes() == DATA[12:]


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [("ab", "r+", "appending"), ("rb", "r+", "not open for writing"), ("r+b", "x", "already")],
)
def test_an_open_file_must_suit_the_mode(path, theirs, ours, message):
    with open(path, theirs) as file, pytest.raises(ValueError, match=message):
        Buffer.open(file, ours, nbytes=1)
    assert path.read_bytes() == DATA


def test_w_is_refused_while_another_buffer_has_the_inode(path, tmp_path):
    os.link(path, tmp_path / "alias")
    with Buffer.open(path) as file:
        view = file.view("u1")
    with pytest.raises(ValueError, match="is open in another Buffer"):
        Buffer.open(tmp_path / "alias", "w", nbytes=1)
    assert path.read_bytes() == DATA
    del view
    assert Buffer.open(tmp_path / "alias", "w", nbytes=1).tobytes() == b"\0"


def test_descriptors_are_given_back(path):
    def count():
        return len(os.listdir("/proc/self/fd"))

    before = count()
    for _ in range(3000):
        assert Buffer.open(path).view("u1")[1:].nbytes
    assert eventually(lambda: count() <= before)


@pytest.mark.parametrize("describe", [lambda file: file, lambda file: file.view("f4")])
def test_a_file_has_no_address(path, describe):
    operand = describe(Buffer.open(path))
    for use in (lambda: operand.ptr, lambda: memoryview(operand), operand.__dlpack__):
        with pytest.raises(BufferError, match=r"copy_to\(\)"):
            use()
    with pytest.raises(TypeError, match=r"copy_to\(\)"):
        np.asarray(operand)
    with pytest.raises(TypeError):
        pickle.dumps(operand)
    with pytest.raises(ValueError, match="file"):
        Buffer.pin(operand)
    assert not hasattr(operand, "__cuda_array_interface__")
    assert not hasattr(operand, "__array_interface__")
    assert Buffer.wrap(devbuf.Array(operand, hold=False)).tobytes() == DATA


def test_flush_does_nothing_to_memory(device, kind):
    buffer = holding(b"abc", device, kind)
    buffer.flush()
    assert buffer.tobytes() == b"abc"


@pytest.mark.parametrize("on_stream", [False, True])
def test_every_operation(path, device, kind, on_stream):
    file, memory = Buffer.open(path, "r+"), zeros(len(DATA), device, kind)
    how = {"stream": devbuf.Stream(device) if on_stream else None}
    model = bytearray(DATA)
    devbuf.copy(memory, file, **how)
    devbuf.fill(file[:30], b"abc", **how)
    devbuf.gather(file[40:], [memory[:5], b"xy", file[9000:9003]], **how)
    devbuf.scatter([memory[100:102], file[60:63]], file[200:], **how)
    devbuf.copy_batch([file[70:72], memory[:2]], [memory[300:302], file[400:402]], **how)
    devbuf.copy_blocks(file.view("V10"), [99, 50], memory.view("V10"), [70, 71], **how)
    file.close()
    model[:30], model[40:50] = b"abc" * 10, DATA[:5] + b"xy" + DATA[9000:9003]
    model[60:63], model[70:72] = DATA[202:205], DATA[300:302]
    model[990:1000], model[500:510] = DATA[700:710], DATA[710:720]
    assert path.read_bytes() == model
    assert memory.tobytes() == DATA[400:402] + DATA[2:100] + DATA[200:202] + DATA[102:]


def test_conversion_both_ways(tmp_path, device, kind):
    values = np.random.default_rng(0).normal(size=(300, 70)).astype("f4")
    stored = file_of(tmp_path / "a", b"." + values.tobytes())[1:].view("float32", values.shape)
    narrow = typed(converted(values.T * 0, "bfloat16"), device, kind)
    devbuf.copy(narrow, stored.T, cast=True)
    assert np.array_equal(read(narrow), converted(values.T, "bfloat16"))
    devbuf.copy(stored.T, narrow, cast=True)
    assert np.array_equal(read(stored), converted(converted(values, "bfloat16"), "float32"))


@pytest.mark.parametrize("shift", [-4097, -1, 1, 4097])
def test_overlap_goes_by_inode(tmp_path, shift):
    data, start, size = noise(MIB), 5000, MIB - 10_000
    first = file_of(tmp_path / "a", data)
    os.link(tmp_path / "a", tmp_path / "b")
    second = Buffer.open(tmp_path / "b")
    first[start + shift :][:size].copy_from(second[start:][:size])
    expected = data[: start + shift] + data[start:][:size] + data[start + shift + size :]
    assert (tmp_path / "a").read_bytes() == expected


def test_offsets_past_32_bits(tmp_path, device):
    with open(tmp_path / "sparse", "w+b") as theirs:
        theirs.truncate(5 << 30)
        rows = Buffer.open(theirs, "r+").view("u1", (5, 1 << 30))[:, 7:11]
        devbuf.copy(rows, holding(DATA[:20], device))
        assert os.pread(theirs.fileno(), 6, (4 << 30) + 6) == b"\0" + DATA[16:20] + b"\0"
    assert read(rows).tobytes() == DATA[:20]


@pytest.mark.parametrize("source", ["pageable", "device", "pinned"])
def test_aio(tmp_path, device, source):
    data = noise(3 * MIB + 5)
    file = Buffer.open(tmp_path / "log", "x", nbytes=len(data) + 4)
    piece = data if source == "pageable" else holding(data, device, source)
    back = bytearray(len(data)) if source == "pageable" else zeros(len(data), device, source)

    async def main():
        writer, reader = devbuf.aio.Writer(file), devbuf.aio.Reader(file)
        assert await asyncio.gather(writer.write(b"head"), writer.write(piece)) == [4, len(data)]
        assert await reader.read([bytearray(4), back]) == len(data) + 4
        memory = zeros(6, device)
        await devbuf.aio.Writer(memory).write([file[:4], b"!!"])
        assert memory.tobytes() == b"head!!"

    asyncio.run(main())
    assert (tmp_path / "log").read_bytes() == b"head" + data
    assert Buffer.wrap(back).tobytes() == data


@pytest.mark.parametrize("direction", ["read", "write"])
def test_a_file_that_has_shrunk(path, device, direction):
    file, memory = Buffer.open(path, "r+"), zeros(len(DATA), device)
    os.truncate(path, 100)
    with pytest.raises(OSError, match="has shrunk") as caught:
        devbuf.copy(*((memory, file) if direction == "read" else (file, memory)))
    assert (caught.value.errno, caught.value.filename) == (errno.EIO, str(path))
    assert (memory.tobytes(), path.read_bytes()) == (bytes(len(DATA)), DATA[:100])
    assert file[:100].tobytes() == DATA[:100]


def test_a_limit_on_file_size_is_an_error_and_leaves_no_file(tmp_path):
    code = f"""
        import devbuf, os, resource
        resource.setrlimit({resource.RLIMIT_FSIZE}, (1000, 1000))
        try:
            devbuf.Buffer.open({str(tmp_path / "new")!r}, "w", nbytes=2000)
        except OSError as error:
            print(error.errno, os.listdir({str(tmp_path)!r}))
    """
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # as Python has it
    assert output_of(code) == f"{errno.EFBIG} []"


@pytest.mark.parametrize("nbytes", [2000, 100 << 40])
def test_w_leaves_the_old_file_alone_if_the_size_is_refused(path, nbytes):
    code = f"""
        import devbuf, resource
        resource.setrlimit({resource.RLIMIT_FSIZE}, (1000, 1000))
        try:
            devbuf.Buffer.open({str(path)!r}, "w", nbytes={nbytes})
        except OSError as error:
            print(error.errno)
    """
    assert (output_of(code), path.read_bytes()) == (str(errno.EFBIG), DATA)


LEASE_HOLDER = f"""
import fcntl, os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
with open(sys.argv[1]) as file:
    fcntl.fcntl(file, {fcntl.F_SETLEASE}, {fcntl.F_RDLCK})
    print("held", flush=True)
    signal.sigwait([signal.SIGIO])
    os.kill(int(sys.argv[2]), signal.SIGUSR1)
    sys.stdin.read()
"""


@pytest.mark.parametrize("interrupted", [False, True])
def test_opening_waits_for_another_process_to_give_up_its_lease(path, interrupted):
    def asked_to_give_up(*_):
        if interrupted:
            raise KeyError
        holder.stdin.close()

    command = [sys.executable, "-S", "-c", LEASE_HOLDER, path, str(os.getpid())]
    before = signal.signal(signal.SIGUSR1, asked_to_give_up)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            if not holder.stdout.readline():
                pytest.skip("the file system has no leases")
            with pytest.raises(KeyError) if interrupted else contextlib.nullcontext():
                assert Buffer.open(path, "r+").tobytes() == DATA
        finally:
            holder.kill()
            holder.wait()
            signal.signal(signal.SIGUSR1, before)


def test_capture_is_refused(path, foreign):
    file, memory = Buffer.open(path), zeros(len(DATA), "cuda:0")
    with Graph(ForeignStream(foreign.handle)) as graph:
        with pytest.raises(devbuf.CudaError, match="read it into a pinned Buffer"):
            memory.copy_from(file, stream=foreign)
        memory.fill(1, stream=foreign)
    graph.replay()
    graph.destroy()
    assert memory.tobytes() == b"\1" * len(DATA)


def test_a_file_is_done_with_on_return_from_an_external_stream(tmp_path, foreign):
    data = noise(300 * KIB)
    file, memory = file_of(tmp_path / "a", data), zeros(len(data), "cuda:0")
    memory.copy_from(file, stream=foreign)
    (tmp_path / "a").write_bytes(bytes(len(data)))
    file.copy_from(memory, stream=foreign)
    assert (tmp_path / "a").read_bytes() == data


def test_host_memory_and_files_start_no_driver(path):
    code = f"""
        import devbuf
        devbuf.Buffer.open({str(path)!r}).copy_to()
        print("libcuda" in open("/proc/self/maps").read())
    """
    assert output_of(code) == "False"
