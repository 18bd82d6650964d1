"""States for distributed checkpoints in one process, and checks of the folders that hold them."""

import inspect
import os
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp

import devbuf.torch.dcp as ours
from support.torch_objects import DTYPES, filled, random_view

quietly = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:Detected an existing checkpoint"
)
either = pytest.mark.parametrize("storage", [dcp, ours], ids=["stock", "ours"])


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
