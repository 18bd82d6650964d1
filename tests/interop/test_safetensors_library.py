"""devbuf.safetensors against the safetensors library, and with PyTorch's tensors."""

import numpy as np
import pytest

import devbuf
from devbuf.safetensors import _header
from support import holding, noise
from support.checkpoints import facts, small_model

library = pytest.importorskip("safetensors")
torch = pytest.importorskip("torch")
library_torch = pytest.importorskip("safetensors.torch")

DTYPES = [name for name, _, _ in _header.TYPES.values()]


def raw(tensor):
    return tensor.cpu().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("dtype", [it for it in DTYPES if hasattr(torch, it)])
def test_each_of_pytorchs_types_goes_both_ways(tmp_path, dtype):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    data = np.frombuffer(noise(3 * 16), "u1") % (2 if dtype == "bool" else 255)
    tensor = torch.from_numpy(data).reshape(3, 16).view(getattr(torch, dtype))
    library_torch.save_file({"a": tensor}, theirs, {"format": "pt"})

    dst = torch.zeros(3, 16, dtype=torch.uint8).view(tensor.dtype)
    devbuf.safetensors.load_into({"a": dst}, theirs)
    array = devbuf.safetensors.load(theirs, "cpu")["a"]
    if torch.__version__ < "2.10" and dtype.startswith(("float8", "float4")):
        loaded = torch.from_dlpack(array.obj).view(getattr(torch, array.dtype)).view(array.shape)
    else:
        loaded = torch.from_dlpack(array)
    assert (loaded.dtype, loaded.shape) == (tensor.dtype, tensor.shape)
    assert raw(dst) == raw(loaded) == data.tobytes()

    devbuf.safetensors.save({"a": tensor}, ours, metadata={"format": "pt"})
    assert ours.read_bytes() == theirs.read_bytes()


def test_a_file_of_many_types_has_the_librarys_bytes(tmp_path):
    tensors = {
        f"{prefix}{dtype}": torch.ones(2, 16, dtype=torch.uint8).view(getattr(torch, dtype))
        for prefix in ("z", "\u00e9", "A")
        for dtype in sorted(DTYPES)
        if hasattr(torch, dtype)
    }
    devbuf.safetensors.save(tensors, tmp_path / "ours", metadata={"format": "pt"})
    assert (tmp_path / "ours").read_bytes() == library_torch.save(tensors, {"format": "pt"})


def test_the_library_reads_every_type_that_devbuf_writes(tmp_path, device):
    tensors = {
        code: holding(noise(6 * itemsize), device).view(dtype, (2, 3))
        for code, (dtype, itemsize, _) in _header.TYPES.items()
    }
    devbuf.safetensors.save(tensors, tmp_path / "a")
    read = dict(library.deserialize((tmp_path / "a").read_bytes()))
    again = devbuf.safetensors.load(tmp_path / "a", device)
    assert len(read) == 22
    for code, (dtype, itemsize, packs) in _header.TYPES.items():
        assert read[code] == {"dtype": code, "shape": [2, 3 * packs], "data": noise(6 * itemsize)}
        assert (again[code].dtype, again[code].obj.tobytes()) == (dtype, read[code]["data"])


def test_scalars_and_empty_tensors_go_both_ways(tmp_path):
    devbuf.safetensors.save(small_model(), tmp_path / "ours")
    library_torch.save_file(library_torch.load_file(tmp_path / "ours"), tmp_path / "theirs")
    assert facts(devbuf.safetensors.open(tmp_path / "theirs")) == facts(small_model())


def network(seed, dtype, where):
    torch.manual_seed(seed)
    layers = torch.nn.Embedding(9, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 9)
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).to(where, dtype)


def test_a_module_with_tied_weights_is_filled_in_place(tmp_path, device):
    where = str(device) if torch.cuda.is_available() else "cpu"
    stored, model = network(0, torch.float32, where), network(1, torch.bfloat16, where)
    library_torch.save_model(stored, tmp_path / "theirs")
    assert devbuf.safetensors.load_into(model.state_dict(), tmp_path / "theirs", cast=True) == (
        [],
        [],
    )
    devbuf.safetensors.save(model.state_dict(keep_vars=True), tmp_path / "ours")
    again = library_torch.load_file(tmp_path / "ours", where)
    for name, tensor in stored.bfloat16().state_dict().items():
        assert torch.equal(model.state_dict()[name], tensor) and torch.equal(again[name], tensor)


def test_a_meta_tensor_points_to_the_recipe(tmp_path):
    devbuf.safetensors.save({"a": torch.zeros(2)}, tmp_path / "a")
    for call in (devbuf.safetensors.load_into, devbuf.safetensors.save):
        with pytest.raises(ValueError, match=r"'a' is on the meta device.*pytorch\.md"):
            call({"a": torch.zeros(2, device="meta")}, tmp_path / "a")
