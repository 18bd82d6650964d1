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


def load_meta(model, source, device=None):
    """For a transformers model that was built in parameters_on_meta().

    Do not call to_empty(). It would also wipe the buffers that no checkpoint holds, such as the
    rotary frequencies, and the logits would be wrong. Like from_pretrained(), it returns the model
    in eval mode. `source` may be a dict that renames or leaves out some of a checkpoint's tensors.
    """
    import torch

    arrays = devbuf.safetensors.load(source, device)
    tensors = {name: torch.from_dlpack(array) for name, array in arrays.items()}
    # It is not strict only because tied weights are stored once. The checks below do the rest.
    missing, unexpected = model.load_state_dict(tensors, strict=False, assign=True)
    if unexpected:  # such as the scales of a quantised model, without which its weights are wrong
        raise KeyError(f"the model has no place for {unexpected[:5]}")
    assigned = model.state_dict(keep_vars=True)
    model.tie_weights()
    tied = model.state_dict(keep_vars=True)
    stored = {name: it for name, it in assigned.items() if name not in missing}
    filled = {id(it) for it in stored.values()}
    empty = [name for name in missing if id(tied[name]) not in filled]
    empty += [name for name, buffer in model.named_buffers() if buffer.is_meta]
    if empty:
        raise KeyError(f"the checkpoint does not fill {empty[:5]}")
    for name, tensor in stored.items():
        retied = name in tensors and tied[name] is not tensor
        if retied and not torch.equal(tied[name], tensor):
            raise ValueError(f"{name} is tied to a weight whose stored tensor differs")
    # The weights are there already, so this moves only the buffers that are not stored.
    return model.to(next(iter(tensors.values())).device).eval()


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
