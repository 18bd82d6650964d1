"""devbuf.safetensors: open, load and load_into."""

import contextlib
import itertools
import os
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from devbuf import asarray, safetensors
from devbuf._checkpoints import loading
from support import MIB, eventually, output_of, zeros
from support.checkpoints import encoded, facts, small_model, tensor, write_shards
from support.conversions import converted, read, typed

MODEL = small_model()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(encoded(MODEL, format="pt"))
    return tmp_path / "model.safetensors"


def blank(tensors, device, kind="device"):
    return {name: typed(np.zeros_like(it), device, kind) for name, it in tensors.items()}


def test_open_gives_a_mapping_of_arrays(path):
    with safetensors.open(path) as file:
        assert (list(file), len(file), file.metadata) == (list(MODEL), 5, {"format": "pt"})
        assert facts(file) == facts(MODEL) and "other" not in file and str(path) in repr(file)
        weight = file["embed.weight"]
        with pytest.raises(TypeError):
            file["other"] = weight
    assert (weight.kind, weight.readonly) == ("file", True)
    assert np.array_equal(read(weight), MODEL["embed.weight"])
    for use in (len, list, safetensors.load, lambda it: it["steps"]):
        with pytest.raises(ValueError, match="is closed"):
            use(file)


def test_every_form_of_source(path, tmp_path, device):
    index = write_shards(tmp_path / "shards", MODEL)
    for source in (path, str(path), tmp_path, index, index.parent, safetensors.open(index), MODEL):
        loaded = safetensors.load(source, device)
        assert facts(loaded) == facts(MODEL) and list(loaded) == list(MODEL)
        assert {it.device for it in loaded.values()} == {device}
    assert safetensors.open(index).metadata == {"format": "pt"}


def test_links_may_lead_out_of_the_folder(tmp_path):
    write_shards(tmp_path / "blobs", MODEL)
    (tmp_path / "snapshot").mkdir()
    for number, each in enumerate(sorted((tmp_path / "blobs").iterdir())):
        each.rename(each.with_name(str(number)))
        (tmp_path / "snapshot" / each.name).symlink_to(f"../blobs/{number}")
    assert facts(safetensors.open(tmp_path / "snapshot")) == facts(MODEL)


@pytest.mark.parametrize("padding", range(16))
def test_misaligned_tensors_load_aligned(path, device, padding):
    path.write_bytes(encoded(MODEL, padding))
    loaded = safetensors.load(path, device)
    assert facts(loaded) == facts(MODEL)
    assert all(it.ptr % 64 == 0 and not it.readonly for it in loaded.values())


def test_each_loaded_array_is_freed_by_itself(tmp_path, gpu, driver):
    (tmp_path / "a").write_bytes(encoded({name: tensor("uint8", 2 * MIB) for name in "abc"}))
    loaded = safetensors.load(tmp_path / "a", gpu)
    gpu.trim()
    before = driver.bytes_in_use()
    del loaded["b"]
    assert eventually(lambda: gpu.trim() or before - driver.bytes_in_use() == 2 * MIB)


def test_a_load_in_several_groups_reports_its_progress(tmp_path, device, monkeypatch):
    monkeypatch.setattr(loading, "FIRST_GROUP_BYTES", 1000)
    model = {str(i): tensor("int16", 50 * i, i, seed=i) for i in range(40)}
    (tmp_path / "a").write_bytes(encoded(model))
    reports, total = [], sum(it.nbytes for it in model.values())

    def note(done, of):
        assert (of, threading.current_thread()) == (total, threading.main_thread())
        reports.append(done)

    assert facts(safetensors.load(tmp_path / "a", device, progress=note)) == facts(model)
    assert reports == sorted(reports) and len(set(reports)) > 3 and reports[-1] == total


@pytest.mark.parametrize("later", ["threading.Timer(0.2, load).start()", "atexit.register(load)"])
def test_a_load_after_the_main_thread_has_ended(path, later):
    script = f"""
        import atexit, threading, devbuf.safetensors
        def load():
            devbuf._checkpoints.loading.FIRST_GROUP_BYTES = 1
            print(*devbuf.safetensors.load({str(path)!r}, "cpu"))
        {later}
    """
    assert output_of(script).split() == list(MODEL)


def test_progress_comes_within_one_tensor_and_can_stop_the_load(tmp_path, device):
    model = {"a": tensor("uint8", 8 * MIB)}
    (tmp_path / "a").write_bytes(encoded(model))
    dsts = blank(model, device)

    def stop(done, total):
        raise InterruptedError(0 < done < total)

    with pytest.raises(InterruptedError, match="True"):
        safetensors.load_into(dsts, tmp_path / "a", progress=stop)
    safetensors.load_into(dsts, tmp_path / "a")
    assert facts(dsts) == facts(model)


def test_load_into_any_memory(path, device, kind):
    dsts = blank(MODEL, device, kind)
    dsts["embed.weight"] = typed(np.zeros((12, 50), "f4"), device, kind).T
    assert safetensors.load_into(dsts, path) == ([], [])
    assert facts(dsts) == facts(MODEL)


@pytest.mark.parametrize("step", [1, 2, -2])
def test_raw_bytes_stand_beside_a_tensor_that_converts(tmp_path, device, step):
    model = {"bytes": np.arange(6, dtype="u1"), "weight": np.arange(3, dtype="f2")}
    (tmp_path / "a").write_bytes(encoded(model))
    size = 6 * abs(step)
    for raw in (memoryview(bytearray(size))[::step], asarray(zeros(size, device))[::step]):
        dsts = {"bytes": raw, "weight": np.zeros(3, "f4")}
        safetensors.load_into(dsts, tmp_path / "a", cast=True)
        assert (raw.tobytes(), dsts["weight"].tolist()) == (bytes(range(6)), [0, 1, 2])

        dsts = blank(model, device) | {"weight": np.zeros(3, "f4")}
        safetensors.load_into(dsts, model | {"bytes": raw}, cast=True)
        assert dsts["bytes"].tobytes() == bytes(range(6))


def test_slices_and_new_names(path, device):
    dsts = {"right": typed(np.zeros((50, 7), "f4"), device)}
    with safetensors.open(path) as file:
        part = {"right": file["embed.weight"][:, 5:]}
    safetensors.load_into(dsts, part)
    expected = facts({"right": MODEL["embed.weight"][:, 5:]})
    assert facts(dsts) == facts(safetensors.load(part, device)) == expected


def test_cast(path, device):
    wanted = MODEL | {"embed.weight": converted(MODEL["embed.weight"], "bfloat16")}
    dsts = blank(wanted, device)
    with pytest.raises(TypeError, match=r"'embed.weight' of .*model.safetensors.*cast=True"):
        safetensors.load_into(dsts, path)
    safetensors.load_into(dsts, path, cast=True)
    assert facts(dsts) == facts(wanted)


def test_raw_bytes_beside_a_conversion():
    dsts = {"half": np.zeros(2, "f2"), "raw": bytearray(2)}
    safetensors.load_into(dsts, {"half": np.ones(2, "f4"), "raw": np.ones(2, "u1")}, cast=True)
    assert list(dsts["half"]) == list(dsts["raw"]) == [1, 1]


@pytest.mark.parametrize("source", [None, ["a"], 3])
def test_a_source_of_the_wrong_type(source):
    with pytest.raises(TypeError, match="source must be the path"):
        safetensors.load(source)


def test_a_file_that_shrinks_after_opening(path):
    with safetensors.open(path) as file, pytest.raises(OSError, match=r"\] copy_batch: .*shrunk"):
        os.truncate(path, 100)
        safetensors.load(file)


@pytest.mark.parametrize(
    ("spoilt", "error", "message"),
    [
        (np.zeros((10, 12), "u2"), ValueError, r"has shape \(12, 10\), but .* \(10, 12\)"),
        (np.zeros((12, 10), "i2"), TypeError, "bfloat16"),
        (np.zeros((12, 10), "u1"), TypeError, "bfloat16"),
        (np.broadcast_to(np.float32(0), (12, 10)), ValueError, "read-only"),
        ("text", TypeError, "not an operand"),
    ],
)
def test_a_refusal_names_the_tensor_and_writes_nothing(path, device, spoilt, error, message):
    dsts = blank(MODEL, device)
    with pytest.raises(error, match=f"tensor 'layer.weight'.*{message}"):
        safetensors.load_into(dsts | {"layer.weight": spoilt}, path, cast=True)
    assert facts(dsts) == facts(blank(MODEL, device))


def test_names_that_do_not_match(path, device):
    dsts = blank(MODEL, device) | {"extra state": {"lr": 1}}
    dsts["other"] = dsts.pop("steps")
    with pytest.raises(KeyError, match=r"model.safetensors.*extra state, other.*Unexpected: steps"):
        safetensors.load_into(dsts, path)
    assert not read(dsts["embed.weight"]).any()
    assert safetensors.load_into(dsts, path, strict=False) == (["extra state", "other"], ["steps"])
    assert np.array_equal(read(dsts["embed.weight"]), MODEL["embed.weight"])
    with pytest.raises(KeyError, match=r"module.steps"):
        safetensors.load_into({"module.steps": dsts["other"]}, path, strict=False)
    with pytest.raises(TypeError, match="state_dict"):
        safetensors.load_into([], path)


def test_tied_weights(path, device):
    dsts = blank(MODEL, device)
    tied = {"head.weight": dsts["embed.weight"][:], **dsts, "third": dsts["embed.weight"]}
    assert safetensors.load_into(tied, path) == ([], [])
    assert facts(dsts) == facts(MODEL)
    with pytest.raises(ValueError, match=r"'embed.weight' and 'turned' overlap"):
        safetensors.load_into(dsts | {"turned": dsts["embed.weight"].T}, path, strict=False)


@pytest.mark.parametrize("shape", [(), (50, 12), (2, 3, 100)])
@pytest.mark.parametrize("head_type", ["float32", "float16"])
def test_tied_names_that_are_both_stored_must_be_equal(
    tmp_path, device, monkeypatch, shape, head_type
):
    monkeypatch.setattr(loading, "COMPARED_AT_ONCE", 168)
    path, embed = tmp_path / "a", tensor("float32", *shape, seed=1)
    dsts = blank({"other": MODEL["steps"], "embed": embed}, device)
    tied = dsts | {"head": dsts["embed"]}
    for place in (0, embed.size // 2, -1):
        head = embed.astype(head_type)
        head.reshape(-1)[place] += 1
        path.write_bytes(encoded({"other": MODEL["steps"], "embed": embed, "head": head}))
        with pytest.raises(ValueError, match="'embed' and 'head' are tied, but their stored"):
            safetensors.load_into(tied, path, cast=True)
        assert not any(read(it).any() for it in dsts.values())
    stored = {"other": MODEL["steps"], "embed": embed}
    (tmp_path / "b").write_bytes(encoded(stored | {"head": embed.astype(head_type)}))
    assert safetensors.load_into(tied, tmp_path / "b", cast=True) == ([], [])
    assert facts(dsts) == facts(stored)


@pytest.mark.parametrize("header", ["longer", "the same"])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_file_that_is_overwritten_after_opening(path, device, header, sharded):
    source = write_shards(path.parent / "shards", MODEL) if sharded else path
    file = source.with_name("model-00001-of-00002.safetensors") if sharded else path
    big = {"big": tensor("uint8", 9000)} | MODEL
    file.write_bytes(data := encoded(big))
    os.utime(file, (1, 1))
    with safetensors.open(source) as closed:
        part = {"embed.weight": closed["embed.weight"][:, :]}
    opened, dsts = safetensors.open(source), blank(MODEL, device)
    file.write_bytes(encoded(big, 64) if header == "longer" else data[:-300] + bytes(300))
    for each in (opened, part):
        for use in (
            lambda it: safetensors.load(it, device),
            lambda it: safetensors.load_into(dsts, it, strict=False),
            lambda it: safetensors.save(it, path.parent / "copy"),
        ):
            with pytest.raises(OSError, match=f"overwritten after it was opened.*{file.name}"):
                use(each)
    assert facts(dsts) == facts(blank(MODEL, device)) and not (path.parent / "copy").exists()


def test_a_file_that_is_overwritten_during_a_load(path):
    def overwrite(done, total):
        with open(path, "r+b") as file:
            file.write(encoded(MODEL, 64))

    with pytest.raises(OSError, match="overwritten"):
        safetensors.load(path, "cpu", progress=overwrite)


def test_a_file_that_is_only_renamed_or_replaced_still_loads(path):
    with safetensors.open(path) as file:
        path.chmod(0o600)
        path.rename(path.with_name("moved"))
        path.write_bytes(encoded(small_model(seed=9), 64))
        assert facts(safetensors.load(file, "cpu")) == facts(MODEL)


def test_a_checkpoints_files_close_with_its_last_array(path):
    def is_open():
        for each in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if each.readlink() == path:
                    return True
        return False

    with safetensors.open(path) as file:
        row = file["embed.weight"][0]
    assert is_open()
    del row
    assert eventually(lambda: not is_open())


def test_many_names_that_do_not_match_give_a_short_message():
    source = {f"model.layers.{i}.self_attn.q_proj.weight": b"a" for i in range(300)}
    with pytest.raises(KeyError, match=r"Missing: _orig.*294 more.*renames") as caught:
        safetensors.load_into({f"_orig.{name}": bytearray(1) for name in source}, source)
    assert len(str(caught.value)) < 700


slices = st.builds(slice, *[st.none() | st.integers(-7, 7)] * 2, st.sampled_from([1, 1, 2, 3, -1]))
layouts = st.tuples(
    st.sampled_from([(6, 4, 6), (4, 6, 6), (12, 3, 4)]),
    st.tuples(slices, slices, slices),
    st.permutations(range(3)),
)


@given(st.lists(st.lists(layouts, min_size=2, max_size=3), min_size=10, max_size=10))
def test_only_destinations_that_share_a_byte_are_refused(cases):
    for case in cases:
        numbers = np.arange(144, dtype="i2")
        dsts = dict(enumerate(numbers.reshape(a)[key].transpose(axes) for a, key, axes in case))
        srcs = {name: it.copy() for name, it in dsts.items()}
        clash = any(
            np.intersect1d(a, b).size and not np.array_equal(a, b)
            for a, b in itertools.combinations(dsts.values(), 2)
        )
        if clash:
            with pytest.raises(ValueError, match="overlap"):
                safetensors.load_into(dsts, srcs)
        else:
            assert safetensors.load_into(dsts, srcs) == ([], [])
        assert numbers.tolist() == list(range(144))


def test_columns_of_one_parameter_do_not_overlap(device):
    fused, parts = zeros(4096 * 30, device).view("u1", (4096, 30)), tensor("uint8", 3, 4096, 10)
    dsts = {name: fused[:, 10 * i : 10 * i + 10] for i, name in enumerate("qkv")}
    safetensors.load_into(dsts, dict(zip("qkv", parts)))
    assert np.array_equal(read(fused), np.hstack(parts))


def test_the_module_loads_on_first_use_and_needs_no_other_library(path):
    code = f"""
        import sys, devbuf
        before = "devbuf.safetensors" in sys.modules
        print(before, len(devbuf.safetensors.load({str(path)!r}, "cpu")), "numpy" in sys.modules)
    """
    assert output_of(code) == "False 5 False"


def test_the_collector_is_on_again_after_any_threads_block_and_in_a_fork():
    code = """
        import gc, os
        from devbuf._checkpoints.garbage import without_collections

        first, second = without_collections(), without_collections()
        first.__enter__()
        if not os.fork():
            os._exit(gc.isenabled())
        in_child = os.waitstatus_to_exitcode(os.wait()[1])

        # The first block ends just after the second has seen that the collector is off.
        isenabled = gc.isenabled
        gc.isenabled = lambda: (isenabled(), first.__exit__(None, None, None))[0]
        with second:
            pass
        print(in_child, isenabled())
    """
    assert output_of(code) == "1 True"
