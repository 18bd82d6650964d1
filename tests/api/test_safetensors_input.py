"""Checkpoints that are damaged, unfinished, mistaken for one, or merely unusual."""

import gzip
import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from devbuf import safetensors
from support import output_of
from support.checkpoints import INDEX, encoded, facts, framed, header_for, small_model, write_shards

MODEL = small_model()
GOOD = encoded(MODEL)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 99\n"
FIRST, SECOND = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))


def entry(dtype="U8", shape=(4,), offsets=(0, 4), **more):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets, **more}


def one(**fields):
    return framed({"a": entry(**fields)}, b"1234")


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def written_by(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model.safetensors", GOOD)


BAD = {
    "npz": (written_by(lambda file: np.savez(file, a=np.ones(9))), "NumPy file.*numpy.load"),
    "npy": (written_by(lambda file: np.save(file, np.ones(9))), "NumPy file.*numpy.load"),
    "zip": (written_by(zipped), "zip archive; unpack"),
    "text": (b"Entry not found", "not a safetensors file; pass"),
    "empty": (b"", "truncated"),
    "cut in the length": (GOOD[:5], "truncated"),
    "cut in the header": (GOOD[:100], "truncated.*has 100 bytes"),
    "cut in the data": (GOOD[:-1], f"truncated.*needs {len(GOOD):,}"),
    "zeros": (bytes(len(GOOD)), "unfinished download"),
    "trailing bytes": (GOOD + b"xx", "2 bytes after its last tensor"),
    "LFS pointer": (POINTER, "git lfs pull"),
    "old pickle": (pickle.dumps(0x1950A86A20F9469CFC6C, 2) + bytes(99), "PyTorch pickle"),
    "web page": (b"<!DOCTYPE html><title>401</title>", "web page"),
    "gzip": (gzip.compress(GOOD), "gzip"),
    "JSON": (b'{"weight_map": {}}', "it is JSON"),
    "huge header": ((100_000_001).to_bytes(8, "little") + b"{}", "limit of 100,000,000"),
    "no JSON": (framed(b"{oops"), "JSON is damaged"),
    "no UTF-8": (framed(b'{"\xff": 1}'), "JSON is damaged"),
    "a list": (framed([]), "not an object"),
    "deep": (one(note=nested(63)), "nested more than 64"),
    "twice": (framed(b'{"a": {}, "b": {}, "a": {}}'), "has 'a' twice"),
    "field twice": (framed(b'{"a": {"shape": [], "shape": []}}'), "'shape' twice"),
    "no field": (framed({"a": {"dtype": "U8"}}), "'a'.*has no 'shape'"),
    "no entry": (framed({"a": [1]}), "'a'.*not an object"),
    "metadata": (framed({"__metadata__": {"epoch": 1}}), "not a string"),
    "dtype": (one(dtype="F24"), "'a'.*'F24' is unknown"),
    "float": (one(shape=[4.0]), "'a'.*shape"),
    "bool": (one(shape=[4, True]), "'a'.*shape"),
    "negative": (one(shape=[-2, -2]), "'a'.*shape"),
    "many axes": (one(shape=[4] + [1] * 64), "up to 64"),
    "overflow": (one(shape=[1 << 63, 2, 4]), "'a'.*need"),
    "empty overflow": (framed({"a": entry(shape=[0, 1 << 63], offsets=[0, 0])}), "too large"),
    "offsets": (one(offsets=[0, 4, 4]), "'a'.*not two sizes"),
    "backwards": (one(offsets=[4, 0]), "need 4 bytes"),
    "half a byte": (one(dtype="F4", shape=[8, 1]), "multiple of 2"),
    "gap": (framed({"a": entry(offsets=[1, 5])}, b"12345"), "'a' comes after a gap"),
    "overlap": (framed({"a": entry(), "b": entry(offsets=[2, 6])}, b"123456"), "'b' overlaps"),
}


def refused(source, culprit, message, error=ValueError):
    """It must name the file and the cause, and write nothing."""
    dsts = {name: np.zeros_like(it) for name, it in MODEL.items()}
    with pytest.raises(error, match=message) as caught:
        safetensors.load_into(dsts, source)
    assert str(culprit) in str(caught.value) and not any(it.any() for it in dsts.values())


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file(tmp_path, name):
    data, message = BAD[name]
    write_shards(tmp_path, MODEL)
    (tmp_path / SECOND).write_bytes(data)
    for source in (tmp_path, tmp_path / SECOND):
        refused(source, tmp_path / SECOND, message)


@pytest.mark.parametrize(
    "data",
    [
        framed({"b": entry(shape=[0], offsets=[4, 4]), "a": entry()}, b"1234"),
        framed({"a": entry(), "b": entry(shape=[0], offsets=[0, 0])}, b"1234"),
        framed({"a": entry(), "__metadata__": None}, b"1234"),
        framed({"a": entry(), "__metadata__": {"\\": '\\"' + "[{" * 99, '"': "[" * 99}}, b"1234"),
        framed(b" \r\n" + json.dumps({"a": entry()}, indent=1).encode() + b"\n\t ", b"1234"),
        framed(json.dumps({"a": entry()}).encode().ljust(0x280), b"1234"),
        one(note={"scale": 0.5}, more=nested(62)),
    ],
)
def test_what_the_format_allows(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    assert facts(safetensors.open(tmp_path / "a"))["a"] == ("uint8", (4,), b"1234")


def test_deep_nesting_cannot_overflow_the_stack(tmp_path):
    (tmp_path / "a").write_bytes(framed(b"[" * 10_000_000))
    code = f"""
        import devbuf, sys
        sys.setrecursionlimit(1 << 30)
        try:
            devbuf.safetensors.open({str(tmp_path / "a")!r})
        except ValueError as error:
            print(error)
    """
    assert output_of(code).endswith("nested more than 64 deep")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (f'"steps": "{SECOND}"', f'"steps": "{FIRST}"', "'steps'.*lacks it"),
        ('"steps"', '"flags"', "'flags' twice"),
        (FIRST, f"../{FIRST}", "not a file in its folder"),
        (FIRST, f"/{FIRST}", "not a file in its folder"),
        (f'"{FIRST}"', "null", "not a file name"),
        ("weight_map", "weights", "no weight_map"),
        ("}\n}", "}", "JSON is damaged"),
    ],
)
def test_a_bad_index(tmp_path, old, new, message):
    index = write_shards(tmp_path, MODEL)
    index.write_text(index.read_text().replace(old, new))
    refused(tmp_path, index, message)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_from_another_editor(tmp_path, encoding):
    model = MODEL | {"caf\u00e9": MODEL["steps"]}
    index = write_shards(tmp_path, model)
    text = json.dumps(
        json.loads(index.read_text()), indent="\t", sort_keys=True, ensure_ascii=False
    )
    index.write_bytes((text.replace("\n", "\r\n") + "\r\n").encode(encoding))
    assert facts(safetensors.open(tmp_path)) == facts(model)


def test_an_unfinished_clone_or_download(tmp_path):
    index = write_shards(tmp_path, MODEL)
    (tmp_path / f"{SECOND}.aria2").touch()
    refused(tmp_path, SECOND, "download is unfinished")
    (tmp_path / SECOND).unlink()
    refused(tmp_path, SECOND, f"{INDEX} names is missing", FileNotFoundError)
    index.write_bytes(POINTER)
    refused(tmp_path, index, "git lfs pull")
    index.unlink()
    refused(tmp_path, FIRST, "no index")
    (tmp_path / FIRST).rename(tmp_path / "model.safetensors.part")
    refused(tmp_path, "model.safetensors.part", "download is unfinished")


def test_a_folder_without_one_model(tmp_path):
    refused(tmp_path / "absent", "absent", "No such file", FileNotFoundError)
    refused(tmp_path, tmp_path, r"No \.safetensors file", FileNotFoundError)
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    for source in (tmp_path, tmp_path / "pytorch_model.bin"):
        refused(source, "pytorch_model.bin", "PyTorch pickle")

    write_shards(tmp_path, MODEL)
    for harmless in ("._model.safetensors", "model-00001-of-00009.safetensors"):
        (tmp_path / harmless).write_text("ignored")
    assert facts(safetensors.open(tmp_path)) == facts(MODEL)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (GOOD, ValueError, "a file's contents; write those to a file"),
        (GOOD * 9, ValueError, "a file's contents; write those to a file"),
        ("someone/model-0.5B", FileNotFoundError, "snapshot_download.*someone/model-0.5B"),
        ("gpt2", FileNotFoundError, "snapshot_download"),
        ("https://example.invalid/model.safetensors", ValueError, r"URL \(https://.*download"),
        (Path("s3://bucket/model"), ValueError, r"URL \(s3://"),
    ],
    ids=["contents", "long contents", "Hub id", "short Hub id", "URL", "URL as a Path"],
)
def test_what_is_not_a_path(tmp_path, monkeypatch, source, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message) as caught:
        safetensors.load(source, "cpu")
    assert len(str(caught.value)) < 200
    if error is ValueError:
        with pytest.raises(error, match=message):
            safetensors.save(MODEL, source, max_shard_bytes=9)
    assert not any(tmp_path.iterdir())


def edit_index(index, **shard_of):
    """None takes a name out."""
    weights = json.loads(index.read_text())["weight_map"] | shard_of
    index.write_text(json.dumps({"weight_map": {name: it for name, it in weights.items() if it}}))


def test_the_index_decides_where_each_tensor_is(tmp_path):
    edit_index(write_shards(tmp_path, MODEL), nothing=None)
    other, names = small_model(seed=9), list(MODEL)
    (tmp_path / FIRST).write_bytes(encoded(other | {it: MODEL[it] for it in names[:2]}))
    (tmp_path / SECOND).write_bytes(encoded(other | {it: MODEL[it] for it in names[2:]}))
    assert facts(safetensors.load(tmp_path, "cpu")) == facts({it: MODEL[it] for it in names[:4]})


def test_a_tensor_that_no_shard_has_fails_only_those_who_need_it(tmp_path):
    edit_index(write_shards(tmp_path, MODEL), head=FIRST)
    dsts = {name: np.zeros_like(it) for name, it in MODEL.items()}
    lacking = f"puts tensor 'head' in {FIRST}, which lacks it"
    with pytest.raises(ValueError, match=lacking):
        safetensors.load(tmp_path, "cpu")
    with pytest.raises(ValueError, match=lacking):
        safetensors.load_into(dsts | {"head": np.zeros(1)}, tmp_path, strict=False)
    assert not any(it.any() for it in dsts.values())
    assert safetensors.load_into(dsts, tmp_path) == ([], []) and facts(dsts) == facts(MODEL)
    assert safetensors.load_into(dsts | {"head": dsts["embed.weight"]}, tmp_path) == ([], [])


def test_the_strings_in_an_index_are_metadata(tmp_path):
    index = write_shards(tmp_path, MODEL)
    index.write_text(index.read_text().replace("{}", '{"total_size": 9, "epoch": "3"}'))
    assert safetensors.open(tmp_path).metadata == {"format": "pt", "epoch": "3"}


values = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.text(max_size=3)
    | st.integers(-1, 3000)
    | st.sampled_from([1 << 31, 1 << 63, 1 << 64, "F4", "F6_E2M3", "U8"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


def opens_whole_or_is_refused(path, data):
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    try:
        loaded = safetensors.load(path, "cpu")
    except ValueError as error:
        assert str(path) in str(error)
    else:
        payload = b"".join(it.obj.tobytes() for it in loaded.values())
        assert payload == data[8 + int.from_bytes(data[:8], "little") :]


@given(st.sampled_from(list(MODEL)), st.lists(values, min_size=8, max_size=8))
def test_fuzzed_fields(tmp_path, name, replacements):
    data = b"".join(it.tobytes() for it in MODEL.values())
    for value in replacements:
        for field in ("dtype", "shape", "data_offsets", None):
            header = header_for(MODEL)
            header[name] = header[name] | {field: value} if field else value
            opens_whole_or_is_refused(tmp_path / "a", framed(header, data))


@given(
    st.lists(
        st.tuples(st.integers(0, 400), st.sampled_from(b'\0\xff"\\[]{},:-.e019 ')), min_size=30
    )
)
def test_fuzzed_bytes(tmp_path, changes):
    for position, byte in changes:
        data = bytearray(GOOD)
        data[position] = byte
        opens_whole_or_is_refused(tmp_path / "a", bytes(data))
