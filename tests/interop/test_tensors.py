"""PyTorch tensors whose bytes are absent, or are freed or moved while the tensor lives."""

import asyncio
import gc
import pickle
import time
import weakref
from ctypes import byref

import numpy as np
import pytest

import devbuf
from devbuf.safetensors import load_into, save
from support import KIB, MIB, python, tuned, zeros
from support import c_api as c
from support.driver import Gate
from support.signals import interrupting

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["cpu", "cuda"])
def where(request):
    if request.param == "cuda":
        request.getfixturevalue("real_gpu")
    return request.param


def ones(where, size=4096):
    return torch.ones(size, dtype=torch.uint8, device=where)


async def write_to(operand):
    await devbuf.aio.Writer(operand).write(b"x")


MOVES = {
    "freed": lambda it: it.untyped_storage().resize_(0),
    "grown": lambda it: it.resize_(MIB),
    "shrunk": lambda it: it.untyped_storage().resize_(64),
    "shared": lambda it: it.share_memory_(),
}
KEEPERS = {
    "array": devbuf.Array,
    "unordered": lambda it: devbuf.Array(it, ordered=False),
    "unheld": lambda it: devbuf.Array(it, hold=False),
    "indexed": lambda it: devbuf.Array(it)[:],
    "buffer": devbuf.Buffer.wrap,
    "view of a slice": lambda it: devbuf.Buffer.wrap(devbuf.Array(it))[:].view("u1"),
    "address": lambda it: devbuf.Buffer.from_address(it.data_ptr(), it.nbytes, owner=it),
}
USES = [
    lambda it: devbuf.fill(it, 2),
    lambda it: devbuf.copy(bytearray(4096), it),
    lambda it: devbuf.gather(bytearray(4096), [it]),
    lambda it: devbuf.scatter([it], bytes(4096)),
    lambda it: devbuf.copy_batch([it], [bytes(4096)]),
    lambda it: devbuf.copy_blocks(it, [0], bytes(1), [0]),
    lambda it: asyncio.run(write_to(it)),
    lambda it: it.ptr,
    lambda it: it.__dlpack__(),
    lambda it: pickle.dumps(devbuf.Buffer.wrap(it)),
    lambda it: c.table.describe(c.API, it, None, 0),
]


@pytest.mark.parametrize("keeper", KEEPERS)
@pytest.mark.parametrize("move", MOVES)
def test_kept_operand_is_refused_once_the_bytes_have_moved(where, move, keeper):
    if (where, move) == ("cuda", "shared"):
        pytest.skip("a GPU tensor is shared where it lies")
    tensor = ones(where)
    kept = KEEPERS[keeper](tensor)
    devbuf.fill(kept, 1)
    MOVES[move](tensor)
    others = [ones(where) for _ in range(4)]
    for use in USES:
        with pytest.raises(ValueError, match="anew"):
            use(kept)
    assert all(it.eq(1).all() for it in others)


def test_described_memory_is_refused_too(where):
    tensor, made = ones(where), c.Handles()
    memory = made.describe(tensor)
    view = made.memory("view", c.part(memory, 8, 8), b"u1", 1, c.integers(8), None)
    buffer = c.table.make_buffer(c.API, memory)
    tensor.untyped_storage().resize_(0)
    for piece in (c.whole(memory), c.part(memory, 0, 4), c.whole(view)):
        with pytest.raises(ValueError, match="anew"):
            c.call("fill", piece, b"x", 1, None)
    with pytest.raises(ValueError, match="anew"):
        c.call("inspect", memory, byref(c.Info()))
    with pytest.raises(ValueError, match="anew"):
        buffer.fill(2)
    made.close()


def test_pin_of_a_tensor_that_has_moved_is_not_trusted(gpu, monkeypatch):
    monkeypatch.setenv("DEVBUF_DEVICE", str(gpu))
    tensor = ones("cpu")
    start, pinned = tensor.data_ptr(), devbuf.Buffer.pin(tensor)
    assert devbuf.Buffer.from_address(start, 64).kind == "pinned"
    tensor.share_memory_()
    assert devbuf.Buffer.from_address(start, 64).kind == "host"
    with pytest.raises(ValueError, match="anew"):
        zeros(4096, gpu).copy_from(pinned)
    pinned.close()


@pytest.mark.parametrize("call", [devbuf.copy, devbuf.gather, devbuf.copy_batch])
def test_tensor_that_a_later_operand_frees_is_refused(where, call):
    tensor, host = ones(where), np.zeros(4096, "u1")

    class Frees:
        @property
        def __array_interface__(self):
            tensor.untyped_storage().resize_(0)
            return host.__array_interface__

    with pytest.raises(ValueError, match="freed or moved"):
        call([Frees()] if call is devbuf.copy_batch else Frees(), tensor)
    assert not host.any()


LARGE = 40 * MIB  # which malloc gives back to the system at once, so that any later use crashes


def moving(tensor, move="freed"):
    def callback(*_):
        MOVES[move](tensor)
        time.sleep(0.02)  # for any thread that is still at work

    return callback


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("tensors") / "model.safetensors"
    save({"w": np.full(LARGE, 7, "u1")}, path)
    return path


@pytest.mark.parametrize("move", ["freed", "shrunk"])
@pytest.mark.parametrize("keeper", ["array", "unheld"])
def test_progress_moves_a_destination(where, checkpoint, keeper, move):
    tensor = ones(where, LARGE)
    with pytest.raises(ValueError, match="freed or moved"):
        load_into({"w": KEEPERS[keeper](tensor)}, checkpoint, progress=moving(tensor, move))


def test_progress_frees_a_source_of_a_save(where, tmp_path):
    tensor, path = ones(where, LARGE), tmp_path / "model.safetensors"
    save({"w": b"old"}, path)
    old = path.read_bytes()
    with pytest.raises(ValueError, match="freed or moved"):
        save({"w": tensor}, path, progress=moving(tensor))
    assert path.read_bytes() == old and list(tmp_path.iterdir()) == [path]


def test_progress_frees_a_tensor_and_raises(checkpoint):
    tensor = ones("cpu", LARGE)
    with pytest.raises(ZeroDivisionError):
        load_into({"w": tensor}, checkpoint, progress=lambda *_: moving(tensor)() or 1 / 0)


def test_load_goes_on_after_a_progress_that_fails_a_load_of_its_own(where, checkpoint):
    outer, calls = ones(where, LARGE), []

    def progress(done, _):
        if not calls:
            inner = ones("cpu", LARGE)
            with pytest.raises(ValueError, match="freed or moved"):
                load_into({"w": inner}, checkpoint, progress=moving(inner))
        calls.append(done)

    load_into({"w": outer}, checkpoint, progress=progress)
    assert outer.eq(7).all() and calls[0] < calls[-1] == LARGE


LONG_CALLS = {
    "fill": lambda tensor, _: devbuf.fill(tensor, 2),
    "write": devbuf.copy,
    "read": lambda tensor, other: devbuf.copy(other, tensor),
    "batch": lambda tensor, other: devbuf.Batch([tensor], [other]).run(),
    "crc32": lambda tensor, _: devbuf.crc32(tensor),
}


@pytest.mark.parametrize("call", LONG_CALLS)
def test_signal_handler_frees_a_tensor_that_threads_are_copying(device, call):
    tensor, other = ones("cpu", LARGE), devbuf.Buffer(LARGE, device)
    # Tiny grains make it last for a second or more.
    slowly = tuned(grain_min=1, grain_max=1, chunk_min=64 * KIB, chunk_max=64 * KIB)
    with slowly, pytest.raises(ValueError, match="freed"), interrupting(moving(tensor)):
        LONG_CALLS[call](tensor, other)


def test_devbuf_finds_the_fields_of_this_pytorch(where):
    """describe() refuses a tensor unless its storage's fields and its version were both found."""
    made = c.Handles()
    for tensor in (ones(where), torch.nn.Parameter(torch.ones(4, device=where))):
        memory = made.describe(tensor)
        c.call("fill", c.whole(memory), b"\0", 1, None)
        assert tensor._version == 1
        tensor.untyped_storage().resize_(0)
        assert c.attempt("fill", c.whole(memory), b"\0", 1, None).status == c.VALUE_ERROR
    made.close()


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


class Distributed(Wrapper):
    def to_local(self):
        raise NotImplementedError


def wrapper(kind, where):
    return torch.Tensor._make_wrapper_subclass(kind, (8,), (1,), 1024, device=where)


def fake(where):
    with torch._subclasses.FakeTensorMode():
        return torch.zeros(4096, device=where)[1024:]


def slice_of_resized(size, where):
    tensor = ones(where)[1024:]
    tensor.untyped_storage().resize_(size)
    return tensor


WITHOUT_BYTES = {
    "freed": lambda where: slice_of_resized(0, where),
    "shrunk": lambda where: slice_of_resized(2048, where),
    "a fake": fake,
    "a wrapper": lambda where: wrapper(Wrapper, where),
    "to_local": lambda where: wrapper(Distributed, where),
    "meta device": lambda _: torch.zeros(4096, device="meta")[1024:],
    "to_dense": lambda where: ones(where).to_sparse(),
    "sparse_csr": lambda where: torch.ones(2, 2, device=where).to_sparse_csr(),
    "int_repr": lambda where: torch.quantize_per_tensor(ones(where).float(), 1, 0, torch.qint8),
    "unbind": lambda where: torch.nested.nested_tensor([ones(where), ones(where)]),
}


@pytest.mark.parametrize("message", WITHOUT_BYTES)
def test_tensor_without_plain_bytes_is_refused_with_the_remedy(where, message):
    tensor = WITHOUT_BYTES[message](where)
    with pytest.raises(ValueError, match=message):
        devbuf.Array(tensor)
    with pytest.raises(ValueError, match=f"piece 1 of srcs.*{message}"):
        devbuf.gather(bytearray(MIB), [b"a", tensor])


def test_empty_tensor_needs_no_storage(where):
    tensor = ones(where)[:0]
    tensor.untyped_storage().resize_(0)
    assert devbuf.gather(bytearray(1), [tensor, devbuf.Array(tensor)]) == 0


def test_read_only_tensor_is_a_source_and_never_a_destination(where):
    if not hasattr(torch.utils.dlpack, "ReadOnlyTensorWrapper"):
        pytest.skip("needs PyTorch 2.16")
    tensor, out = ones(where), bytearray(4096)
    guarded = torch.utils.dlpack.ReadOnlyTensorWrapper(tensor)
    devbuf.copy(out, guarded, stream=devbuf.Stream(where))
    with pytest.raises(ValueError, match="read-only"):
        devbuf.fill(guarded, 2)
    with torch._C.DisableTorchFunctionSubclass(), pytest.raises(ValueError, match="read-only"):
        devbuf.fill(guarded, 2)
    assert out == b"\1" * 4096 and tensor.eq(1).all()


def test_cycle_through_a_tensor_is_collected():
    tensor = ones("cpu")
    tensor.kept = devbuf.Array(tensor)
    gone = weakref.ref(tensor)
    del tensor
    gc.collect()
    assert gone() is None


def test_job_refuses_a_cpu_tensor_that_was_freed_while_it_waited(gpu):
    tensor, stream, buffer = ones("cpu", MIB), devbuf.Stream(gpu), zeros(MIB, gpu)

    async def main():
        with Gate(stream):
            written = devbuf.aio.Writer(buffer, stream=stream).write(tensor)
            tensor.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="freed or moved"):
            await written

    asyncio.run(main())
    assert buffer.tobytes() == bytes(MIB)


def free_and_overwrite(storage):
    """Frees it, and has PyTorch write to whichever blocks it then finds free."""
    size = storage.nbytes()
    storage.resize_(0)
    return [torch.full((size,), 9, dtype=torch.uint8, device="cuda") for _ in range(4)]


@pytest.fixture
def warm(real_gpu):
    """Loading a kernel or growing PyTorch's pool would wait for the stalled stream."""
    free_and_overwrite(ones("cuda").untyped_storage())
    torch.cuda.synchronize()


@pytest.mark.parametrize("how", ["tensor", "kept", "rebound", "resized back"])
def test_queued_copy_reads_the_old_bytes_after_a_free(real_gpu, warm, any_stream, how):
    tensor, out = ones("cuda"), zeros(4096, real_gpu)
    storage, operand = tensor.untyped_storage(), tensor if how == "tensor" else devbuf.Array(tensor)
    out.copy_from(operand, stream=any_stream)
    any_stream.synchronize()
    if how == "rebound":
        tensor.data = ones("cuda")
    if how == "resized back":
        start = storage.data_ptr()
        storage.resize_(0)
        torch.cuda.synchronize()
        storage.resize_(4096)
        tensor.fill_(1)
        operand = operand if storage.data_ptr() == start else tensor
    out.fill(0)
    with Gate(any_stream):
        out.copy_from(operand, stream=any_stream)
        others = free_and_overwrite(storage)
    assert out.tobytes() == b"\1" * 4096 and all(it.eq(9).all() for it in others)


def test_job_never_writes_a_freed_gpu_tensors_successor(real_gpu, warm, any_stream):
    tensor = ones("cuda", MIB // 2)

    async def main():
        writer = devbuf.aio.Writer(tensor, stream=any_stream)
        await writer.write_some(bytes(MIB))
        writer.seek(0)
        with Gate(any_stream):
            written = writer.write(bytes(MIB // 2))
            others = free_and_overwrite(tensor.untyped_storage())
        with pytest.raises(ValueError, match="freed or moved"):
            await written
        return others

    assert all(it.eq(9).all() for it in asyncio.run(main()))


def test_only_a_tensor_over_pytorchs_own_memory_can_be_freed(where):
    """devbuf relies on this, to tell the allocator of no other memory."""
    assert ones(where).untyped_storage().resizable()
    assert not torch.from_dlpack(zeros(64, where)).untyped_storage().resizable()


WITH_CUDA_MALLOC_ASYNC = """
import asyncio, torch, devbuf

async def write(tensor):
    await devbuf.aio.Writer(tensor).write(b"\\3" * 4096)

lent = torch.from_dlpack(devbuf.Buffer(4096, "cuda:0"))
own = torch.zeros(4096, dtype=torch.uint8, device="cuda:0")
assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
for stream in (devbuf.Stream("cuda:0"), torch.cuda.Stream()):
    for tensor in (lent, lent[8:], own):
        tensor.zero_()
        devbuf.fill(tensor, 1, stream=stream)
        stream.synchronize()
        assert tensor.eq(1).all()
for tensor in (lent, own):
    asyncio.run(write(tensor))
    assert tensor.eq(3).all()
"""


def test_cuda_malloc_async_allocator(real_gpu):
    names = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"]
    result = python("-c", WITH_CUDA_MALLOC_ASYNC, **dict.fromkeys(names, "backend:cudaMallocAsync"))
    assert result.returncode == 0, result.stderr


@pytest.mark.timeout(300)
def test_unheld_arrays_work_in_a_compiled_graph(real_gpu):
    @torch.library.custom_op("devbuf_test::clone", mutates_args=())
    def clone(source: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(source)
        devbuf.copy(
            devbuf.Array(result, hold=False),
            devbuf.Array(source, hold=False),
            stream=torch.cuda.current_stream(),
        )
        return result

    clone.register_fake(torch.empty_like)
    step = torch.compile(lambda it: clone(it + 1) * 2, mode="reduce-overhead")
    for value in range(5):
        assert step(torch.full((64,), float(value), device="cuda")).eq(2 * value + 2).all()
