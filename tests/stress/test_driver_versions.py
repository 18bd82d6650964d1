"""The test driver poses as each supported driver, and devbuf relies only on what is documented."""

import ctypes
import re

import pytest

from support import ROOT, output_of
from support.driver import library

VERSIONS = [12000, 12080, 13000]
FOUND, NOT_FOUND, TOO_NEW = range(3)


@pytest.fixture(params=VERSIONS)
def version(request, driver, monkeypatch):
    monkeypatch.setenv("TEST_DRIVER_VERSION", str(request.param))
    return request.param


def look_up(name, version):
    """The result, the function and the status."""
    function, status = ctypes.c_void_p(), ctypes.c_int(-1)
    result = library().cuGetProcAddress_v2(
        name.encode(), ctypes.byref(function), version, ctypes.c_uint64(1), ctypes.byref(status)
    )
    return result, function.value, status.value


def test_each_function_is_asked_for_at_the_version_that_brought_its_signature(version):
    asked = re.findall(
        r"X\(\w+, (cu\w+), (\d+)\)", (ROOT / "src/cuda/driver/driver.hpp").read_text()
    )
    assert len(asked) > 50
    for name, since in asked:
        result, function, status = look_up(name, int(since))
        assert (result, status) == (0, FOUND), name
        assert function and look_up(name, int(since) - 10)[1] != function, name


@pytest.mark.parametrize(
    ("name", "changed"),
    [("cuStreamGetCaptureInfo", 12030), ("cuStreamGetCtx", 12050), ("cuCtxGetDevice", 13000)],
)
def test_drivers_own_version_gives_its_newest_signature(version, name, changed):
    assert (look_up(name, version)[1] != look_up(name, 12000)[1]) == (version >= changed)


def test_what_a_driver_lacks_is_not_given(version):
    assert look_up("cuMemAlloc", version + 10)[0] == 1
    assert look_up("cuStreamGetId", 11080) == (0, None, TOO_NEW)
    assert look_up("cuMemAlloc_v2", version) == (0, None, NOT_FOUND)


def test_pageable_source_is_read_during_the_call_on_a_gpu_that_could_read_it_later(driver):
    code = """
        import devbuf
        stream, buffer, source = devbuf.Stream(), devbuf.Buffer(6), bytearray(b"abc")
        buffer[:3].copy_from(source, stream=stream)
        devbuf.gather(buffer[3:], [source], stream=stream)
        source[:] = b"xyz"
        print(buffer.tobytes())
    """
    assert output_of(code, TEST_DRIVER_HOST_PAGE_TABLES="1") == "b'abcabc'"


def test_a_rings_slot_outlives_a_gpu_that_could_read_it_later(driver, tmp_path):
    """The stream has used up its share of staging, so the slot is on the heap."""
    code = f"""
        import devbuf
        from support import noise
        from support.driver import ForeignStream, Gate
        theirs = ForeignStream()
        stream, buffer = devbuf.Stream.wrap(theirs), devbuf.Buffer(9000)
        with devbuf.Buffer.open({str(tmp_path / "file")!r}, "w", nbytes=9000) as file:
            file.copy_from(noise(9000))
            with Gate(theirs) as gate:
                devbuf.Buffer(28 << 20).copy_from(bytes(28 << 20), stream=stream)
                gate.open_soon()
                buffer.copy_from(file, stream=stream)
                for each in [devbuf.Buffer(256 << 10, "cpu") for _ in range(8)]:
                    each.fill(0)
        print(buffer.tobytes() == noise(9000))
    """
    assert output_of(code, TEST_DRIVER_HOST_PAGE_TABLES="1") == "True"
