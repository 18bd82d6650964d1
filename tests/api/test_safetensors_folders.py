"""The rule that finds a folder's model. interop/test_library_folders.py has real folders."""

import json
import os

import pytest

import devbuf
from devbuf import safetensors
from devbuf._cli.model_demo import demonstrate_model, is_model
from support.checkpoints import INDEX, encoded, facts, small_model, write_shards

MODEL, OTHER = small_model(), small_model(seed=9)
LONE, HEAD = "model.safetensors", "value_head.safetensors"
DIFFUSION, ADAPTER = "diffusion_pytorch_model.safetensors", "adapter_model.safetensors"
VARIANT, OLD_VARIANT = "model.safetensors.index.fp16.json", "model.safetensors.fp16.index.json"
SHARDS_OF = {VARIANT: "model.fp16-{}.safetensors", OLD_VARIANT: "model-{}.fp16.safetensors"}


def write(folder, name, tensors=OTHER):
    """A name that starts with "stale " is an index whose shards are gone."""
    if name.startswith("stale "):
        (folder / name[6:]).write_text('{"weight_map": {"a": "gone-1-of-2.safetensors"}}')
    elif name == "config.json":
        (folder / name).write_text('{"transformers_weights": "consolidated.safetensors"}')
    elif name.endswith(".json"):
        shards = SHARDS_OF.get(name, name.partition(".")[0] + "-{}.safetensors")
        write_shards(folder, tensors, shards, name)
    else:
        (folder / name).write_bytes(encoded(tensors))


def contents(folder):
    return {it.name: it.read_bytes() for it in folder.iterdir()}


def demonstrated(source, capsys):
    assert is_model(source) and demonstrate_model(devbuf.Device("cpu"), source)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "names",
    [
        [LONE, "consolidated.safetensors", "model.fp16.safetensors"],
        [LONE, INDEX],
        [LONE, f"stale {INDEX}"],
        [LONE, f"stale {DIFFUSION}.index.json"],
        [LONE, VARIANT, "pytorch_model.bin"],
        [INDEX, "consolidated.safetensors", "model.fp16.safetensors"],
        [INDEX, VARIANT, "stale old.safetensors.index.json"],
        [DIFFUSION, "diffusion_pytorch_model.fp16.safetensors"],
        [DIFFUSION, f"stale {DIFFUSION}.index.json"],
        [f"{DIFFUSION}.index.json", DIFFUSION],
        [ADAPTER, "adapter_model.bin", "optimizer.safetensors"],
        [VARIANT, HEAD],
        [OLD_VARIANT, HEAD],
        ["model.fp16.safetensors", HEAD, "pytorch_model.bin"],
        ["consolidated.safetensors", INDEX, "config.json"],
        ["unet.safetensors", "stale unet.safetensors.index.json"],
        ["unet.safetensors", "unet-00001-of-00002.fp16.safetensors"],
        ["unet.safetensors.index.json"],
        ["model-5000.safetensors"],
        ["pytorch_model.safetensors", "pytorch_model.bin"],
    ],
    ids=" + ".join,
)
def test_the_first_of_these_is_the_model(tmp_path, capsys, names):
    for name in names:
        write(tmp_path, name, MODEL if name == names[0] else OTHER)
    for source in (tmp_path, tmp_path / names[0]):
        assert safetensors.open(source).path == tmp_path / names[0]
        assert facts(safetensors.load(source, "cpu")) == facts(MODEL)
        assert names[0] in demonstrated(source, capsys)


@pytest.mark.parametrize(
    "names",
    [
        [LONE, DIFFUSION],
        [INDEX, ADAPTER],
        ["model.fp16.safetensors", "model.bf16.safetensors"],
        ["a.safetensors", "b.safetensors"],
        ["a.safetensors", "a.safetensors.index.json"],
        ["unet-00001-of-00002.fp16.safetensors"],
        ["model.fp16-00001-of-00002.safetensors"],
        [HEAD, "model-00001-of-00002.safetensors"],
        [HEAD, "model.safetensors.part"],
        [HEAD, "pytorch_model.bin"],
        [ADAPTER, "model.fp16.safetensors"],
    ],
    ids=" + ".join,
)
def test_a_folder_that_has_no_clear_model_lists_the_candidates(tmp_path, names):
    for name in names:
        write(tmp_path, name)
    with pytest.raises(ValueError, match=r"pass (one|the file)|no index") as caught:
        safetensors.open(tmp_path)
    assert all(name in str(caught.value) for name in names)


def test_an_index_may_name_files_of_any_name(tmp_path):
    index = write_shards(tmp_path, MODEL).rename(tmp_path / "best.safetensors.index.json")
    assert facts(safetensors.open(tmp_path)) == facts(MODEL)
    text = index.read_text()
    for shard, name in zip(sorted(tmp_path.glob("model-*")), [LONE, "extra.safetensors"]):
        text = text.replace(shard.name, shard.rename(tmp_path / name).name)
    index.rename(tmp_path / INDEX).write_text(text)
    assert facts(safetensors.open(tmp_path)) == facts(MODEL)


def test_a_pipeline_lists_its_parts(tmp_path):
    for part in ("text_encoder", "unet"):
        write_shards(tmp_path / part, MODEL)
    with pytest.raises(FileNotFoundError, match=r"subfolders \(text_encoder, unet\)"):
        safetensors.open(tmp_path)


def test_a_distributed_checkpoint_is_sent_to_its_reader(tmp_path):
    (tmp_path / "step-7").mkdir()
    (tmp_path / "step-7/.metadata").touch()
    with pytest.raises(FileNotFoundError, match=r"subfolders \(step-7\)"):
        safetensors.open(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"distributed checkpoint.*dcp\.FileSystemReader"):
        safetensors.open(tmp_path / "step-7")


def test_the_demo_follows_an_index_that_differs_from_its_shards(tmp_path, capsys):
    index = write_shards(tmp_path, MODEL)
    weights = json.loads(index.read_text())["weight_map"]
    weights["head"] = weights.pop("flags")
    index.write_text(json.dumps({"weight_map": weights}))
    assert "4 tensors" in (printed := demonstrated(tmp_path, capsys)) and "absent   head" in printed


@pytest.mark.parametrize(
    "names",
    [
        [DIFFUSION],
        [f"{DIFFUSION}.index.json"],
        ["diffusion_pytorch_model.bin"],
        ["diffusion_pytorch_model.fp16.safetensors"],
        [ADAPTER],
        ["consolidated.safetensors", "config.json"],
    ],
    ids=" + ".join,
)
def test_shards_are_not_saved_beside_weights_that_would_stay_in_force(tmp_path, names):
    for name in names:
        write(tmp_path, name)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"beside {names[0].partition('.')[0]}"):
        safetensors.save(MODEL, tmp_path, max_shard_bytes=2403)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "index"),
    [
        (DIFFUSION, f"{DIFFUSION}.index.json"),
        ("model.fp16.safetensors", VARIANT),
        ("model.fp16.safetensors", OLD_VARIANT),
    ],
)
def test_a_file_is_not_saved_beside_its_own_index(tmp_path, name, index):
    write(tmp_path, index)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"beside {index}"):
        safetensors.save(MODEL, tmp_path / name)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("target", "names"),
    [
        (".", [VARIANT, "consolidated.safetensors", "pytorch_model.bin"]),
        (".", [OLD_VARIANT, HEAD, f"stale {INDEX}"]),
        (LONE, [f"stale {INDEX}", VARIANT]),
        (LONE, [LONE, INDEX]),
    ],
)
def test_what_is_saved_becomes_the_folders_model(tmp_path, target, names):
    for name in names:
        write(tmp_path, name)
    theirs = {it: data for it, data in contents(tmp_path).items() if it not in (LONE, INDEX)}
    safetensors.save(MODEL, tmp_path / target, max_shard_bytes=2403 if target == "." else None)
    assert facts(safetensors.open(tmp_path)) == facts(MODEL)
    assert theirs.items() <= contents(tmp_path).items()
    assert not any(name.startswith(".") for name in os.listdir(tmp_path))
