"""Host memory under a container's limit, which is far below the host's free memory."""

import os

import pytest

from support import MIB, output_of

LIMIT, USED, CACHED = 200 * MIB, 190 * MIB, 50 * MIB
VERSIONS = {
    2: {
        "self": "0::/pod/box",
        "pod/box/memory.max": "max",
        "pod/memory.max": LIMIT,
        "pod/memory.current": USED,
        "pod/memory.swap.max": 0,
        "pod/memory.stat": (
            f"anon 1\ninactive_file {CACHED - 31 * MIB}\nactive_file {MIB}\n"
            f"slab_reclaimable {30 * MIB}\nslab_unreclaimable {20 * MIB}"
        ),
    },
    1: {
        "self": "4:cpu:/\n3:memory:/box",
        "memory/memory.limit_in_bytes": (1 << 63) - 4096,
        "memory/box/memory.limit_in_bytes": LIMIT,
        "memory/box/memory.memsw.limit_in_bytes": LIMIT,
        "memory/box/memory.usage_in_bytes": USED,
        "memory/box/memory.stat": f"inactive_file 1\ntotal_inactive_file {CACHED}",
    },
}


@pytest.fixture(params=VERSIONS)
def container(request, build, tmp_path):
    for name, value in VERSIONS[request.param].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    preload = f"{build}/preload/libmade_up_topology.so {os.environ.get('LD_PRELOAD', '')}"
    return {"LD_PRELOAD": preload, "TEST_CGROUPS": str(tmp_path)}


def test_memory_past_the_limit_is_refused(driver, container):
    code = """
        import devbuf

        def fits(make):
            try:
                return make() is not False
            except devbuf.OutOfMemoryError:
                return False

        for size in (40 << 20, 70 << 20):
            print({
                fits(lambda: devbuf.Buffer(size, device, kind=kind, shareable=shareable))
                for device, kind in [("cpu", "host"), (0, "pinned")]
                for shareable in (False, True)
            } | {fits(devbuf.Buffer(size, 0, suspendable=True).suspend)})
        print(*devbuf.Device("cpu").memory_info())
    """
    room = LIMIT - USED + CACHED
    assert output_of(code, **container).splitlines() == ["{True}", "{False}", f"{room} {LIMIT}"]
