"""One suite for every back end. tools/test sets the environment that picks the driver."""

import collections
import ctypes
import gc
import os
import random
import re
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

SLOW = {
    "test_cancellation_lets_go_of_pageable_memory",
    "test_concurrent_writes_take_ranges_in_call_order",
    "test_holds_are_bounded_when_nobody_waits",
    "test_many_threads_on_one_buffer",
    "test_stalled_stream_never_blocks_the_loop",
}
BEYOND_SANITIZERS = {
    "test_steady_calls_allocate_nothing": (("asan", "tsan"), "the sanitizer replaces malloc"),
    "test_workers_start_on_first_need": (("tsan",), "the sanitizer starts a thread of its own"),
    "test_mpi4py": (("tsan",), "MPI crashes under it, also without devbuf"),
    "test_dependent_pieces_give_one_of_the_competing_bytes_and_touch_no_other": (
        ("tsan",),
        "its pieces race on purpose",
    ),
    "test_a_save_that_runs_out_of_descriptors_leaves_nothing_open_or_on_disk": (
        ("asan",),
        "UBSan opens a pipe to check an exception's type, and no descriptor is left",
    ),
}
# The major version of qemu, under tools/test-arm. `--64k` takes an older one, so each of these
# tests runs in one of the two modes.
QEMU = int(os.environ.get("DEVBUF_TEST_QEMU", "0"))
FORKS_AMONG_THREADS = (
    r"test_each_start_method\[fork\]",
    r"test_a_child_(stays|does_not)|test_the_worker_of_an_abandoned|test_the_sender_frees",
    r"test_a_forked_child_reads_its_parents_file",
    r"test_a_save_is_killed_at_each_step",
    r"test_every_exit_and_fork_is_clean\[.*fork",
    r"test_exit_or_fork_is_clean_200_times\[.*fork",
)
BEYOND_QEMU = [
    (range(10, 11), "|".join(FORKS_AMONG_THREADS), "aborts if a forked child starts a thread"),
    (range(1, 9), "test_what_is_cached_decides", "refuses mincore on pages with no access"),
    (range(1, 9), "test_a_thousand_rounds|test_trim_gives_back_the_mem", "misreports memory use"),
]
_used = set()


def pytest_addoption(parser):
    parser.addoption("--examples", type=int, help="examples for each property test")
    parser.addoption(
        "--brief", action="store_true", help="run a few cases and examples of each test"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: left out by --brief")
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
        most = 1 if name in SLOW else 3
        sample.update(random.Random(name).sample(each, min(most, len(each))))
    return sample


def pytest_collection_modifyitems(config, items):
    if config.option.brief:
        kept = sample_of(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
    for item in items:
        sanitizers, reason = BEYOND_SANITIZERS.get(item.originalname, ((), ""))
        if SANITIZER in sanitizers:
            item.add_marker(pytest.mark.skip(reason=reason))
        for versions, names, limit in BEYOND_QEMU:
            if QEMU in versions and re.match(names, item.name):
                item.add_marker(pytest.mark.skip(reason=f"qemu {QEMU} {limit}"))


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
