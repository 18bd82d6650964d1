"""devbuf.torch.load and iterate, beside torch.load and safetensors.torch.load_file."""

import argparse
import gc
import json
import pickle
import random
import threading
import weakref
import zipfile

import pytest

import devbuf
from support import MIB, output_of, slow

torch = pytest.importorskip("torch")

import devbuf.torch
from devbuf.torch import _mover
from support.torch_objects import (
    DTYPES,
    Net,
    each_tensor,
    facts,
    filled,
    random_nest,
    reads_old_files,
    repack,
    stock_load,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.pt"


@pytest.fixture(params=["one thread", "two threads"])
def threads(request, monkeypatch):
    if request.param == "two threads":
        monkeypatch.setattr(_mover, "THREAD_MIN_BYTES", 1)


@pytest.fixture
def without_torch_load(monkeypatch):
    """Fails if devbuf leaves a file to PyTorch."""
    monkeypatch.setattr(devbuf.torch._pickles, "load_by_pytorch", None)


def flat(count=12, size=1000):
    return {f"w{i}": torch.arange(i, i + size, dtype=torch.float32) for i in range(count)}


def test_random_nests(path, where, threads, without_torch_load):
    for seed in range(40):
        torch.save(random_nest(seed, where), path)
        for device in (None, where):
            assert facts(devbuf.torch.load(path, device)) == facts(stock_load(path, device)), seed


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "float8_e5m2"])
def test_dtype_converts_the_floating_point_tensors(path, where, dtype, without_torch_load):
    dtype = getattr(torch, dtype)

    def converted(it):
        new = it.detach().to(dtype if it.is_floating_point() else it.dtype)
        new.requires_grad_(it.requires_grad)
        return type(it)(new, it.requires_grad) if type(it) is torch.nn.Parameter else new

    for seed in range(12):
        torch.save(random_nest(seed, "cpu"), path)
        expected = each_tensor(stock_load(path, where), converted)
        assert facts(devbuf.torch.load(path, where, dtype=dtype), False) == facts(expected, False)


def test_a_conversion_keeps_ties_and_strides(path):
    whole = torch.rand(4, 6)
    torch.save({"a": whole, "b": whole.T[1:], "c": whole}, path)
    whole = whole.half()
    expected = {"a": whole, "b": whole.T[1:], "c": whole}
    assert facts(devbuf.torch.load(path, dtype=torch.float16)) == facts(expected)


@pytest.mark.parametrize("shard_bytes", [None, 300])
def test_safetensors_of_every_type(tmp_path, where, threads, shard_bytes):
    library, rng = pytest.importorskip("safetensors.torch"), random.Random(0)
    shapes = [(), (0, 3), (7,), (3, 5, 2)]
    types = [it for it in DTYPES if it is not torch.complex128]
    tensors = {f"{it}{shape}": filled(rng, shape, it) for it in types for shape in shapes}
    library.save_file(tensors, file := tmp_path / "a.safetensors")
    expected = dict(sorted(library.load_file(file, where).items()))
    devbuf.torch.save(tensors, tmp_path / "shards", max_shard_bytes=shard_bytes or MIB)
    source = tmp_path / "shards" if shard_bytes else file
    for got in (devbuf.torch.load(source, where).items(), devbuf.torch.iterate(source, where)):
        assert facts(dict(sorted(got)), False) == facts(expected, False)
    assert all(it.is_cpu for it in devbuf.torch.load(source).values())


def test_a_mapping_of_slices(tmp_path, where):
    whole = torch.rand(6, 8)
    devbuf.torch.save({"w": whole}, tmp_path / "a.safetensors", checksums=True)
    with devbuf.safetensors.open(tmp_path / "a.safetensors") as file:
        got = devbuf.torch.load({"half": file["w"][:, 4:], "all": file["w"]}, where)
    assert facts(got) == facts(
        {"half": whole[:, 4:].contiguous().to(where), "all": whole.to(where)}
    )


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_the_tensors_are_pytorchs_own(tmp_path, where, name):
    devbuf.torch.save({"w": torch.nn.Parameter(torch.ones(MIB))}, tmp_path / name)
    gc.collect()
    before = 0 if where == "cpu" else torch.cuda.memory_allocated()
    tensor = devbuf.torch.load(tmp_path / name, where)["w"]
    assert where == "cpu" or torch.cuda.memory_allocated() - before >= tensor.nbytes
    tensor.untyped_storage().resize_(0)
    assert where == "cpu" or torch.cuda.memory_allocated() == before
    seen, tensor = [], devbuf.torch.load(tmp_path / name, where)["w"]
    tensor.requires_grad_().register_hook(seen.append)
    tensor.sum().backward()
    assert len(seen) == 1


def test_other_devices_and_modes(path):
    torch.save(state := flat(2), path)
    assert facts(devbuf.torch.load(path, "meta")) == facts(stock_load(path, "meta"))
    with torch.inference_mode(), torch.device("meta"):
        got = devbuf.torch.load(path)
    assert facts(got) == facts(state) and got["w0"].is_inference()
    assert facts(devbuf.torch.load(path, devbuf.Device("cpu"))) == facts(state)


def test_work_comes_after_the_current_stream(path, real_gpu, threads):
    """The allocator gives the load blocks that queued kernels have yet to write."""
    torch.save(state := flat(8, MIB), path)
    with torch.cuda.stream(torch.cuda.Stream()):
        blocks = [torch.empty(MIB, device="cuda") for _ in state]
        torch.cuda._sleep(200_000_000)
        torch._foreach_zero_(blocks)
        del blocks
        got = devbuf.torch.load(path, "cuda", verify=False)
    torch.cuda.synchronize()
    assert all(torch.equal(got[name].cpu(), it) for name, it in state.items())


class Marked(torch.Tensor):
    pass


def rare_objects():
    dense = torch.rand(4, 4)
    noted = torch.nn.Parameter(torch.rand(3))
    noted.note = "kept"
    return {
        "sparse": lambda: dense.to_sparse(),
        "quantised": lambda: torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8),
        "subclass": lambda: dense.as_subclass(Marked),
        "attribute": lambda: noted,
        "conjugate": lambda: torch.rand(3, dtype=torch.complex64).conj(),
        "meta": lambda: torch.empty(3, device="meta"),
        "namespace": lambda: argparse.Namespace(rate=0.1),
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", rare_objects())
def test_what_devbuf_does_not_move_goes_through_pytorch(path, kind):
    obj = {"rare": rare_objects()[kind](), "dense": torch.rand(5)}
    with torch.serialization.safe_globals([Marked, argparse.Namespace]):
        torch.save(obj, path)
        expected = facts(stock_load(path))
        assert facts(devbuf.torch.load(path)) == expected
        assert facts(dict(devbuf.torch.iterate(path, "cpu"))) == expected
        assert devbuf.torch.load(path, dtype=torch.float64)["dense"].dtype is torch.float64
        devbuf.torch.save(obj, path)
        assert facts(stock_load(path)) == expected


@pytest.mark.filterwarnings("ignore")
def test_tensors_in_unusual_places(path):
    key, loop = torch.rand(2), [torch.rand(3)]
    loop.append(loop)
    state = Net().state_dict()
    state.extra = torch.rand(4)
    torch.save({"by tensor": {key: {key}}, "loop": loop, "state": state}, path)
    got = devbuf.torch.load(path)
    ((found, (again,)),) = got["by tensor"].items()
    assert (
        found is again and torch.equal(found, key) and torch.equal(got["state"].extra, state.extra)
    )
    assert got["loop"][1] is got["loop"] and torch.equal(got["loop"][0], loop[0])
    torch.save([key.untyped_storage()], path)
    assert devbuf.torch.load(path)[0].tolist() == stock_load(path)[0].tolist()


def test_names_and_shapes_that_look_like_globals(path, without_torch_load):
    torch.save(state := {"fc\nweight\n": torch.rand(99, 10, 10)}, path)
    assert facts(devbuf.torch.load(path)) == facts(state)


@pytest.mark.parametrize("form", ["repacked", "compressed", "legacy", "no CRCs", "no suffix"])
def test_other_forms_of_the_file(path, where, form, request):
    obj = Net().state_dict() if form == "legacy" else random_nest(3, "cpu")
    if form == "no CRCs":
        torch.serialization.set_crc32_options(False)
        request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    torch.save(obj, path, _use_new_zipfile_serialization=form != "legacy")
    if form in ("repacked", "compressed"):
        repack(path, zipfile.ZIP_DEFLATED if form == "compressed" else zipfile.ZIP_STORED)
    if form == "no suffix":
        path = path.rename(path.with_suffix(""))
    if form == "legacy" and not reads_old_files():
        with pytest.raises(pickle.UnpicklingError, match=r"state.pt: Cannot use"):
            devbuf.torch.load(path, where)
        return
    if form not in ("compressed", "legacy"):
        request.getfixturevalue("without_torch_load")
    assert facts(devbuf.torch.load(path, where)) == facts(stock_load(path, where))


def write_bin_shards(folder, state):
    names, shard_of = list(state), {}
    for number, part in enumerate([names[:2], names[2:]]):
        shard = f"pytorch_model-0000{number + 1}-of-00002.bin"
        torch.save({"left out": torch.rand(2), **{it: state[it] for it in part}}, folder / shard)
        shard_of |= dict.fromkeys(part, shard)
    index = folder / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": shard_of}))
    return index


def test_a_folder_of_bin_files(tmp_path, where):
    state = flat(5)
    torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
    index = write_bin_shards(tmp_path, state)
    expected = facts(each_tensor(state, lambda it: it.to(where)))
    for source in (tmp_path, index):
        assert facts(devbuf.torch.load(source, where)) == expected
        assert facts(dict(devbuf.torch.iterate(source, where))) == expected
    with pytest.raises(ValueError, match=r"beside pytorch_model.bin.index.json"):
        devbuf.torch.save(state, tmp_path / "pytorch_model.bin")
    # As in transformers, one file comes before an index, and safetensors before either.
    torch.save(flat(2), tmp_path / "pytorch_model.bin")
    assert len(devbuf.torch.load(tmp_path)) == 2
    devbuf.torch.save(flat(3), tmp_path / "model.safetensors")
    assert len(devbuf.torch.load(tmp_path)) == 3


def test_a_shard_that_lacks_a_tensor(tmp_path):
    write_bin_shards(tmp_path, flat(5))
    torch.save({}, tmp_path / "pytorch_model-00001-of-00002.bin")
    with pytest.raises(ValueError, match=r"'w0' in pytorch_model-00001-of-00002.bin, which lacks"):
        devbuf.torch.load(tmp_path)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_progress(tmp_path, threads, name):
    devbuf.torch.save(state := flat(), tmp_path / name)
    total, reports = sum(it.nbytes for it in state.values()), []

    def note(done, of):
        assert (of, threading.current_thread()) == (total, threading.main_thread())
        reports.append(done)

    devbuf.torch.load(tmp_path / name, progress=note)
    assert reports == sorted(reports) and reports[-1] == total
    with pytest.raises(ZeroDivisionError):
        devbuf.torch.load(tmp_path / name, progress=lambda *_: 1 / 0)


def test_iterate_gives_the_items_of_load(path, where, threads):
    whole = torch.rand(6, 4)
    state = {
        **Net().state_dict(),
        "turned": whole.T,
        "part": whole[1:3],
        "step": 3,
        "l": [whole[0]],
    }
    torch.save(state, path)
    for ahead in (0, 100, MIB):
        items = list(devbuf.torch.iterate(path, where, dtype=torch.float16, ahead_bytes=ahead))
        expected = devbuf.torch.load(path, where, dtype=torch.float16)
        assert facts(items, False) == facts(list(expected.items()), False)
        got = dict(items)
        assert got["turned"].stride() == (1, 4) and got["part"].untyped_storage().nbytes() == 16


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
@pytest.mark.parametrize(("ahead", "most"), [(0, 1), (4000, 1), (13_000, 3), (MIB, 12)])
def test_iterate_keeps_within_its_bound(tmp_path, where, threads, monkeypatch, name, ahead, most):
    devbuf.torch.save(flat(), tmp_path / name)
    made, alive, add = [], [], _mover.Mover.add

    def note(self, name, dst, *rest):
        made.append(torch.multiprocessing.reductions.StorageWeakRef(dst.untyped_storage()))
        alive.append(sum(not it.expired() for it in made))
        add(self, name, dst, *rest)

    monkeypatch.setattr(_mover.Mover, "add", note)
    for key, tensor in devbuf.torch.iterate(tmp_path / name, where, ahead_bytes=ahead):
        assert torch.equal(tensor.cpu(), flat()[key])
        del tensor
    assert max(alive) == most and all(it.expired() for it in made)


def test_iterate_reads_while_the_caller_is_away_and_stops_when_dropped(path, monkeypatch):
    monkeypatch.setattr(_mover, "THREAD_MIN_BYTES", 1)
    torch.save(flat(), path)
    movers, verify = set(), _mover.checksums.verify
    monkeypatch.setattr(
        _mover.checksums,
        "verify",
        lambda *it: movers.add(threading.current_thread()) or verify(*it),
    )
    items = devbuf.torch.iterate(path, ahead_bytes=20_000)
    first = weakref.ref(next(items)[1])
    del items
    workers = movers - {threading.main_thread()}
    assert workers and not any(it.is_alive() for it in workers) and first() is None


def test_importing_devbuf_imports_no_pytorch():
    assert output_of("import sys, devbuf.safetensors; print('torch' in sys.modules)") == "False"


@pytest.mark.starts_programs
def test_a_first_call_imports_nothing_and_works_as_python_ends(tmp_path):
    """PyTorch imports SymPy on some uses of a meta tensor, which takes longer than a load."""
    script = f"""
        import atexit, sys, torch, devbuf.torch
        devbuf.torch._mover.THREAD_MIN_BYTES = 1
        path, before = {str(tmp_path / "a.pt")!r}, set(sys.modules)
        devbuf.torch.save(torch.nn.Linear(3, 3), path)
        devbuf.torch.load_into(torch.nn.Linear(3, 3).to("meta"), path)
        devbuf.torch.to(torch.nn.Linear(600, 600), "cpu", dtype=torch.float16)
        unfinished = devbuf.torch.iterate(path)
        next(unfinished)
        atexit.register(lambda: print(*devbuf.torch.load(path)))
        print(len(set(sys.modules) - before) < 10 or set(sys.modules) - before)
    """
    assert output_of(script).split() == ["True", "weight", "bias"]


@slow
def test_a_storage_over_4_gib(path, where):
    large = torch.empty((4 << 30) + 4096, dtype=torch.uint8, device=where)
    devbuf.fill(large, bytes(range(1, 129)))
    large[-1] = 255
    for save, load in [(devbuf.torch.save, torch.load), (torch.save, devbuf.torch.load)]:
        save({"large": large, "after": torch.arange(3)}, path)
        got = load(path, **({"mmap": True} if load is torch.load else {}))
        assert torch.equal(got["large"], large) and got["after"].tolist() == [0, 1, 2]
        del got
