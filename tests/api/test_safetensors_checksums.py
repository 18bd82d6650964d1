"""`checksums=` and `verify=` in devbuf.safetensors."""

import zlib

import numpy as np
import pytest

from devbuf import safetensors
from devbuf._checkpoints import checksums
from support.checkpoints import facts, framed, header_of, small_model
from support.conversions import typed

MODEL = small_model()


@pytest.fixture
def path(tmp_path):
    safetensors.save(MODEL, tmp_path / "a.safetensors", checksums=True, sync=False)
    return tmp_path / "a.safetensors"


def blank(device, model=MODEL):
    return {name: typed(np.zeros_like(it), device) for name, it in model.items()}


def damage(path, name):
    (header, start), data = header_of(path), bytearray(path.read_bytes())
    data[start + header[name]["data_offsets"][1] - 1] ^= 1
    path.write_bytes(data)


def test_each_entry_gets_zlibs_crc_and_only_on_request(tmp_path, device):
    model = {name: typed(it, device).T for name, it in MODEL.items()}
    safetensors.save(model, tmp_path / "a", checksums=True, metadata={"crc32": "a note"})
    header, _ = header_of(tmp_path / "a")
    assert all(header[name]["crc32"] == zlib.crc32(it.T.tobytes()) for name, it in MODEL.items())
    assert facts(safetensors.load(tmp_path / "a", device)) == facts(model)
    safetensors.save(model, tmp_path / "a")
    assert b"crc32" not in (tmp_path / "a").read_bytes()


@pytest.mark.parametrize("name", ["flags", "embed.weight", "steps"])
def test_a_flipped_bit_names_the_file_and_the_tensor(path, device, name):
    damage(path, name)
    message = rf"tensor '{name}' of '.*a.safetensors' is damaged.*verify=False"
    with pytest.raises(ValueError, match=message):
        safetensors.load(path, device)
    with pytest.raises(ValueError, match=message):
        safetensors.load_into(dsts := blank(device), path)
    safetensors.load_into(dsts, path, verify=False)
    assert facts(safetensors.load(path, device, verify=False)) == facts(dsts) != facts(MODEL)


def test_shards_are_verified_in_one_call(tmp_path, device, monkeypatch):
    safetensors.save(MODEL, tmp_path, max_shard_bytes=100, checksums=True, sync=False)
    calls, real = [], checksums.checksums_of
    monkeypatch.setattr(checksums, "checksums_of", lambda it: calls.append(it) or real(it))
    loaded = safetensors.load(tmp_path, device)
    assert len(calls) == 1 and set(map(id, calls[0])) == set(map(id, loaded.values()))
    (shard,) = (it for it in tmp_path.glob("*.safetensors") if "steps" in header_of(it)[0])
    damage(shard, "steps")
    with pytest.raises(ValueError, match=rf"'steps' of '.*{shard.name}' is damaged"):
        safetensors.load(tmp_path, device)


def test_it_is_the_destination_that_is_verified(path, device):
    dsts = blank(device)

    def spoil(done, total):
        if done == total:
            dsts["steps"].obj.fill(1)

    with pytest.raises(ValueError, match=r"'steps' of .* is damaged"):
        safetensors.load_into(dsts, path, progress=spoil)


def test_renamed_tensors_are_verified_but_not_sliced_or_converted_ones(path, device):
    turned = typed(np.zeros((12, 50), "f4"), device).T
    safetensors.load_into({"embed.weight": turned}, path, strict=False)
    damage(path, "embed.weight")
    with safetensors.open(path) as file:
        stored = file["embed.weight"]
    for whole in (stored, stored.reshape(-1)):
        with pytest.raises(ValueError, match=r"'other' of .* is damaged"):
            safetensors.load({"other": whole}, device)
    safetensors.load({"rows": stored[1:], "turned": stored.T}, device)
    narrow = blank(device, {"embed.weight": MODEL["embed.weight"].astype("f2")})
    safetensors.load_into(narrow, path, cast=True, strict=False)


@pytest.mark.parametrize("again", [True, False], ids=["with checksums", "without"])
@pytest.mark.parametrize("target", ["a.safetensors", "b.safetensors", "shards"])
def test_saving_a_damaged_file_again_does_not_hide_the_damage(path, tmp_path, target, again):
    options = {"checksums": again, "max_shard_bytes": 100 if target == "shards" else None}
    damage(path, "steps")
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"'steps' of '.*a.safetensors' is damaged"):
        safetensors.save(safetensors.open(path), tmp_path / target, **options)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before
    damage(path, "steps")  # which flips the bit back
    safetensors.save(safetensors.open(path), tmp_path / target, **options)
    assert facts(safetensors.load(tmp_path / target, "cpu")) == facts(MODEL)


def test_a_source_that_was_overwritten_is_not_called_damaged(path, tmp_path):
    stored = safetensors.open(path)
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(OSError, match="overwritten after it was opened"):
        safetensors.save(stored, tmp_path / "b.safetensors")


@pytest.mark.parametrize("value", ["1", -1, 1 << 32, 1.0, True, None, [1]])
def test_a_field_that_is_no_checksum(tmp_path, value):
    entry = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1], "crc32": value}
    (tmp_path / "a").write_bytes(framed({"w": entry}, b"x"))
    with pytest.raises(ValueError, match=r"a: tensor 'w': its crc32 .* is not a checksum"):
        safetensors.load(tmp_path / "a", "cpu")
    assert safetensors.load(tmp_path / "a", "cpu", verify=False)["w"].tobytes() == b"x"
