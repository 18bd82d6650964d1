"""Loads one rank's share of a checkpoint, and renames and fuses tensors.

Under MPI, each rank loads its share of a Llama-style model and says what it got:

    mpiexec -n 2 python checkpoint.py MODEL
"""

import sys

import devbuf

# Tensor parallelism splits these weights by columns. It splits the other matrices by rows, and
# their biases with them.
BY_COLUMNS = ("o_proj", "down_proj")
PARTS_OF = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def share(tensor, axis, rank, ranks):
    """The shares cover the whole axis, and their lengths differ by at most one."""
    length = tensor.shape[axis]
    part = slice(length * rank // ranks, length * (rank + 1) // ranks)
    return tensor[:, part] if axis == 1 else tensor[part]


def shard(tensors, rank, ranks):
    """Slices of a file read nothing, so only this rank's bytes will reach its GPU."""

    def mine(name, tensor):
        by_columns = any(each in name for each in BY_COLUMNS)
        if tensor.ndim == 2:
            return share(tensor, int(by_columns), rank, ranks)
        if name.endswith("_proj.bias") and not by_columns:
            return share(tensor, 0, rank, ranks)
        return tensor

    return {name: mine(name, tensor) for name, tensor in tensors.items()}


def renamed(tensors, prefix):
    """For a checkpoint whose names have a prefix, such as "module." or "_orig_mod."."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def unfused(parameters, tensors):
    """Gives each fused parameter as slices of its rows, under the names that `tensors` has."""
    dsts = {}
    for name, parameter in parameters.items():
        fused = next((each for each in PARTS_OF if each in name), None)
        if fused is None:
            dsts[name] = parameter
            continue
        whole, row = devbuf.Array(parameter), 0
        for part in (name.replace(fused, each) for each in PARTS_OF[fused]):
            dsts[part] = whole[row : row + tensors[part].shape[0]]
            row += tensors[part].shape[0]
        if row != whole.shape[0]:
            raise ValueError(f"{name} has {whole.shape[0]} rows, but its parts have {row}")
    return dsts


def load_shard(parameters, path, rank=0, ranks=1, prefix=""):
    with devbuf.safetensors.open(path) as file:
        tensors = shard(renamed(file, prefix), rank, ranks)
        devbuf.safetensors.load_into(unfused(parameters, tensors), tensors, cast=True)


def main(path):
    from mpi4py import MPI

    world, gpus = MPI.COMM_WORLD, devbuf.devices()
    device = gpus[world.rank % len(gpus)] if gpus else "cpu"
    with devbuf.safetensors.open(path) as file:
        mine = devbuf.safetensors.load(shard(file, world.rank, world.size), device)
    summary = f"{len(mine)} tensors, {sum(it.nbytes for it in mine.values()):,} bytes"
    for rank, each in enumerate(world.gather(summary) or []):
        print(f"rank {rank}: {each}")
    return mine


if __name__ == "__main__":
    main(sys.argv[1])
