"""Saves on two ranks and loads on one and on three, through devbuf's storage and PyTorch's."""

import itertools
import os

import torch
import torch._dynamo  # which each rank would otherwise import for itself
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

import devbuf.torch.dcp as ours

STORAGES = {"stock": dcp, "ours": ours}


class Ranks:
    """The first `size` of them."""

    def __init__(self, size, device):
        self.size, self.device, self.rank = size, device, dist.get_rank()
        self.group, self.saving = (dist.new_group(list(range(size))) for _ in range(2))
        self.has_me = self.rank < size
        if self.has_me:
            # init_device_mesh would turn to NCCL, which refuses two ranks on one GPU.
            self.mesh = DeviceMesh.from_group(self.group, device)

    def save(self, state, writer, **options):
        dcp.save(state, storage_writer=writer, process_group=self.saving, **options)

    def async_save(self, state, writer, **options):
        return dcp.async_save(state, storage_writer=writer, process_group=self.saving, **options)

    def load(self, state, reader):
        dcp.load(state, storage_reader=reader, process_group=self.saving)
        return state

    def split(self, whole, axis):
        """Makes a DTensor with no collective."""
        local = whole
        if axis is not None:
            step = -(-whole.shape[axis] // self.size)
            local = whole[
                (slice(None),) * axis + (slice(self.rank * step, (self.rank + 1) * step),)
            ]
        return DTensor.from_local(
            local.clone(memory_format=torch.contiguous_format).to(self.device),
            self.mesh,
            [Replicate() if axis is None else Shard(axis)],
            shape=whole.shape,
            stride=whole.stride(),
        )


def wholes(seed=0):
    """Ten and seven split unevenly, and two rows leave the third rank with none."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"a": (10, 7), "b": (2, 10), "c": (301, 65)}
    return {name: torch.rand(it, generator=generator) for name, it in shapes.items()}


def shards(ranks, axis, seed=0, dtype=torch.float32):
    return {name: ranks.split(it.to(dtype), axis) for name, it in wholes(seed).items()}


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, it in expected.items():
        assert torch.equal(got[name].to_local(), it.to_local()), name


def those_with_me(*groups):
    """Every rank waits for each group to have its turn."""
    for it in groups:
        dist.barrier()
        if it.has_me:
            yield it
    dist.barrier()


def shards_come_back_in_any_split(folder, one, two, three):
    for (name, storage), axis in itertools.product(STORAGES.items(), (0, 1, None)):
        path = folder / f"{name}{axis}"
        for ranks in those_with_me(two):
            state = {"weights": shards(ranks, axis), "rates": [0.5, {"betas": (1, 2)}]}
            ranks.save(state, storage.FileSystemWriter(path))
        for ranks in those_with_me(one, two, three):
            for reader, new_axis in itertools.product((dcp, ours), (0, 1, None)):
                for dtype in [torch.float32, torch.bfloat16] if reader is ours else [torch.float32]:
                    state = {"weights": shards(ranks, new_axis, 1, dtype)}
                    state["rates"] = [0, {"betas": ()}]
                    ranks.load(state, reader.FileSystemReader(path))
                    assert_same(state["weights"], shards(ranks, new_axis, 0, dtype))
                    assert state["rates"] == [0.5, {"betas": (1, 2)}]
    for _ in those_with_me(one):
        dcp_to_torch_save(folder / "ours1", folder / "whole.pt")
        torch.testing.assert_close(
            torch.load(folder / "whole.pt")["weights"], wholes(), rtol=0, atol=0
        )


class Training:
    def __init__(self, ranks, seed):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 11)
        # For float64 FSDP2 sums the gradients. Older releases of gloo cannot average them.
        self.model = torch.nn.Sequential(*layers).to(ranks.device, torch.float64)
        for it in (layers[0], self.model):
            fully_shard(it, mesh=ranks.mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.05)
        self.ranks, self.step = ranks, 0

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        self.step = state["step"]

    def losses(self):
        """Every rank takes the same rows, so the losses hardly depend on the number of ranks."""
        losses = []
        for _ in range(3):
            rows = torch.rand(4, 5, generator=torch.Generator().manual_seed(self.step))
            loss = (self.model(rows.to(self.ranks.device, torch.float64)) - 1).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step += 1
            losses.append(loss.item())
        return losses


def training_resumes_with_the_same_losses(folder, one, two, three):
    unbroken = [None]
    for ranks in those_with_me(two):
        training = Training(ranks, 0)
        training.losses()
        for name, storage in STORAGES.items():
            ranks.save({"it": training}, storage.FileSystemWriter(folder / name))
        ranks.async_save({"it": training}, ours.FileSystemWriter(folder / "pinned")).result()
        writer = ours.FileSystemWriter(folder / "device", staging="device")
        saving = ranks.async_save({"it": training}, writer)
        unbroken = [training.losses()]
        saving.result()
    dist.broadcast_object_list(unbroken)
    for ranks in those_with_me(one, three):
        losses = []
        for name, storage in [("stock", dcp), ("stock", ours), ("ours", dcp)] + [
            (it, ours) for it in ("ours", "pinned", "device")
        ]:
            training = Training(ranks, 1)
            ranks.load({"it": training}, storage.FileSystemReader(folder / name))
            losses.append(training.losses())
        assert losses == [losses[0]] * 6
        torch.testing.assert_close(losses[0], unbroken[0], rtol=1e-9, atol=0)


def saves_in_a_row_keep_their_own_values(folder, one, two, three):
    for ranks in those_with_me(three):
        for staging in ("pinned", "device"):
            writer, saves = ours.FileSystemWriter(folder, staging=staging), []
            for seed, axis in enumerate([0, 0, 1, 1]):
                state = shards(ranks, axis, seed)
                saves.append(ranks.async_save(state, writer, checkpoint_id=folder / str(seed)))
                for it in state.values():
                    it.to_local().zero_()
            for it in saves:
                it.result()
            for seed in range(4):
                loaded = ranks.load(shards(ranks, 0, 9), ours.FileSystemReader(folder / str(seed)))
                assert_same(loaded, shards(ranks, 0, seed))


def a_sharded_tensor_is_staged(folder, one, two, three):
    for ranks in those_with_me(three):
        mine = torch.full((2, 4), float(ranks.rank), device=ranks.device)
        places = [
            sharded_tensor.ShardMetadata([2 * it, 0], [2, 4], f"rank:{it}/{mine.device}")
            for it in range(3)
        ]
        properties = sharded_tensor.TensorProperties(dtype=torch.float32)
        state = sharded_tensor.ShardedTensor._init_from_local_shards_and_global_metadata(
            [sharded_tensor.Shard(mine, places[ranks.rank])],
            sharded_tensor.ShardedTensorMetadata(places, torch.Size([6, 4]), properties),
        )
        saving = ranks.async_save({"x": state}, ours.FileSystemWriter(folder))
        mine.fill_(-1)
        saving.result()
        loaded = ranks.load({"x": state}, ours.FileSystemReader(folder))
        assert loaded["x"].local_shards()[0].tensor is mine and (mine == ranks.rank).all()


def hugging_face_folders_load(folder, one, two, three):
    if not hasattr(dcp, "HuggingFaceStorageWriter"):
        return
    for axis in (0, 1):
        for ranks in those_with_me(two):
            writer = dcp.HuggingFaceStorageWriter(str(folder / str(axis)), save_distributed=True)
            ranks.save(shards(ranks, axis), writer)
        for ranks in those_with_me(one, three):
            loaded = ranks.load(shards(ranks, 0, 1), ours.FileSystemReader(folder / str(axis)))
            assert_same(loaded, shards(ranks, 0))


def ranks_save_without_collectives(folder, one, two, three):
    if torch.__version__ < (2, 9):
        return
    for ranks in those_with_me(two):
        for seed in (0, 1):
            ranks.save(shards(ranks, 0, seed), ours.FileSystemWriter(folder), use_collectives=False)
        assert_same(
            ranks.load(shards(ranks, 0), ours.FileSystemReader(folder)), shards(ranks, 0, 1)
        )
        assert len(list(folder.glob("*.distcp"))) == 2


SCENARIOS = [
    shards_come_back_in_any_split,
    training_resumes_with_the_same_losses,
    saves_in_a_row_keep_their_own_values,
    a_sharded_tensor_is_staged,
    hugging_face_folders_load,
    ranks_save_without_collectives,
]


def on_each_rank(folder, device):
    if device != "cpu":
        torch.cuda.set_device(device)
    groups = [Ranks(size, torch.device(device).type) for size in (1, 2, 3)]
    for scenario in SCENARIOS:
        scenario(folder / scenario.__name__, *groups)
    dist.barrier()
    os.write(1, b"done\n")
