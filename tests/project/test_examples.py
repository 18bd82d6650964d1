"""The manual's recipes, run small."""

import asyncio
import os
import shutil
import socket
import struct
import subprocess
import sys

import numpy as np
import pytest

import devbuf
from support import KIB, example, holding, noise, zeros
from support.checkpoints import facts, tensor
from support.conversions import read, typed

kv_offload, checkpoint, server, collate = (
    example(name) for name in ("kv_offload", "checkpoint", "server", "collate")
)


def torch_example(name):
    pytest.importorskip("torch")
    return example(name)


def torch_on(device):
    """Under the test driver, PyTorch has only the CPU."""
    torch = pytest.importorskip("torch")
    return torch, str(device) if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("on_disk", [False, True])
def test_kv_blocks_come_back_in_other_slots(device, tmp_path, on_disk):
    before = np.frombuffer(noise(3 * 8 * KIB), "u1").reshape(3, 8, KIB)
    cache = holding(before, device)
    whole = cache.view("bfloat16", (3, 8, 2, -1))
    layers = [whole[i] for i in range(3)]
    pool = (
        kv_offload.DiskPool(layers, 4, tmp_path / "a")
        if on_disk
        else kv_offload.HostPool(layers, 4)
    )
    pool.offload([5, 1, 2], [3, 0, 1]).synchronize()
    assert pool.memory[: 3 * KIB].tobytes() == before[:, 1].tobytes()
    pool.reload(np.array([3, 0]), range(6, 8)).synchronize()
    assert cache.tobytes() == before[:, [0, 1, 2, 3, 4, 5, 5, 1]].tobytes()


def test_step_inputs_arrive_and_the_rest_is_reset(device, monkeypatch):
    monkeypatch.setenv("DEVBUF_DEVICE", str(device))
    step = example("step_inputs").StepInputs(8, 2, 3)
    stream = devbuf.Stream()
    for number in range(2):
        for name, it in step.host.items():
            it[...] = len(name) + number
        devbuf.fill(step.gpu["sampled"], 5)
        step.send(stream)
        for name, it in step.host.items():
            assert step.gpu[name].obj.tobytes() == it.tobytes()
        assert step.gpu["sampled"].obj.tobytes() == b"\xff" * 8 and len(step.batch) == 24


def test_kv_cache_with_keys_and_values_apart(device):
    before = np.frombuffer(noise(3 * 2 * 8 * KIB), "u2").reshape(3, 2, 8, 4, -1)
    cache = typed(before, device)
    pool = kv_offload.HostPool([cache[i] for i in range(3)], slots=2, block_axis=1)
    pool.offload([5, 1], [1, 0])
    pool.reload([1, 0], [6, 7]).synchronize()
    assert pool.memory[: 6 * KIB].tobytes() == before[:, :, 1].tobytes()
    assert np.array_equal(read(cache), before[:, :, [0, 1, 2, 3, 4, 5, 5, 1]])


def test_ragged_tokens_are_padded(device):
    batch = typed(np.ones((4, 3), "i8"), device)
    collate.collate_tokens(batch, [np.array(it, "u2") for it in ([7, 65535, 9], [], [4])], pad=-100)
    assert read(batch).tolist() == [[7, 65535, 9], [-100] * 3, [4, -100, -100], [-100] * 3]
    with pytest.raises(ValueError, match="has 3 elements but the source has 4"):
        collate.collate_tokens(batch, [np.arange(4)])


def test_images_become_a_float_batch(device):
    images = np.frombuffer(noise(3 * 60 * 80 * 3), "u1").reshape(3, 60, 80, 3)
    batch = typed(np.zeros((3, 3, 60, 80), "f4"), device)
    collate.collate_images(batch, list(images), devbuf.Stream(device))
    assert np.array_equal(read(batch), images.transpose(0, 3, 1, 2))


def test_kv_cache_of_pytorch_tensors(device):
    torch, where = torch_on(device)
    layers = [torch.rand(4, 2, 16, device=where).bfloat16() for _ in range(2)]
    pool = kv_offload.HostPool(layers, slots=1)
    pool.offload([0], [0])
    pool.reload([0], [3]).synchronize()
    assert all(torch.equal(it[3], it[0]) and not torch.equal(it[2], it[0]) for it in layers)


LLAMA = {
    **{f"{it}_proj.weight": tensor("float32", n, 6, seed=n) for it, n in zip("qkv", (10, 5, 7))},
    **{f"{it}_proj.bias": tensor("float32", n, seed=n + 1) for it, n in zip("qkv", (10, 5, 7))},
    "o_proj.weight": tensor("float32", 6, 10),
    "norm.weight": tensor("float32", 6),
}


@pytest.mark.parametrize("ranks", [1, 4])
def test_shards_are_renamed_fused_and_lose_no_remainder(device, tmp_path, ranks):
    devbuf.safetensors.save({f"module.{name}": it for name, it in LLAMA.items()}, tmp_path / "a")
    shares = [checkpoint.shard(LLAMA, rank, ranks) for rank in range(ranks)]
    for name, axis in [("q_proj.weight", 0), ("v_proj.bias", 0), ("o_proj.weight", 1)]:
        assert np.array_equal(np.concatenate([it[name] for it in shares], axis), LLAMA[name])
    for rank, share in enumerate(shares):
        for part in ("weight", "bias"):
            rows = [share.pop(f"{it}_proj.{part}") for it in "qkv"]
            share[f"qkv_proj.{part}"] = np.concatenate(rows)
        expected = {name: it.astype("f2") for name, it in share.items()}
        parameters = {name: typed(np.zeros_like(it), device) for name, it in expected.items()}
        checkpoint.load_shard(parameters, tmp_path / "a", rank, ranks, "module.")
        assert facts(parameters) == facts(expected)


@pytest.mark.starts_programs
def test_two_mpi4py_ranks_each_load_their_share(device, tmp_path):
    pytest.importorskip("mpi4py")
    launcher = shutil.which("mpiexec", path=f"{sys.prefix}/bin:{os.environ['PATH']}")
    if not launcher:
        pytest.skip("needs mpiexec")
    devbuf.safetensors.save(LLAMA, tmp_path / "a")
    code = f"""if True:
        import devbuf, os, runpy
        from mpi4py import MPI
        example = runpy.run_path({checkpoint.__file__!r})
        mine = example["main"]({str(tmp_path / "a")!r})
        devbuf.safetensors.save(mine, os.path.join({str(tmp_path)!r}, str(MPI.COMM_WORLD.rank)))
    """
    allow_root = {f"OMPI_ALLOW_RUN_AS_ROOT{it}": "1" for it in ("", "_CONFIRM")}
    command = [launcher, "-n", "2", sys.executable, "-c", code]
    printed = subprocess.check_output(command, env=os.environ | allow_root, text=True, timeout=100)
    assert printed.splitlines() == ["rank 0: 8 tensors, 424 bytes", "rank 1: 8 tensors, 480 bytes"]
    for rank in range(2):
        got = devbuf.safetensors.open(tmp_path / str(rank))
        assert facts(got) == facts(checkpoint.shard(LLAMA, rank, 2))


def tied_model(torch):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)
            self.dropout = torch.nn.Dropout(0.5)
            self.register_buffer("scale", torch.arange(4.0), persistent=False)
            self.register_buffer("shift", torch.rand(4))
            self.tie_weights()

        def tie_weights(self):
            self.head.weight = self.embed.weight

        def forward(self):
            return self.head(self.dropout(self.embed.weight * self.scale + self.shift))

    return Model()


@pytest.mark.parametrize("left_out", ["head.weight", None])
def test_a_model_on_the_meta_device(device, tmp_path, left_out):
    torch, where = torch_on(device)
    stored = tied_model(torch).to(where).eval()
    tensors = {name: it for name, it in stored.state_dict().items() if name != left_out}
    devbuf.safetensors.save(tensors, tmp_path / "a")
    built = []

    def build():
        built.append((model := tied_model(torch)).head.bias.is_meta)
        return model

    model = torch_example("meta_model").load_model(build, tmp_path / "a", where)
    assert built == [True]
    assert torch.equal(model(), stored()) and model.head.weight is model.embed.weight


@pytest.mark.parametrize(
    ("name", "value"), [("head.bias", None), ("shift", None), ("head.scale", np.ones(1, "f4"))]
)
def test_the_meta_recipe_drops_nothing_in_silence(name, value):
    torch = pytest.importorskip("torch")
    tensors = {**tied_model(torch).state_dict(), name: value}
    source = {key: it for key, it in tensors.items() if it is not None}
    with pytest.raises(RuntimeError, match=name):
        torch_example("meta_model").load_model(lambda: tied_model(torch), source, "cpu")


def test_the_loop_over_a_data_loader(where):
    torch, train = pytest.importorskip("torch"), torch_example("data_loader").train
    inputs, labels = torch.rand(8, 4), torch.arange(8) % 3
    dataset = [{"inputs": it, "labels": label} for it, label in zip(inputs, labels)]
    model = torch.nn.Linear(4, 3, device=where)
    first = torch.nn.functional.cross_entropy(model(inputs[:4].to(where)), labels[:4].to(where))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = train(model, optimizer, dataset, where, batch_size=4, workers=0)
    assert len(losses) == 2 and torch.equal(losses[0], first)


def exchange(tmp_path, dsts, *conversations):
    async def client(sent):
        reader, writer = await asyncio.open_unix_connection(tmp_path / "s")
        writer.writelines(sent)
        writer.write_eof()
        replies = await reader.read()
        writer.close()
        return [count for (count,) in struct.iter_unpack("<I", replies)]

    async def main():
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(tmp_path / "s"))
            listener.listen()
            return await asyncio.gather(server.serve(listener, dsts), *map(client, conversations))

    return asyncio.run(main())[1:]


def test_server_lands_every_message(device, tmp_path):
    frames = [noise(size, size) for size in [256] * 40 + [0, 3, 300 * KIB]]
    whole = b"".join(frames)
    dsts = [zeros(len(whole), device) for _ in range(2)]
    sent = [server.encode(frames), server.encode([]), server.encode([b"la", b"st"])]
    assert exchange(tmp_path, dsts, sent, sent) == [[len(whole), 0, 4]] * 2
    assert [it.tobytes() for it in dsts] == [b"last" + whole[4:]] * 2


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        (struct.pack("<I", 99), "the limit is 16"),
        (struct.pack("<II", 4, 1), "runs past the end"),
        (server.encode([bytes(9)]), "only 8 remain"),
    ],
)
def test_server_refuses_a_bad_message(device, tmp_path, sent, message):
    with pytest.raises(ValueError, match=message):
        exchange(tmp_path, [devbuf.Buffer(8, device)], [sent])
