"""Distributed checkpoints whose features meet: threads, interruptions, containers and damage."""

import pytest

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem

import devbuf.torch.dcp as ours
from support.dcp_states import assert_holds, quietly, weights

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
