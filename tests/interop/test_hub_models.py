"""Real models from the Hugging Face Hub, in transformers. `tools/test --hub` downloads them."""

import os
import runpy

import pytest

import devbuf
from support import ROOT

if not os.environ.get("DEVBUF_TEST_HUB"):
    pytest.skip("downloads models; run tools/test --hub", allow_module_level=True)

import huggingface_hub
import torch
import transformers

pytestmark = pytest.mark.timeout(1800)
WHERE = "cuda:0" if torch.cuda.is_available() else "cpu"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(name):
    patterns = ["config.json", "model.safetensors"]
    return huggingface_hub.snapshot_download(name, allow_patterns=patterns)


def logits(model):
    tokens = torch.arange(5, 21, device=WHERE)[None]
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.to(WHERE).eval()(tokens, **more).logits


@pytest.mark.parametrize(
    ("name", "kind", "dtype", "shard_bytes"),
    [
        (SMOL, "CausalLM", torch.bfloat16, None),  # with tied weights
        ("google-t5/t5-small", "Seq2SeqLM", torch.float32, 50 << 20),
        ("distilbert/distilgpt2", "CausalLM", torch.bfloat16, None),  # stored as float32
    ],
)
def test_a_model_is_loaded_and_saved(tmp_path, name, kind, dtype, shard_bytes):
    folder, auto = download(name), getattr(transformers, f"AutoModelFor{kind}")
    expected = logits(auto.from_pretrained(folder, dtype=dtype))
    model = auto.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=dtype).to(WHERE)
    assert not torch.equal(logits(model), expected)

    missing, _ = devbuf.safetensors.load_into(model.state_dict(), folder, cast=True, strict=False)
    assert missing == [] and torch.equal(logits(model), expected)

    model.config.save_pretrained(tmp_path)
    path = tmp_path if shard_bytes else tmp_path / "model.safetensors"
    for _ in range(2):  # the second time, shards have other names
        devbuf.safetensors.save(
            model.state_dict(), path, metadata={"format": "pt"}, max_shard_bytes=shard_bytes
        )
        assert torch.equal(logits(auto.from_pretrained(tmp_path, dtype=dtype)), expected)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == bool(shard_bytes)


def test_the_recipe_for_the_meta_device():
    folder, auto = download(SMOL), transformers.AutoModelForCausalLM
    example = runpy.run_path(str(ROOT / "docs/examples/checkpoint.py"))
    with example["parameters_on_meta"]():
        model = auto.from_config(transformers.AutoConfig.from_pretrained(folder))
    assert all(it.is_meta for it in model.parameters())
    example["load_meta"](model, folder, WHERE)
    assert not model.training
    assert torch.equal(logits(model), logits(auto.from_pretrained(folder, dtype=torch.bfloat16)))
