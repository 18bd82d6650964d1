"""The real libraries: PyTorch anywhere, and CuPy, JAX, Numba and cuda.core on a GPU."""

import concurrent.futures
import contextlib
import gc

import numpy as np
import pytest

import devbuf
from support import MIB, ON_TEST_DRIVER, eventually, holding, is_exported, noise, zeros

pytestmark = pytest.mark.filterwarnings("ignore")
CYCLES = 100_000_000  # long enough that unordered work would overtake it


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["cpu", "cuda"])
def where(request):
    if request.param == "cuda":
        request.getfixturevalue("real_gpu")
    return request.param


@pytest.fixture
def cupy(real_gpu):
    return pytest.importorskip("cupy")


@pytest.fixture(params=["table", "dlpack"])
def operand(request, torch):
    """Tensors as they are, and as a PyTorch from before the exchange table has them."""
    if request.param == "table":
        return lambda tensor: tensor
    older = type("Older", (torch.Tensor,), {"__dlpack_c_exchange_api__": None})
    return lambda tensor: tensor.as_subclass(older)


def bits(tensor, torch):
    return tensor.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes()


def test_tensor_is_described_as_pytorch_does(torch, where, operand):
    for name in ["bool", "int16", "bfloat16", "float8_e4m3fn", "complex64"]:
        tensor = torch.zeros(4, 6, device=where).to(getattr(torch, name)).t()[1:, ::2]
        array = devbuf.Array(operand(tensor))
        assert (array.dtype, array.shape, array.ptr) == (
            name,
            tuple(tensor.shape),
            tensor.data_ptr(),
        )
        assert array.strides == tuple(it * tensor.element_size() for it in tensor.stride())
        assert array.cuda == (where == "cuda")
        assert zeros(16, "cpu").view(tensor.dtype).dtype == name


def test_parameter_is_written_without_autograd(torch, where, operand):
    weight, values = (
        torch.nn.Parameter(torch.zeros(3, 2, device=where)),
        np.arange(6, dtype="f4").reshape(2, 3),
    )
    devbuf.copy(operand(weight), values.T)
    assert weight.tolist() == values.T.tolist() and weight.grad_fn is None
    with pytest.raises(ValueError, match="shape"):
        devbuf.copy(weight, values)


@pytest.mark.parametrize(
    "name", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"]
)
def test_numbers_round_as_pytorch_does(torch, where, name):
    for value in [1.5, -0.0, 0.1, 7, 1e-7, *(1 + 2.0**-n + 2.0**-40 for n in (3, 4, 8, 11))]:
        tensor = torch.empty(4, dtype=getattr(torch, name), device=where)
        devbuf.fill(tensor, value)
        assert bits(tensor, torch) == bits(torch.full((4,), value, dtype=tensor.dtype), torch), (
            value
        )
    with pytest.raises(OverflowError):
        devbuf.fill(tensor, 1e300)


def test_storage_outlives_a_swap_of_the_tensors_data(torch, where, operand):
    weight, back = operand(torch.full((4096,), 7.0, device=where)), np.zeros(4096, "f4")
    array = devbuf.Array(weight)
    weight.data = torch.empty(0, device=where)
    successors = [torch.zeros(4096, device=where) for _ in range(8)]
    devbuf.copy(back, array)
    assert (back == 7).all() and array.ptr not in [it.data_ptr() for it in successors]


def test_tensor_whose_bytes_are_not_its_values_is_refused(torch, where, operand):
    values, out = torch.ones(2, dtype=torch.complex64, device=where), bytearray(16)
    for tensor in (values.conj(), torch._neg_view(values), values.conj().imag):
        with pytest.raises(BufferError, match=r"conj|neg"):
            devbuf.gather(out, [operand(tensor)])
    flipping = torch.nn.Parameter(torch.ones(4, device=where))
    for negated in (False, True, False):
        torch._C._set_neg(flipping, negated)
        with pytest.raises(BufferError, match="neg") if negated else contextlib.nullcontext():
            devbuf.Array(operand(flipping))
    for tensor in (torch.ones(4, device=where).to_sparse(), torch.ones(4, device="meta")):
        with pytest.raises((BufferError, RuntimeError, ValueError, TypeError)):
            devbuf.gather(out, [tensor])
    assert out == bytes(16)


def test_pytorch_shares_and_outlives(torch, device, kind):
    if device.is_cuda and ON_TEST_DRIVER and kind in ("device", "managed"):
        pytest.skip("needs a real GPU")
    buffer = zeros(16, device, kind)
    tensor = torch.from_dlpack(buffer.view("bfloat16", (2, 4))[:, 1::2])
    buffer.fill(b"\xc0\x3f")
    buffer.close()
    gc.collect()
    zeros(16, device, kind)
    assert tensor.tolist() == [[1.5, 1.5]] * 2


@pytest.mark.parametrize("on_side_stream", [False, True])
@pytest.mark.parametrize("with_stream", [False, True])
def test_running_pytorch_producer(real_gpu, torch, operand, on_side_stream, with_stream):
    tensor, seen = torch.zeros(64, dtype=torch.uint8, device="cuda"), zeros(64, real_gpu)
    tensor.clone().fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        torch.cuda._sleep(CYCLES)
        tensor.fill_(7)
        seen.copy_from(operand(tensor), stream=devbuf.Stream() if with_stream else None)
    assert seen.tobytes() == b"\7" * 64


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_running_cupy_producer(real_gpu, cupy, on_side_stream):
    source = 'extern "C" __global__ void late(char* x) {'
    source += "for (long t = clock64(); clock64() - t < %d;); *x = 7; }"
    array, seen = cupy.zeros(1, "u1"), zeros(1, real_gpu)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) if on_side_stream else cupy.cuda.Stream.null:
        cupy.RawKernel(source % CYCLES, "late")((1,), (1,), (array,))
        seen.copy_from(array, stream=devbuf.Stream())
    assert seen.tobytes() == b"\7"


def test_consumers_come_after_devbufs_queued_work(real_gpu, torch, cupy):
    takers = [
        torch.from_dlpack,
        lambda it: torch.as_tensor(it, device="cuda"),
        cupy.asarray,
        cupy.from_dlpack,
    ]
    for take in takers:
        buffer, stream = zeros(4, real_gpu), devbuf.Stream()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
            torch.cuda._sleep(CYCLES)
        buffer.fill(7, stream=stream)
        shared = take(buffer)
        assert shared.tolist() == [7] * 4 and devbuf.Array(shared).ptr == buffer.ptr


def test_pinned_tensor_is_recognised(real_gpu, torch):
    assert devbuf.Buffer.wrap(torch.zeros(4096).pin_memory()[5:]).kind == "pinned"


def test_pytorch_graph(real_gpu, torch):
    source, target = torch.zeros(64, device="cuda"), torch.zeros(2, 64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stream = torch.cuda.current_stream()
        devbuf.copy(target[0], source + 1, stream=stream)
        devbuf.fill(target[1, ::2], 1.5, stream=stream)
        with pytest.raises(devbuf.CudaError, match="capture"):
            devbuf.fill(target, 0)
    source.fill_(2)
    graph.replay()
    assert target.tolist() == [[3] * 64, [1.5, 0] * 32]


def test_pytorch_graph_replays_a_batch_and_keeps_its_operands(real_gpu, torch):
    data, order = bytearray(100 * 64), list(reversed(range(100)))
    pinned, middle = devbuf.Buffer.pin(data), zeros(len(data), real_gpu)
    rows, graph = torch.zeros(100, 64, dtype=torch.uint8, device="cuda"), torch.cuda.CUDAGraph()
    rows + rows  # loads the kernel
    with torch.cuda.graph(graph):
        stream = torch.cuda.current_stream()
        devbuf.gather(middle, [pinned[64 * i : 64 * i + 64] for i in order], stream=stream)
        devbuf.copy_blocks(rows, order, middle.view("u1", (100, 64)), range(100), stream=stream)
        with pytest.raises(devbuf.CudaError, match="capture"):
            devbuf.copy(rows, bytes(len(data)), stream=stream)
        doubled = rows + rows
    del pinned, middle
    real_gpu.trim()
    successor = zeros(len(data), real_gpu)
    for seed in (1, 2):
        data[:] = noise(len(data), seed)
        graph.replay()
        assert bits(doubled, torch) == bytes(2 * it % 256 for it in data) and is_exported(data)
    assert successor.tobytes() == bytes(len(data))
    del graph
    gc.collect()
    assert eventually(lambda: not is_exported(data))


def test_work_on_another_thread_does_not_spoil_pytorchs_capture(real_gpu, torch):
    values, graph = torch.zeros(64, device="cuda"), torch.cuda.CUDAGraph()
    values.add_(1)
    stream, data = devbuf.Stream(real_gpu), bytearray(noise(3 * MIB))

    def busy():
        back = bytearray(len(data))
        buffer = devbuf.Buffer.pin(data).copy_to(devbuf.Buffer(len(data), real_gpu), stream=stream)
        buffer.copy_to(back, stream=stream)
        return back == data and eventually(lambda: not is_exported(data))

    with concurrent.futures.ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph):
        values.add_(1)
        assert pool.submit(busy).result()
    graph.replay()
    assert values.tolist() == [2] * 64


def test_cupy_arrays(real_gpu, cupy):
    array, back = cupy.arange(24, dtype="f4").reshape(4, 6)[::-1, 1::2], np.zeros((4, 3), "f4")
    devbuf.copy(back, array)
    assert back.tolist() == array.tolist()
    devbuf.fill(array, -2.5)
    assert (array == -2.5).all()


def test_jax(device):
    jax = pytest.importorskip("jax")
    if device.is_cuda and ON_TEST_DRIVER:
        pytest.skip("needs a real GPU")
    with jax.default_device(jax.devices("gpu" if device.is_cuda else "cpu")[0]):
        for name in ("float32", "bfloat16"):
            array = jax.numpy.arange(64, dtype=name) * 2
            buffer = devbuf.Buffer(array.nbytes, device)
            buffer.copy_from(devbuf.Array(array), stream=devbuf.Stream(device))
            shared = jax.dlpack.from_dlpack(buffer.view(name))
            assert shared.tolist() == list(range(0, 128, 2))
            assert shared.unsafe_buffer_pointer() == buffer.ptr
            with pytest.raises(ValueError, match="read-only"):
                devbuf.fill(array, 0)


def test_numba(real_gpu):
    cuda = pytest.importorskip("numba.cuda")
    stream, values, buffer = cuda.stream(), np.arange(64, dtype="i4"), zeros(256, real_gpu)
    buffer.copy_from(cuda.to_device(values, stream=stream), stream=stream)
    shared = cuda.as_cuda_array(buffer.view("int32"))
    assert (
        shared.copy_to_host().tolist() == values.tolist() and devbuf.Array(shared).ptr == buffer.ptr
    )


def test_streams_pass_both_ways(real_gpu, torch, cupy):
    core = pytest.importorskip("cuda.core")
    device, ours = core.Device(0), devbuf.Stream()
    device.set_current()
    theirs = [
        torch.cuda.Stream(),
        torch.cuda.default_stream(),
        cupy.cuda.Stream(),
        cupy.cuda.Stream.null,
        cupy.cuda.Stream.ptds,
        device.create_stream(),
        device.default_stream,
    ]
    for seed, stream in enumerate(theirs):
        assert holding(noise(64, seed), real_gpu).copy_to(stream=stream).tobytes() == noise(
            64, seed
        )
        assert devbuf.Stream.wrap(stream).device == real_gpu
    assert (
        cupy.cuda.Stream.from_external(ours).ptr
        == int(device.create_stream(ours).handle)
        == ours.handle
    )
