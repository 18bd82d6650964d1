"""One suite for every back end. tools/test sets the environment that picks the driver."""

import collections
import ctypes
import gc
import os
import random
import sys

import hypothesis
import pytest

import devbuf
from support import BUILD, KINDS, ON_TEST_DRIVER, SANITIZER
from support.driver import Controls, ForeignStream

# With fewer hardware queues, a stalled stream holds up unrelated ones that share its queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("DEVBUF_THREADS", "4")
os.environ.pop("DEVBUF_DEVICE", None)
if ON_TEST_DRIVER:
    ctypes.CDLL(str(BUILD / "driver" / "libcuda.so.1"))
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(
        filter(None, [str(BUILD / "driver"), os.environ.get("LD_LIBRARY_PATH")])
    )
    os.environ["JAX_PLATFORMS"] = "cpu"
if "DEVBUF_TEST_INSTRUMENTED" in os.environ:
    sys.modules["torch"] = sys.modules["jax"] = None  # too slow there, so their tests are skipped

# The major version of qemu, under tools/test-arm. `--64k` takes an older one, so a test that only
# one of them cannot run still runs under the other.
QEMU = int(os.environ.get("DEVBUF_TEST_QEMU", "0"))
RUNS_UNDER = {SANITIZER, "qemu" if QEMU else None, "old qemu" if 0 < QEMU < 9 else None}
_used = set()


def pytest_addoption(parser):
    parser.addoption("--examples", type=int, help="examples for each property test")
    parser.addoption(
        "--brief", action="store_true", help="run a few cases and examples of each test"
    )


def pytest_configure(config):
    if config.option.examples is None:
        config.option.examples = 10 if config.option.brief else 100
    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=config.getoption("--examples"),
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")


def sample_of(items):
    """The same few cases of each test on every run."""
    cases = collections.defaultdict(list)
    for item in items:
        if not item.get_closest_marker("exhaustive"):
            cases[item.path, item.originalname].append(item)
    sample = set()
    for (_, name), each in cases.items():
        most = 1 if each[0].get_closest_marker("one_case") else 3
        sample.update(random.Random(name).sample(each, min(most, len(each))))
    return sample


def pytest_collection_modifyitems(config, items):
    if config.option.brief:
        kept = sample_of(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
    for item in items:
        for mark in item.iter_markers("skip_under"):
            if RUNS_UNDER.intersection(mark.args):
                item.add_marker(pytest.mark.skip(**mark.kwargs))
        if QEMU == 10 and item.get_closest_marker("forks_among_threads"):
            item.add_marker(
                pytest.mark.skip(reason="qemu aborts if a forked child starts a thread")
            )


def pytest_collection_finish():
    gc.freeze()  # so that the tests' own collections are quick


def pytest_runtest_logreport(report):
    # The reports carry this, since under pytest-xdist the tests run in other processes.
    _used.update(value for name, value in report.user_properties if name == "back end")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"back ends that ran: {', '.join(sorted(_used)) or 'none'}")


def pytest_report_header():
    version = os.environ.get("TEST_DRIVER_VERSION", "13000")
    driver = f"test driver {version}" if ON_TEST_DRIVER else "system driver"
    return ", ".join(filter(None, [f"devbuf {devbuf.__version__}", driver, SANITIZER]))


@pytest.fixture
def gpu(record_property):
    if not devbuf.devices():
        pytest.skip("no GPU")
    device = devbuf.Device("cuda:0")
    record_property(
        "back end", "the test driver" if ON_TEST_DRIVER else f"a real GPU ({device.name})"
    )
    device._report()  # which waits for the kernels, should they have to be compiled
    yield device
    if ON_TEST_DRIVER:
        # Work left queued would hold memory in the next test, which would be blamed for it too.
        Controls().drain()
        assert Controls().violations() == ""


@pytest.fixture
def real_gpu(gpu):
    if ON_TEST_DRIVER:
        pytest.skip("needs a real GPU")
    return gpu


@pytest.fixture
def second_gpu(gpu):
    if len(devbuf.devices()) < 2:
        pytest.skip("needs two GPUs")
    return devbuf.Device("cuda:1")


@pytest.fixture
def driver(gpu):
    if not ON_TEST_DRIVER:
        pytest.skip("needs the test driver")
    controls = Controls()
    yield controls
    controls.stop_failing()


@pytest.fixture(params=["cpu", "cuda"])
def device(request, record_property):
    if request.param == "cuda":
        return request.getfixturevalue("gpu")
    record_property("back end", "cpu")
    return devbuf.Device("cpu")


@pytest.fixture(params=["cpu", "cuda:0"])
def where(request):
    """A device for PyTorch, which cannot use the test driver."""
    if request.param != "cpu":
        request.getfixturevalue("real_gpu")
    return request.param


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def foreign(gpu):
    stream = ForeignStream()
    yield stream
    stream.destroy()


@pytest.fixture(params=["private", "given out", "foreign"])
def any_stream(request, gpu):
    """A Stream for each way in which holds are tracked."""
    if request.param == "foreign":
        return devbuf.Stream.wrap(request.getfixturevalue("foreign"))
    stream = devbuf.Stream(gpu)
    if request.param == "given out":
        assert stream.handle
    return stream


@pytest.fixture
def build():
    if BUILD is None:
        pytest.skip("needs the build that tools/test makes")
    return BUILD
