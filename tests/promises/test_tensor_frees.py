"""Promise 2 for GPU tensors, whose bytes PyTorch may free under queued work. These use a stand-in
for PyTorch on the test driver; interop/test_tensors.py has the real one."""

import asyncio
import sys
import time
import types

import pytest

import devbuf
from devbuf.safetensors import load_into, save
from support import KIB, MIB, eventually, fake_torch, noise, tuned, zeros
from support import c_api as c
from support.disk import SMALL_CHUNKS, file_of
from support.driver import ForeignStream, Gate
from support.fake_torch import LentStorage, OpaqueStorage, Tensor
from support.producers import ExchangeArray
from support.signals import interrupting

DATA = noise(64)


@pytest.fixture(autouse=True)
def torch(driver, monkeypatch):
    fake_torch.install(monkeypatch)


def filled(data=DATA, kind=Tensor):
    tensor = kind(len(data))
    tensor.storage.block.buffer.copy_from(data)
    return tensor, tensor.storage.block


USES = {
    "copy": lambda out, it, s: devbuf.copy(out, it, stream=s),
    "kept": lambda out, it, s: devbuf.copy(out, devbuf.Array(it, ordered=False)[:], stream=s),
    "wrapped": lambda out, it, s: devbuf.Buffer.wrap(it).copy_to(out, stream=s),
    "gather": lambda out, it, s: devbuf.gather(out, [it], stream=s),
    "scatter": lambda out, it, s: devbuf.scatter([out[:9], out[9:]], it, stream=s),
    "batch": lambda out, it, s: devbuf.copy_batch([out], [it], stream=s),
    "prepared": lambda out, it, s: devbuf.Batch([out], [it]).run(stream=s),
    "blocks": lambda out, it, s: devbuf.copy_blocks(out, range(64), it, range(64), stream=s),
}


@pytest.mark.parametrize("use", USES)
def test_freed_block_is_not_reused_under_queued_work(gpu, any_stream, use):
    (tensor, block), out = filled(), zeros(64, gpu)
    with Gate(any_stream):
        USES[use](out, tensor, any_stream)
        tensor.storage.resize_(0)
        assert not block.is_reusable()
    assert out.tobytes() == DATA and eventually(block.is_reusable)


@pytest.mark.parametrize("later", ["copy", "release_after"])
def test_c_interface_tells_the_allocator_too(gpu, any_stream, later):
    (tensor, block), out, made = filled(), zeros(64, gpu), c.Handles()
    stream = made.stream(any_stream)
    memory = c.table.describe(c.API, tensor, stream, 0)
    with Gate(any_stream):
        if later == "copy":
            c.call("copy", c.whole(made.describe(out)), c.whole(memory), stream)
            c.table.release(memory)
        else:
            c.call("release_after", memory, stream)
        tensor.storage.resize_(0)
        assert not block.is_reusable()
    assert eventually(block.is_reusable)
    made.close()


def test_own_stream_and_unheld_arrays_tell_nothing(gpu, foreign, monkeypatch):
    tensor, block = filled()
    monkeypatch.setattr(ExchangeArray, "current", foreign)
    for stream in (foreign, devbuf.Stream.wrap(foreign), None):
        devbuf.fill(tensor, 1, stream=stream)
        devbuf.copy_batch([devbuf.Array(tensor)], [DATA], stream=stream)
    devbuf.fill(devbuf.Array(tensor, hold=False), 2, stream=devbuf.Stream(gpu))
    assert block.streams == []


@pytest.mark.parametrize("kind", ["private", "foreign"])
def test_named_streams_are_never_destroyed_and_are_reused(gpu, driver, kind):
    (tensor, block), counts = filled(), []
    for _ in range(8):
        stream = devbuf.Stream(gpu) if kind == "private" else ForeignStream()
        devbuf.fill(tensor, 1, stream=stream)
        stream.synchronize()
        if kind == "foreign":
            stream.destroy()
        del stream
        driver.drain()
        gpu.trim()
        counts.append(driver.streams_and_user_objects())
    tensor.storage.resize_(0)  # the test driver reports any use of a dead stream
    assert len(block.events) == 8 and eventually(block.is_reusable)
    assert counts[-1] <= counts[0] + 1


def test_storage_that_comes_back_at_its_old_address_is_still_safe(gpu):
    (tensor, block), stream = filled(), devbuf.Stream(gpu)
    kept = devbuf.Array(tensor)
    devbuf.fill(kept, 1, stream=stream)
    stream.synchronize()
    tensor.storage.resize_(0)
    tensor.storage.resize_(64, reusing=block)
    with Gate(stream):
        devbuf.fill(kept, 2, stream=stream)
        tensor.storage.resize_(0)
        assert not block.is_reusable()


def test_storage_whose_fields_are_unknown_is_asked():
    tensor = Tensor(64, OpaqueStorage)
    kept = devbuf.Array(tensor)
    devbuf.fill(kept, 1)
    tensor.storage.resize_(0)
    with pytest.raises(ValueError, match="anew"):
        devbuf.fill(kept, 2)


def test_storage_whose_fields_are_unknown_is_refused_where_it_could_not_be_asked(gpu, monkeypatch):
    monkeypatch.setenv("DEVBUF_DEVICE", str(gpu))
    tensor, made = Tensor(64, OpaqueStorage), c.Handles()

    async def write(dst):
        await devbuf.aio.Writer(dst).write(DATA)

    for use in (lambda it: asyncio.run(write(it)), made.describe):
        for operand in (tensor, devbuf.Array(tensor)):
            with pytest.raises(ValueError, match=r"release of PyTorch.*hold=False"):
                use(operand)
        use(devbuf.Array(tensor, hold=False))
    made.close()
    assert tensor.storage.block.buffer.tobytes() == DATA


def test_storage_whose_fields_are_unknown_is_never_left_to_a_job(gpu, tmp_path):
    tensor, stream = Tensor(64, OpaqueStorage), devbuf.Stream(gpu)
    block = tensor.storage.block
    with file_of(tmp_path / "file", DATA) as file:
        # This pins the staging memory, since a real driver may wait for a stalled stream then.
        zeros(64, gpu).copy_from(file)
        with Gate(stream):
            devbuf.copy(tensor, file, stream=stream)
            (tmp_path / "file").write_bytes(bytes(64))  # which a job would read
        stream.synchronize()
    assert block.buffer.tobytes() == DATA


def test_version_whose_field_is_unknown_is_raised_by_pytorch(gpu):
    raised, module = [], sys.modules["torch"]
    module.Tensor = type("Versioned", (Tensor,), {})
    module._C = types.SimpleNamespace(_increment_version=raised.extend)
    dst, src = module.Tensor(64), module.Tensor(64)
    devbuf.copy(dst, src)
    assert raised == [dst]
    with pytest.raises(ValueError, match="release of PyTorch"):
        c.table.describe(c.API, dst, None, 0)


@pytest.mark.parametrize("use", USES)
def test_allocator_is_not_told_of_memory_that_is_not_its_own(gpu, any_stream, use):
    tensor, out = Tensor(64, LentStorage), zeros(64, gpu)
    tensor.storage.block.buffer.copy_from(DATA)
    USES[use](out, tensor, any_stream)
    assert out.tobytes() == DATA


def freeing_and_reusing(tensor, stream):
    """Frees it, and overwrites its block on that stream as soon as the allocator would."""
    block = tensor.storage.block

    def callback(*_):
        tensor.storage.resize_(0)
        assert eventually(block.is_reusable)
        stream.memset(address, 9, len(block.buffer))
        stream.synchronize()

    address = block.buffer.ptr
    return callback


@pytest.mark.parametrize("storage", [fake_torch.Storage, OpaqueStorage])
def test_progress_frees_a_gpu_tensor_on_a_side_stream(foreign, monkeypatch, tmp_path, storage):
    tensor, path = Tensor(MIB, storage), tmp_path / "model.safetensors"
    block, progress = tensor.storage.block, freeing_and_reusing(tensor, foreign)
    save({"w": noise(MIB)}, path)
    monkeypatch.setattr(ExchangeArray, "current", foreign)
    with tuned(**SMALL_CHUNKS), pytest.raises(ValueError, match="freed or moved"):
        load_into({"w": tensor}, path, progress=progress)
    assert block.buffer.tobytes() == b"\x09" * MIB


def test_signal_handler_frees_a_gpu_tensor_while_the_call_waits(gpu, foreign, monkeypatch):
    tensor, block = filled()
    monkeypatch.setattr(ExchangeArray, "current", foreign)
    with Gate(foreign) as gate:

        def handler():
            tensor.storage.resize_(0)
            gate.open()

        with pytest.raises(ValueError, match="freed"), interrupting(handler):
            devbuf.fill(tensor, 1)
    assert block.buffer.tobytes() == DATA


def test_no_thread_writes_a_cpu_tensor_from_the_moment_a_handler_runs(device):
    size, seen = 16 * MIB, []
    tensor, source = Tensor(size, device="cpu"), devbuf.Buffer(size, device)
    block = tensor.storage.block
    block.buffer.fill(0)
    source.fill(1)
    memory = memoryview(block.buffer)

    def handler():
        seen.append(bytes(memory))
        time.sleep(0.02)
        tensor.storage.resize_(0)

    # Tiny grains make it last for half a second or more.
    slowly = tuned(grain_min=1, grain_max=1, chunk_min=64 * KIB, chunk_max=64 * KIB)
    with slowly, pytest.raises(ValueError, match="freed"), interrupting(handler):
        devbuf.copy(tensor, source)
    assert seen == [bytes(memory)] and memory[-1] == 0


@pytest.mark.parametrize("direction", ["write", "read"])
def test_job_whose_tensor_is_freed_before_it_starts_touches_nothing(gpu, any_stream, direction):
    (tensor, block), host = filled(noise(MIB)), bytearray(MIB)

    async def main():
        cursor = (devbuf.aio.Writer if direction == "write" else devbuf.aio.Reader)(
            tensor, stream=any_stream
        )
        with Gate(any_stream):
            moving = getattr(cursor, direction)(host)
            tensor.storage.resize_(0)
        with pytest.raises(ValueError, match="freed or moved"):
            await moving

    asyncio.run(main())
    assert block.buffer.tobytes() == noise(MIB) and host == bytes(MIB)


def test_plain_call_behind_a_job_reports_a_freed_tensor_at_the_next_wait(gpu):
    (tensor, block), stream = filled(), devbuf.Stream(gpu)

    async def main():
        with Gate(stream):
            written = devbuf.aio.Writer(zeros(MIB, gpu), stream=stream).write(bytes(MIB))
            devbuf.fill(tensor, 1, stream=stream)
            tensor.storage.resize_(0)
        await written
        with pytest.raises(ValueError, match=r"earlier fill.*freed or moved"):
            await stream

    asyncio.run(main())
    assert block.buffer.tobytes() == DATA


def test_running_job_stops_at_a_free_and_its_queued_chunks_are_waited_for(gpu, driver):
    tensor, block = filled(bytes(MIB))

    async def main():
        with Gate() as gate:
            # A first transfer shows which stream the writer's jobs run on.
            writer = devbuf.aio.Writer(tensor)
            await writer.write(bytes(512 * KIB))
            gate.stall(ForeignStream(block.streams[-1]))
            copies = driver.calls("cuMemcpyAsync")
            written = writer.write(b"x" * 512 * KIB)
            assert eventually(lambda: driver.calls("cuMemcpyAsync") == copies + 2)
            tensor.storage.resize_(0)
            assert not block.is_reusable()
        with pytest.raises(ValueError, match="freed or moved"):
            await written

    with tuned(chunk_min=64 * KIB, chunk_max=64 * KIB, ring_bytes=128 * KIB):
        asyncio.run(main())
    assert block.buffer.tobytes().count(b"x") == 128 * KIB and eventually(block.is_reusable)


@pytest.mark.parametrize("keep", [lambda it: it, devbuf.Array])
@pytest.mark.parametrize("kind", ["OlderTensor", "RefusingTensor", "RefusingParameter"])
def test_older_tensor_on_a_gpu_that_is_not_current(gpu, foreign, monkeypatch, kind, keep):
    (tensor, block), out = filled(kind=getattr(fake_torch, kind)), zeros(64, gpu)
    operand = keep(tensor)
    monkeypatch.setattr(ExchangeArray, "current", foreign)
    with Gate(foreign) as gate:
        foreign.memset(block.buffer.ptr, 7, 64)
        gate.open_soon()
        out.copy_from(operand)
    assert out.tobytes() == b"\7" * 64 and devbuf.asarray(operand).dtype == "bfloat16"
