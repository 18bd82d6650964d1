"""transformers inside devbuf.transformers.enabled(), beside transformers outside it.

On cpu these tests make devbuf take the tensors that it otherwise takes only for a GPU.
"""

import concurrent.futures
import contextlib
import functools
import gc
import json
import logging
import os
import threading
import warnings
import weakref

import pytest

import devbuf
from support import MIB

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

import safetensors.torch
from transformers import AutoModel, AutoModelForCausalLM, core_model_loading, modeling_utils

import devbuf.transformers
from devbuf.torch import _mover, _pretrained
from devbuf.transformers import enabled
from support.sharing import descriptors
from support.torch_objects import facts, flip_a_bit_of

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "intermediate_size": 32, "vocab_size": 64, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
IMAGE = {**SIZES, "image_size": 8, "patch_size": 4}
EXPERTS = {**DECODER, "num_experts_per_tok": 2}
MODELS = {
    "llama": ("CausalLM", DECODER),
    "qwen3": ("CausalLM", {**DECODER, "tie_word_embeddings": True}),
    "gemma2": ("CausalLM", DECODER),
    "gpt2": ("CausalLM", TEXT),
    "gpt_neox": ("CausalLM", TEXT),
    "mixtral": ("CausalLM", {**EXPERTS, "num_local_experts": 4}),
    "qwen3_moe": ("CausalLM", {**EXPERTS, "num_experts": 12, "moe_intermediate_size": 8}),
    "bert": ("MaskedLM", TEXT),
    "t5": ("Seq2SeqLM", {**SIZES, "d_ff": 32, "d_kv": 8, "vocab_size": 64}),
    "vit": ("ImageClassification", {**IMAGE, "intermediate_size": 32}),
    "dinov2": ("ImageClassification", IMAGE),
    "resnet": ("ImageClassification", {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}),
}


def auto(kind):
    return getattr(transformers, f"AutoModelFor{MODELS[kind][0]}")


def build(kind="llama", seed=0):
    torch.manual_seed(seed)
    model = auto(kind).from_config(transformers.AutoConfig.for_model(kind, **MODELS[kind][1]))
    for it in model.parameters():  # so that no two are equal, and none is as a new model's
        it.data.uniform_(-0.5, 0.5)
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder_of(kind="llama"):
        build(kind).save_pretrained(folder := tmp_path_factory.mktemp(kind))
        return folder

    return folder_of


@pytest.fixture(autouse=True)
def on_cpu_too(monkeypatch):
    monkeypatch.setattr(_pretrained, "DEVICE_TYPES", ("cpu", "cuda"))
    monkeypatch.setattr(_mover, "THREAD_MIN_BYTES", 2000)
    monkeypatch.setattr(_pretrained, "AHEAD_BYTES", 6000)
    before = replaceable()
    yield
    assert replaceable() == before and gc.isenabled()
    assert not [it for it in threading.enumerate() if it.name == "devbuf move"]


def replaceable():
    owners = [modeling_utils, modeling_utils.PreTrainedModel]
    owners += [core_model_loading, core_model_loading.WeightTransform]
    return [{k: it for k, it in vars(each).items() if hasattr(it, "__get__")} for each in owners]


def logits(model):
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.linspace(0, 1, 192).view(1, 3, 8, 8).to(model.dtype)}
    else:
        names = ["input_ids", "decoder_input_ids"][: 1 + model.config.is_encoder_decoder]
        inputs = dict.fromkeys(names, torch.arange(5, 13)[None])
    with torch.no_grad():
        return model(**{name: it.to(model.device) for name, it in inputs.items()})[0]


@contextlib.contextmanager
def messages():
    """What the block logs and warns. transformers says some things only once in a process."""
    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(sorted(record.getMessage().split()))
    for once in (logging.Logger.warning_once, logging.Logger.info_once):
        once.cache_clear()
    transformers.logging.add_handler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield said
    finally:
        logging.getLogger("transformers").removeHandler(handler)
    # Other kinds come from imports, and from the collection of other tests' objects.
    kinds = (UserWarning, RuntimeWarning, FutureWarning)
    said += [str(it.message) for it in caught if it.category in kinds]


class Close:
    """The CPU's matrix products can round differently for a weight at another alignment."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __eq__(self, other):
        return torch.allclose(self.tensor, other.tensor, rtol=1e-4, atol=1e-4)


def all_about(model, run=True):
    state = model.state_dict(keep_vars=True)
    tensors = {k: getattr(it, "_local_tensor", it) for k, it in state.items()}
    ties = {}
    return [
        facts([tensors, dict(model.named_buffers())], layout=False),
        [(it.stride(), it.is_inference(), ties.setdefault(id(it), k)) for k, it in state.items()],
        model.config.to_dict(),
        model.training,
        getattr(model, "hf_device_map", None),
        Close(logits(model)) if run else None,
    ]


def moved(profile, side="src_kind"):
    """The bytes of the batches that read from files, or that wrote to them."""
    batches = [it for it in profile.records if it.operation == "copy_batch"]
    return [it.nbytes for it in batches if getattr(it, side) == "file"]


@pytest.fixture
def added(monkeypatch):
    """The name, the stored bytes and the new bytes of all that devbuf has been given to read."""
    sizes, add = [], _mover.Mover.add

    def record(self, name, dst, src, crc):
        sizes.append((name, src.nbytes, dst.nbytes))
        add(self, name, dst, src, crc)

    monkeypatch.setattr(_mover.Mover, "add", record)
    return sizes


@pytest.fixture
def compare(added):
    """Runs a load outside the block and inside it, and gives the bytes that devbuf read."""

    def outcome(load, run, block):
        torch.manual_seed(1)  # for the weights that a checkpoint lacks
        added.clear()
        with messages() as said, devbuf.profile() as profile, block():
            model = load()
        assert sum(moved(profile)) >= sum(landed for _, _, landed in added)
        return [said, *all_about(model, run)]

    def run_both(load, run=True):
        stock = outcome(load, run, contextlib.nullcontext)
        if stock[0]:  # a library may warn only the first time
            stock = outcome(load, run, contextlib.nullcontext)
        assert outcome(load, run, enabled) == stock
        return total_of(added)

    return run_both


def total_of(added):
    return sum(stored for _, stored, _ in added)


def stored_bytes(folder):
    return sum(it.nbytes for it in devbuf.safetensors.open(folder).values())


def save_as_bin(model, folder, shards=1):
    model.config.save_pretrained(folder)
    items = list(model.state_dict().items())
    names = [f"pytorch_model-{i + 1:05}-of-{shards:05}.bin" for i in range(shards)]
    for i, name in enumerate(names):
        torch.save(dict(items[i::shards]), folder / (name if shards > 1 else "pytorch_model.bin"))
    if shards > 1:
        index = {key: names[i % shards] for i, (key, _) in enumerate(items)}
        text = json.dumps({"metadata": {}, "weight_map": index})
        (folder / "pytorch_model.bin.index.json").write_text(text)
    return sum(it.nbytes for _, it in items)


@pytest.mark.parametrize("kind", MODELS)
def test_each_architecture_loads_as_stock(saved, compare, kind, where):
    load = functools.partial(auto(kind).from_pretrained, saved(kind), device_map=where)
    # Experts on a GPU are summed in no fixed order, and convolutions there are slow to start.
    run = where == "cpu" or kind in ("llama", "gpt2", "bert")
    assert compare(load, run) == stored_bytes(saved(kind))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("kind", ["t5", "mixtral"])  # t5 keeps some modules in float32
def test_types_are_converted(saved, compare, kind, dtype, where):
    load = functools.partial(auto(kind).from_pretrained, saved(kind), device_map=where, dtype=dtype)
    assert compare(load, run=False) == stored_bytes(saved(kind))


def test_a_conversion_that_devbuf_lacks_is_left_to_pytorch(tmp_path, compare, where):
    (model := build().half()).lm_head.float()
    model.save_pretrained(tmp_path)
    load = functools.partial(AutoModelForCausalLM.from_pretrained, tmp_path, device_map=where)
    assert compare(lambda: load(dtype=torch.float64), run=False) == model.lm_head.weight.nbytes


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_shards_and_variants(tmp_path, compare, variant, where):
    build("mixtral").save_pretrained(tmp_path, max_shard_size=9000, variant=variant)
    load = functools.partial(AutoModelForCausalLM.from_pretrained, tmp_path, device_map=where)
    assert compare(lambda: load(variant=variant), run=False) == stored_bytes(tmp_path)


@pytest.mark.parametrize(("kind", "shards"), [("qwen3", 1), ("llama", 3)])
def test_bin_files(tmp_path, compare, kind, shards, where):
    total = save_as_bin(model := build(kind), tmp_path, shards)
    load = functools.partial(AutoModelForCausalLM.from_pretrained, tmp_path, device_map=where)
    assert compare(load) == total

    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data.t().contiguous().t()
    save_as_bin(model, tmp_path, shards)
    assert compare(load) == total - weight.nbytes


def test_missing_unexpected_and_mismatched_weights_are_reported_as_stock(saved, compare):
    def load():
        auto = transformers.AutoModelForSequenceClassification
        return auto.from_pretrained(saved("bert"), vocab_size=50, ignore_mismatched_sizes=True)

    assert 0 < compare(load) < stored_bytes(saved("bert"))
    assert 0 < compare(lambda: AutoModel.from_pretrained(saved())) < stored_bytes(saved())


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_map_over_the_gpu_the_cpu_and_the_disk(saved, compare, tmp_path, kind, where):
    pytest.importorskip("accelerate")
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm"], where)
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk", "lm_head": where}
    options = {"device_map": places, "offload_folder": tmp_path}
    run = where == "cpu" or kind == "llama"
    assert compare(lambda: auto(kind).from_pretrained(saved(kind), **options), run)


def test_only_what_goes_to_a_gpu_is_read(saved, compare, added, monkeypatch, where):
    pytest.importorskip("accelerate")
    monkeypatch.setattr(_pretrained, "DEVICE_TYPES", ("cuda",))
    places = {"model": "cpu", "lm_head": where}
    compare(lambda: AutoModelForCausalLM.from_pretrained(saved(), device_map=places), run=False)
    assert [it[0] for it in added] == ([] if where == "cpu" else ["lm_head.weight"])


def test_two_gpus(saved, compare, real_gpu, second_gpu):
    places = {"model": 0, "lm_head": 1}
    assert compare(lambda: AutoModelForCausalLM.from_pretrained(saved(), device_map=places))


def test_a_pipeline(saved, compare, where):
    pytest.importorskip("PIL")
    options = {"image_processor": object(), "device_map": where}
    task = functools.partial(transformers.pipeline, "image-classification", str(saved("vit")))
    assert compare(lambda: task(**options).model, run=False) == stored_bytes(saved("vit"))


def test_a_quantised_checkpoint(tmp_path, compare, where):
    pytest.importorskip("accelerate")
    state = (model := build()).state_dict()
    for name in [it for it in state if it.endswith("proj.weight")]:
        state[f"{name}_scale_inv"] = torch.rand([it // 8 for it in state[name].shape])
        state[name] = state[name].to(torch.float8_e4m3fn)
    settings = {"quant_method": "fp8", "weight_block_size": [8, 8], "dequantize": True}
    model.config.quantization_config = settings
    model.config.save_pretrained(tmp_path)
    safetensors.torch.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    load = functools.partial(AutoModelForCausalLM.from_pretrained, tmp_path, device_map=where)
    assert compare(load, run=False) == stored_bytes(tmp_path)


def test_an_adapter_of_peft(saved, compare, tmp_path, where):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    base = AutoModelForCausalLM.from_pretrained(saved())
    peft.get_peft_model(base, config).save_pretrained(tmp_path)
    load = functools.partial(AutoModelForCausalLM.from_pretrained, device_map=where)
    assert compare(lambda: load(tmp_path)) == stored_bytes(saved()) + stored_bytes(tmp_path)
    assert compare(lambda: peft.PeftModel.from_pretrained(load(saved()), tmp_path))


@pytest.mark.parametrize(("kind", "experts"), [("llama", 0), ("qwen3_moe", 0), ("qwen3_moe", 1)])
def test_a_rank_reads_only_its_slices(saved, compare, monkeypatch, kind, experts, where):
    """The process is the second of two ranks, in a group whose collectives do nothing."""
    if hasattr(core_model_loading, "spawn_tp_materialize"):
        pytest.skip("this release of transformers shards with code that devbuf leaves alone")
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    from torch.distributed.device_mesh import init_device_mesh
    from transformers.distributed import DistributedConfig

    folder = saved(kind)  # only the first rank would save it
    for name, value in {"RANK": "1", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=fake.FakeStore())
    try:
        mesh = init_device_mesh(torch.device(where).type, (2,), mesh_dim_names=("tp",))

        def load():
            config = DistributedConfig(tp_size=2, enable_expert_parallel=bool(experts))
            options = {"distributed_config": config, "device_mesh": mesh}
            return auto(kind).from_pretrained(folder, dtype=torch.bfloat16, **options)

        assert 0.5 <= compare(load, run=False) / stored_bytes(folder) < 0.9
    finally:
        torch.distributed.destroy_process_group()


def test_a_given_state_dict_is_left_to_stock(compare):
    model = build()
    options = {"config": model.config, "state_dict": model.state_dict()}
    assert compare(lambda: type(model).from_pretrained(None, **options)) == 0


@pytest.mark.parametrize("one_by_one", ["0", "1"])
def test_inference_mode(saved, compare, monkeypatch, one_by_one, where):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", one_by_one)
    monkeypatch.setattr(_pretrained, "DEVICE_TYPES", (torch.device(where).type,))
    load = torch.inference_mode()(AutoModelForCausalLM.from_pretrained)
    assert compare(lambda: load(saved(), device_map=where, dtype=torch.float16), run=False)


def test_reading_is_batched_and_stays_within_its_bound(saved, monkeypatch):
    """A layer's experts take three times the bound, and are taken in another order than asked."""
    alive, most, allocate = weakref.WeakValueDictionary(), [0], _pretrained.allocate
    take, taken = _pretrained.Reader.take, set()

    def counted(name, *arguments):
        tensor = allocate(name, *arguments)
        if "experts" in name and name not in taken:
            alive[name] = tensor
            most[0] = max(most[0], sum(it.nbytes for it in alive.values()))
        return tensor

    def taking(self, request):
        for it in request.batch:  # stock holds these at once too
            alive.pop(it.name, None)
            taken.add(it.name)
        return take(self, request)

    monkeypatch.setattr(_pretrained, "allocate", counted)
    monkeypatch.setattr(_pretrained.Reader, "take", taking)
    monkeypatch.setattr(_mover, "THREAD_MIN_BYTES", 1 << 30)  # so that the batches do not vary
    folder = saved("qwen3_moe")
    with enabled(), devbuf.profile() as profile:
        AutoModelForCausalLM.from_pretrained(folder)
    assert 3000 < most[0] <= 6000
    # The file's first bytes are read once when it is opened, and again after each batch.
    assert len(moved(profile)) // 2 < len(devbuf.safetensors.open(folder)) // 5


def test_reading_ahead_stops_on_a_full_device(saved, compare, monkeypatch):
    allocate, calls = _pretrained.allocate, iter(range(1000))

    def full_once(*arguments):
        if next(calls) == 5:
            raise torch.OutOfMemoryError
        return allocate(*arguments)

    monkeypatch.setattr(_pretrained, "allocate", full_once)
    load = functools.partial(AutoModelForCausalLM.from_pretrained, saved("mixtral"))
    assert compare(load) == stored_bytes(saved("mixtral"))


def test_scratch_memory_is_given_back(gpu):
    source, target = bytearray(4 * MIB), devbuf.Buffer(8 * MIB, gpu)
    gpu.trim()
    with _pretrained._leaving_no_cache(gpu):
        devbuf.Buffer(MIB, gpu).close()
        pair = target.view("float32", 2 * MIB), devbuf.Buffer.wrap(source).view("float16", 2 * MIB)
        devbuf.copy(*pair, cast=True)
    assert [gpu.stats()[it]["cached"] for it in ("device", "scratch")] == [0, 0]


def test_nothing_more_than_stock_stays_on_the_gpu(saved, real_gpu):
    def left(block):
        gc.collect()
        real_gpu.trim()
        before = torch.cuda.memory_allocated()
        with block():
            options = {"device_map": "cuda:0", "dtype": torch.bfloat16}
            model = AutoModelForCausalLM.from_pretrained(saved("mixtral"), **options)
        gc.collect()
        cached = [real_gpu.stats()[it]["cached"] for it in ("device", "scratch")]
        return torch.cuda.memory_allocated() - before, cached, model

    stock, ours = left(contextlib.nullcontext), left(enabled)
    assert stock[:2] == ours[:2]


def open_under(folder):
    return [it for it in descriptors() if it.startswith(str(folder))]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("after", [3, 30])
def test_a_failure_leaves_nothing_behind(saved, monkeypatch, error, after, where):
    made, allocate = [], _pretrained.allocate

    def failing(*arguments):
        if len(made) == after:
            raise error
        made.append(weakref.ref(tensor := allocate(*arguments)))
        return tensor

    monkeypatch.setattr(_pretrained, "allocate", failing)
    with pytest.raises(error), enabled():
        AutoModelForCausalLM.from_pretrained(saved("mixtral"), device_map=where)
    gc.collect()
    assert len(made) == after and not any(it() is not None for it in made)
    assert not open_under(saved("mixtral"))


def test_a_truncated_file_gives_stocks_error(tmp_path):
    build().save_pretrained(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 9000)
    errors = []
    for block in (contextlib.nullcontext, enabled):
        with pytest.raises(safetensors.SafetensorError) as caught, block():
            AutoModelForCausalLM.from_pretrained(tmp_path)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"])
@pytest.mark.parametrize("read_on", [("cpu", "cuda"), ("cuda",)], ids=["read", "mapped"])
def test_a_flipped_bit_is_found_by_its_checksum(tmp_path, monkeypatch, read_on, name, where):
    monkeypatch.setattr(_pretrained, "DEVICE_TYPES", read_on)
    (model := build()).config.save_pretrained(tmp_path)
    if name.endswith(".bin"):
        save_as_bin(model, tmp_path)
    else:
        devbuf.safetensors.save(model.state_dict(), tmp_path / name, checksums=True)
    load = functools.partial(AutoModelForCausalLM.from_pretrained, tmp_path, device_map=where)
    with enabled():
        whole = load()
    assert all_about(whole) == all_about(load())
    flip_a_bit_of(tmp_path / name, model.lm_head.weight)
    with pytest.raises(ValueError, match=r"lm_head\.weight.* is damaged"), enabled():
        load()
    with enabled(verify=False):
        taken = load()
    assert all_about(taken) == all_about(load())


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("read_on", [("cpu", "cuda"), ("cuda",)], ids=["read", "mapped"])
@pytest.mark.parametrize("protocol", [1, 4])
def test_a_pickle_that_needs_weights_only_off(tmp_path, monkeypatch, read_on, protocol, where):
    monkeypatch.setattr(_pretrained, "DEVICE_TYPES", read_on)
    (model := build()).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", pickle_protocol=protocol)
    options = {"device_map": where, "weights_only": False}
    # Some releases of transformers do not pass that option on.
    load = torch.load
    monkeypatch.setattr(
        torch, "load", lambda *it, **how: load(*it, **how | {"weights_only": False})
    )
    with enabled():
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert all_about(loaded) == all_about(AutoModelForCausalLM.from_pretrained(tmp_path, **options))


@pytest.mark.parametrize("place", [None, "cpu", "disk"])
def test_a_weight_that_is_left_to_the_stock_code_is_verified(tmp_path, monkeypatch, place, where):
    pytest.importorskip("accelerate")
    monkeypatch.setattr(_pretrained, "DEVICE_TYPES", ("cuda",))
    (model := build()).config.save_pretrained(tmp_path)
    devbuf.safetensors.save(model.state_dict(), tmp_path / "model.safetensors", checksums=True)
    flip_a_bit_of(tmp_path / "model.safetensors", model.lm_head.weight)
    places = place and {"model": where, "lm_head": place}
    with pytest.raises(ValueError, match=r"lm_head\.weight.* is damaged"), enabled():
        AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path)


def test_a_file_that_is_replaced_during_the_load_is_not_mixed_in(tmp_path, monkeypatch):
    build().save_pretrained(tmp_path)
    expected = all_about(AutoModelForCausalLM.from_pretrained(tmp_path))
    newer, opened = build(seed=1).state_dict(), _pretrained._open_safetensors

    def late(path):
        devbuf.safetensors.save(newer, path)
        return opened(path)

    monkeypatch.setattr(_pretrained, "_open_safetensors", late)
    with enabled():
        assert all_about(AutoModelForCausalLM.from_pretrained(tmp_path)) == expected


def contents(folder):
    return {it.name: it.read_bytes() for it in folder.iterdir()}


@pytest.mark.parametrize("kind", ["qwen3", "mixtral", "resnet"])
def test_saves_write_stocks_bytes_over_the_models_own_files(saved, tmp_path, kind, where):
    ours, stock = tmp_path / "ours", tmp_path / "stock"
    for folder in (ours, stock):
        build(kind).save_pretrained(folder)
    for options in [{}, {"max_shard_size": 2000}, {"variant": "v"}, {}]:
        with enabled():
            model = auto(kind).from_pretrained(ours, device_map=where)
            with devbuf.profile() as profile:
                model.save_pretrained(ours, **options)
        auto(kind).from_pretrained(saved(kind)).save_pretrained(stock, **options)
        assert contents(ours) == contents(stock)
        assert sum(moved(profile, "dst_kind")) > stored_bytes(saved(kind))


def test_a_mapped_model_survives_a_save_over_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(_pretrained, "DEVICE_TYPES", ("cuda",))
    build().save_pretrained(tmp_path)
    with enabled():
        expected = all_about(model := AutoModelForCausalLM.from_pretrained(tmp_path))
        build(seed=1).save_pretrained(tmp_path)
        model.save_pretrained(tmp_path)
    assert all_about(model) == all_about(AutoModelForCausalLM.from_pretrained(tmp_path)) == expected


def test_a_save_syncs_its_index_and_configuration(tmp_path, monkeypatch):
    synced, folder = set(), tmp_path.resolve() / "new"
    monkeypatch.setattr(os, "fsync", lambda it: synced.add(os.readlink(f"/proc/self/fd/{it}")))
    with enabled():
        build().save_pretrained(folder, max_shard_size=9000)
    assert synced == set(map(str, [*folder.glob("*.json"), folder, folder.parent]))


def test_an_interrupted_save_keeps_the_old_file(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    build().save_pretrained(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr("devbuf._checkpoints.commits.inherit_access", interrupt)
    with pytest.raises(KeyboardInterrupt), enabled():
        build(seed=1).save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_what_devbuf_cannot_save_is_left_to_stock(tmp_path):
    class Marked(torch.Tensor):
        pass

    model = build()
    state = {name: it.as_subclass(Marked) for name, it in model.state_dict().items()}
    model.save_pretrained(tmp_path / "stock", state_dict=dict(state))
    with enabled():
        model.save_pretrained(tmp_path / "ours", state_dict=dict(state))
    assert contents(tmp_path / "ours") == contents(tmp_path / "stock")


def test_blocks_nest_and_reach_other_threads(saved, added):
    stock, folder = replaceable(), saved()
    with enabled(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        with pytest.raises(ZeroDivisionError), enabled():
            raise ZeroDivisionError
        pool.submit(AutoModelForCausalLM.from_pretrained, folder).result()
    assert total_of(added) == stored_bytes(folder) and replaceable() == stock


def test_a_patch_that_is_made_inside_the_block_stays(tmp_path, monkeypatch):
    owner, calls = modeling_utils, []
    monkeypatch.setattr(owner, "safe_save_file", owner.safe_save_file)  # which undoes it all
    with enabled():
        inner = owner.safe_save_file
        owner.safe_save_file = lambda *it, **options: calls.append(inner(*it, **options))
    with devbuf.profile() as profile:
        build().save_pretrained(tmp_path)
    assert len(calls) == 1 and not profile.records
    monkeypatch.undo()


def test_another_threads_block_does_not_turn_verifying_off():
    other = enabled(verify=False)
    with enabled(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(other.__enter__).result()
        try:
            assert devbuf.transformers._verifying() is True
            assert pool.submit(devbuf.transformers._verifying).result() is False
        finally:
            other.__exit__(None, None, None)


def test_a_load_outlasts_the_block_of_another_thread(saved, added, monkeypatch):
    folder, allocate = saved("mixtral"), _pretrained.allocate
    started, left = threading.Event(), threading.Event()

    def waiting(*arguments):
        started.set()
        assert left.wait(60)
        return allocate(*arguments)

    monkeypatch.setattr(_pretrained, "allocate", waiting)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with enabled():
            loading = pool.submit(AutoModelForCausalLM.from_pretrained, folder)
            assert started.wait(60)
        left.set()
    assert all_about(loading.result()) == all_about(AutoModelForCausalLM.from_pretrained(folder))
    assert total_of(added) == stored_bytes(folder)


@pytest.mark.parametrize("change", ["removed", "other parameters"])
def test_without_a_hook_the_block_warns_once_and_runs_stock(saved, added, change):
    expected = all_about(AutoModelForCausalLM.from_pretrained(saved()))
    devbuf.transformers._warn_once.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        if change == "removed":
            patch.delattr(modeling_utils, "safe_save_file")
        else:
            patch.setattr(modeling_utils, "safe_save_file", lambda path, tensors: None)
        before = replaceable()
        with pytest.warns(RuntimeWarning, match="safe_save_file") as caught:
            for _ in range(2):
                with enabled():
                    assert replaceable() == before
                    model = AutoModelForCausalLM.from_pretrained(saved())
    assert [it.filename for it in caught if it.category is RuntimeWarning] == [__file__]
    assert all_about(model) == expected and not added


@pytest.mark.skipif(not os.environ.get("DEVBUF_TEST_HUB"), reason="run tools/test --hub")
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("name", "head", "dtype"),
    [
        ("openai-community/gpt2", "CausalLM", "auto"),
        ("google-bert/bert-base-uncased", "MaskedLM", torch.bfloat16),
        ("EleutherAI/pythia-14m", "CausalLM", "auto"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", "auto"),
    ],
)
def test_a_real_model_by_its_name(name, head, dtype, where):
    load = getattr(transformers, f"AutoModelFor{head}").from_pretrained
    load = functools.partial(load, name, device_map=where, dtype=dtype)
    load()  # which downloads it, and may say so
    with messages() as expected:
        stock = load()
    with messages() as said, enabled(), devbuf.profile() as profile:
        ours = load()
    assert said == expected and all_about(ours) == all_about(stock)
    assert sum(moved(profile)) >= sum(it.nbytes for it in ours.parameters())
    if head == "CausalLM":
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        prompt = tokenizer("The capital of France is", return_tensors="pt").to(where)
        texts = [
            tokenizer.decode(it.generate(**prompt, max_new_tokens=20, do_sample=False)[0])
            for it in (stock, ours)
        ]
        assert texts[0] == texts[1] and len(texts[0].split()) > 10
