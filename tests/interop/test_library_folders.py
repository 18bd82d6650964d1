"""Folders that transformers, diffusers, peft and huggingface_hub really write."""

import pytest

import devbuf
from devbuf._cli.model_demo import demonstrate_model
from support import example

torch = pytest.importorskip("torch")

SHARDED, WHOLE = {"max_shard_size": 2000}, {}
FP16 = {"variant": "fp16"}
# The options of each call of save_pretrained on one folder.
HISTORIES = {
    "file": [WHOLE],
    "shards": [SHARDED],
    "file over shards": [SHARDED, WHOLE],
    "shards over file": [WHOLE, SHARDED],
    "variant": [FP16],
    "variant in shards": [SHARDED | FP16],
    "file and variant": [WHOLE, FP16],
    "shards and variant": [SHARDED, SHARDED | FP16],
}


def llama(seed):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def autoencoder(seed):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(seed)
    return diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)


def assert_loads(folder, expected):
    loaded = devbuf.safetensors.load(folder, "cpu")
    assert loaded.keys() == expected.keys()
    assert all(torch.equal(torch.from_dlpack(loaded[name]), it) for name, it in expected.items())
    assert demonstrate_model(devbuf.Device("cpu"), folder)


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("make", [llama, autoencoder])
def test_devbuf_takes_the_weights_that_the_library_takes(tmp_path, make, history):
    for seed, options in enumerate(HISTORIES[history]):
        (model := make(seed)).save_pretrained(tmp_path, **options)
    (tmp_path / "value_head.safetensors").write_text("not the model")
    try:
        variant = HISTORIES[history][0].get("variant")
        model = type(model).from_pretrained(tmp_path, variant=variant)
    except OSError:  # diffusers trips over the index that it left; the last save is the model
        assert (make, history) == (autoencoder, "file over shards")
    assert_loads(tmp_path, model.state_dict())


def test_transformers_takes_what_devbuf_saves_over_its_folders(tmp_path):
    for seed, options in enumerate([SHARDED, SHARDED, WHOLE]):
        llama(9).save_pretrained(tmp_path, **options)
        model = llama(seed)
        path = tmp_path if options else devbuf.safetensors.open(tmp_path).path
        devbuf.safetensors.save(
            model.state_dict(),
            path,
            metadata={"format": "pt"},
            max_shard_bytes=options.get("max_shard_size"),
        )
        assert_loads(tmp_path, model.state_dict())
        assert_loads(tmp_path, type(model).from_pretrained(tmp_path).state_dict())


@pytest.mark.parametrize("options", [WHOLE, SHARDED], ids=["file", "shards"])
def test_a_save_does_not_leave_diffusers_with_the_old_weights(tmp_path, options):
    (old := autoencoder(0)).save_pretrained(tmp_path, **options)
    with pytest.raises(ValueError, match="beside diffusion_pytorch_model"):
        devbuf.safetensors.save(autoencoder(1).state_dict(), tmp_path, max_shard_bytes=2000)
    assert_loads(tmp_path, old.state_dict())


def test_the_meta_recipe_gives_the_logits_of_from_pretrained(tmp_path):
    """GPT-2 has both dropout and tied weights."""
    transformers = pytest.importorskip("transformers")
    kind, tokens = transformers.GPT2LMHeadModel, torch.arange(8)[None]
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=32)
    kind(config).save_pretrained(tmp_path)
    model = example("meta_model").load_model(lambda: kind(config), tmp_path, "cpu")
    torch.testing.assert_close(model(tokens).logits, kind.from_pretrained(tmp_path)(tokens).logits)


@pytest.mark.parametrize("shard_bytes", [None, 2000])
def test_transformers_reads_files_with_checksums(tmp_path, shard_bytes):
    (model := llama(0)).config.save_pretrained(tmp_path)
    path = tmp_path if shard_bytes else tmp_path / "model.safetensors"
    options = {"metadata": {"format": "pt"}, "max_shard_bytes": shard_bytes}
    devbuf.safetensors.save(model.state_dict(), path, checksums=True, **options)
    assert_loads(tmp_path, type(model).from_pretrained(tmp_path).state_dict())


def test_an_adapter_of_peft(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(0), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    (tmp_path / "value_head.safetensors").write_text("not the model")
    assert_loads(tmp_path, peft.get_peft_model_state_dict(model))
    llama(0).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"adapter_model.safetensors, model.safetensors"):
        devbuf.safetensors.open(tmp_path)


@pytest.mark.parametrize("options", [WHOLE, SHARDED], ids=["file", "shards"])
def test_the_metadata_of_huggingface_hub(tmp_path, options):
    hub = pytest.importorskip("huggingface_hub")
    tensors = {name: torch.rand(400) for name in "abc"}
    hub.save_torch_state_dict(tensors, tmp_path, metadata={"epoch": "3"}, **options)
    assert devbuf.safetensors.open(tmp_path).metadata == {"format": "pt", "epoch": "3"}
    assert_loads(tmp_path, tensors)
