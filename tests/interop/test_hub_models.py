"""Real models from the Hugging Face Hub. `tools/test --hub` downloads them."""

import os

import pytest

import devbuf
from support import example

if not os.environ.get("DEVBUF_TEST_HUB"):
    pytest.skip("downloads models; run tools/test --hub", allow_module_level=True)

import huggingface_hub
import torch
import transformers

import devbuf.torch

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
    config = transformers.AutoConfig.from_pretrained(folder)
    model = example("meta_model").load_model(lambda: auto.from_config(config), folder, WHERE)
    assert not model.training
    assert torch.equal(logits(model), logits(auto.from_pretrained(folder, dtype=torch.bfloat16)))


def test_a_language_model_goes_through_each_format_and_device(tmp_path):
    folder, auto = download(SMOL), transformers.AutoModelForCausalLM
    stock = auto.from_pretrained(folder, dtype=torch.bfloat16)
    expected = logits(stock)
    torch.save(stock.state_dict(), tmp_path / "theirs.pt")
    stock.config.save_pretrained(tmp_path)
    devbuf.torch.save(stock, tmp_path / "pytorch_model.bin")
    assert torch.equal(logits(auto.from_pretrained(tmp_path, dtype=torch.bfloat16)), expected)
    model = auto.from_config(stock.config, dtype=torch.bfloat16).to(WHERE)
    for source in (folder, tmp_path / "theirs.pt", tmp_path):
        torch._foreach_zero_([it.data for it in model.parameters()])
        assert devbuf.torch.load_into(model, source) == ([], [])
        assert torch.equal(logits(model), expected)
    devbuf.torch.to(model, "cpu", dtype=torch.float32)
    assert torch.equal(logits(devbuf.torch.to(model, WHERE)), logits(stock.to(torch.float32)))


def test_a_resnet_of_timm(tmp_path):
    import timm

    name, images = "resnet18.a1_in1k", torch.rand(2, 3, 64, 64, device=WHERE)
    stock = timm.create_model(name, pretrained=True).to(WHERE).eval()
    torch.save(stock.state_dict(), tmp_path / "a.pth")
    for source in (download(f"timm/{name}"), tmp_path / "a.pth"):
        with torch.device("meta"):
            model = timm.create_model(name)
        assert devbuf.torch.load_into(model, source, device=WHERE) == ([], [])
        assert torch.equal(model.eval()(images), stock(images))


def test_an_adapter_of_peft(tmp_path):
    import peft

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(download(SMOL)).to(WHERE)

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    (trained := peft.get_peft_model(base(), config)).save_pretrained(tmp_path)
    expected = logits(peft.PeftModel.from_pretrained(base(), tmp_path))
    model = peft.get_peft_model(base(), config)
    assert not torch.equal(logits(model), expected)
    peft.set_peft_model_state_dict(model, devbuf.torch.load(tmp_path, WHERE))
    assert torch.equal(logits(model), expected)

    path, state = tmp_path / "adapter_model.safetensors", peft.get_peft_model_state_dict(trained)
    devbuf.torch.save(state, path, metadata={"format": "pt"}, checksums=True)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base(), tmp_path)), expected)
