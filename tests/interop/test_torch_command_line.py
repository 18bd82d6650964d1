"""`python -m devbuf` on the files of torch.save and on distributed checkpoints."""

import contextlib
import json
import os
import pickle
import random
import re

import pytest

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

import devbuf.torch
from devbuf._cli.main import main
from support import python
from support.dcp_states import either, quietly, save, varied, weights
from support.torch_objects import reads_old_files

pytestmark = quietly
HOLD = "4 of 4 tensors verified: the checksums hold"
NONE = "0 of 4 tensors verified: the checkpoint has no checksums"


@pytest.fixture
def run(where, monkeypatch, capsys):
    def run(source):
        monkeypatch.setattr("sys.argv", ["devbuf", str(source), "--device", where])
        return main(), *capsys.readouterr()

    return run


@pytest.fixture
def report(run):
    def report(source):
        status, out, err = run(source)
        assert (status, err) == (0, "")
        assert re.search(r"load .* GB/s.*\nbound +the (disk|host|bus)", out)
        return out

    return report


@pytest.fixture
def refusal(run):
    def refusal(source):
        status, out, err = run(source)
        assert status == 2 and "tensors verified" not in out
        return err

    return refusal


@contextlib.contextmanager
def without_crcs():
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(True)


class MakesFolder:
    """Unpickling it leaves a trace."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def flip_a_bit_of(part, path):
    data = bytearray(path.read_bytes())
    data[data.index(part if type(part) is bytes else part.numpy().tobytes()) + 5] ^= 1
    path.write_bytes(data)


def data_file(folder):
    (path,) = folder.glob("*.distcp")
    return path


def test_the_command_loads_a_file(where, tmp_path):
    torch.save(weights(where), tmp_path / "a.pt")
    result = python("-m", "devbuf", tmp_path / "a.pt", "--device", where)
    assert (result.returncode, result.stderr) == (0, "") and HOLD in result.stdout


@pytest.mark.parametrize("name", ["a.pt", "a.bin", "last.ckpt"])
@pytest.mark.parametrize("write", [torch.save, devbuf.torch.save], ids=["stock", "ours"])
def test_a_nest_is_verified_and_a_flipped_bit_is_named(write, name, report, refusal, tmp_path):
    state = weights()
    write({"model": state, "step": 3}, tmp_path / name)
    assert HOLD in report(tmp_path / name)
    flip_a_bit_of(state["w2"], tmp_path / name)
    assert re.search(rf"'model\.w2'.*{name}.* is damaged", refusal(tmp_path / name))


def test_a_file_that_only_pytorch_reads_is_verified_too(report, refusal, tmp_path):
    state = {**weights(count=3), "sparse": torch.eye(3).to_sparse()}
    torch.save(state, tmp_path / "a.pt")
    assert HOLD in report(tmp_path / "a.pt")
    flip_a_bit_of(state["w2"], tmp_path / "a.pt")
    assert re.search(r"a\.pt.* is damaged", refusal(tmp_path / "a.pt"))


@pytest.mark.parametrize("source", ["", "pytorch_model.bin.index.json"])
def test_shards_count_only_the_tensors_with_checksums(source, report, refusal, tmp_path):
    state, shards = weights(), [f"pytorch_model-0000{it}-of-00002.bin" for it in (1, 2)]
    index = {"weight_map": {name: shards[name == "w3"] for name in state}}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    last = {"w3": state.pop("w3")}
    torch.save(state, tmp_path / shards[0])
    assert re.search(f"is missing.*{shards[1]}", refusal(tmp_path / source))
    torch.save(last, tmp_path / shards[1])
    assert HOLD in report(tmp_path / source)
    with without_crcs():
        torch.save(last, tmp_path / shards[1])
    assert "3 of 4 tensors verified: the others have no checksums" in report(tmp_path / source)


def test_what_has_no_checksums_is_not_called_verified(report, tmp_path):
    with without_crcs():
        torch.save(weights(), tmp_path / "a.pt")
        save(weights(), tmp_path / "folder", dcp)
    assert NONE in report(tmp_path / "a.pt") and NONE in report(tmp_path / "folder")


def test_the_old_format_is_loaded_if_pytorch_loads_it(report, refusal, tmp_path):
    torch.save(weights(), path := tmp_path / "old", _use_new_zipfile_serialization=False)
    if reads_old_files():
        assert NONE in report(path)
    else:
        assert "not in the zipfile format" in refusal(path)


@pytest.mark.parametrize("obj", [{}, [[], {}], None, {"step": 3}, torch.empty(3, device="meta")])
def test_a_file_with_no_tensors_says_so(obj, report, tmp_path):
    torch.save(obj, tmp_path / "a.pt")
    assert "the checkpoint holds no tensors" in report(tmp_path / "a.pt")


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "torch.save did not write it"),
        (lambda data: b"Q" + data[1:], "it is damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: pickle.dumps({"a": 1}, 2), "PyTorch cannot"),
    ],
)
def test_a_bad_file_is_explained(change, message, refusal, tmp_path):
    torch.save(weights(), path := tmp_path / "a.pt")
    path.write_bytes(change(path.read_bytes()))
    assert message in (text := refusal(path)) and str(path) in text


def test_no_pickle_runs_code(report, refusal, tmp_path):
    state = {**weights(), "object": MakesFolder(tmp_path / "trace")}
    torch.save(state, tmp_path / "a.pt")
    assert re.search(r"a\.pt safely.*mkdir", refusal(tmp_path / "a.pt"), re.DOTALL)
    save(state, tmp_path / "folder", dcp)
    assert HOLD in report(tmp_path / "folder")
    (tmp_path / "folder/.metadata").write_bytes(pickle.dumps(state["object"]))
    assert re.search(r"\.metadata .*mkdir.*could run code", refusal(tmp_path / "folder"))
    assert not (tmp_path / "trace").exists()


def test_a_file_that_cannot_be_unpickled_safely_is_still_verified(run, refusal, tmp_path):
    state = {**weights(), "object": MakesFolder(tmp_path / "trace")}
    torch.save(state, path := tmp_path / "a.pt")
    status, out, err = run(path)
    assert status == 2 and "the checksums hold" in out and "safely" in err
    flip_a_bit_of(state["w2"], path)
    assert re.search(r"a\.pt.* is damaged", refusal(path))
    with without_crcs():
        torch.save(state, path)
    assert "the checksums hold" not in run(path)[1] and not (tmp_path / "trace").exists()


def test_a_gpu_that_pytorch_cannot_use_is_explained(gpu, monkeypatch, capsys, tmp_path):
    torch.save(weights(), tmp_path / "a.pt")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["devbuf", str(tmp_path / "a.pt"), "--device", str(gpu)])
    assert main() == 2 and "pass --device cpu" in capsys.readouterr().err


@either
def test_a_distributed_checkpoint_of_every_type_is_verified(storage, where, report, tmp_path):
    state = varied(where)
    save({"nested": state}, tmp_path, storage, thread_count=2)
    count = sum(map(torch.is_tensor, state.values()))
    for source in (tmp_path, tmp_path / ".metadata", next(tmp_path.glob("*.distcp"))):
        assert f"{count} of {count} tensors verified" in report(source)


@either
@pytest.mark.parametrize("name", ["w2", "note"])
def test_a_flipped_bit_in_a_distributed_checkpoint_is_named(storage, name, refusal, tmp_path):
    state = {**weights(), "note": "some words"}
    save(state, tmp_path, storage)
    flip_a_bit_of(b"some words" if name == "note" else state[name], data_file(tmp_path))
    assert re.search(rf"'{name}'.*{data_file(tmp_path).name}.* is damaged", refusal(tmp_path))


@pytest.mark.parametrize("axis", [0, 1])
def test_each_chunk_of_a_sharded_tensor_is_verified(axis, report, refusal, tmp_path):
    state = weights(count=2)
    save(state, tmp_path)
    # The two tensors become the halves of one, as two ranks would have saved it.
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    whole, at = metadata.state_dict_metadata["w0"], [(9, 0), (0, 10)][axis]
    del metadata.state_dict_metadata["w1"]
    whole.chunks.append(ChunkStorageMetadata(torch.Size(at), whole.size))
    whole.size = torch.cat(list(state.values()), axis).shape
    places = metadata.storage_data
    places[MetadataIndex("w0", at)] = places.pop(MetadataIndex("w1", (0, 0)))
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "1 of 1 tensors verified" in report(tmp_path)
    flip_a_bit_of(state["w1"], data_file(tmp_path))
    assert re.search("'w0'.* is damaged", refusal(tmp_path))
    whole.chunks.pop()
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "the chunks of tensor 'w0' do not add up" in refusal(tmp_path)


def rename_a_tensor(metadata):
    metadata.write_bytes(metadata.read_bytes().replace(b"\2w0", b"\2v0"))


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.distcp", os.remove, r"tensor 'w\d' is missing.*\.distcp"),
        ("*.distcp", lambda path: os.truncate(path, 2000), r"\.distcp.* is truncated"),
        (".metadata", os.remove, r"has no \.metadata"),
        (".metadata", lambda path: os.truncate(path, 200), r"\.metadata is damaged"),
        (".metadata", rename_a_tensor, r"\.metadata is damaged.*CRC-32"),
        (".metadata", lambda path: path.write_bytes(pickle.dumps([1])), r"\.metadata is damaged"),
    ],
)
def test_a_bad_distributed_checkpoint_is_explained(pattern, damage, message, refusal, tmp_path):
    save(weights(), tmp_path)
    damage(*tmp_path.glob(pattern))
    assert re.search(message, refusal(tmp_path))


@either
def test_a_flipped_bit_in_the_metadata_never_gives_a_traceback(storage, run, tmp_path):
    save({**weights(count=2), "step": 1}, tmp_path, storage)
    text, rng, statuses = (tmp_path / ".metadata").read_bytes(), random.Random(0), set()
    for _ in range(200):
        changed = bytearray(text)
        changed[rng.randrange(len(text))] ^= 1 << rng.randrange(8)
        (tmp_path / ".metadata").write_bytes(changed)
        status, _, err = run(tmp_path)
        assert status == 0 or str(tmp_path) in err
        statuses.add(status)
    assert 2 in statuses and statuses <= {0, 2}


def test_a_distributed_checkpoint_with_no_tensors_says_so(report, tmp_path):
    save({"step": 3}, tmp_path)
    assert "the checkpoint holds no tensors" in report(tmp_path)
