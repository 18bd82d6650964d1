"""What devbuf.torch does with damaged files, wrong arguments, a full disk and a full GPU."""

import argparse
import errno
import os
import pickle
import random
import resource
import signal
import zipfile

import pytest

import devbuf
from support import MIB, python

torch = pytest.importorskip("torch")

import devbuf.torch
from devbuf.torch import _mover
from support.torch_objects import Net, facts, flip_a_bit_of, repack, stock_load

STATE = {"first": torch.arange(300.0), "nest": {"deep": [torch.arange(500, 700)]}}
LOADERS = {
    "load": devbuf.torch.load,
    "iterate": lambda *arguments, **options: dict(devbuf.torch.iterate(*arguments, **options)),
}


@pytest.fixture
def path(tmp_path):
    torch.save(STATE, tmp_path / "state.pt")
    return tmp_path / "state.pt"


@pytest.fixture(params=LOADERS)
def load(request):
    return LOADERS[request.param]


@pytest.mark.parametrize("threaded", [False, True])
def test_a_flipped_bit_names_the_file_and_the_tensor(path, where, load, monkeypatch, threaded):
    if threaded:
        monkeypatch.setattr(_mover, "THREAD_MIN_BYTES", 1)
    flip_a_bit_of(path, STATE["nest"]["deep"][0])
    with pytest.raises(ValueError, match=r"'nest.deep.0' of '.*state.pt' is damaged.*verify=False"):
        load(path, where)
    assert facts(load(path, where, verify=False)) == facts(stock_load(path, where))


@pytest.mark.filterwarnings("ignore")
def test_a_flipped_bit_in_what_pytorch_reads(path, load):
    torch.save({**STATE, "sparse": torch.eye(2).to_sparse()}, path)
    flip_a_bit_of(path, STATE["first"])
    with pytest.raises(ValueError, match=r"state.pt: its record 'data/0' is damaged"):
        load(path)
    torch.save(STATE, path)
    path.write_bytes(path.read_bytes().replace(b"first", b"girst"))
    with pytest.raises(ValueError, match=r"state.pt: its record 'data.pkl' is damaged"):
        load(path)


def test_a_truncated_file(path, load):
    whole = path.read_bytes()
    for size in (4, 30, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"state.pt: it is truncated"):
            load(path)


def test_a_pickle_that_weights_only_refuses(path, load, tmp_path):
    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for obj, name in [(Harmful(), "mkdir"), (argparse.Namespace(), "Namespace")]:
        torch.save({"w": torch.ones(2), "x": obj}, path)
        with pytest.raises(pickle.UnpicklingError, match=rf"(?s)state.pt: Weights only.*{name}"):
            load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("record", "change", "message"),
    [
        ("data/0", lambda it: it[:-4], "should have 1,200 bytes, but has 1,196"),
        ("data/0", lambda it: None, "should have 1,200 bytes, but is missing"),
        # The first 300 is the storage's length, and the second is the tensor's.
        (
            "data.pkl",
            lambda it: b"M-\1".join(it.rsplit(b"M,\1", 1)),
            r"too short for its shape \(301,\)",
        ),
    ],
)
def test_a_storage_shorter_than_its_tensor(path, load, record, change, message):
    repack(path, change=lambda name, data: change(data) if name == record else data)
    with pytest.raises(ValueError, match=rf"state.pt: tensor 'first': its storage .*{message}"):
        load(path)


def test_a_file_that_is_overwritten_while_it_is_read(path):
    items = devbuf.torch.iterate(path, ahead_bytes=0)
    next(items)
    with path.open("r+b") as file:
        file.write(b"other")
    with pytest.raises(OSError, match="overwritten after it was opened"):
        next(items)


def test_a_save_may_replace_the_file_that_is_being_read(path):
    items = devbuf.torch.iterate(path, ahead_bytes=0)
    devbuf.torch.save({}, path)
    assert facts(dict(items)) == facts(STATE)


def mutated(rng, data, start=0):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(start, len(data))
        data[at] = rng.choice([data[at] ^ 1 << rng.randrange(8), 0, 255, rng.randrange(256)])
    return bytes(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", ["torch", "devbuf"])
def test_any_damage_to_the_zip_is_refused_or_harmless(path, request, save):
    state = {"a": torch.arange(3), "b": torch.ones(2, 2).T}
    (torch.save if save == "torch" else devbuf.torch.save)(state, path)
    whole, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(50 * request.config.option.examples):
        path.write_bytes(mutated(rng, whole))
        try:
            assert facts(devbuf.torch.load(path)) == facts(state)
        except ValueError as problem:
            assert "state.pt" in str(problem)
            refused += 1
    assert refused


@pytest.mark.filterwarnings("ignore")
def test_a_fuzzed_pickle_is_refused_or_read_as_pytorch_reads_it(path, request):
    whole = torch.arange(12.0).view(3, 4)
    torch.save({"a": whole, "b": [whole.T[1:], 2]}, path)
    original, rng, outcomes = path.read_bytes(), random.Random(0), set()
    for _ in range(50 * request.config.option.examples):
        path.write_bytes(original)
        repack(path, change=lambda name, it: mutated(rng, it) if name == "data.pkl" else it)
        try:
            got = devbuf.torch.load(path, "cpu")
        except (ValueError, pickle.UnpicklingError) as problem:
            assert "state.pt" in str(problem)
            outcomes.add("refused")
        else:
            assert repr(got) == repr(stock_load(path, "cpu"))
            outcomes.add("read")
    assert len(outcomes) == 2


def test_what_is_no_checkpoint(tmp_path, path, load):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("notes.txt", "")
    (tmp_path / "lfs.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    for source, error, message in [
        (tmp_path / "a.zip", ValueError, "not one of torch.save"),
        (tmp_path / "lfs.bin", ValueError, "Git LFS"),
        (tmp_path / "absent.pt", FileNotFoundError, "absent.pt"),
        (path.rename(tmp_path / "a.pt.part"), ValueError, "download is unfinished"),
        ("https://example.invalid/a.pt", ValueError, "is a URL"),
        (3, TypeError, "source must be the path"),
        ({"w": "text"}, TypeError, "tensor 'w'"),
    ]:
        with pytest.raises(error, match=message):
            load(source)


def test_wrong_arguments(tmp_path, path):
    torch.save([], listed := tmp_path / "list.pt")
    new, ours = tmp_path / "new.pt", devbuf.torch
    for call, error, message in [
        (lambda: ours.load(path, dtype=torch.int8), TypeError, "floating-point"),
        (lambda: ours.load(path, "gpu"), RuntimeError, "gpu"),
        (lambda: ours.load(path, progress=3), TypeError, "progress must be callable"),
        (lambda: ours.iterate(path, ahead_bytes=-1), ValueError, "ahead_bytes"),
        (lambda: ours.iterate(listed), TypeError, "list.pt holds a list"),
        (lambda: ours.load_into(Net(), listed), TypeError, "list.pt holds a list"),
        (lambda: ours.load_into({}, path), TypeError, "devbuf.safetensors.load_into"),
        (lambda: ours.save(STATE, new, metadata={"a": "b"}), ValueError, "no place for metadata"),
        (lambda: ours.save(STATE, tmp_path), IsADirectoryError, "name a file in it"),
        (lambda: ours.save(STATE, f"{new}/"), IsADirectoryError, "name a file in it"),
        (lambda: ours.save(STATE, f"{new}.safetensors"), TypeError, r"tensor 'nest'.*\.pt file"),
        (lambda: ours.save([], f"{new}.safetensors"), TypeError, "obj must be a mapping"),
        (lambda: ours.save(lambda: 0, new), (AttributeError, pickle.PicklingError), "lambda"),
        (lambda: ours.to(STATE, "cpu", dtype="half"), TypeError, "torch.dtype"),
        (lambda: ours.to(STATE, torch.half), TypeError, "as dtype=torch.float16"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert sorted(os.listdir(tmp_path)) == ["list.pt", "state.pt"]


def test_a_full_disk_leaves_the_old_file(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            devbuf.torch.save(torch.zeros(MIB), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (failure.value.errno, failure.value.filename) == (errno.EFBIG, str(path))
    assert os.listdir(path.parent) == [path.name] and facts(stock_load(path)) == facts(STATE)


@pytest.mark.starts_programs
def test_a_killed_save_leaves_the_old_file_and_a_draft_that_does_not_load(path):
    script = f"""if True:
        import os, torch, devbuf.torch
        kill = lambda *_: os.kill(os.getpid(), {int(signal.SIGKILL)})
        devbuf.torch.save([torch.ones(9)], {str(path)!r}, progress=kill)
    """
    assert python("-c", script).returncode == -signal.SIGKILL
    assert facts(stock_load(path)) == facts(STATE)
    (draft,) = path.parent.glob(".devbuf-unfinished-*/0")
    with pytest.raises(RuntimeError, match="central directory"):
        stock_load(draft)
    devbuf.torch.save([], path)
    assert os.listdir(path.parent) == [path.name]


def test_a_full_device_names_the_file_and_the_tensor(tmp_path, where, load):
    devbuf.torch.save({"w": torch.ones(1)}, tmp_path / "a.safetensors")
    with devbuf.safetensors.open(tmp_path / "a.safetensors") as file:
        vast = file["w"].obj.view("float32", (1 << 48,), strides=(0,))
        error = RuntimeError if where == "cpu" else torch.OutOfMemoryError
        with pytest.raises(error, match=r"tensor 'vast' of '.*a.safetensors'.* memory"):
            load({"w": file["w"], "vast": vast}, where)
