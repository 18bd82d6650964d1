"""Fails each call to the disk in a save on two ranks, and then kills a rank at each, in turn."""

import errno
import itertools
import os
import signal

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from devbuf.torch.dcp import FileSystemReader, FileSystemWriter
from support.disk import Disk
from support.ranks import on_ranks


def state_of(version, ranks):
    return {f"rank{it}": {"x": torch.full((99,), version), "version": version} for it in ranks}


def save(folder, version, background=False):
    state, writer = state_of(version, [dist.get_rank()]), FileSystemWriter(folder)
    if background:
        dcp.async_save(state, storage_writer=writer).result()
    else:
        dcp.save(state, storage_writer=writer)


def version_in(folder):
    """The folder must hold the whole of one save. Each rank reads all of it, by itself."""
    state = state_of(-1, [0, 1])
    dcp.load_state_dict(state, FileSystemReader(folder), no_dist=True)
    version = state["rank0"]["version"]
    torch.testing.assert_close(state, state_of(version, [0, 1]))
    return version


def assert_tidy(folder):
    files = {
        it.relative_path for it in FileSystemReader(folder).read_metadata().storage_data.values()
    }
    assert set(os.listdir(folder)) == {*files, ".metadata"}, os.listdir(folder)


def fail_each_call(disk, folder, victim, code, background):
    outcomes = set()
    for step in itertools.count(1):
        save(folder, 0)
        assert_tidy(folder)
        dist.barrier()
        disk.reset(step * (dist.get_rank() == victim), code)
        failure = None
        try:
            save(folder, 1, background)
        except dcp.CheckpointException as problem:
            ((culprit, (failure, _)),) = problem.failures.items()
            assert (culprit, failure.errno) == (victim, code), problem
        reports = [None, None]
        dist.all_gather_object(reports, (failure is not None, disk.calls, disk.log.decode()))
        disk.reset()
        assert reports[0][0] == reports[1][0], "one rank was not told"
        outcomes.add((failure is not None, version_in(folder)))
        dist.barrier()
        if reports[victim][1] < step:
            break
        if "u" in reports[victim][2] and failure is None and dist.get_rank() == 0:
            # A file that cannot be deleted is no reason to fail a save.
            named = (folder / ".metadata").read_bytes()
            for it in folder.glob("*.distcp"):
                if it.name.encode() not in named:
                    it.unlink()
        dist.barrier()
    # Only the coordinator has a call after the commit that can fail it: the last sync.
    assert outcomes == {(True, 0), (False, 1)} | ({(True, 1)} if victim == 0 else set())
    assert step > 4


def fail_everywhere(disk, folder):
    for victim, (code, background) in itertools.product(
        (0, 1), [(errno.ENOSPC, False), (errno.EIO, True)]
    ):
        fail_each_call(disk, folder, victim, code, background)


def mend_and_die(disk, folder, victim, step):
    save(folder, 0)
    assert_tidy(folder)
    dist.barrier()
    disk.reset(step * (dist.get_rank() == victim), 0)
    try:
        save(folder, 1)
    except RuntimeError:  # gloo has lost the other rank
        os._exit(3)


def main(folder):
    disk, folder = Disk.under(folder), folder / "checkpoint"
    assert on_ranks(2, fail_everywhere, disk, folder) == [0, 0]
    for victim in (0, 1):
        versions = set()
        for step in itertools.count(1):
            codes = on_ranks(2, mend_and_die, disk, folder, victim, step)
            if codes == [0, 0]:
                break
            assert (codes[victim], codes[1 - victim]) == (-signal.SIGKILL, 3)
            # This process must start no thread before it forks, so a child reads the folder.
            (code,) = on_ranks(1, lambda: os._exit(10 + version_in(folder)))
            versions.add(code - 10)
        assert versions == ({0, 1} if victim == 0 else {0})
    print("done")
