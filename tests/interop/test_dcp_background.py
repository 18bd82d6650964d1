"""async_save through devbuf's writer, in one process."""

import copy
import os
import pickle
import threading
import weakref

import pytest

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp

import devbuf.torch.dcp as ours
from support import PATIENCE, output_of
from support.dcp_states import (
    assert_holds,
    assert_tidy,
    blank,
    facts,
    failure_of,
    load,
    quietly,
    save,
    varied,
    weights,
)

pytestmark = quietly
stagings = pytest.mark.parametrize("staging", ["pinned", "device"])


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


def test_closing_clears_the_files_of_a_save_that_never_committed(tmp_path):
    class Failing(ours.FileSystemWriter):
        def finish(self, metadata, results):
            raise KeyError

    writer = Failing(tmp_path)
    failure_of(dcp.save, weights(), storage_writer=writer)
    assert list(tmp_path.glob("*/*.distcp"))
    writer.close()
    assert not os.listdir(tmp_path)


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
