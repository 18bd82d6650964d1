"""Distributed checkpoints whose features meet: threads, interruptions, containers and damage."""

import collections
import threading

import pytest

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem

import devbuf.torch.dcp as ours
from devbuf._checkpoints import commits
from support import PATIENCE
from support.dcp_states import assert_holds, failure_of, load, needs, quietly, save, weights

pytestmark = quietly


def test_a_background_save_by_pytorchs_code_uses_no_stream_of_gpu_0(where, tmp_path, monkeypatch):
    pytest.importorskip("fsspec")
    state, url = weights(where), f"file://{tmp_path}"
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.delattr(filesystem, "_OverlappingCpuLoader")
        dcp.async_save(state, storage_writer=ours.FileSystemWriter(url, staging="device")).result()
    assert_holds(tmp_path, state)


def test_a_save_after_an_interrupted_close_is_whole(tmp_path, monkeypatch):
    def interrupted(tensor):
        monkeypatch.undo()
        tensor.set_()
        raise KeyboardInterrupt

    writer = ours.FileSystemWriter(tmp_path)
    dcp.async_save(weights(), storage_writer=writer).result()
    monkeypatch.setattr(torch.Tensor, "set_", interrupted)
    with pytest.raises(KeyboardInterrupt):
        writer.close()
    dcp.async_save(weights(seed=1), storage_writer=writer).result()
    assert_holds(tmp_path, weights(seed=1))


class Held(dcp.DefaultSavePlanner):
    """Its save stops before it writes, until `go` is set."""

    def __init__(self):
        super().__init__()
        self.arrived, self.go = threading.Event(), threading.Event()

    def finish_plan(self, plan):
        self.arrived.set()
        assert self.go.wait(PATIENCE)
        return super().finish_plan(plan)


def test_a_save_from_another_thread_waits_for_the_writers_last(tmp_path):
    writer, planner = ours.FileSystemWriter(tmp_path / "0"), Held()
    saving = dcp.async_save(weights(seed=0), storage_writer=writer, planner=planner)
    assert planner.arrived.wait(PATIENCE)
    options = {"storage_writer": writer, "checkpoint_id": tmp_path / "1"}
    other = threading.Thread(target=dcp.save, args=[weights(seed=1)], kwargs=options)
    other.start()
    other.join(0.2)
    planner.go.set()
    other.join()
    saving.result()
    for seed in range(2):
        assert_holds(tmp_path / str(seed), weights(seed=seed))


def test_a_save_waits_for_one_that_a_callback_began(tmp_path):
    writer, first, second, saves = ours.FileSystemWriter(tmp_path), Held(), Held(), []

    def begin(seed, planner=None):
        options = {"checkpoint_id": tmp_path / str(seed), "planner": planner}
        saves.append(dcp.async_save(weights(seed=seed), storage_writer=writer, **options))

    begin(0, first)
    saves[0].add_done_callback(lambda _: begin(1, second))
    threading.Timer(0.1, first.go.set).start()
    threading.Timer(0.4, second.go.set).start()
    begin(2)
    for it in saves:
        it.result()
    for seed in range(3):
        assert_holds(tmp_path / str(seed), weights(seed=seed))


Pair = collections.namedtuple("Pair", "first second")


def test_tensors_in_other_containers_are_staged_like_the_rest(where, tmp_path):
    writer = ours.FileSystemWriter(tmp_path)
    for value in (2, 3):
        loss = torch.ones(2, device=where, requires_grad=True) * value  # deepcopy refuses it
        state, planner = {"pair": Pair(loss, 1), "map": collections.UserDict(x=loss + 1)}, Held()
        saving = dcp.async_save(state, storage_writer=writer, planner=planner)
        loss.detach().zero_()
        planner.go.set()
        saving.result()
        assert planner.state_dict["map.x"].is_cpu
        loaded = load({"pair": None, "map.x": torch.zeros(2)}, tmp_path)
        assert loaded["pair"].first.tolist() == [value] * 2
        assert loaded["map.x"].tolist() == [value + 1] * 2


@pytest.mark.parametrize("word", [b"torch.distributed", b"StorageMeta"])
def test_any_damage_to_metadata_with_no_checksum_is_named(tmp_path, word):
    save(weights(), tmp_path, dcp)
    file = tmp_path / ".metadata"
    file.write_bytes(file.read_bytes().replace(word, word.upper()))
    assert f"{tmp_path} is truncated or damaged" in str(failure_of(load, weights(), tmp_path))


@needs(dcp.save, "use_collectives")
@pytest.mark.parametrize("name", [".metadata", "__0.metadata"])
def test_damaged_metadata_is_not_hidden_by_the_other_kind(tmp_path, name):
    dcp.save(weights(), storage_writer=ours.FileSystemWriter(tmp_path), use_collectives=False)
    if name == ".metadata":
        save(weights(seed=1), tmp_path)
    (tmp_path / name).write_bytes(b"")
    assert "truncated or damaged" in str(failure_of(load, weights(), tmp_path))


def test_a_save_that_interrupts_a_commit_to_its_folder_is_refused(tmp_path, monkeypatch):
    def interrupted(*arguments):
        monkeypatch.undo()
        assert "was interrupted" in str(failure_of(save, weights(seed=1), tmp_path))
        commits.commit(*arguments)

    monkeypatch.setattr(commits, "commit", interrupted)
    save(weights(), tmp_path)
    assert_holds(tmp_path, weights())
