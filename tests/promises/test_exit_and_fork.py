"""Each way in which a process forks or ends: the right output, no message and no hang."""

import concurrent.futures
import os
import textwrap

import pytest

from support import ON_TEST_DRIVER, SANITIZER, python, slow

BUSY_THREADS = """
    import threading, time, devbuf
    stream, buffer = devbuf.Stream(), devbuf.Buffer(1 << 22)

    def spin(work, started):
        while True:
            work()
            started.set()

    def pieces():
        time.sleep(0.0001)
        yield bytearray(9)

    # Each has bytes of its own, or they would race on them.
    a, b, c = (devbuf.Buffer(1 << 22) for _ in range(3))
    works = [lambda: a.fill(1), b.tobytes, lambda: devbuf.gather(c, pieces())]
    works += [lambda: devbuf.Buffer(4096).fill(1, stream=stream), stream.synchronize]
    for work, started in [(it, threading.Event()) for it in works]:
        threading.Thread(target=spin, args=[work, started], daemon=True).start()
        started.wait()
"""

# Each prints "ok". These run on cpu and on a GPU.
ANYWHERE = {
    "exit after a thread used a device": """
        import threading, devbuf
        class Mine(bytearray):
            pass
        thread = threading.Thread(target=lambda: devbuf.Buffer(8).copy_from(Mine(8)))
        thread.start()
        thread.join()
        print("ok")
    """,
    "exit with work in flight and exports alive": """
        import asyncio, devbuf
        stream, buffer = devbuf.Stream(), devbuf.Buffer(3 << 23)
        # The three streams have no order, so each has bytes of its own.
        a, b, c = (buffer[it << 23 : (it + 1) << 23] for it in range(3))
        pinned = devbuf.Buffer.pin(bytearray(1 << 23))
        exports = memoryview(pinned), buffer.__dlpack__(), devbuf.Array(pinned)
        async def main():
            devbuf.aio.Writer(a).write(bytes(1 << 23))
            devbuf.aio.Reader(b).read(bytearray(1 << 23))
        asyncio.run(main())
        c.copy_from(pinned, stream=stream)
        print("ok")
    """,
    "exit with daemon threads inside calls": textwrap.dedent(BUSY_THREADS)
    + textwrap.dedent("""
        buffer.copy_from(devbuf.Buffer.pin(bytearray(1 << 22)), stream=stream)
        print("ok")
    """),
    "calls from exit handlers and finalisers": """
        import atexit, os
        class Last:
            def __del__(self, write=os.write):
                self.buffer.copy_from(self.data, stream=self.stream)
                write(1, self.buffer.tobytes()[-2:])
        atexit.register(lambda: devbuf.Buffer.pin(bytearray(1 << 20)).copy_to(last.buffer))
        import devbuf
        last = Last()
        last.buffer, last.stream = devbuf.Buffer(1 << 20), devbuf.Stream()
        last.data = b"ok" * (1 << 19)
    """,
    "a last save in an exit handler that was registered first": """
        import asyncio, atexit
        async def save():
            back = bytearray(1 << 22)
            await devbuf.aio.Reader(buffer).read(back)
            print(back[-2:].decode())
        atexit.register(lambda: asyncio.run(save()))
        import devbuf, devbuf.aio
        buffer = devbuf.Buffer(1 << 22)
        buffer.fill(b"ok")
    """,
    "exit with a daemon thread that is writing": """
        import asyncio, atexit, threading, time
        class Linger:
            def __del__(self, sleep=time.sleep):
                sleep(0.05)
        import devbuf
        atexit.register(id, Linger())  # dropped just after devbuf has stopped
        async def write():
            while True:
                await devbuf.aio.Writer(devbuf.Buffer(1 << 20)).write(bytes(1 << 20))
                started.set()
        started = threading.Event()
        threading.Thread(target=asyncio.run, args=[write()], daemon=True).start()
        started.wait()
        print("ok")
    """,
    "deleters from native threads and C exit handlers": """
        import atexit, ctypes, devbuf
        from support.producers import USED_NAME, read_capsule, rename_capsule
        libc, thread, detached = ctypes.CDLL(None), ctypes.c_void_p(), (ctypes.c_long * 16)()
        assert libc.pthread_attr_init(detached) == 0
        assert libc.pthread_attr_setdetachstate(detached, 1) == 0  # nobody is left to join them
        def take(buffer):
            capsule = buffer.__dlpack__(max_version=(1, 0))
            managed = read_capsule(capsule)
            rename_capsule(capsule, USED_NAME)
            return managed.deleter, ctypes.byref(managed)
        for make in (lambda: devbuf.Buffer(8), lambda: devbuf.Buffer.pin(bytearray(8))):
            # Any library handle will do. With none, ThreadSanitizer drops the argument.
            libc.__cxa_atexit(*take(make()), ctypes.byref(thread))
            atexit.register(libc.pthread_create, ctypes.byref(thread), detached, *take(make()))
        print("ok")
    """,
    "fork before first use": """
        import os, sys, devbuf
        devbuf.copy(bytearray(1 << 22), bytes(1 << 22))  # starts the workers, but no driver
        if os.fork() == 0:
            buffer = devbuf.Buffer(1 << 22)
            buffer.copy_from(b"ok" * (1 << 21))
            assert str(buffer.device) == os.environ["DEVBUF_DEVICE"]
            print(buffer.tobytes()[-2:].decode())
            sys.exit()
        assert os.wait()[1] == 0
    """,
    "fork and only drop": """
        import gc, mmap, os, sys, devbuf
        stream, buffer = devbuf.Stream(), devbuf.Buffer(1 << 22)
        others = [devbuf.Buffer(8, kind=it) for it in ("pinned", "managed")]
        others += [devbuf.Buffer.pin(mmap.mmap(-1, 4096)), buffer.__dlpack__(), stream.record()]
        buffer.copy_from(b"ok" * (1 << 21), stream=stream)
        if os.fork() == 0:
            buffer.close()
            del stream, buffer, others
            gc.collect()
            sys.exit()
        assert os.wait()[1] == 0
        print(buffer.tobytes()[-2:].decode())
    """,
    "fork while threads are inside calls": textwrap.dedent(BUSY_THREADS)
    + textwrap.dedent("""
        import os
        for _ in range(3):
            if os.fork() == 0:
                host = devbuf.Buffer(1 << 22, "cpu")
                host.fill(b"ab", stream=devbuf.Stream("cpu"))
                os._exit(host.tobytes() != b"ab" * (1 << 21))
            assert os.wait()[1] == 0
        print("ok")
    """),
    "fork while a write is pending": """
        import asyncio, os, devbuf
        async def start(device):
            buffer = devbuf.Buffer(1 << 24, device)
            return buffer, devbuf.aio.Writer(buffer).write(b"ok" * (1 << 23))
        def finish(loop, buffer, pending):
            loop.run_until_complete(pending)
            return buffer[-2:].tobytes().decode()
        loop = asyncio.new_event_loop()
        buffer, pending = loop.run_until_complete(start(None))
        if os.fork() == 0:
            pending.cancel()
            own = asyncio.new_event_loop()
            # Closing the inherited loop would empty the parent's epoll set.
            os._exit(finish(own, *own.run_until_complete(start("cpu"))) != "ok")
        assert os.wait()[1] == 0
        print(finish(loop, buffer, pending))
        loop.close()
    """,
    "fork while a cpu stream is busy": """
        import asyncio, contextlib, os, signal, threading, devbuf
        streams = [devbuf.Stream("cpu") for _ in range(2)]
        busy, spare = devbuf.Buffer(1 << 25, "cpu"), devbuf.Buffer(2, "cpu")
        started, over = threading.Event(), threading.Event()
        def spin():
            while not over.is_set():
                started.set()
                busy.fill(b"ab", stream=streams[0])
        async def main():
            pending = [devbuf.aio.Writer(busy, stream=streams[1]).write(busy) for _ in range(2)]
            pending.append(devbuf.aio.Writer(busy, stream=streams[1]).write(bytes(1 << 25)))
            event = streams[1].record()
            if os.fork() == 0:
                signal.alarm(20)
                for stream in streams:
                    spare.copy_from(b"ok", stream=stream)
                    stream.synchronize()
                    assert stream.done
                with contextlib.suppress(RuntimeError):  # unless the parent was quick
                    event.synchronize()
                pending[-1].cancel()
                busy.fill(0)
                os._exit(spare.tobytes() != b"ok")
            await asyncio.gather(*pending)
        thread = threading.Thread(target=spin)
        thread.start()
        started.wait()
        asyncio.run(main())
        over.set()
        thread.join()
        print(os.wait()[1] or "ok")
    """,
    "forked workers, as a data loader has them": """
        import multiprocessing, devbuf
        shared = devbuf.Buffer(1 << 22, "cpu")
        shared.fill(b"ok", stream=devbuf.Stream("cpu"))
        devbuf.Buffer(1 << 22).copy_from(shared, stream=devbuf.Stream())
        def load(size):
            return shared[:size].copy_to().tobytes()[-2:].decode()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(*set(pool.map(load, [2, 1 << 20, 1 << 22])))
    """,
}

ON_A_GPU = {
    "fork after first use": """
        import os, sys, devbuf
        stream, buffer = devbuf.Stream(), devbuf.Buffer(1 << 22)
        pinned, managed = (devbuf.Buffer(8, kind=it) for it in ("pinned", "managed"))
        buffer.copy_from(b"ok" * (1 << 21), stream=stream)
        event = stream.record()
        if os.fork() == 0:
            uses = [buffer.tobytes, stream.synchronize, devbuf.Stream, lambda: memoryview(pinned),
                    lambda: pinned.fill(0), lambda: buffer.fill(0, stream=stream),
                    stream.device.trim, event.synchronize, stream.record, lambda: stream.done,
                    pinned.tobytes, managed.tobytes, lambda: devbuf.Buffer(8), buffer.copy_to,
                    buffer.__dlpack__, stream.device.memory_info, devbuf.devices,
                    lambda: devbuf.fill(bytearray(8), pinned),
                    lambda: devbuf.gather(bytearray(8), [pinned[:4], b"a"]),
                    lambda: devbuf.copy(bytearray(8), pinned, stream=devbuf.Stream("cpu")),
                    lambda: devbuf.copy_blocks(bytearray(8), pinned.view("i8"), bytes(8), [0])]
            for number, use in enumerate(uses):
                try:
                    use()
                    print("use", number, "was allowed")
                except devbuf.CudaError as error:
                    assert "spawn" in str(error), error
            del uses, buffer, pinned, stream
            host = devbuf.Buffer(1 << 24, "cpu")
            host.fill(b"ab", stream=devbuf.Stream("cpu"))
            sys.exit(host.tobytes() != b"ab" * (1 << 23))
        assert os.wait()[1] == 0
        print(buffer[-2:].tobytes().decode())
    """,
    "fork after another library started CUDA": """
        import ctypes, os, sys
        assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
        if os.fork() == 0:
            import devbuf
            try:
                devbuf.Buffer(8)
            except devbuf.CudaError as error:
                assert "spawn" in str(error), error
                host = devbuf.Buffer(2, "cpu")
                host.copy_from(b"ok")
                print(host.tobytes().decode())
            sys.exit()
        assert os.wait()[1] == 0
    """,
}

# A real driver may itself wait for a stalled stream as the process ends.
ON_THE_TEST_DRIVER = {
    "exit with threads waiting for a stalled stream": """
        import asyncio, threading, time, devbuf
        from support.driver import Gate
        stream, buffer = devbuf.Stream(), devbuf.Buffer(1 << 23)
        gate = Gate(stream)
        async def main():
            writer = devbuf.aio.Writer(buffer, stream=stream)
            writer.write(devbuf.Buffer.pin(bytearray(100)))
            writer.write(bytes(1 << 22))
        asyncio.run(main())
        for wait in (stream.synchronize, stream.record().synchronize, buffer.tobytes):
            threading.Thread(target=wait, daemon=True).start()
        time.sleep(0.01)
        print("waited" if gate.is_open else "ok")
    """,
}

CASES = {**ANYWHERE, **ON_A_GPU, **ON_THE_TEST_DRIVER}


def cases_for(device):
    if not device.is_cuda:
        return list(ANYWHERE)
    return list(CASES) if ON_TEST_DRIVER else [*ANYWHERE, *ON_A_GPU]


def failures(cases, device):
    """Runs several at once, which saves time and varies the schedule."""

    def run(case):
        arguments = "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(CASES[case])
        result = python(*arguments, DEVBUF_DEVICE=str(device))
        return case, result.returncode, result.stdout.strip(), result.stderr

    # A real GPU has room for only so many contexts, and other tests need theirs meanwhile.
    most = 3 if device.is_cuda and not ON_TEST_DRIVER else 8
    with concurrent.futures.ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), most)) as pool:
        return [it for it in pool.map(run, cases) if it[1:] != (0, "ok", "")]


@pytest.mark.timeout(300)  # on a real GPU, each of its many processes takes seconds to start
@pytest.mark.parametrize(
    "kind", ["exit", pytest.param("fork", marks=pytest.mark.forks_among_threads)]
)
def test_every_exit_and_fork_is_clean(device, kind):
    if kind == "fork" and SANITIZER:
        pytest.skip("the sanitizers' own locks do not survive a fork among threads")
    cases = [it for it in cases_for(device) if it.startswith("fork") == (kind == "fork")]
    assert failures(cases * 2, device) == []


@slow
@pytest.mark.parametrize(
    "case",
    [pytest.param(it, marks=[pytest.mark.forks_among_threads] * ("fork" in it)) for it in CASES],
)
def test_exit_or_fork_is_clean_200_times(device, case):
    if case not in cases_for(device):
        pytest.skip(f"does not apply to {device} here")
    assert failures([case] * 200, device) == []
