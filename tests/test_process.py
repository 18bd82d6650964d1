"""Promise 6, and the life of a process: import, fork and exit."""

import sys

import pytest

import devbuf
from support import output_of

TOUCHED = """
    import os, sys
    threads = len(os.listdir("/proc/self/task"))
    import devbuf
    {}
    print("libcuda" in open("/proc/self/maps").read(), len(os.listdir("/proc/self/task")) - threads)
    print(sorted({{"numpy", "asyncio", "array", "ctypes"}} & set(sys.modules)))
"""


def test_import_touches_nothing():
    assert output_of(TOUCHED.format("")) == "False 0\n[]"


def test_host_operands_never_start_the_driver():
    work = "b = devbuf.Buffer(8, kind='host'); b.fill(1); devbuf.gather(b, [b'a', bytearray(2)]); "
    work += "devbuf.Buffer.wrap(bytearray(8)).copy_from(b); devbuf.Array(b)[1:]; memoryview(b)"
    assert output_of(TOUCHED.format(work)) == "False 0\n[]"


def test_aio_is_loaded_on_first_use():
    assert output_of("import devbuf; print(devbuf.aio.Writer.__name__)") == "Writer"


def test_fork_before_first_use(gpu):
    code = """
        import os, sys, devbuf
        if os.fork() == 0:
            buffer = devbuf.Buffer(2, "cuda")
            buffer.fill(65)
            print(buffer.tobytes())
            sys.exit()
        print(os.wait()[1])
    """
    assert output_of(code) == "b'AA'\n0"


def test_fork_after_first_use(gpu):
    code = """
        import os, sys, devbuf
        stream, buffer = devbuf.Stream(), devbuf.Buffer(1 << 22)
        pinned = devbuf.Buffer(8, kind="pinned")
        buffer.copy_from(b"A" * (1 << 22), stream=stream)
        if os.fork() == 0:
            uses = [buffer.tobytes, stream.synchronize, devbuf.Stream, lambda: memoryview(pinned),
                    lambda: pinned.fill(0), lambda: buffer.fill(0, stream=stream),
                    stream.device.trim]
            for use in uses:
                try:
                    use()
                except devbuf.CudaError as error:
                    print("spawn" in str(error), end=" ")
            del uses, buffer, pinned, stream
            host = devbuf.Buffer(1 << 24, "cpu")
            host.fill(b"ab", stream=devbuf.Stream("cpu"))
            print(host.tobytes() == b"ab" * (1 << 23))
            sys.exit()
        print(os.wait()[1], buffer[-1:].tobytes())
    """
    assert output_of(code) == "True " * 7 + "True\n0 b'A'"


@pytest.mark.parametrize("attempt", range(3))
def test_exit_with_everything_in_flight(device, attempt):
    code = """
        import threading, time, devbuf
        stream, buffer = devbuf.Stream(), devbuf.Buffer(1 << 22)
        pinned = devbuf.Buffer.pin(bytearray(1 << 22))
        exports = memoryview(pinned), buffer.__dlpack__(), devbuf.Array(pinned)

        def spin(work):
            while True:
                work()

        def pieces():
            time.sleep(0.0001)
            yield bytearray(9)

        works = lambda: buffer.fill(1), buffer.tobytes, lambda: devbuf.gather(buffer, pieces())
        for work in works:
            threading.Thread(target=spin, args=[work], daemon=True).start()
        time.sleep(0.05)
        buffer.copy_from(pinned, stream=stream)
        print("bye")
    """
    assert output_of(code, DEVBUF_DEVICE=str(device)) == "bye"


def test_exit_does_not_wait_for_a_stalled_stream(driver):
    code = """
        import asyncio, devbuf
        from support.driver import Gate
        stream = devbuf.Stream()
        gate = Gate(stream)
        async def main():
            writer = devbuf.aio.Writer(devbuf.Buffer(1 << 23), stream=stream)
            writer.write(devbuf.Buffer.pin(bytearray(100)))
            writer.write(bytes(1 << 22))
        asyncio.run(main())
        print(gate.is_open)
    """
    assert output_of(code) == "False"


def test_reimport_works():
    code = """
        import sys, devbuf as first
        old = first.Buffer(2, "cpu")
        del sys.modules["devbuf"], sys.modules["devbuf._native"]
        import devbuf as second
        second.fill(old, 65)
        print(first.Buffer is second.Buffer, old.tobytes())
    """
    assert output_of(code) == "False b'AA'"


def test_subinterpreter_is_refused():
    pytest.importorskip("_testcapi")
    code = """
        import _testcapi
        inner = "try: import devbuf\\nexcept ImportError as e: print(e, flush=True)"
        _testcapi.run_in_subinterp(inner)
    """
    assert "main interpreter" in output_of(code)


def test_singletons_keep_their_counts():
    buffer, cpu = devbuf.Buffer(1, "cpu"), devbuf.Device("cpu")
    singletons = None, True, False, NotImplemented
    before = [sys.getrefcount(each) for each in singletons]
    for _ in range(20_000):
        buffer.fill(0), buffer.closed, cpu == cpu, cpu.__eq__(1)
    after = [sys.getrefcount(each) for each in singletons]
    assert all(abs(a - b) < 1000 for a, b in zip(before, after))
