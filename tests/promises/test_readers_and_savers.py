"""One side stops at each step while the other goes on.

Every load is one whole checkpoint, no file of another is touched, and nothing is left behind.
"""

import fcntl
import itertools
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from devbuf import safetensors
from support import PATIENCE, SANITIZER, output_of
from support.checkpoints import encoded, write_shards
from support.stopping import CHANGE_NO_FILE, stopped_at

pytestmark = pytest.mark.long
either_form = pytest.mark.parametrize("sharded", [False, True], ids=["file", "shards"])


class Folder:
    """A checkpoint whose tensors all hold the number of its save, among files of others."""

    def __init__(self, path, sharded):
        self.path, self.sharded, self.numbers = path, sharded, itertools.count(1)
        write_shards(path, {}, "best-{}.safetensors", "best.index.json")
        (path / "model.fp16.safetensors").write_bytes(encoded({}))
        (path / "model-00001-of-00002.safetensors").write_text("theirs")
        self.theirs = {it: it.read_bytes() for it in path.iterdir()}
        self.save()

    def save(self, **options):
        number = next(self.numbers)
        tensors = dict.fromkeys("ab", number.to_bytes(4, "little"))
        if self.sharded:
            safetensors.save(tensors, self.path, max_shard_bytes=4, sync=False, **options)
        else:
            safetensors.save(tensors, self.path / "model.safetensors", sync=False, **options)
        return number

    def load(self):
        loaded = safetensors.load(self.path, "cpu")
        assert loaded.keys() == {"a", "b"} and bytes(loaded["a"]) == bytes(loaded["b"])
        return int.from_bytes(bytes(loaded["a"]), "little")

    def check_tidy(self):
        assert {it: it.read_bytes() for it in self.theirs} == self.theirs
        ours = set(self.path.iterdir()) - set(self.theirs)
        assert len(ours) == (3 if self.sharded else 1), ours

    def drafts(self):
        return list(self.path.glob(".devbuf-unfinished-*"))

    def check_no_draft_loads(self):
        for each in [*self.drafts(), *self.path.glob(".devbuf-unfinished-*/*")]:
            with pytest.raises((ValueError, FileNotFoundError)):
                safetensors.load(each, "cpu")


def sweep(work, meanwhile):
    """Gives the results of both, for each step at which `work` can be stopped."""
    for step in itertools.count():
        with stopped_at(step, meanwhile) as results:
            result = work()
        if not results:
            assert step > 5
            return
        yield result, results[0]


@either_form
@pytest.mark.parametrize("saves", [1, 2])
def test_a_reader_stops_while_others_save(tmp_path, sharded, saves):
    folder, ages = Folder(tmp_path, sharded), set()
    for loaded, saved in sweep(folder.load, lambda: [folder.save() for _ in range(saves)]):
        ages.add(saved[-1] - loaded)
        folder.check_tidy()
    assert ages == {0, saves}


@either_form
def test_a_saver_stops_while_another_reads(tmp_path, sharded):
    folder, ages = Folder(tmp_path, sharded), set()
    for saved, loaded in sweep(folder.save, lambda: folder.check_no_draft_loads() or folder.load()):
        ages.add(saved - loaded)
        folder.check_tidy()
    assert ages == {0, 1}


@either_form
def test_a_saver_stops_while_another_saves(tmp_path, monkeypatch, sharded):
    folder, waits_or_is_done, flock = Folder(tmp_path, sharded), threading.Event(), fcntl.flock

    def telling_flock(descriptor, how):
        try:
            flock(descriptor, how | fcntl.LOCK_NB)
        except BlockingIOError:
            if how & fcntl.LOCK_NB:
                raise
            waits_or_is_done.set()
            flock(descriptor, how)

    def other_save():
        try:
            return folder.save()
        finally:
            waits_or_is_done.set()

    def start_other():
        waits_or_is_done.clear()
        future = thread.submit(other_save)
        assert waits_or_is_done.wait(PATIENCE)
        folder.load()
        return future

    monkeypatch.setattr(fcntl, "flock", telling_flock)
    with ThreadPoolExecutor(1) as thread:
        for saved, other in sweep(folder.save, start_other):
            assert {saved, other.result()} >= {folder.load()}
            folder.check_tidy()


@either_form
def test_a_signal_handler_saves_at_each_step_of_a_save(tmp_path, sharded):
    folder, outcomes = Folder(tmp_path, sharded), []

    def handler(*_):
        try:
            outcomes.append(folder.save())
        except RuntimeError as error:
            assert "while it committed another save" in str(error)
            outcomes.append(None)

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        for saved, _ in sweep(folder.save, lambda: signal.raise_signal(signal.SIGUSR1)):
            assert folder.load() in (saved, outcomes[-1])
            folder.check_tidy()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert any(outcomes) and (None in outcomes) == sharded


def test_a_lock_on_the_folder_holds_up_no_save(tmp_path):
    """As under `flock ckpt/ python train.py`."""
    folder, descriptor = Folder(tmp_path, sharded=True), os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with ThreadPoolExecutor(1) as thread:
        try:
            assert thread.submit(folder.save).result(PATIENCE) == folder.load()
        finally:
            os.close(descriptor)


def test_shards_and_a_file_that_are_saved_at_once_do_not_both_stay(tmp_path):
    def save_file(*_):
        safetensors.save({"a": b"file"}, tmp_path / "model.safetensors")

    with pytest.raises(ValueError, match=r"beside model.safetensors"):
        safetensors.save({"a": b"shard"}, tmp_path, max_shard_bytes=9, progress=save_file)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def kill_at_each_step(path, sharded):
    folder = Folder(path, sharded)
    for step in itertools.count():
        if (child := os.fork()) == 0:
            with stopped_at(step, lambda: os.kill(os.getpid(), signal.SIGKILL), CHANGE_NO_FILE):
                folder.save()
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        folder.load()
        folder.check_no_draft_loads()
        assert folder.save() == folder.load()
        folder.check_tidy()
        if status != signal.SIGKILL:
            return status, step > 10


@pytest.mark.skipif(bool(SANITIZER), reason="its locks do not survive a fork among threads")
@pytest.mark.forks_among_threads
def test_a_save_is_killed_at_each_step_and_the_next_clears_up(tmp_path):
    script = f"""
        import pathlib, support
        run = support.script_at({__file__!r}).kill_at_each_step
        print(*(run(pathlib.Path({str(tmp_path)!r}, str(it)), it) for it in (False, True)))
    """
    assert output_of(script) == "(0, True) (0, True)"


def test_ctrl_c_after_the_commit_strands_no_shard(tmp_path, monkeypatch):
    folder, replace = Folder(tmp_path, sharded=True), os.replace

    def interrupted(draft, path):
        replace(draft, path)
        if path.suffix == ".json":
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        folder.save()
    assert folder.load() == 2
    folder.check_tidy()


def test_a_draft_with_holes_does_not_load_under_any_name(tmp_path):
    folder = Folder(tmp_path / "a", sharded=False)

    def copy_draft(done, total):
        shutil.copy(next(folder.drafts()[0].iterdir()), tmp_path / "rescued")

    folder.save(progress=copy_draft)
    with pytest.raises(ValueError, match="unfinished"):
        safetensors.open(tmp_path / "rescued")


def test_another_machines_draft_is_cleared_only_when_old(tmp_path):
    folder, theirs = Folder(tmp_path, sharded=False), tmp_path / ".devbuf-unfinished-elsewhere"
    theirs.mkdir()
    (theirs / "0").touch()
    for aged, left in [(theirs, [theirs]), (theirs / "0", [])]:
        os.utime(aged, (1, 1))
        folder.save()
        assert folder.drafts() == left


def test_a_crowded_folder_is_not_listed_by_every_save(tmp_path, monkeypatch):
    listings, listdir = [], os.listdir

    def crowded(folder):
        if folder != tmp_path:
            return listdir(folder)
        listings.append(folder)
        return ["sample.safetensors"] * 4000

    monkeypatch.setattr(os, "listdir", crowded)
    for number in range(10):
        safetensors.save({}, tmp_path / str(number), sync=False)
    assert len(listings) == 2
