"""Shared memory lives as long as its last user, whoever is killed, and only its owner gets it."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import devbuf
from devbuf import Buffer, _handover
from support import MIB, ON_TEST_DRIVER, SANITIZER, eventually, noise, output_of, python
from support.sharing import SHARED_KINDS, Peer, descriptors, shared

DATA = noise(1024)


@pytest.mark.parametrize("victim", ["send", "receive"])
def test_either_side_is_killed_at_each_step(device, victim):
    # A process takes far longer to start on a real GPU, and the steps are the same as on cpu.
    stride = 25 if SANITIZER or (device.is_cuda and not ON_TEST_DRIVER) else 1 + device.is_cuda
    result = python("-W", "ignore", "-m", "support.killing", device, "device", victim, stride)
    assert (result.returncode, result.stderr) == (0, "")
    got, refused = map(int, result.stdout.split())
    assert got >= 1 and refused >= 20 // stride


def test_memory_outlives_a_sender_that_is_killed(device):
    with Peer() as peer:
        peer(f"all = [shared({DATA!r}, '{device}', it) for it in SHARED_KINDS]")
        tokens = peer("[it.share() for it in all]")
        attached = [Buffer.attach(it) for it in tokens]
        peer.kill()
    assert [it.tobytes() for it in attached] == [DATA] * 3
    with pytest.raises(ValueError, match="has ended"):
        Buffer.attach(tokens[0])


def ends_well(*program):
    result = python("-W", "ignore", "-m", "support.lingering", *program)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr


@pytest.mark.parametrize(
    "program",
    [
        "read_slowly",
        "read_from_a_child_that_was_stopped",
        "read_a_pool_late",
        "send_inherited_memory_while_ending",
        "join_while_a_sibling_reads",
        "join_while_a_thread_reads",
        "abandon_one_queue_of_two",
    ],
)
@pytest.mark.forks_among_threads
@pytest.mark.sweep
@pytest.mark.starts_programs
def test_a_child_stays_until_its_handles_are_received(program):
    ends_well(program)


@pytest.mark.parametrize(
    "program", ["never_read", "die_without_reading", "abandon_a_queue", "terminate_a_pool"]
)
@pytest.mark.forks_among_threads
def test_a_child_does_not_stay_for_handles_that_nobody_will_receive(program):
    ends_well(program)


@pytest.mark.parametrize(
    "program", ["join_before_reading fork", "join_before_reading spawn", "end_without_reading"]
)
@pytest.mark.forks_among_threads
def test_a_child_does_not_keep_a_parent_waiting_that_only_joins_it(program):
    if SANITIZER == "tsan":
        pytest.skip("the sanitizer has a thread that is always at work")
    with subprocess.Popen(["sh", "-c", "cat; true"], stdin=subprocess.PIPE) as waiting:
        task = Path(f"/proc/{waiting.pid}/task/{waiting.pid}")
        told = (task / "wchan").exists() and (task / "children").exists()
        if not (told and eventually(lambda: (task / "wchan").read_text() == "do_wait")):
            pytest.skip("this kernel does not say what a process waits for")
    ends_well(*program.split())


@pytest.mark.starts_programs
@pytest.mark.forks_among_threads
def test_the_worker_of_an_abandoned_data_loader_ends_by_itself():
    pytest.importorskip("torch")
    ends_well("abandon_a_data_loader")


@pytest.mark.forks_among_threads
def test_the_sender_frees_what_a_pool_never_received():
    ends_well("leave_a_pool_with_tasks_queued")


@pytest.mark.skip_under("old qemu", reason="it misreports memory use")
@pytest.mark.timeout(300)  # a real driver is slow while other tests make contexts
def test_a_thousand_rounds_leave_both_sides_as_they_were(device):
    code = """
        import faulthandler, multiprocessing, devbuf
        from support import eventually, resident_bytes
        from support.sharing import SHARED_KINDS, descriptors, traces

        def held():
            devbuf.default_device().trim()
            in_use = [it["in_use"] for it in devbuf.default_device().stats().values()]
            return traces(), len(descriptors()), len(devbuf._handover.offers), in_use

        def play(pipe, first):
            for number in range(1020):
                faulthandler.dump_traceback_later(90, exit=True)  # tells a hang from slowness
                if number == 20:
                    pipe.send(None), pipe.recv()
                    before, resident = held(), resident_bytes()
                if number % 2 == first:
                    kind = SHARED_KINDS[number % 3]
                    buffer = devbuf.Buffer(1 << 16, kind=kind, shareable=True)
                    buffer.fill(number % 256)
                    pipe.send(buffer.share() if number % 5 == 0 else buffer)
                    pipe.recv()
                else:
                    buffer = pipe.recv()
                    buffer = devbuf.Buffer.attach(buffer) if number % 5 == 0 else buffer
                    assert buffer[-1:].tobytes()[0] == number % 256
                    pipe.send(None)
                del buffer
            assert eventually(lambda: held() <= before), (held(), before)
            return resident_bytes() - resident

        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=play, args=(theirs, 0))
        child.start()
        theirs.close()
        print(play(ours, 1))
        child.join()
        assert child.exitcode == 0
    """
    growth = int(output_of(code, timeout=280, DEVBUF_DEVICE=str(device)))
    assert SANITIZER or growth < 8 * MIB


def test_a_forked_child_fills_pinned_memory_and_keeps_nothing_else(gpu):
    code = """
        import os, numpy, devbuf
        from support.sharing import descriptors, shared, traces
        batch, on_gpu = shared(bytes(8), 0, "pinned"), shared(b"gpu", 0)
        token, kept = on_gpu.share(), devbuf._native._arguments_to_send(on_gpu)[0].memory
        listener = os.readlink(f"/proc/self/fd/{devbuf._handover._listeners[0].socket.fileno()}")
        if os.fork() == 0:
            assert kept.descriptor == -1 and listener not in descriptors()
            numpy.asarray(batch)[:2] = 1
            batch[2:4].fill(2)
            devbuf.gather(batch[4:], [b"ab", numpy.frombuffer(b"cd", "u1")])
            for refused in (on_gpu.share, lambda: devbuf.Buffer.attach(token)):
                try:
                    refused()
                except devbuf.CudaError as error:
                    print(error.code)
            before = traces()
            batch.close()
            print(before - traces(), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
        print(batch.copy_to(devbuf.Buffer(8, 0)).tobytes(), devbuf.Buffer.attach(token).tobytes())
    """
    assert output_of(code).split() == ["3", "3", "2", r"b'\x01\x01\x02\x02abcd'", "b'gpu'"]


@pytest.mark.parametrize("kind", SHARED_KINDS)
def test_descriptors_are_closed_on_exec_and_host_memory_cannot_be_resized(device, kind):
    buffer = shared(DATA, device, kind)
    number = devbuf._native._arguments_to_send(buffer)[0].memory.descriptor
    assert fcntl.fcntl(number, fcntl.F_GETFD) == fcntl.FD_CLOEXEC
    if buffer.kind != "device":
        with pytest.raises(PermissionError):
            os.ftruncate(number, 0)


def test_memory_that_could_shrink_is_not_mapped(tmp_path):
    facts = devbuf._native._arguments_to_send(shared(DATA, "cpu"))[0].memory.facts
    with open(tmp_path / "file", "w+b") as file:
        file.truncate(os.sysconf("SC_PAGESIZE"))
        with pytest.raises(ValueError, match="not sealed"):
            devbuf._native._map_shared(file.fileno(), facts)
        with pytest.raises(ValueError, match="another version"):
            devbuf._native._map_shared(file.fileno(), facts + b"more")


def test_clients_that_stall_hold_up_nobody_and_use_few_descriptors():
    buffer = shared(DATA, "cpu")
    name, secret = _handover.parse(buffer.share())
    before, crowd = len(descriptors()), 2 * _handover.MOST_SILENT
    with contextlib.ExitStack() as stack:
        for number in range(crowd):
            client = stack.enter_context(_handover.new_socket())
            client.connect(f"\0{name}")
            if number < 3:  # these never read their answer
                client.send([secret, b"", b"x" * 9999][number])
        assert Buffer.attach(buffer.share()).tobytes() == DATA
        assert len(descriptors()) <= before + crowd + _handover.MOST_SILENT + 1
    assert eventually(lambda: len(descriptors()) <= before)
    assert _handover._listeners[0].socket.family == socket.AF_UNIX


def test_a_sender_that_is_stopped_gives_a_timeout(monkeypatch):
    with Peer() as peer:
        peer("it = shared(b'bytes', 'cpu')")
        token = peer("it.share()")
        peer.process.send_signal(signal.SIGSTOP)
        os.waitpid(peer.process.pid, os.WUNTRACED)
        with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="no answer"):
            patch.setattr(_handover, "PATIENCE", 0.05)
            try:
                Buffer.attach(token)
            finally:
                peer.process.send_signal(signal.SIGCONT)
        assert Buffer.attach(token).tobytes() == b"bytes"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_nothing():
    buffer = shared(DATA, "cpu")
    attach = f"Buffer.attach({buffer.share()!r}).tobytes()"
    with Peer() as peer:
        assert peer(attach) == DATA
        peer("os.seteuid(65534)")
        assert "PermissionError" in peer(attach)
        # The sender makes the same check, for a client that leaves its own out.
        peer("devbuf._handover.user_of, devbuf._handover.PATIENCE = lambda _: 65534, 0.1")
        assert "no answer" in peer(attach)


def test_a_receiver_without_descriptors_says_so():
    buffer = shared(DATA, "cpu")
    with Peer() as peer:
        peer("import resource, devbuf._sharing; limits = resource.getrlimit(7)")
        peer("resource.setrlimit(7, (len(descriptors()) + 1, limits[1]))")
        assert "Errno 24" in peer(f"Buffer.attach({buffer.share()!r})")
        peer("resource.setrlimit(7, limits)")
        assert peer(f"Buffer.attach({buffer.share()!r}).tobytes()") == DATA


def test_the_gpu_has_its_memory_back_after_the_last_user(driver):
    devbuf.Device(0).trim()
    before = driver.bytes_in_use(), driver.handles_and_reservations()
    buffer, stream = shared(DATA, 0), devbuf.Stream(0)
    attached = Buffer.attach(buffer.share())
    with driver.stalled():
        attached.fill(1, stream=stream)
        for each in (buffer, attached):
            each.close()
        assert driver.bytes_in_use() > before[0]
    stream.synchronize()
    assert eventually(lambda: (driver.bytes_in_use(), driver.handles_and_reservations()) <= before)
