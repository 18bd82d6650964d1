"""Distributed checkpoints that are damaged, and saves that replace one or are refused."""

import os
import pickle
import pickletools
import shutil
import threading

import pytest

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp

import devbuf
import devbuf.torch.dcp as ours
from support.dcp_states import (
    assert_holds,
    assert_tidy,
    blank,
    either,
    facts,
    failure_of,
    load,
    needs,
    places_in,
    quietly,
    save,
    weights,
)

pytestmark = quietly


def test_a_missing_shard_of_safetensors_is_noticed(tmp_path):
    for row in (0, 2):
        offsets = {"DCP_SHARDING_INFO": f'{{"x": {{"saved_offsets": [{row}]}}}}'}
        devbuf.safetensors.save(
            {"x": torch.ones(1)}, tmp_path / f"{row}.safetensors", metadata=offsets
        )
    problem = failure_of(load, {"x": torch.ones(3)}, tmp_path)
    assert isinstance(problem, ValueError) and "each element of tensor 'x' once" in str(problem)


def test_a_short_shard_of_safetensors_is_named(tmp_path):
    devbuf.safetensors.save(state := weights(), file := tmp_path / "a.safetensors")
    os.truncate(file, file.stat().st_size - 1)
    problem = failure_of(load, blank(state), tmp_path)
    assert isinstance(problem, ValueError) and str(file) in str(problem)


def test_missing_or_short_metadata_is_named_and_the_reader_can_be_used_again(tmp_path):
    reader, state = ours.FileSystemReader(tmp_path), weights()
    problem = failure_of(dcp.load, blank(state), storage_reader=reader)
    assert isinstance(problem, FileNotFoundError) and str(tmp_path / ".metadata") in str(problem)
    for size in (100, 0):
        save(state, tmp_path)
        os.truncate(tmp_path / ".metadata", size)
        problem = failure_of(dcp.load, blank(state), storage_reader=reader)
        assert f".metadata in {tmp_path} is truncated" in str(problem)
    save(state, tmp_path)
    dcp.load(loaded := blank(state), storage_reader=reader)
    assert facts(loaded) == facts(state)


def test_no_flipped_bit_in_the_metadata_gives_wrong_tensors(tmp_path):
    state, file = weights(count=1), tmp_path / ".metadata"
    save(state, tmp_path)
    text, reader = file.read_bytes(), ours.FileSystemReader(tmp_path)
    pickle_ends = max(at for _, _, at in pickletools.genops(text)) + 1
    for at in range(len(text)):
        file.write_bytes(text[:at] + bytes([text[at] ^ 1 << at % 8]) + text[at + 1 :])
        try:
            reader.read_metadata()
        except ValueError as problem:
            assert f"{file} is damaged" in str(problem) and "verify=False" in str(problem)
        else:
            assert at >= pickle_ends
            assert_holds(tmp_path, state)


def test_metadata_that_is_renamed_in_place_is_taken_only_without_verifying(tmp_path):
    state, file = weights(count=1), tmp_path / ".metadata"
    save(state, tmp_path)
    file.write_bytes(file.read_bytes().replace(b"\2w0", b"\2v0"))
    renamed = {"v0": state["w0"]}
    assert "CRC-32" in str(failure_of(load, blank(renamed), tmp_path))
    assert_holds(tmp_path, renamed, verify=False)
    assert_holds(tmp_path, renamed, dcp)


@needs(dcp.save, "use_collectives")
def test_a_ranks_own_metadata_is_verified_too(tmp_path):
    dcp.save(weights(), storage_writer=ours.FileSystemWriter(tmp_path), use_collectives=False)
    file = tmp_path / "__0.metadata"
    file.write_bytes(file.read_bytes().replace(b"K\x09K\x0a", b"K\x08K\x0a"))
    assert f"{file} is damaged" in str(failure_of(load, weights(), tmp_path))


@either
def test_a_missing_or_short_file_is_named_with_its_tensor(tmp_path, storage):
    save(state := weights(), tmp_path, storage, single_file_per_rank=False)
    file = tmp_path / places_in(tmp_path)["w2"].relative_path
    for size, kind in [(700, ValueError), (0, ValueError), (None, FileNotFoundError)]:
        file.unlink() if size is None else os.truncate(file, size)
        problem = failure_of(load, blank(state), tmp_path)
        assert isinstance(problem, kind) and "'w2'" in str(problem) and str(file) in str(problem)


@either
@pytest.mark.parametrize("name", ["w0", "w2", "step"])
def test_a_flipped_bit_is_an_error_or_harmless(where, tmp_path, storage, name):
    save(state := {**weights(where, count=3), "step": 12345}, tmp_path, storage)
    place = places_in(tmp_path)[name]
    file = tmp_path / place.relative_path
    text, errors = file.read_bytes(), 0
    for at in range(place.offset, place.offset + place.length, 23):
        file.write_bytes(text[:at] + bytes([text[at] ^ 4]) + text[at + 1 :])
        try:
            assert_holds(tmp_path, state)
        except dcp.CheckpointException as problem:
            assert f"tensor {name!r} of '{file}'" in str(problem.failures[0][0])
            errors += 1
    assert errors > 3


def test_verify_false_takes_the_bytes_as_they_are(tmp_path):
    save({"x": torch.full((50,), 7, dtype=torch.uint8)}, tmp_path)
    (file,) = tmp_path.glob("*.distcp")
    file.write_bytes(file.read_bytes().replace(b"\7" * 50, b"\6" * 50))
    assert_holds(tmp_path, {"x": torch.full((50,), 6, dtype=torch.uint8)}, verify=False)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_name_in_the_metadata_never_leaves_the_folder(tmp_path, absolute):
    folder = tmp_path / "checkpoint"
    save(state := weights(), folder)
    outside = next(folder.glob("*.distcp")).rename(tmp_path / "__0_0.distcp")
    metadata = ours.FileSystemReader(folder).read_metadata()
    for it in metadata.storage_data.values():
        it.relative_path = str(outside) if absolute else f"../{outside.name}"
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "outside its folder" in str(failure_of(load, blank(state), folder))
    save(state, folder)
    assert outside.exists()


@either
def test_a_save_deletes_only_the_files_that_it_replaces(tmp_path, storage):
    save(weights(), tmp_path, storage)
    for it in ("notes.txt", "__9_9.distcp"):
        (tmp_path / it).touch()
    for it in tmp_path.iterdir():
        it.chmod(0o600)
    save(state := weights(seed=1), tmp_path)
    assert_tidy(tmp_path, "notes.txt", "__9_9.distcp")
    assert {it.stat().st_mode & 0o777 for it in tmp_path.iterdir()} == {0o600}

    shutil.copy(tmp_path / ".metadata", tmp_path / ".metadata.old")
    save(weights(seed=2), tmp_path)
    (tmp_path / ".metadata.old").replace(tmp_path / ".metadata")
    assert_holds(tmp_path, state)


def test_refusals_leave_the_checkpoint(tmp_path):
    save(state := weights(), tmp_path)
    assert "already exists" in str(failure_of(save, weights(seed=1), tmp_path, overwrite=False))
    assert isinstance(failure_of(save, {**state, "f": threading.Lock()}, tmp_path), TypeError)
    with pytest.raises(ValueError, match="staging must be 'pinned' or 'device', not 'cpu'"):
        ours.FileSystemWriter(tmp_path, staging="cpu")
    assert_holds(tmp_path, state)
    assert_tidy(tmp_path)


@needs(dcp.save, "use_collectives")
def test_a_save_that_loads_would_pass_over_is_refused(tmp_path):
    save(state := weights(), tmp_path)
    writer = ours.FileSystemWriter(tmp_path)
    with pytest.raises(FileExistsError, match="use_collectives=False"):
        dcp.save(state, storage_writer=writer, use_collectives=False)


def test_a_folder_that_the_ranks_do_not_share_is_refused(tmp_path):
    class Elsewhere(ours.FileSystemWriter):
        def finish(self, metadata, results):
            (tmp_path / results[0][0].storage_data.relative_path).unlink()
            super().finish(metadata, results)

    save(state := weights(), tmp_path)
    writer = Elsewhere(tmp_path)
    assert "one shared folder" in str(failure_of(dcp.save, weights(seed=1), storage_writer=writer))
    assert_holds(tmp_path, state)
