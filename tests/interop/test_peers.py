"""Another library's kernel on a second GPU must be able to reach exported memory."""

import pytest

from support import output_of

CLOSED, OPEN = "0", "3"


@pytest.mark.parametrize(
    ("export", "peers", "expected"),
    [
        ("buffer.tobytes()", "1", CLOSED),
        ("buffer.ptr", "1", OPEN),
        ("buffer.view('u1')[1:].__dlpack__()", "1", OPEN),
        ("buffer.__cuda_array_interface__", "1", OPEN),
        ("devbuf.Buffer(8, 'cpu').__dlpack__(dl_device=(2, 0))", "1", OPEN),
        ("c_api.inspect(c_api.table.describe(c_api.API, buffer, None, 0))", "1", OPEN),
        ("buffer.ptr", "0", CLOSED),
    ],
)
def test_an_export_opens_the_pool_to_peers(driver, export, peers, expected):
    code = f"""
        from ctypes import byref, c_int, c_void_p
        import devbuf
        from support import c_api, driver
        buffer = devbuf.Buffer(8, 0)
        {export}
        # In the test driver, a GPU's pool has the handle of its context.
        pool, access = c_void_p(driver.primary_context(0)), c_int()
        driver.call("cuMemPoolGetAccess", byref(access), pool, (c_int * 2)(1, 1))
        print(access.value)
    """
    assert output_of(code, TEST_DRIVER_PEERS=peers) == expected


@pytest.mark.parametrize("option", ["shareable", "suspendable"])
def test_mapped_memory_is_open_to_peers(driver, option):
    code = f"""
        from ctypes import byref, c_int, c_uint64
        import devbuf
        from support import driver
        buffer, access = devbuf.Buffer(8, 0, {option}=True), c_uint64()
        if {option == "suspendable"}:
            buffer.suspend()
            buffer.resume()
        driver.call("cuMemGetAccess", byref(access), (c_int * 2)(1, 1), c_uint64(buffer.ptr))
        print(access.value)
    """
    assert output_of(code) == OPEN


@pytest.mark.parametrize(
    "memory",
    [
        "c.table.describe(c.API, devbuf.Buffer(8, 0), None, 0)",
        "c.result_of('allocate', 8, 0, c.KIND_NUMBERS['device'])",
    ],
)
def test_inspect_makes_no_driver_call_for_peers(driver, memory):
    """inspect() never blocks, so an extension may call it under a lock or in a CUDA callback."""
    code = f"""
        import devbuf
        from support import c_api as c, driver
        memory = {memory}
        controls = driver.Controls()
        with controls.counting("cu") as calls:
            c.inspect(memory)
        print(calls["cu"], controls.calls("cuMemPoolSetAccess"))
    """
    assert output_of(code) == "0 1"


def test_a_close_while_the_pool_is_opened_leaves_no_dangling_export(driver):
    code = """
        import ctypes, functools, operator, threading
        import devbuf
        buffer, start = devbuf.Buffer(8, 0), threading.Lock()
        start.acquire()
        closer = threading.Thread(target=lambda: start.acquire() and buffer.close())
        closer.start()
        # No bytecode runs between these, so the closer gets the GIL when the export releases it.
        sleep_with_gil = functools.partial(ctypes.PyDLL(None).usleep, 100_000)
        steps = [start.release, sleep_with_gil, buffer.__dlpack__]
        try:
            *_, capsule = map(operator.methodcaller("__call__"), steps)
        except ValueError as problem:
            print("closed" in str(problem))
        else:
            closer.join()
            print(devbuf.Device(0).stats()["device"]["in_use"] > 0)
    """
    assert output_of(code) == "True"
