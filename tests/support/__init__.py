"""What the tests share."""

import contextlib
import os
import random
import runpy
import subprocess
import sys
import sysconfig
import textwrap
import time
import types
from pathlib import Path

import devbuf

KIB = 1 << 10
MIB = 1 << 20
KINDS = ["device", "pinned", "managed", "host"]
ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["DEVBUF_TEST_BUILD"]) if "DEVBUF_TEST_BUILD" in os.environ else None
ON_TEST_DRIVER = BUILD is not None and not os.environ.get("DEVBUF_TEST_GPU")
PATIENCE = 30  # seconds, which only a test that is failing ever waits
SANITIZER = os.environ.get("DEVBUF_TEST_SANITIZER")
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
# Makes Python's own allocations visible to a preloaded malloc. A free-threaded Python cannot.
PYTHONMALLOC = "default" if FREE_THREADED else "malloc"
SLOW = os.environ.get("DEVBUF_TEST_SLOW") == "1"


def slow(test):
    """Marks a test that takes minutes or gigabytes."""
    import pytest  # not at the top, where every child process would pay for it

    mark = pytest.mark.skipif(True, reason="slow; set DEVBUF_TEST_SLOW=1")
    return (pytest.mark.timeout(3600) if SLOW else mark)(test)


_scripts = []


def script_at(path):
    """Runs a Python file, and returns its names as attributes."""
    # Free-threaded CPython 3.14 can collect the globals of a running function that only the stack
    # refers to, so the names are kept for good.
    _scripts.append(names := types.SimpleNamespace(**runpy.run_path(str(path))))
    return names


def example(name):
    """The names in one of the manual's example files."""
    return script_at(ROOT / f"docs/examples/{name}.py")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def holding(data, device, kind="device"):
    buffer = devbuf.Buffer(devbuf.asarray(data).nbytes, device, kind=kind)
    buffer.copy_from(data)
    return buffer


def zeros(size, device, kind="device"):
    return holding(bytes(size), device, kind)


def eventually(condition):
    """Whether the condition comes true. The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return condition()


def is_exported(array):
    """Whether anything holds an export of the bytearray."""
    try:
        array.append(0)
    except BufferError:
        return True
    array.pop()
    return False


@contextlib.contextmanager
def tuned(**thresholds):
    before = {name: devbuf._native._tune(name, value) for name, value in thresholds.items()}
    try:
        yield
    finally:
        for name, value in before.items():
            devbuf._native._tune(name, value)


def python(*arguments, timeout=100, **environment):
    """Runs a fresh interpreter on the same driver."""
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )


def output_of(code, **environment):
    """What the code prints, in a process that must end cleanly."""
    result = python("-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(code), **environment)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout.strip()
