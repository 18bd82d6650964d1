"""devbuf.torch.dcp in one process, with PyTorch's own storage as the oracle."""

import copy
import inspect
import io
import itertools
import os
import pickle
import random
import shutil
import threading
import weakref
import zipfile

import pytest

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp

import devbuf
import devbuf.torch.dcp as ours
from devbuf.torch import _zips
from devbuf.torch.dcp import _files, _reader, _writer
from support import PATIENCE, holding, output_of
from support.torch_objects import DTYPES, filled, random_view

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:Detected an existing checkpoint"
)
either = pytest.mark.parametrize("storage", [dcp, ours], ids=["stock", "ours"])
stagings = pytest.mark.parametrize("staging", ["pinned", "device"])


def needs(function, argument):
    lacks = argument not in inspect.signature(function).parameters
    return pytest.mark.skipif(lacks, reason=f"this PyTorch has no {argument}")


def save(state, path, storage=ours, planner=None, **options):
    dcp.save(state, storage_writer=storage.FileSystemWriter(path, **options), planner=planner)


def load(state, path, storage=ours, planner=None, **options):
    dcp.load(state, storage_reader=storage.FileSystemReader(path, **options), planner=planner)
    return state


def blank(state):
    def one(it):
        return torch.zeros(it.shape, dtype=it.dtype, device=it.device)

    return {name: one(it) if torch.is_tensor(it) else None for name, it in state.items()}


def facts(state):
    def one(it):
        dense = torch.empty(it.shape, dtype=it.dtype).copy_(it.detach())
        return it.dtype, it.shape, dense.reshape(-1).view(torch.uint8).tolist()

    return {name: one(it) if torch.is_tensor(it) else it for name, it in state.items()}


def assert_holds(path, state, storage=ours, **options):
    assert facts(load(blank(state), path, storage, **options)) == facts(state)


def weights(where="cpu", seed=0, count=4):
    rng = random.Random(seed)
    return {f"w{i}": filled(rng, (9, 10), torch.float32).to(where) for i in range(count)}


def varied(where):
    rng, state = random.Random(0), {"step": 7, "name": "text", "pair": (1, {2})}
    for number, dtype in enumerate(DTYPES * 3):
        shape = [rng.choice([0, 1, 2, 3, 5, 10, 10]) for _ in range(rng.randrange(4))]
        base = filled(rng, shape, dtype).to(rng.choice(["cpu", where, where]))
        state[f"t{number}"] = random_view(rng, base)
    state["lazy"] = torch.rand(3, dtype=torch.complex64, device=where).conj()
    state["parameter"] = torch.nn.Parameter(torch.rand(4, 6, device=where))
    state["turned"] = torch.rand(6, 4, device=where).T  # as long as the last, in another order
    return state


def places_in(path):
    stored = ours.FileSystemReader(path).read_metadata().storage_data
    return {index.fqn: place for index, place in stored.items()}


def failure_of(call, *arguments, **options):
    with pytest.raises(dcp.CheckpointException) as caught:
        call(*arguments, **options)
    return caught.value.failures[0][0]


def assert_tidy(path, *others):
    files = {it.relative_path for it in places_in(path).values()}
    assert set(os.listdir(path)) == {".metadata", *files, *others}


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


def test_a_missing_shard_of_safetensors_is_noticed(tmp_path):
    for row in (0, 2):
        offsets = {"DCP_SHARDING_INFO": f'{{"x": {{"saved_offsets": [{row}]}}}}'}
        devbuf.safetensors.save(
            {"x": torch.ones(1)}, tmp_path / f"{row}.safetensors", metadata=offsets
        )
    with pytest.raises(ValueError, match="each element of tensor 'x' once"):
        ours.FileSystemReader(tmp_path).read_metadata()


@either
def test_a_missing_or_short_file_is_named_with_its_tensor(tmp_path, storage):
    save(state := weights(), tmp_path, storage, single_file_per_rank=False)
    file = tmp_path / places_in(tmp_path)["w2"].relative_path
    for damage, kind in [(lambda: os.truncate(file, 700), ValueError), (file.unlink, OSError)]:
        damage()
        problem = failure_of(load, blank(state), tmp_path)
        assert isinstance(problem, kind) and "'w2'" in str(problem) and str(file) in str(problem)


@either
@pytest.mark.parametrize("name", ["w0", "w2", "step"])
def test_a_flipped_bit_is_an_error_or_harmless(where, tmp_path, storage, name):
    save(state := {**weights(where, count=3), "step": 12345}, tmp_path, storage)
    place = places_in(tmp_path)[name]
    file = tmp_path / place.relative_path
    text, errors = file.read_bytes(), 0
    for at in range(place.offset, place.offset + place.length, 23):
        file.write_bytes(text[:at] + bytes([text[at] ^ 4]) + text[at + 1 :])
        try:
            assert_holds(tmp_path, state)
        except dcp.CheckpointException as problem:
            assert f"tensor {name!r} of '{file}'" in str(problem.failures[0][0])
            errors += 1
    assert errors > 3


def test_verify_false_takes_the_bytes_as_they_are(tmp_path):
    save({"x": torch.full((50,), 7, dtype=torch.uint8)}, tmp_path)
    (file,) = tmp_path.glob("*.distcp")
    file.write_bytes(file.read_bytes().replace(b"\7" * 50, b"\6" * 50))
    assert_holds(tmp_path, {"x": torch.full((50,), 6, dtype=torch.uint8)}, verify=False)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_name_in_the_metadata_never_leaves_the_folder(tmp_path, absolute):
    folder = tmp_path / "checkpoint"
    save(state := weights(), folder)
    outside = next(folder.glob("*.distcp")).rename(tmp_path / "__0_0.distcp")
    metadata = ours.FileSystemReader(folder).read_metadata()
    for it in metadata.storage_data.values():
        it.relative_path = str(outside) if absolute else f"../{outside.name}"
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "outside its folder" in str(failure_of(load, blank(state), folder))
    save(state, folder)
    assert outside.exists()


@either
def test_a_save_deletes_only_the_files_that_it_replaces(tmp_path, storage):
    save(weights(), tmp_path, storage)
    for it in ("notes.txt", "__9_9.distcp"):
        (tmp_path / it).touch()
    for it in tmp_path.iterdir():
        it.chmod(0o600)
    save(state := weights(seed=1), tmp_path)
    assert_tidy(tmp_path, "notes.txt", "__9_9.distcp")
    assert {it.stat().st_mode & 0o777 for it in tmp_path.iterdir()} == {0o600}

    shutil.copy(tmp_path / ".metadata", tmp_path / ".metadata.old")
    save(weights(seed=2), tmp_path)
    (tmp_path / ".metadata.old").replace(tmp_path / ".metadata")
    assert_holds(tmp_path, state)


def test_refusals_leave_the_checkpoint(tmp_path):
    save(state := weights(), tmp_path)
    assert "already exists" in str(failure_of(save, weights(seed=1), tmp_path, overwrite=False))
    assert isinstance(failure_of(save, {**state, "f": threading.Lock()}, tmp_path), TypeError)
    with pytest.raises(ValueError, match="staging must be 'pinned' or 'device', not 'cpu'"):
        ours.FileSystemWriter(tmp_path, staging="cpu")
    assert_holds(tmp_path, state)
    assert_tidy(tmp_path)


@needs(dcp.save, "use_collectives")
def test_a_save_that_loads_would_pass_over_is_refused(tmp_path):
    save(state := weights(), tmp_path)
    writer = ours.FileSystemWriter(tmp_path)
    with pytest.raises(FileExistsError, match="use_collectives=False"):
        dcp.save(state, storage_writer=writer, use_collectives=False)


class Held(ours.FileSystemWriter):
    """Its saves stop before the method `at`, until `go` is set."""

    def __init__(self, path, at, **options):
        super().__init__(path, **options)
        self.arrived, self.go, method = threading.Event(), threading.Event(), getattr(self, at)

        def held(*arguments, **keywords):
            self.arrived.set()
            assert self.go.wait(PATIENCE)
            return method(*arguments, **keywords)

        setattr(self, at, held)


def test_a_save_spares_the_files_of_one_that_is_running(tmp_path):
    slow = Held(tmp_path, "finish")
    saving = dcp.async_save(weights(seed=1), storage_writer=slow)
    assert slow.arrived.wait(PATIENCE)
    save(weights(seed=2), tmp_path)
    assert_holds(tmp_path, weights(seed=2))
    slow.go.set()
    saving.result()
    assert_holds(tmp_path, weights(seed=1))
    assert_tidy(tmp_path)


@stagings
def test_the_state_may_change_once_async_save_returns(where, tmp_path, staging):
    writer = Held(tmp_path, "write_data", staging=staging)
    for _ in range(2):
        state = {**varied(where), "list": [1], "tuple": (torch.ones(2, device=where),)}
        expected = {**copy.deepcopy({k: v for k, v in state.items() if k != "lazy"})}
        expected["lazy"] = state["lazy"].resolve_conj()
        writer.go.clear()
        saving = dcp.async_save(state, storage_writer=writer)
        for it in [*filter(torch.is_tensor, state.values()), *state["tuple"]]:
            it.untyped_storage().fill_(0)
        state["list"].append(2)
        writer.go.set()
        saving.result()
        loaded = load(blank(expected), tmp_path)
        assert loaded.pop("tuple")[0].tolist() == expected.pop("tuple")[0].tolist()
        assert facts(loaded) == facts(expected)


class Watching(dcp.DefaultSavePlanner):
    """It keeps the staged tensors, as every planner does."""

    def addresses(self):
        return [it.data_ptr() for it in self.state_dict.values()]


@stagings
def test_a_second_save_waits_for_the_first_and_reuses_its_memory(where, tmp_path, staging):
    writer, planners = Held(tmp_path, "write_data", staging=staging), [Watching(), Watching()]
    threading.Timer(0.2, writer.go.set).start()
    saves = [
        dcp.async_save(
            weights(where, seed),
            storage_writer=writer,
            checkpoint_id=tmp_path / str(seed),
            planner=it,
        )
        for seed, it in enumerate(planners)
    ]
    assert saves[0].done()
    dcp.save(weights(where, 2), storage_writer=writer, checkpoint_id=tmp_path / "2")
    assert saves[1].done()
    for seed in range(3):
        assert_holds(tmp_path / str(seed), weights(where, seed))
    assert planners[0].addresses() == planners[1].addresses()
    staged = planners[0].state_dict["w0"]
    assert str(staged.device) == (where if staging == "device" else "cpu")
    if where != "cpu" and staging == "pinned":
        assert staged.is_pinned()
    storage = weakref.ref(staged.untyped_storage())
    writer.close()
    assert storage() is None


def test_a_failed_background_save_does_not_hold_up_the_next(tmp_path):
    class Failing(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            raise KeyError

    writer = ours.FileSystemWriter(tmp_path)
    failed = dcp.async_save(weights(), storage_writer=writer, planner=Failing())
    dcp.async_save(weights(seed=1), storage_writer=writer).result()
    assert isinstance(failed.exception(), dcp.CheckpointException)
    assert_holds(tmp_path, weights(seed=1))


def test_a_copy_that_the_caller_asked_for_is_the_callers(where, tmp_path):
    writer = ours.FileSystemWriter(tmp_path)
    copies = [writer.stage(weights(where, seed)) for seed in range(2)]
    writer.close()
    assert list(map(facts, copies)) == [facts(weights(seed=it)) for it in range(2)]
    assert pickle.loads(pickle.dumps(writer)).path == tmp_path


def test_a_tensor_that_turns_lazy_is_staged_by_its_values(tmp_path):
    writer, values = ours.FileSystemWriter(tmp_path), torch.rand(5, dtype=torch.complex64)
    for it in (values, values.conj()):
        dcp.async_save({"x": it}, storage_writer=writer).result()
        assert_holds(tmp_path, {"x": it})


def test_no_room_on_the_device_names_the_remedy(where, tmp_path, monkeypatch):
    state = weights(where)
    writer = ours.FileSystemWriter(tmp_path, staging="device")
    huge = torch.zeros(1, device=where).expand(1 << 40)
    with monkeypatch.context() as patch:
        if where == "cpu":
            empty = torch.empty

            def full(shape, **options):
                if shape == huge.shape:
                    raise torch.OutOfMemoryError
                return empty(shape, **options)

            patch.setattr(torch, "empty", full)
        before = torch.cuda.memory_allocated() if where != "cpu" else 0
        with pytest.raises(torch.OutOfMemoryError, match="save with staging='pinned'"):
            dcp.async_save({**state, "huge": huge}, storage_writer=writer)
        assert where == "cpu" or torch.cuda.memory_allocated() <= before
    assert not os.listdir(tmp_path)
    dcp.async_save(state, storage_writer=writer).result()
    assert_holds(tmp_path, state)


@pytest.mark.starts_programs
def test_a_background_save_outlives_a_fork_and_the_main_thread(tmp_path):
    code = f"""
        import os, threading, warnings
        import torch, torch.distributed.checkpoint as dcp
        from devbuf.torch.dcp import FileSystemWriter

        class Slow(FileSystemWriter):
            def finish(self, *arguments, **keywords):
                written.set()
                forked.wait()
                super().finish(*arguments, **keywords)

        warnings.simplefilter("ignore")
        written, forked = threading.Event(), threading.Event()
        dcp.async_save({{"x": torch.ones(3)}}, storage_writer=Slow({str(tmp_path)!r}))
        written.wait()
        if os.fork() == 0:
            dcp.save({{"step": 1}}, storage_writer=FileSystemWriter({str(tmp_path)!r}))
            os._exit(0)
        print(os.wait()[1])
        forked.set()
    """
    assert output_of(code, CUDA_VISIBLE_DEVICES="") == "0"
    assert_holds(tmp_path, {"x": torch.ones(3)})
    assert_tidy(tmp_path)
