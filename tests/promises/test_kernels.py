"""Which code for the kernels is loaded, and which calls wait while PTX is compiled."""

import textwrap

import pytest

from support import output_of

TRANSPOSE = """
    import numpy as np
    import devbuf
    from support.driver import Controls, ForeignStream, Graph

    def kind():
        return devbuf.Device(0)._report()["kernels"]

    def routes(call):
        with devbuf.profile() as seen:
            call()
        return {record.route for record in seen.records}

    values = np.arange(128 * 128, dtype="f4").reshape(128, 128)
    src, dst = (devbuf.Buffer(values.nbytes).view("f4", values.shape) for _ in range(2))
    devbuf.copy(src, values)

    def transpose(**options):
        devbuf.copy(dst, src.T, **options)

    def is_transposed():
        devbuf.copy(back := np.empty_like(values), dst)
        return (back == values.T).all()
"""


def run(code, **environment):
    return output_of(textwrap.dedent(TRANSPOSE) + textwrap.dedent(code), **environment)


@pytest.mark.parametrize(
    ("architecture", "loaded"),
    [
        (70, "compiled from PTX for sm_70"),
        (75, "machine code for sm_75"),
        (89, "machine code for sm_8"),
        (90, "machine code for sm_90"),
        (103, "machine code for sm_100"),
        (110, "compiled from PTX for sm_110"),
        (121, "machine code for sm_120"),
    ],
)
def test_each_gpu_gets_code_that_it_can_run(driver, architecture, loaded):
    code = "print(*routes(transpose), is_transposed(), kind())"
    printed = run(code, TEST_DRIVER_ARCHITECTURE=str(architecture))
    assert printed.startswith(f"tiled True loaded ({loaded}")


def test_refused_machine_code_falls_back_to_the_ptx(driver):
    printed = run(
        "print(*routes(transpose), is_transposed(), kind())", TEST_DRIVER_CUBIN_RESULT="200"
    )
    assert printed == "tiled True loaded (compiled from PTX for sm_90)"


def test_machine_code_leaves_the_drivers_cache_empty(real_gpu, tmp_path):
    code = "transpose(); print(is_transposed(), kind())"
    printed = run(code, CUDA_CACHE_PATH=str(tmp_path), DEVBUF_KERNELS="1")
    if "PTX" in printed:
        pytest.skip("there is no machine code for this GPU")
    assert printed.startswith("True loaded (machine code")
    assert sum(it.stat().st_size for it in tmp_path.rglob("*") if it.is_file()) < 10_000


def test_a_load_compiles_nothing(driver, tmp_path):
    code = f"""
        tensors = {{str(i): np.full(1 + i * i, i, "u1") for i in range(250)}}
        devbuf.safetensors.save(tensors, path := {str(tmp_path / "model.safetensors")!r})
        loaded = devbuf.safetensors.load(path)
        devbuf.safetensors.save(loaded, path)
        devbuf.safetensors.load_into(loaded, path)
        same = [devbuf.Buffer.wrap(loaded[k]).tobytes() == bytes(it) for k, it in tensors.items()]
        print(all(same), Controls().calls("cuLink"))
    """
    assert run(code, DEVBUF_KERNELS="ptx") == "True 0"


def test_calls_that_need_no_kernel_go_on_while_the_compiler_runs(driver):
    code = """
        buffer, pinned = devbuf.Buffer(120), devbuf.Buffer(120, kind="pinned")
        pinned.copy_from(bytes(range(120)))

        def gather():
            devbuf.gather(buffer, [pinned[i : i + 1] for i in reversed(range(120))])
            assert buffer.tobytes() == bytes(reversed(range(120)))

        Controls().hold_compiler(True)
        buffer.fill(b"abc")
        assert buffer.tobytes() == b"abc" * 40
        print("kernel" in routes(gather))
        Controls().hold_compiler(False)
        from support import eventually
        print(eventually(lambda: "kernel" in routes(gather)))
    """
    assert run(code, DEVBUF_KERNELS="ptx").split() == ["False", "True"]


def test_ctrl_c_ends_the_wait_for_the_compiler_and_exit_waits_for_it(driver):
    code = """
        import atexit, signal, threading
        Controls().hold_compiler(True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            transpose()
        except KeyboardInterrupt:
            print("stopped")
        release = threading.Timer(0.2, Controls().hold_compiler, [False])
        release.daemon = True
        release.start()

        class Last:
            def __del__(self, calls=Controls().library.test_calls, print=print):
                print(calls(b"cuLinkDestroy", 0))

        last = Last()
    """
    assert run(code, DEVBUF_KERNELS="ptx").split() == ["stopped", "1"]


def test_the_first_kernel_can_be_captured(gpu):
    code = """
        stream = ForeignStream()
        with Graph(stream) as graph:
            transpose(stream=stream)
        graph.replay()
        print(is_transposed(), kind())
    """
    assert run(code, DEVBUF_KERNELS="ptx").startswith("True loaded (compiled from PTX")


@pytest.mark.parametrize("call", ["cuLinkCreate_v2", "cuLinkAddData_v2", "cuModuleLoadData"])
def test_the_driver_does_the_work_if_the_ptx_fails(driver, call):
    code = f"""
        Controls().fail({call!r}, code=218)
        transpose()
        print(is_transposed(), kind())
    """
    assert run(code, DEVBUF_KERNELS="ptx").startswith("True off (")


def test_kernels_run_within_a_gpu_that_sees_pinned_memory_elsewhere(driver):
    code = """
        print(*routes(transpose), is_transposed())
        host = np.zeros_like(values)
        with devbuf.Buffer.pin(host):
            devbuf.copy(host[::-1], src)
            assert (host[::-1] == values).all()
            devbuf.copy(halves := host.view("f2")[:, :128], src, cast=True)
            assert (halves == values.astype("f2")).all()
            devbuf.fill(host[:, ::2], 1.5)
            assert (host[:, ::2] == 1.5).all()
    """
    assert run(code, TEST_DRIVER_HOST_POINTERS="0") == "tiled True"
