"""Trains with FSDP2, saves in the background, and resumes on any number of ranks.

torchrun --nproc-per-node 2 resumable_training.py checkpoint --die-at 25
torchrun --nproc-per-node 3 resumable_training.py checkpoint
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from devbuf.torch.dcp import FileSystemReader, FileSystemWriter

WIDTH, ROWS = 64, 48


class Training:
    """The object that is saved. PyTorch calls its two methods."""

    def __init__(self, device):
        torch.manual_seed(0)
        layers = torch.nn.Linear(WIDTH, 250), torch.nn.Tanh(), torch.nn.Linear(250, 1)
        # FSDP2 averages float32 gradients in a way that gloo lacks in older releases of PyTorch.
        self.model = torch.nn.Sequential(*layers).to(device, torch.float64)
        fully_shard(self.model, mesh=DeviceMesh.from_group(dist.group.WORLD, device))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.device, self.step = device, 0

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        self.step = state["step"]

    def take_step(self):
        """A step has the same rows on any number of ranks. Returns their mean loss."""
        rows = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(self.step))
        mine = rows[dist.get_rank() :: dist.get_world_size()].to(self.device, torch.float64)
        loss = (self.model(mine) - mine[:, :1].sin()).square().sum() / ROWS
        (loss * dist.get_world_size()).backward()  # FSDP2 divides by the number of ranks
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        dist.all_reduce(total := loss.detach().clone())
        return total.item()


def start_ranks(device):
    """NCCL needs a GPU for each rank. Through gloo, several can share one."""
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--staging", default="pinned", choices=["pinned", "device"])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--die-at", type=int, help="the step at which the last rank kills itself")
    options = parser.parse_args()

    start_ranks(options.device)
    # A background save talks to the other ranks while training does, so it needs its own group.
    group = dist.new_group(backend="gloo")
    training = Training(options.device)
    state = {"training": training}
    if (options.folder / ".metadata").exists():
        dcp.load(state, storage_reader=FileSystemReader(options.folder), process_group=group)

    writer = FileSystemWriter(options.folder, staging=options.staging)
    saving = None
    while training.step < options.steps:
        loss = training.take_step()
        if dist.get_rank() == 0:
            print(f"step {training.step} loss {loss:.12f}", flush=True)
        if training.step == options.die_at and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if training.step % 10 == 0:
            if saving:
                saving.result()  # which raises the last save's error
            saving = dcp.async_save(state, storage_writer=writer, process_group=group)
    if saving:
        saving.result()
    writer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
