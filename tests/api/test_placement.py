"""Priorities, advice on managed memory, where pinned memory lies, and the counts of all memory."""

import ctypes
import mmap
import os
import re

import numpy as np
import pytest

import devbuf
from devbuf import Buffer
from support import KINDS, MIB, eventually, holding, noise, output_of, python
from support.driver import Gate, Graph, call, context, make

READ_MOSTLY, PREFERRED, LAST_PREFETCH = 1, 2, 4
HOST, NOWHERE = -1, -2


def priority_in_driver(handle):
    with context():
        call("cuStreamGetPriority", ctypes.c_void_p(handle), ctypes.byref(found := ctypes.c_int()))
    return found.value


def test_priority_is_clamped_to_the_range(gpu):
    highest = devbuf.Stream(gpu, priority=-(1 << 40)).priority
    assert -100 < highest < 0
    for asked, given in [(0, 0), (-1, -1), (7, 0), (-100, highest)]:
        stream = devbuf.Stream(gpu, priority=asked)
        assert stream.priority == priority_in_driver(stream.handle) == given
    assert devbuf.Stream(gpu).priority == devbuf.Stream("cpu", priority=-3).priority == 0
    with pytest.raises(TypeError, match="priority"):
        devbuf.Stream(gpu, priority="high")


def test_a_wrapped_stream_has_its_own_priority(gpu):
    with context():
        theirs = make("cuStreamCreateWithPriority", 1, -1)
    assert [devbuf.Stream.wrap(it).priority for it in (theirs, 0, 2)] == [-1, 0, 0]


def attribute(buffer, which):
    size, start = ctypes.c_size_t, ctypes.c_uint64(buffer.ptr)
    found = ctypes.c_int()
    with context():
        call(
            "cuMemRangeGetAttribute", ctypes.byref(found), size(4), which, start, size(len(buffer))
        )
    return found.value


def test_prefetch_moves_managed_memory(gpu):
    buffer, stream = holding(noise(2 * MIB), gpu, "managed"), devbuf.Stream(gpu)
    for device, where in [("cpu", HOST), (None, 0), ("cpu", HOST), (gpu, 0)]:
        buffer.prefetch(device, stream=stream if device is gpu else None)
        stream.synchronize()
        assert attribute(buffer, LAST_PREFETCH) == where
    assert buffer.tobytes() == noise(2 * MIB)
    with pytest.raises(ValueError, match="cpu stream"):
        buffer.prefetch(stream=devbuf.Stream("cpu"))


def test_a_queued_prefetch_keeps_its_memory(gpu, driver):
    stream = devbuf.Stream(gpu)
    with Gate(stream):
        Buffer(MIB, gpu, kind="managed").prefetch(stream=stream)
        gpu.trim()
        assert gpu.stats()["managed"]["in_use"] >= MIB
    stream.synchronize()


def test_prefetch_leaves_a_capture_valid(gpu, foreign):
    buffer = Buffer(8, gpu, kind="managed")
    with Graph(foreign) as graph, pytest.raises(devbuf.CudaError, match="prefetch before"):
        buffer.prefetch(stream=foreign)
    graph.destroy()


def test_advice_is_given_taken_back_and_not_inherited(gpu):
    buffer = Buffer(2 * MIB, gpu, kind="managed")
    for advice, expected in [
        ({"read_mostly": True}, (1, NOWHERE)),
        ({"preferred": "cpu"}, (1, HOST)),
        ({"read_mostly": False, "preferred": 0}, (0, 0)),
        ({"preferred": False}, (0, NOWHERE)),
        ({"read_mostly": True, "preferred": gpu}, (1, 0)),
    ]:
        buffer.advise(**advice)
        assert (attribute(buffer, READ_MOSTLY), attribute(buffer, PREFERRED)) == expected
    buffer.close()
    assert attribute(Buffer(2 * MIB, gpu, kind="managed"), READ_MOSTLY) == 0


def test_on_other_memory_they_only_check_their_arguments(device, kind):
    buffer = holding(b"bytes", device, kind)
    for each in (buffer, buffer[:0]):
        assert each.prefetch() is each.advise(read_mostly=True, preferred="cpu") is None
        with pytest.raises(ValueError, match="unknown device"):
            each.advise(preferred="tpu")
    assert buffer.tobytes() == b"bytes"


@pytest.mark.parametrize("extra", [{}, {"shareable": True}])
def test_stats_follow_each_kind(device, kind, extra):
    if extra and kind == "managed":
        extra = {}
    with Buffer(1, device, kind=kind) as model:
        home, kind_now = model.device, model.kind
    home.trim()
    before = home.stats()
    assert set(before) == {*KINDS, "staging", "scratch"}
    buffer = Buffer(4 * MIB, device, kind=kind, **extra)
    during = home.stats()[kind_now]
    assert during["in_use"] == before[kind_now]["in_use"] + 4 * MIB <= during["peak"]
    buffer.close()
    cached = 4 * MIB * (home.is_cuda and not extra)
    after = {**before, kind_now: {**before[kind_now], "cached": cached, "peak": during["peak"]}}
    assert eventually(lambda: home.stats() == after)


def test_stats_count_staging_and_scratch(gpu):
    square = np.ones((1024, 1024), "f4")
    devbuf.copy(Buffer(4 * MIB, gpu).view("f4", square.shape).T, square)
    for pool in ("staging", "scratch"):
        found = gpu.stats()[pool]
        assert found["in_use"] == 0 < min(found["cached"], found["peak"])
    gpu.trim()
    assert gpu.stats()["staging"]["cached"] == gpu.stats()["scratch"]["cached"] == 0


def test_a_large_pinned_buffer_is_like_a_small_one_after_a_fork_too(gpu):
    code = """
        import os, numpy, devbuf
        large = devbuf.Buffer(33 << 20, kind="pinned")
        array, on_gpu = numpy.asarray(large), devbuf.Buffer(len(large))
        assert devbuf.Array(array[-9:]).kind == "pinned" and large.ptr % 4096 == 0
        array[:] = 1
        theirs, ours = os.pipe()
        if os.fork() == 0:
            os.read(theirs, 1)
            try:
                large.fill(0)
            except devbuf.CudaError as error:
                print(error.code, array[-1], flush=True)
            os._exit(0)
        array[:] = 2  # copy-on-write would now leave the GPU with the old pages
        on_gpu.copy_from(large)
        print(set(on_gpu[-4096:].tobytes()), flush=True)
        on_gpu.fill(3)
        large.copy_from(on_gpu)
        os.write(ours, b"x")
        assert os.wait()[1] == 0 and (array == 3).all()
    """
    assert output_of(code).split() == ["{2}", "3", "3"]


def test_large_pinned_memory_is_registered_unless_that_fails(gpu, driver):
    for fails in (False, True):
        gpu.trim()
        before = driver.bytes_in_use(pinned=True)
        if fails:
            driver.fail("cuMemHostRegister_v2", code=801)
        with driver.counting("cuMemHostAlloc") as counts:
            buffer = Buffer(16 * MIB, gpu, kind="pinned")
        assert counts == {"cuMemHostAlloc": fails}
        assert driver.bytes_in_use(pinned=True) == before + 16 * MIB
        buffer.close()
        gpu.trim()
        assert driver.bytes_in_use(pinned=True) == before


@pytest.mark.parametrize(
    ("node", "policy", "expected"),
    [
        (
            "65\n",
            "0",
            ["thread 65", "thread none", "range 65", "range 65", "range 65"],
        ),
        ("-1\n", "0", []),
        ("65\n", "3", []),
    ],
    ids=["a node", "no node", "the user's own policy"],
)
def test_pinned_and_staging_memory_prefer_the_gpus_node(
    driver, build, tmp_path, node, policy, expected
):
    for bus, text in [("f0", "0\n"), ("f1", node)]:
        (tmp_path / f"0000:{bus}:00.0").mkdir()
        (tmp_path / f"0000:{bus}:00.0/numa_node").write_text(text)
    code = """if True:
        from devbuf import Buffer
        Buffer(8, 1, kind="pinned")
        Buffer(16 << 20, 1, kind="pinned")
        Buffer(8, 1, kind="pinned", shareable=True)
        Buffer(1 << 20, 1).copy_from(bytearray(1 << 20))
    """
    preload = f"{build}/preload/libmade_up_topology.so {os.environ.get('LD_PRELOAD', '')}"
    result = python("-c", code, LD_PRELOAD=preload, TEST_PCI=str(tmp_path), TEST_POLICY=policy)
    assert (result.returncode, result.stderr, result.stdout.splitlines()) == (0, "", expected)


@pytest.mark.skipif(not os.path.exists("/sys/kernel/mm/transparent_hugepage"), reason="has none")
@pytest.mark.skip_under("qemu", reason="it does not pass that advice on to the kernel")
def test_huge_pages_are_asked_for_within_a_host_buffer(device):
    def is_advised(address):
        with open("/proc/self/smaps") as file:
            areas = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", file.read(), re.M | re.S)
        return any(int(a, 16) <= address < int(b, 16) and " hg" in it for a, b, it in areas)

    whole = Buffer.wrap(mmap.mmap(-1, 16 * MIB, mmap.MAP_PRIVATE))
    whole.advise()
    whole[: 8 * MIB].advise(huge_pages=True)
    assert [is_advised(whole.ptr + it * MIB) for it in (4, 12)] == [True, False]
    assert Buffer(MIB, device).advise(huge_pages=True) is None
