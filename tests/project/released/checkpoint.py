"""Loads one rank's share of a checkpoint, renames and fuses tensors, and fills a meta model.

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


def parameters_on_meta():
    """Build a model `with` this. Its parameters get no memory, but its buffers are real."""
    import torch

    def to_meta(module, name, it):
        return it if it.is_meta else torch.nn.Parameter(it.to("meta"), it.requires_grad)

    return torch.nn.modules.module.register_module_parameter_registration_hook(to_meta)


def load_meta(model, path, device=None):
    """For a transformers model that was built in parameters_on_meta().

    Do not call to_empty(). It would also wipe the buffers that no checkpoint holds, such as the
    rotary frequencies, and the logits would be wrong.
    """
    import torch

    arrays = devbuf.safetensors.load(path, device)
    tensors = {name: torch.from_dlpack(array) for name, array in arrays.items()}
    model.load_state_dict(tensors, strict=False, assign=True)  # tied weights are stored once
    model.tie_weights()
    everything = [*model.named_parameters(), *model.named_buffers()]
    if empty := [name for name, tensor in everything if tensor.is_meta]:
        raise KeyError(f"{path} does not fill {empty}")
    return model.to(next(iter(tensors.values())).device)  # which moves only those buffers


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
