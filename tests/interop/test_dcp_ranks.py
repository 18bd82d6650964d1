"""Distributed checkpoints with real ranks."""

import re

import pytest

from support import ROOT, python, ranks
from support.disk import preloaded

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.starts_programs, pytest.mark.timeout(300)]

# PyTorch's TCP store would listen on every interface.
MEETING_IN_A_FILE = """
import functools, os, runpy, torch.distributed as dist

place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
start = functools.partial(dist.init_process_group, init_method=os.environ["STORE"], **place)
dist.init_process_group = start
runpy.run_path(os.environ["EXAMPLE"], run_name="__main__")
"""


def test_shards_and_training_resume_on_other_numbers_of_ranks(where, tmp_path):
    assert ranks.run("support.dcp_resharding", tmp_path, where) == ["done"] * 3


def test_a_failure_or_a_kill_at_any_step_leaves_one_whole_checkpoint(build, tmp_path):
    assert ranks.run("support.dcp_faults", tmp_path, "cpu", **preloaded(build)) == ["done"]


def test_the_example_is_killed_on_two_ranks_and_resumes_on_one(where, tmp_path):
    if where == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this PyTorch's FSDP2 needs a GPU")

    def torchrun(count, *arguments):
        (script := tmp_path / "rank.py").write_text(MEETING_IN_A_FILE)
        result = python(
            *("-m", "torch.distributed.run", "--nproc-per-node", count, "--nnodes", 1),
            *("--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file"),
            *("--rdzv-endpoint", tmp_path / f"agent{count}", "--local-addr", "127.0.0.1"),
            *(script, tmp_path / "checkpoint", "--device", torch.device(where).type, *arguments),
            timeout=140,
            EXAMPLE=str(ROOT / "docs/examples/resumable_training.py"),
            STORE=(tmp_path / f"ranks{count}").as_uri(),
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
            NCCL_SOCKET_IFNAME="lo",
            **ranks.environment_for(where),
        )
        found = re.findall(r"^step (\d+) loss (\S+)$", result.stdout, re.MULTILINE)
        return result, {int(step): float(loss) for step, loss in found}

    result, before = torchrun(2, "--die-at", 24)
    assert result.returncode != 0 and list(before)[:23] == list(range(1, 24)), result.stderr
    result, after = torchrun(1, "--staging", "device")
    assert result.returncode == 0, result.stderr
    # The kill may or may not have come before the save of step 20 was committed.
    assert list(after) in (list(range(11, 41)), list(range(21, 41)))
    for step in after.keys() & before.keys():
        assert after[step] == pytest.approx(before[step], rel=1e-8)
    assert not list(tmp_path.glob("checkpoint/.devbuf*"))
