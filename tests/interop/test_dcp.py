"""devbuf.torch.dcp in one process, with PyTorch's own storage as the oracle."""

import io
import itertools
import os
import zipfile

import pytest

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp

import devbuf
import devbuf.torch.dcp as ours
from devbuf.torch import _zips
from devbuf.torch.dcp import _files, _reader, _writer
from support import holding
from support.dcp_states import (
    assert_holds,
    assert_tidy,
    blank,
    either,
    failure_of,
    load,
    needs,
    quietly,
    save,
    varied,
    weights,
)

pytestmark = quietly


@pytest.mark.parametrize(("writer", "reader"), [(ours, ours), (ours, dcp), (dcp, ours)])
def test_every_type_and_layout_goes_each_way(where, tmp_path, writer, reader):
    save(state := varied(where), tmp_path, writer, per_thread_copy_ahead=0)
    assert_holds(tmp_path, state, reader)


def test_the_metadata_is_what_pytorch_writes_and_each_item_is_a_valid_zip(where, tmp_path):
    state = varied(where)
    for name, storage in [("a", ours), ("b", dcp)]:
        save(state, tmp_path / name, storage)
    mine, theirs = (dcp.FileSystemReader(tmp_path / it).read_metadata() for it in "ab")
    assert vars(mine).keys() == vars(theirs).keys()
    for field in vars(mine).keys() - {"storage_data", "storage_meta"}:
        assert getattr(mine, field) == getattr(theirs, field)
    assert b"devbuf.torch" not in (tmp_path / "a/.metadata").read_bytes()
    for it in mine.storage_data.values():
        text = (tmp_path / "a" / it.relative_path).read_bytes()[it.offset :][: it.length]
        assert zipfile.ZipFile(io.BytesIO(text)).testzip() is None


@either
def test_items_of_one_shape_cost_one_parse(tmp_path, storage, monkeypatch):
    save(state := weights(count=200), tmp_path, storage)
    parsed, parse = [], _zips.read_records
    monkeypatch.setattr(_zips, "read_records", lambda it: parsed.append(1) or parse(it))
    assert_holds(tmp_path, state)
    assert len(parsed) == 1


@pytest.mark.parametrize("single", [True, False])
def test_many_files(where, tmp_path, monkeypatch, single):
    monkeypatch.setattr(_files, "MIN_FILE_BYTES", 100)
    monkeypatch.setattr(_reader, "FILES_AT_ONCE", 5)
    save(
        state := weights(where, count=40), tmp_path, single_file_per_rank=single, sync_files=single
    )
    assert len(list(tmp_path.glob("*.distcp"))) == (16 if single else 40)
    assert_holds(tmp_path, state)


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("kind", ["device", "pinned"])
def test_files_are_written_from_a_gpus_memory(gpu, tmp_path, monkeypatch, kind, sync):
    """PyTorch cannot use the test driver, so these entries hold devbuf's own memory."""
    monkeypatch.setattr(_files, "MIN_FILE_BYTES", 100)
    shapes = [(0, 3), (1, 1), (700, 801), *[(9, 10)] * 20]
    tensors = [torch.rand(it) for it in shapes]
    place = torch.device(str(gpu) if kind == "device" else "cpu")
    entries = []
    for number, it in enumerate(tensors):
        data = holding(it, gpu, kind).view("float32", it.shape)
        data = data.transpose((1, 0)) if number % 2 else data
        entries.append(_files.Entry(number, data, (it.dtype, torch.Size(data.shape)), place))
    paths = (tmp_path / str(it) for it in itertools.count())
    places = _files.write_entries(entries, paths, 16, sync)
    assert sorted(it.key for it in places) == list(range(len(shapes)))
    for number, file, offset, length in places:
        stored = io.BytesIO(file.read_bytes()[offset:][:length])
        expected = tensors[number].T if number % 2 else tensors[number]
        assert torch.equal(torch.load(stored), expected)
        assert zipfile.ZipFile(stored).testzip() is None


@pytest.mark.parametrize("sync", [True, False])
def test_large_tensors(where, tmp_path, sync):
    state = {str(i): torch.rand(2000 + i, 3001, device=where) for i in range(3)}
    writer = ours.FileSystemWriter(tmp_path, sync_files=sync)
    dcp.async_save(state, storage_writer=writer).result()
    torch.testing.assert_close(load(blank(state), tmp_path), state, rtol=0, atol=0)
    save(state, tmp_path, sync_files=sync)
    torch.testing.assert_close(load(blank(state), tmp_path, dcp), state, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int32])
def test_a_changed_type_is_converted_as_by_pytorch(where, tmp_path, dtype):
    save(state := weights(where), tmp_path)
    expected = {name: it.to(dtype) for name, it in state.items()}
    assert_holds(tmp_path, expected)


@pytest.mark.parametrize("rows", [slice(0, 9), slice(3, 12)])
def test_destinations_may_share_bytes(where, tmp_path, rows):
    state = weights(where, count=2)
    save(state, tmp_path)
    memory = torch.zeros(12, 10, device=where)
    load({"w0": memory[:9], "w1": memory[rows]}, tmp_path)
    assert torch.equal(memory[rows], state["w1"])
    assert torch.equal(memory[: rows.start], state["w0"][: rows.start])


def test_planners_may_use_one_scratch_tensor(where, tmp_path, monkeypatch):
    monkeypatch.setattr(_writer, "BATCH_BYTES", 1000)
    scratch = torch.empty(9, 10, dtype=torch.float64, device=where)

    class Doubling(dcp.DefaultSavePlanner):
        def transform_object(self, item, tensor):
            return scratch.copy_(tensor * 2)

    class Halving(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return scratch

        def commit_tensor(self, item, tensor):
            self.state_dict[item.dest_index.fqn].copy_(tensor / 2)

    save(state := weights(where, count=7), tmp_path, planner=Doubling())
    assert_holds(tmp_path, state, planner=Halving())
    assert_holds(tmp_path, {name: it * 2 for name, it in state.items()}, dcp)


@needs(dcp.DefaultSavePlanner, "enable_plan_caching")
def test_a_cached_plan_gets_new_files(tmp_path):
    class Caching(dcp.DefaultSavePlanner):
        """The cache goes by the name of the class."""

    names = set()
    for seed in range(3):
        save(weights(seed=seed), tmp_path, planner=Caching(enable_plan_caching=True))
        assert_holds(tmp_path, weights(seed=seed))
        assert_tidy(tmp_path)
        names |= set(tmp_path.glob("*.distcp"))
    assert len(names) == 3


@needs(dcp.FileSystemWriter, "_extensions")
@either
def test_encoded_items_go_through_pytorch(tmp_path, storage):
    from torch.distributed.checkpoint._extension import ExtensionRegistry, StreamTransformExtension

    class Inverting(StreamTransformExtension):
        registry_name = staticmethod(lambda: "inverting")
        from_descriptor = staticmethod(lambda version: Inverting())

        def get_descriptor(self):
            return "inverting/1"

        def transform_to(self, output):
            class Writer(io.RawIOBase):
                def write(self, data):
                    return output.write(bytes(255 - it for it in bytes(data)))

            return Writer()

        def transform_from(self, source):
            return io.BytesIO(bytes(255 - it for it in source.read()))

    registry = ExtensionRegistry()
    registry.register(Inverting)
    for seed in range(2):
        save(
            state := {**weights(seed=seed), "n": seed}, tmp_path, storage, _extensions=[Inverting()]
        )
    assert_holds(tmp_path, state, _extension_registry=registry)
    assert_tidy(tmp_path)


def test_a_url_goes_through_pytorch(tmp_path, monkeypatch):
    pytest.importorskip("fsspec")
    monkeypatch.chdir(tmp_path)
    save(state := weights(), f"memory://{tmp_path.name}", sync_files=False)
    assert_holds(f"memory://{tmp_path.name}", state)
    assert not os.listdir(tmp_path)


def test_a_folder_of_safetensors_loads_and_is_verified(where, tmp_path):
    state = weights(where)
    devbuf.safetensors.save(state, tmp_path, max_shard_bytes=800, checksums=True)
    assert_holds(tmp_path, state)
    file = max(tmp_path.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    assert f"tensor 'w3' of '{file}' is damaged" in str(failure_of(load, blank(state), tmp_path))


@pytest.mark.skipif(not hasattr(dcp, "HuggingFaceStorageWriter"), reason="this PyTorch lacks it")
@pytest.mark.parametrize("numbers", [None, {"w0": 1, "w1": 2, "w2": 1, "w3": 2}])
def test_a_folder_of_the_hugging_face_writer_loads(where, tmp_path, numbers):
    pytest.importorskip("safetensors")
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path), fqn_to_index_mapping=numbers)
    dcp.save(weights(), storage_writer=writer)
    assert_holds(tmp_path, weights(where))
