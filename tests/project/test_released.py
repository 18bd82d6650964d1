"""What users have from devbuf 0.1.0 still works. The files in released/ are never changed.

They are the examples of its manual, the two example files that the manual no longer has in that
form, and small_model() as it saved it: in one file, and in shards over an earlier save.
tests/api/test_pickle.py has its pickles.
"""

import json
import shutil

import numpy as np
import pytest

import devbuf
from support import ROOT, script_at
from support.checkpoints import INDEX, facts, small_model
from support.conversions import typed
from support.manual import examples_in, run_examples

RELEASED = ROOT / "tests/project/released"


def example(name):
    return script_at(RELEASED / f"{name}.py")


@pytest.fixture
def as_default(device, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEVBUF_DEVICE", str(device))
    return device


@pytest.mark.parametrize("name", ["readme", "guide", "asyncio", "migrating"])
def test_the_examples_of_its_manual_run(name, as_default):
    page = RELEASED / f"{name}.md"
    run_examples(page, examples_in(page))


def test_background_save_keeps_the_tensors_as_they_were(as_default):
    model = {name: typed(it, as_default) for name, it in small_model().items()}
    saver = example("background_save").Saver(model)
    saver.save(model, "a")
    devbuf.fill(model["embed.weight"], 0.0)
    saver.wait()
    assert facts(devbuf.safetensors.open("a")) == facts(small_model())


def test_load_shard_renames_fuses_and_converts(as_default):
    gate, up = np.arange(24, dtype="f4").reshape(2, 4, 3)
    devbuf.safetensors.save({"module.gate_proj": gate, "module.up_proj": up}, "a")
    parameters = {"gate_up_proj": typed(np.zeros((4, 3), "f2"), as_default)}
    example("checkpoint").load_shard(parameters, "a", 1, 2, "module.")
    expected = np.concatenate([gate[2:], up[2:]]).astype("f2")
    assert facts(parameters) == facts({"gate_up_proj": expected})


def test_load_meta_fills_a_model_and_keeps_its_ties(where, tmp_path):
    torch, checkpoint = pytest.importorskip("torch"), example("checkpoint")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)
            self.register_buffer("scale", torch.arange(4.0), persistent=False)
            self.tie_weights()

        def tie_weights(self):
            self.head.weight = self.embed.weight

        def forward(self):
            return self.head(self.embed.weight * self.scale)

    stored = Model().to(where)
    devbuf.safetensors.save(dict(stored.named_parameters()), tmp_path / "a")
    with checkpoint.parameters_on_meta():
        model = Model()
    assert model.head.bias.is_meta
    checkpoint.load_meta(model, tmp_path / "a", where)
    assert torch.equal(model(), stored()) and model.head.weight is model.embed.weight


@pytest.mark.parametrize("name", ["one.safetensors", "shards"])
def test_its_checkpoints_load(name, device):
    with devbuf.safetensors.open(RELEASED / name) as file:
        assert file.metadata == {"format": "pt", "step": "7"}
        assert facts(devbuf.safetensors.load(file, device)) == facts(small_model())


def test_a_save_replaces_its_shards_and_leaves_none(tmp_path):
    folder = shutil.copytree(RELEASED / "shards", tmp_path / "shards")
    devbuf.safetensors.save(small_model(5), folder, max_shard_bytes=1000)
    assert facts(devbuf.safetensors.open(folder)) == facts(small_model(5))
    named = json.loads((folder / INDEX).read_text())["weight_map"].values()
    assert {it.name for it in folder.iterdir()} == {INDEX, *named}
