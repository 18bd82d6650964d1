"""Host and pinned Buffers in the hands of the libraries that do input and output."""

import hashlib
import socket

import pytest

import devbuf
from support import holding, noise, output_of, zeros

DATA = noise(5000)
pytestmark = pytest.mark.parametrize("kind", ["host", "pinned"])


@pytest.mark.parametrize("buffering", [0, -1])
def test_files(device, kind, tmp_path, buffering):
    buffer = zeros(len(DATA) + 1, device, kind)
    (tmp_path / "data").write_bytes(holding(DATA, device, kind))
    with open(tmp_path / "data", "rb", buffering) as file:
        assert file.readinto(buffer[1:]) == len(DATA)
    assert buffer.tobytes() == b"\0" + DATA


def test_sockets(device, kind):
    buffer, (near, far) = zeros(len(DATA), device, kind), socket.socketpair()
    with near, far:
        near.sendall(holding(DATA, device, kind))
        assert far.recv_into(buffer, 0, socket.MSG_WAITALL) == len(DATA)
    assert buffer.tobytes() == DATA


def test_hashlib_sees_queued_work(device, kind):
    buffer = zeros(len(DATA), device, kind)
    buffer.copy_from(holding(DATA, device, kind), stream=devbuf.Stream(device))
    assert hashlib.sha256(buffer).digest() == hashlib.sha256(DATA).digest()


@pytest.mark.starts_programs
@pytest.mark.skip_under("tsan", reason="MPI crashes under it, also without devbuf")
def test_mpi4py(device, kind):
    pytest.importorskip("mpi4py")
    code = f"""
        from mpi4py import MPI
        from support import holding, noise, zeros
        sent, received = holding(noise(5000), None, {kind!r}), zeros(5000, None, {kind!r})
        MPI.COMM_SELF.Sendrecv(sent, 0, recvbuf=received)
        print(received.tobytes() == MPI.COMM_SELF.sendrecv(sent, 0).tobytes() == noise(5000))
    """
    assert output_of(code, DEVBUF_DEVICE=str(device)) == "True"
