"""devbuf.safetensors.save. promises/test_saves.py has the saves that fail or are killed."""

import errno
import json
import os
import shutil
import stat
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from devbuf import safetensors
from support import MIB, output_of
from support.checkpoints import INDEX, facts, header_of, small_model, tensor, write_shards
from support.conversions import typed

MODEL = small_model()
either_form = pytest.mark.parametrize(
    "form", [{}, {"max_shard_bytes": 300}], ids=["file", "shards"]
)


def stored(source):
    return facts(safetensors.open(source))


def mode_of(path):
    return stat.S_IMODE(path.lstat().st_mode)


@pytest.mark.parametrize("sync", [False, True])
def test_the_bytes_follow_the_format(tmp_path, device, kind, sync):
    model = {name: typed(it, device, kind) for name, it in MODEL.items()}
    model["layer.weight"] = typed(MODEL["layer.weight"].T.copy(), device, kind).T
    safetensors.save(model, tmp_path / "a", metadata={"by": "\u00e9"}, sync=sync)
    (header, start), data = header_of(tmp_path / "a"), (tmp_path / "a").read_bytes()
    assert header.pop("__metadata__") == {"by": "\u00e9"} and header.keys() == MODEL.keys()
    for name, entry in header.items():
        begin, end = (start + it for it in entry["data_offsets"])
        assert data[begin:end] == MODEL[name].tobytes() and begin % MODEL[name].itemsize == 0
    assert stored(tmp_path / "a") == facts(MODEL) and os.listdir(tmp_path) == ["a"]


@either_form
def test_no_tensors(tmp_path, form):
    safetensors.save({}, tmp_path / "a", metadata={"epoch": "3"}, **form)
    assert safetensors.load(tmp_path / "a", "cpu") == {}
    assert safetensors.open(tmp_path / "a").metadata == {"epoch": "3"}
    assert not list(tmp_path.rglob("*.safetensors"))


@either_form
def test_the_order_of_tensors_and_metadata_does_not_matter(tmp_path, form):
    model, contents = MODEL | {"a": MODEL["steps"], "z": MODEL["flags"]}, []
    for order in (list, reversed):
        path, metadata = tmp_path / order.__name__, dict.fromkeys(order("abc"), "")
        safetensors.save(dict(order(model.items())), path, metadata=metadata, **form)
        contents.append([it.read_bytes() for it in (sorted(path.iterdir()) if form else [path])])
    assert contents[0] == contents[1]


@pytest.mark.parametrize("sync", [False, True])
def test_shards(tmp_path, device, sync):
    model = {
        str(i): tensor("uint8", size * MIB + i, seed=i) for i, size in enumerate([1, 1, 5, 2, 1])
    }
    folder, reports = tmp_path / "new" / "deep", []
    safetensors.save(
        {name: typed(it, device) for name, it in model.items()},
        folder,
        metadata={"format": "pt"},
        max_shard_bytes=4 * MIB,
        sync=sync,
        progress=lambda *counts: reports.append(counts),
    )
    shards = [f"model-0000{i}-of-00003.safetensors" for i in (1, 1, 2, 3, 3)]
    assert json.loads((folder / INDEX).read_text()) == {
        "metadata": {"total_size": 10 * MIB + 10},
        "weight_map": dict(zip(model, shards)),
    }
    assert set(os.listdir(folder)) == {INDEX, *shards} and stored(folder) == facts(model)
    assert all(safetensors.open(folder / it).metadata == {"format": "pt"} for it in shards)
    total = sum((folder / it).stat().st_size for it in set(shards))
    assert reports == sorted(reports) and reports[0][0] < total and reports[-1] == (total, total)


@either_form
def test_saving_over_the_source(tmp_path, form):
    safetensors.save(MODEL, tmp_path / "a", **form)
    for _ in range(3):
        with safetensors.open(tmp_path / "a") as old:
            safetensors.save(old, tmp_path / "a", **form)
            assert facts(old) == stored(tmp_path / "a") == facts(MODEL)


def test_only_the_old_shards_are_deleted(tmp_path):
    index = write_shards(tmp_path, small_model(seed=9))
    others = {"config.json", "other-00001-of-00002.safetensors"}
    for name in others:
        (tmp_path / name).write_text("theirs")
    index.write_text(index.read_text().replace('"steps"', '"x": "config.json", "steps"'))
    safetensors.save(MODEL, tmp_path, max_shard_bytes=2403)
    shards = {f"model-1-0000{i}-of-00002.safetensors" for i in (1, 2)}
    assert set(os.listdir(tmp_path)) == {INDEX, *others, *shards}
    assert stored(tmp_path) == facts(MODEL)


@pytest.mark.parametrize("keep", [os.rename, shutil.copy])
@pytest.mark.parametrize(
    "name",
    [f"best.{INDEX}", "best.index.json", "model.safetensors.index.best.json", f"{INDEX}.bak"],
)
def test_the_shards_of_another_index_are_spared(tmp_path, keep, name):
    best = small_model(seed=9)
    keep(write_shards(tmp_path, best), tmp_path / name)
    for _ in range(2):
        safetensors.save(MODEL, tmp_path, max_shard_bytes=2403)
        assert stored(tmp_path) == facts(MODEL)
    assert stored((tmp_path / name).rename(tmp_path / "kept.index.json")) == facts(best)


def test_shards_that_another_index_reaches_by_links_are_spared(tmp_path):
    best, kept = small_model(seed=9), tmp_path / "best.index.json"
    kept.write_text(write_shards(tmp_path, best).read_text().replace("model-", "best-"))
    for shard in list(tmp_path.glob("model-*")):
        (tmp_path / shard.name.replace("model-", "best-")).symlink_to(shard.name)
    safetensors.save(MODEL, tmp_path, max_shard_bytes=2403)
    assert stored(kept) == facts(best)


@pytest.mark.parametrize("linked", [False, True])
def test_shards_in_another_folder_are_spared(tmp_path, linked):
    (folder := tmp_path / "a").mkdir()
    theirs = write_shards(tmp_path / "base" if linked else folder / "base", small_model(seed=9))
    if linked:
        (folder / "base").symlink_to(theirs.parent)
    (folder / INDEX).write_text(theirs.read_text().replace("model-", "base/model-"))
    safetensors.save(MODEL, folder, max_shard_bytes=2403)
    assert stored(folder) == facts(MODEL) and stored(theirs) == facts(small_model(seed=9))


def test_no_save_uses_the_name_of_an_earlier_shard(tmp_path):
    (theirs := tmp_path / "model-00001-of-00002.safetensors").write_text("theirs")
    names = []
    for _ in range(4):
        safetensors.save(MODEL, tmp_path, max_shard_bytes=2403, sync=False)
        names += set(os.listdir(tmp_path)) - {INDEX, theirs.name}
    assert len(set(names)) == len(names) == 8 and theirs.read_text() == "theirs"


@either_form
@pytest.mark.parametrize("name", [INDEX, "model.safetensors.index.fp16.json"])
def test_an_index_is_not_replaced_by_tensors(tmp_path, form, name):
    index = write_shards(tmp_path, MODEL).rename(tmp_path / name)
    with pytest.raises(ValueError, match=r"name of an index.*pass its folder"):
        safetensors.save(small_model(seed=9), index, **form)
    assert stored(index) == facts(MODEL) and len(os.listdir(tmp_path)) == 3


@either_form
def test_a_mount_without_rename(tmp_path, monkeypatch, form):
    def refuse(*paths):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS), *map(str, paths[:1]))

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(OSError, match=r"must rename.*save to a local disk") as caught:
        safetensors.save(MODEL, tmp_path / "a", **form)
    assert caught.value.errno == errno.ENOSYS and not any(map(os.path.isfile, tmp_path.rglob("*")))


def test_under_a_damaged_index_every_shard_is_spared(tmp_path):
    write_shards(tmp_path, small_model(seed=9)).write_text("{")
    before = {it: it.read_bytes() for it in tmp_path.glob("*.safetensors")}
    safetensors.save(MODEL, tmp_path, max_shard_bytes=2403)
    assert stored(tmp_path) == facts(MODEL) and before == {it: it.read_bytes() for it in before}


@either_form
def test_saves_at_the_same_time_leave_one_of_them(tmp_path, form):
    models = [small_model(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        for _ in range(5):
            list(threads.map(lambda it: safetensors.save(it, tmp_path / "a", **form), models))
            assert stored(tmp_path / "a") in map(facts, models)


def test_a_lone_file_and_an_index_are_never_left_together(tmp_path):
    write_shards(tmp_path / "a", MODEL)
    with pytest.raises(ValueError, match=f"beside {INDEX}"):
        safetensors.save(MODEL, tmp_path / "a" / "model.safetensors")
    safetensors.save(MODEL, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"beside model.safetensors"):
        safetensors.save(MODEL, tmp_path, max_shard_bytes=1)
    assert stored(tmp_path) == stored(tmp_path / "a") == facts(MODEL)


@either_form
def test_permissions(tmp_path, form):
    def files():
        return list((tmp_path / "a").iterdir()) if form else [tmp_path / "a"]

    (tmp_path / "usual").touch()
    safetensors.save(MODEL, tmp_path / "a", **form)
    assert set(map(mode_of, files())) == {mode_of(tmp_path / "usual")}
    for each in files():
        each.chmod(0o440)
    safetensors.save(MODEL, tmp_path / "a", **form)
    assert set(map(mode_of, files())) == {0o440}


def test_shards_keep_their_own_permissions(tmp_path):
    write_shards(tmp_path, MODEL).chmod(0o644)
    for shard, mode in zip(tmp_path.glob("*.safetensors"), (0o600, 0o640)):
        shard.chmod(mode)
    safetensors.save(MODEL, tmp_path, max_shard_bytes=1)
    assert set(map(mode_of, tmp_path.glob("*.safetensors"))) == {0o600}
    assert mode_of(tmp_path / INDEX) == 0o644


ACCESS_ACL = "system.posix_acl_access"


def let_in_one_user(path, attribute):
    """Gives user 1234 access, and the file's group none."""
    entries = [(1, 6, -1), (2, 6, 1234), (4, 0, -1), (16, 6, -1), (32, 0, -1)]  # tag, rights, id
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *it) for it in entries)
    try:
        os.setxattr(path, attribute, acl)
    except OSError:
        pytest.skip("the file system has no ACLs")


@either_form
@pytest.mark.parametrize("where", ["files", "folder"])
def test_a_replaced_file_keeps_its_acl_and_gains_none(tmp_path, form, where):
    def access():
        files = (tmp_path / "a").iterdir() if form else [tmp_path / "a"]
        return {
            it: (mode_of(it), ACCESS_ACL in os.listxattr(it) and os.getxattr(it, ACCESS_ACL))
            for it in files
        }

    safetensors.save(MODEL, tmp_path / "a", **form)
    for each in access():
        each.chmod(0o640)
        if where == "files":
            let_in_one_user(each, ACCESS_ACL)
        else:
            let_in_one_user(each.parent, "system.posix_acl_default")
    before = set(access().values())
    safetensors.save(MODEL, tmp_path / "a", **form)
    assert set(access().values()) == before


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_group_that_cannot_be_kept_passes_its_access_to_no_other():
    script = """
        import os, tempfile
        from devbuf import safetensors
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            safetensors.save({"a": b"old"}, path := f"{folder}/a")
            os.chmod(folder, 0o777)
            os.chown(path, 1234, 5678)
            os.chmod(path, 0o664)
            os.seteuid(1234)
            safetensors.save({"a": b"new"}, path)
            os.seteuid(0)
            print(oct(os.stat(path).st_mode & 0o777))
    """
    assert output_of(script) == "0o644"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner(tmp_path):
    (tmp_path / "a").touch()
    os.chown(tmp_path / "a", 1234, 5678)
    safetensors.save(MODEL, tmp_path / "a")
    assert ((tmp_path / "a").stat().st_uid, (tmp_path / "a").stat().st_gid) == (1234, 5678)


def test_the_current_folder_may_change_meanwhile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    safetensors.save(MODEL, "a", progress=lambda *_: os.chdir("/"))
    assert stored(tmp_path / "a") == facts(MODEL)


def test_a_link_is_replaced_and_its_target_left_alone(tmp_path):
    (tmp_path / "blob").write_text("theirs")
    (tmp_path / "blob").chmod(0o600)
    (tmp_path / "a").symlink_to("blob")
    safetensors.save(MODEL, tmp_path / "a")
    assert not (tmp_path / "a").is_symlink() and (tmp_path / "blob").read_text() == "theirs"
    assert stored(tmp_path / "a") == facts(MODEL) and mode_of(tmp_path / "a") == 0o600


@pytest.mark.parametrize(
    ("tensors", "options", "error", "message"),
    [
        ([], {}, TypeError, "must be a mapping"),
        ({1: b""}, {}, TypeError, "must be a str"),
        ({"__metadata__": b""}, {}, ValueError, "pass metadata="),
        ({"\ud800": b""}, {}, ValueError, "surrogates"),
        ({"a": 1}, {}, TypeError, "tensor 'a'.*not an operand"),
        ({"a": np.zeros(1, "c16")}, {}, TypeError, "tensor 'a'.*no type for complex128"),
        ({"a": np.zeros(1, ">f4")}, {}, TypeError, "no type for >f4"),
        (MODEL, {"metadata": {"epoch": 1}}, TypeError, "'epoch' to 1"),
        (MODEL, {"metadata": "pt"}, TypeError, "strings to strings"),
        (MODEL, {"max_shard_bytes": 0}, ValueError, "at least 1"),
        (MODEL, {"max_shard_bytes": "5GB"}, TypeError, "max_shard_bytes must be an integer"),
        (MODEL, {"max_shard_bytes": 1, "progress": True}, TypeError, "callable"),
        (MODEL, {"progress": True}, TypeError, "callable"),
    ],
)
def test_a_refused_save_leaves_nothing(tmp_path, tensors, options, error, message):
    with pytest.raises(error, match=message):
        safetensors.save(tensors, tmp_path / "a", **options)
    assert os.listdir(tmp_path) == []


def test_a_path_that_cannot_take_the_file(tmp_path):
    for folder in (tmp_path, f"{tmp_path}/new/"):
        with pytest.raises(IsADirectoryError, match="max_shard_bytes"):
            safetensors.save(MODEL, folder)
    with pytest.raises(FileNotFoundError) as caught:
        safetensors.save(MODEL, tmp_path / "absent" / "a")
    assert caught.value.filename == str(tmp_path / "absent" / "a")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="a pipe"):
        safetensors.save(MODEL, tmp_path / "pipe")
    assert os.listdir(tmp_path) == ["pipe"]
