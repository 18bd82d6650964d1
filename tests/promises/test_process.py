"""Promise 6, and the ways of importing devbuf."""

import importlib.util
import sys

import pytest

import devbuf
from support import FREE_THREADED, output_of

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


def test_late_names_are_like_any_other():
    code = """
        import devbuf, sys
        from unittest import mock
        print("profile" in dir(devbuf), "devbuf._profile" in sys.modules, hasattr(devbuf, "other"))
        from devbuf import profile, safetensors
        with mock.patch("devbuf.profile", 7):
            print(devbuf.profile)
        print(devbuf.profile is profile, safetensors is sys.modules["devbuf.safetensors"])
    """
    assert output_of(code).splitlines() == ["True False False", "7", "True True"]


@pytest.mark.skipif(not FREE_THREADED, reason="needs free-threaded Python")
def test_threads_share_no_reference_count():
    assert all(map(sys._is_immortal, (devbuf.Buffer, devbuf.Array, devbuf.Event)))
    assert "__getattr__" not in vars(devbuf)  # with one, each look-up counts a reference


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


def test_objects_outlive_their_module_and_share_its_successors_order(device):
    code = """
        import gc, importlib, sys, devbuf
        stream, old = devbuf.Stream(), devbuf.Buffer(4)
        pinned = devbuf.Buffer.pin(bytearray(b"abcd"))
        for _ in range(3):
            old.copy_from(pinned, stream=stream)
            del devbuf, sys.modules["devbuf"], sys.modules["devbuf._native"]
            gc.collect()
            import devbuf
            importlib.reload(devbuf)
            new = devbuf.Buffer(4)
            new.copy_from(old)
            print(new.tobytes().decode(), old[2:].tobytes().decode())
    """
    assert output_of(code, DEVBUF_DEVICE=str(device)).splitlines() == ["abcd cd"] * 3


def test_import_after_pytorch():
    """This process has them in the other order. C++ runtimes would collide at an exception."""
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    code = """
        import torch, devbuf
        for fail in (lambda: torch.zeros(2).view(3), lambda: devbuf.fill(torch.zeros(2), b"abc")):
            try:
                fail()
            except Exception as error:
                print(type(error).__name__)
    """
    assert output_of(code, PYTHONWARNINGS="ignore") == "RuntimeError\nValueError"


@pytest.mark.parametrize("main_first", [False, True])
def test_subinterpreter_is_refused_and_spoils_nothing(main_first):
    pytest.importorskip("_testcapi")
    code = f"""
        import _testcapi
        if {main_first}:
            import devbuf
        inner = "try: import devbuf\\nexcept ImportError as e: print(e, flush=True)"
        _testcapi.run_in_subinterp(inner)
        import devbuf
        print(devbuf.Buffer.wrap(b"fine").tobytes())
    """
    assert output_of(code).splitlines() == ["devbuf works only in the main interpreter", "b'fine'"]


def test_singletons_keep_their_counts():
    buffer, cpu = devbuf.Buffer(1, "cpu"), devbuf.Device("cpu")
    singletons = None, True, False, NotImplemented
    before = [sys.getrefcount(each) for each in singletons]
    for _ in range(250_000):
        buffer.fill(0), buffer.closed, cpu == cpu, cpu.__eq__(1)
    after = [sys.getrefcount(each) for each in singletons]
    assert all(abs(a - b) < 1000 for a, b in zip(before, after))


@pytest.mark.parametrize("setting", ["0", "off", "False", "NO"])
def test_switches_take_the_usual_words_for_off(gpu, setting):
    code = "import devbuf; devbuf.Buffer(8).fill(0); print(devbuf.Device(0)._report()['kernels'])"
    assert output_of(code, DEVBUF_KERNELS=setting, DEVBUF_TRACE=setting).startswith("off")


def test_import_after_the_interpreter_has_exited_is_refused():
    # This leaves the process as Py_FinalizeEx and a second Py_Initialize do.
    code = """
        import atexit, sys, devbuf
        atexit._run_exitfuncs()
        del sys.modules["devbuf"], sys.modules["devbuf._native"]
        try:
            import devbuf
        except ImportError as problem:
            print(problem)
    """
    assert "start a new process" in output_of(code)
