"""Every write to a PyTorch tensor raises its version, so that autograd sees it."""

import asyncio
import contextlib
from ctypes import byref, c_ssize_t

import numpy as np
import pytest

import devbuf
from devbuf.safetensors import load_into, save
from support import MIB, holding
from support import c_api as c

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:CUDA initialization")
SEVENS = np.full(4, 7, "f4")


@pytest.fixture(params=["cpu", "cuda"])
def where(request):
    if request.param == "cuda":
        request.getfixturevalue("real_gpu")
    return request.param


@pytest.fixture
def weight(where):
    return torch.nn.Parameter(torch.ones(4, device=where))


@contextlib.contextmanager
def spoiling_the_backward_pass(weight):
    loss = (weight * weight).sum()
    yield
    assert weight.tolist() == [7] * 4
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


async def write(dst, src):
    await devbuf.aio.Writer(dst).write(src)


async def read(dst, src):
    await devbuf.aio.Reader(src).read(dst)


def copy_on_a_stream(dst, src):
    stream = devbuf.Stream(devbuf.asarray(dst).device)
    devbuf.copy(dst, src, stream=stream)
    stream.synchronize()


COPIES = {
    "copy": devbuf.copy,
    "on a stream": copy_on_a_stream,
    "cast": lambda dst, src: devbuf.copy(dst, src, cast=True),
    "gather": lambda dst, src: devbuf.gather(dst, [src]),
    "scatter": lambda dst, src: devbuf.scatter([dst], src),
    "copy_batch": lambda dst, src: devbuf.copy_batch([dst], [src]),
    "copy_blocks": lambda dst, src: devbuf.copy_blocks(dst, range(4), src, range(4)),
    "Batch": lambda dst, src: devbuf.Batch([dst], [src]).run(),
    "copy_from": lambda dst, src: devbuf.Buffer.wrap(dst).copy_from(src),
    "copy_to": lambda dst, src: devbuf.Buffer.wrap(src).copy_to(dst),
    "Writer": lambda dst, src: asyncio.run(write(dst, src)),
    "Reader": lambda dst, src: asyncio.run(read(dst, src)),
    "load_into": lambda dst, src: load_into({"w": dst}, {"w": src}),
}


@pytest.mark.parametrize("copy", COPIES)
def test_destination_is_marked_and_source_is_not(weight, where, copy):
    source = torch.full((4,), 7.0, device=where)
    with spoiling_the_backward_pass(weight):
        COPIES[copy](weight, source)
    assert source._version == 0


class Subclass(torch.Tensor):
    pass


FORMS = {
    "itself": lambda it: it,
    "detached": lambda it: it.detach(),
    "view": lambda it: it.view(2, 2).t(),
    "subclass": lambda it: it.as_subclass(Subclass),
    "Array": lambda it: devbuf.Array(it)[::-1],
    "unheld": lambda it: devbuf.Array(it, hold=False),
    "Buffer": lambda it: devbuf.Buffer.wrap(it)[:].view("f4"),
    "address": lambda it: devbuf.Buffer.from_address(it.data_ptr(), 16, owner=it),
}


@pytest.mark.parametrize("form", FORMS)
def test_write_through_anything_that_was_made_from_the_tensor(weight, form):
    kept = FORMS[form](weight)
    batch = devbuf.Batch(fills=[(kept, SEVENS[:1].tobytes())])
    assert weight._version == 0
    for write in (lambda: devbuf.fill(kept, SEVENS[:1].tobytes()), batch.run, batch.run):
        with spoiling_the_backward_pass(weight):
            write()


def test_every_tensor_of_a_checkpoint_is_marked(where, tmp_path):
    model, path = torch.nn.Linear(MIB // 16, 4, device=where), tmp_path / "model.safetensors"
    versions = [it._version for it in model.parameters()]
    save(model.state_dict(), path)
    assert [it._version for it in model.parameters()] == versions
    load_into(model.state_dict(), path)
    assert [it._version for it in model.parameters()] == [it + 1 for it in versions]


def test_data_is_the_way_round(weight):
    loss = (weight * weight).sum()
    devbuf.copy(weight.data, SEVENS)
    loss.backward()
    assert weight.grad.tolist() == [14] * 4


def test_refused_call_marks_nothing(weight):
    for refused in (
        lambda: devbuf.copy(weight, SEVENS[:3]),
        lambda: devbuf.fill(weight, b"abc"),
        lambda: devbuf.copy_batch([weight, b"read-only"], [SEVENS, b"123456789"]),
        lambda: asyncio.run(write(weight, bytes(17))),
    ):
        with pytest.raises(ValueError):
            refused()
    assert weight._version == 0


def test_inference_tensor_has_no_version(weight, where):
    with spoiling_the_backward_pass(weight), torch.inference_mode():
        inferred = torch.zeros(4, device=where)
        devbuf.copy_batch([inferred, weight], [SEVENS, SEVENS])
    devbuf.fill(inferred[2:], 1)
    assert inferred.tolist() == [7, 7, 1, 1]


def within(manager):
    def run(action):
        with manager():
            action()

    return run


class Refusing(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, *_):
        raise NotImplementedError


MODES = {
    "inference": within(torch.inference_mode),
    "meta": within(lambda: torch.device("meta")),
    "dispatch": within(Refusing),
    "transform": lambda action: torch.func.vmap(lambda it: action() or it)(torch.ones(1)),
}


@pytest.mark.parametrize("mode", MODES)
def test_version_is_found_in_whatever_mode_a_class_is_first_met(mode):
    tensor, made = torch.ones(4).as_subclass(type("Fresh", (torch.Tensor,), {})), c.Handles()
    MODES[mode](lambda: devbuf.fill(tensor, b"\0"))
    c.call("fill", c.whole(made.describe(tensor)), b"\0", 1, None)
    made.close()
    assert tensor._version == 2


def test_kept_array_outlives_a_swap_of_its_tensor(where):
    tensor, other = torch.ones(4, device=where), torch.zeros(4, device=where)
    kept, out = devbuf.Array(tensor), np.zeros(4, "f4")
    torch.utils.swap_tensors(tensor, other)
    del other
    others = [torch.zeros(4, device=where) for _ in range(8)]
    devbuf.fill(kept, 7)
    devbuf.copy(out, kept)
    assert out.tolist() == [7] * 4 and not any(it._version for it in others)


def start(name, whole, piece, stream):
    done, position = c.Recorder(), c_ssize_t(0)
    c.call(name, whole, byref(position), c.pieces(piece), 1, stream, done.callback, None)
    done.wait()


def run_batch(*arguments):
    batch = c.result_of("batch_create", *arguments)
    c.call("batch_run", batch, None)
    c.table.batch_release(batch)


INDEX = c.integers(0, 1, 2, 3)
C_WRITES = {
    "fill": lambda dst, *_: c.call("fill", dst, SEVENS.tobytes(), 4, None),
    "copy": lambda dst, src, _: c.call("copy", dst, src, None),
    "gather": lambda dst, src, _: c.call("gather", dst, src, 1, None, None),
    "gather_cast": lambda dst, src, _: c.call("gather_cast", dst, src, 1, None, None),
    "scatter": lambda dst, src, _: c.call("scatter", dst, 1, src, None, None),
    "copy_batch": lambda dst, src, _: c.call("copy_batch", dst, src, 1, None),
    "copy_cast": lambda dst, src, _: c.call("copy_cast", dst, src, 1, None),
    "copy_blocks": lambda dst, src, _: c.call("copy_blocks", dst, INDEX, src, INDEX, 1, 4, None),
    "start_write": lambda dst, src, stream: start("start_write", dst, src, stream),
    "start_read": lambda dst, src, stream: start("start_read", src, dst, stream),
    "batch": lambda dst, src, _: run_batch(c.pieces(dst), c.pieces(src), 1, 0, None, None, 0),
    "batch of fills": lambda dst, *_: run_batch(
        None, None, 0, 0, c.pieces(dst), c.pieces(c.raw(SEVENS)), 1
    ),
}


@pytest.mark.parametrize("call", C_WRITES)
def test_c_table_marks_its_destination_without_the_gil(weight, where, call):
    source, made = torch.full((4,), 7.0, device=where), c.Handles()
    whole = c.part(made.describe(weight), 0, 16)
    dst = made.memory("view", whole, b"float32", 1, c.integers(4), None)
    src, stream = made.describe(source), made.stream(devbuf.Stream(where))
    assert weight._version == 0
    with spoiling_the_backward_pass(weight):
        C_WRITES[call](c.whole(dst), c.whole(src), stream)
    made.close()
    assert source._version == 0


def test_download_into_a_pinned_tensor(gpu, monkeypatch):
    monkeypatch.setenv("DEVBUF_DEVICE", str(gpu))
    weight, stream = torch.nn.Parameter(torch.ones(4)), devbuf.Stream(gpu)
    with devbuf.Buffer.pin(weight) as pinned, spoiling_the_backward_pass(weight):
        pinned.copy_from(holding(SEVENS, gpu), stream=stream)
        stream.synchronize()
