"""Whatever fails or is killed, a checkpoint's path holds the old one whole or the new one whole."""

import errno
import itertools
import mmap
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest

from devbuf import safetensors
from support import SANITIZER, output_of, tuned
from support.checkpoints import facts, small_model, tensor
from support.conversions import typed
from support.disk import SMALL_CHUNKS, on_faulty_disk

BIG = 30_000 * mmap.PAGESIZE // 4096  # the smallest reads and writes are of whole pages
OLD, NEW = (small_model(seed) | {"big": tensor("uint8", BIG, seed=seed)} for seed in (0, 9))
FORMS = [{}, {"max_shard_bytes": 2500}]


def stored(path):
    return facts(safetensors.open(path))


def everything_in(folder):
    return sorted(folder.rglob("*"))


@on_faulty_disk
def test_each_step_of_a_save_fails_in_turn(disk, device):
    new = {name: typed(it, device) for name, it in NEW.items()}
    for number, form in enumerate(FORMS):
        path, outcomes = disk / str(number), []
        for step in itertools.count(1):
            disk.reset()
            safetensors.save(OLD, path, sync=False, **form)
            before = everything_in(path.parent)
            disk.reset(step, errno.ENOSPC)
            with tuned(**SMALL_CHUNKS):
                try:
                    safetensors.save(new, path, **form)
                    raised = False
                except OSError as error:
                    assert error.errno == errno.ENOSPC and str(path.parent) in error.filename
                    assert "unfinished" not in error.filename
                    raised = True
            failed, _ = disk.calls >= step, disk.reset()
            outcomes.append(stored(path) == facts(NEW))
            if not outcomes[-1]:
                assert raised and stored(path) == facts(OLD)
                assert set(everything_in(path.parent)) <= set(before)
            if not failed:
                break
        assert outcomes.count(False) > 6 and outcomes[-1]


@on_faulty_disk
def test_each_read_of_a_load_fails_in_turn(disk, device):
    safetensors.save(NEW, disk / "a", max_shard_bytes=2500)
    for step in itertools.count(1):
        disk.reset(step, errno.EIO)
        try:
            with tuned(**SMALL_CHUNKS):
                loaded = safetensors.load(disk / "a", device)
            break
        except OSError as error:
            assert error.errno == errno.EIO and error.filename.startswith(str(disk / "a"))
    assert disk.calls == step - 1 > 10 and facts(loaded) == facts(NEW)


@on_faulty_disk
def test_each_thing_is_durable_before_what_depends_on_it(disk, device):
    """The letters stand for create, allocate, sync, rename and unlink."""
    new = {name: typed(it, device) for name, it in NEW.items()}
    for form, steps in zip(FORMS, ["cas rs", "cacaca sss cas rrr s rs uuu"]):
        for sync in (False, True):
            path = disk / f"{len(form)} {sync}"
            safetensors.save(OLD, path, **form)
            disk.reset()
            safetensors.save(new, path, sync=sync, **form)
            expected = steps.replace(" ", "")
            assert disk.log.decode() == (expected if sync else expected.replace("s", ""))


@pytest.mark.skipif(bool(SANITIZER), reason="its locks do not survive a fork among threads")
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@on_faulty_disk
@pytest.mark.forks_among_threads
def test_a_save_is_killed_at_each_step(disk, device):
    for form, first in itertools.product(FORMS, [True, False]):
        path = disk / f"{len(form)} {first}"
        for step in itertools.count(1):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            if not first:
                safetensors.save(OLD, path, sync=False, **form)
            if (child := os.fork()) == 0:
                disk.reset(step)
                with tuned(**SMALL_CHUNKS):
                    safetensors.save(NEW, path, **form)
                os._exit(0)
            status = os.waitpid(child, 0)[1]
            try:
                assert stored(path) in ([facts(NEW)] if first else [facts(OLD), facts(NEW)])
            except (FileNotFoundError, ValueError):
                assert first and status
            if status == 0:
                break
            assert status == signal.SIGKILL
        assert step > 6 and stored(path) == facts(NEW)


@pytest.mark.parametrize("form", FORMS, ids=["file", "shards"])
def test_saves_are_killed_at_random_moments(tmp_path, device, form):
    code = f"""if True:
        import devbuf, itertools
        tensors = {{name: devbuf.Buffer(3 << 20, {str(device)!r}) for name in "abc"}}
        for number in itertools.count():
            for each in tensors.values():
                each.fill(number % 255 + 1)
            devbuf.safetensors.save(tensors, {str(tmp_path / "a")!r}, sync=number % 2, **{form})
            print(flush=True)
    """
    moments = random.Random(0)
    for _ in range(3):
        with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            time.sleep(moments.uniform(0, 0.1))
            child.kill()
        data = b"".join(it[2] for it in stored(tmp_path / "a").values())
        assert data[0] != 0 and data == data[:1] * (9 << 20)


def test_ctrl_c_in_a_save_leaves_the_old_checkpoint(tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    safetensors.save(OLD, tmp_path / "a")
    with pytest.raises(KeyboardInterrupt):
        safetensors.save(NEW, tmp_path / "a", progress=interrupt)
    assert stored(tmp_path / "a") == facts(OLD) and os.listdir(tmp_path) == ["a"]


@pytest.mark.skip_under("asan", reason="UBSan needs a descriptor to check an exception's type")
def test_a_save_that_runs_out_of_descriptors_leaves_nothing_open_or_on_disk(tmp_path):
    script = f"""
        import os, resource
        from devbuf import safetensors
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        before = os.listdir("/proc/self/fd")
        tensors = dict.fromkeys(map(str, range(99)), b"a")
        try:
            safetensors.save(tensors, {str(tmp_path)!r}, max_shard_bytes=1)
        except OSError as error:
            print(error.errno, os.listdir("/proc/self/fd") == before)
    """
    assert output_of(script).split() == [str(errno.EMFILE), "True"] and os.listdir(tmp_path) == []


def test_a_folder_that_cannot_be_synced_is_refused_before_anything_is_replaced():
    """Syncing a folder takes the right to read it, which root always has."""
    script = """
        import os, tempfile
        from devbuf import safetensors
        user = os.geteuid()
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            safetensors.save({"a": b"old"}, f"{folder}/file")
            os.chmod(folder, 0o333)
            os.seteuid(user or 65534)
            for name, limit in [("file", None), (".", 1), ("new/model", 1)]:
                try:
                    path = f"{folder}/{name}"
                    safetensors.save({"a": b"new"}, path, max_shard_bytes=limit, progress=print)
                except PermissionError as error:
                    print(error.filename == folder)
            os.seteuid(user)
            os.chmod(folder, 0o700)
            print(*(name for _, _, names in os.walk(folder) for name in names))
            print(bytes(safetensors.load(f"{folder}/file", "cpu")["a"]))
    """
    assert output_of(script).split() == ["True", "True", "True", "file", "b'old'"]
