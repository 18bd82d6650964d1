"""What is checked below Python: the planner, allocations and the binary."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import devbuf
from support import FREE_THREADED, PYTHONMALLOC, ROOT, output_of


def test_unit_tests(build):
    result = subprocess.run(
        [build / "unit/unit_tests"], capture_output=True, text=True, check=False
    )
    sources = "".join(path.read_text() for path in (ROOT / "tests/unit").glob("*_test.cpp"))
    written = re.findall(r"^TEST\((\w+)\)", sources, re.M)
    assert written and sorted(result.stdout.splitlines()) == sorted(f"ok {it}" for it in written)
    assert result.returncode == 0


@pytest.mark.parametrize("where", ["cpu", "cuda"])
@pytest.mark.skip_under("asan", "tsan", reason="the sanitizer replaces malloc")
def test_steady_calls_allocate_nothing(driver, build, where):
    code = """
        import ctypes, itertools, devbuf
        counter = ctypes.PyDLL(None)
        stream, a, b = devbuf.Stream(), devbuf.Buffer(64), devbuf.Buffer(64, kind="pinned")
        data, parts, others = bytes(64), [a[i : i + 4] for i in range(0, 64, 8)], [b[:4]] * 8
        mixed, array = [b"ab", b[:4], b"cd", a[60:]], bytearray(64)
        fill, copy_from = a.fill, a.copy_from  # before 3.11, Python allocates a bound method

        def calls():
            fill(7, stream=stream)
            fill(b"abcd", stream=stream)
            copy_from(b, stream=stream)
            copy_from(data, stream=stream)
            devbuf.copy(a, array, stream=stream)
            devbuf.copy_batch(parts, others, stream=stream)
            devbuf.gather(a, mixed, stream=stream)
            stream.synchronize()
            devbuf.fill(a, 7)

        def count(action):
            rounds = itertools.repeat(None, 200)
            counter.start_counting()
            for _ in rounds:
                action()
            return counter.stop_counting()

        def nothing():
            pass

        # A stream has a pending fence at times, when the reaper has come by. Then it needs a second
        # event from the pool, which would be allocated whenever that first happened.
        [it.record() for it in (stream,) * 4]
        for action in (calls, nothing) * 3:
            count(action)
        print(count(calls) - count(nothing), count(devbuf.Stream) >= 400)
    """
    preload = str(build / "preload/libcount_allocations.so")
    printed = output_of(code, LD_PRELOAD=preload, PYTHONMALLOC=PYTHONMALLOC, DEVBUF_DEVICE=where)
    # Without a GIL, the record of the bytearray's export is not reused from round to round.
    assert printed == ("200 True" if FREE_THREADED else "0 True")


def test_only_the_init_symbol_is_exported():
    if not shutil.which("nm"):
        pytest.skip("needs nm")
    library = Path(devbuf._native.__file__)
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", library], text=True)
    assert symbols.split() == ["PyInit__native"]
    assert library.name.endswith(".abi3.so") != FREE_THREADED
