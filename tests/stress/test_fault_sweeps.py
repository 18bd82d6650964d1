"""Every driver call, allocation and thread start of every operation is failed in turn.

support/sweep.py and support/first_use.py do that, and make the checks, in processes of their own.
"""

import json
import os
import re
from itertools import product

import pytest

from support import MIB, PYTHONMALLOC, noise, python
from support.operations import OPERATIONS

# A release has nobody to raise to.
FAILED_RELEASE = re.compile(r"devbuf: while [a-z ]+: cu\w+ failed with CUDA_ERROR_UNKNOWN.*\n")

# In parts, so that each process is short even under a sanitizer.
PARTS = {
    "single": "fill|upload|download|tobytes|copy(?!_b)",
    "batches": "gather|scatter|copy_b|capture",
    "prepared": "prepare",
    "memory": "allocate|pin|other_gpu|describe|refuse",
    "protocols": "from_|export",
    "order": "order_by|timing|write|read|behind_a_job|await",
    "mixed": "mixed",
    "files": "file_",
    "checksums": "crc32",
    "mappings": "share|suspend|prefetch|registered",
}
BRIEF = {
    ("driver call", "private", "order"),
    ("driver call", "private", "mixed"),
    ("driver call", "private", "files"),
    ("driver call", "none", "checksums"),
    ("allocation", "foreign", "batches"),
}
LESSER_GPU = {"DEVBUF_KERNELS": "0", "TEST_DRIVER_POOLS": "0", "TEST_DRIVER_HOST_POINTERS": "0"}


def operations_in(part):
    return [name for name in OPERATIONS if re.match(PARTS[part], name)]


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.fixture
def run(driver, build):
    def run(*arguments, **environment):
        preload = f"{build}/preload/libinject_failures.so {os.environ.get('LD_PRELOAD', '')}"
        result = python(
            "-m", *arguments, LD_PRELOAD=preload, PYTHONMALLOC=PYTHONMALLOC, **environment
        )
        assert (result.returncode, FAILED_RELEASE.sub("", result.stderr)) == (0, ""), result.stderr
        return result.stdout

    return run


@pytest.fixture
def sweep(run):
    def sweep(fault, device, stream, part, **environment):
        names = operations_in(part)
        raised = json.loads(run("support.sweep", fault, device, stream, *names, **environment))
        assert any(raised.values())
        if not fault.startswith("allocation"):  # some operations allocate nothing
            on_host_alone = {"fill host 3", "file_write file"} if stream == "none" else set()
            assert {name for name in raised if not raised[name]} <= on_host_alone

    return sweep


def test_each_operation_is_in_one_part():
    assert sorted(name for part in PARTS for name in operations_in(part)) == sorted(OPERATIONS)


@pytest.mark.parametrize(
    ("fault", "stream", "part"),
    [
        case if case in BRIEF else exhaustive(*case)
        for case in [
            *product(["driver call", "allocation"], ["none", "private", "foreign"], PARTS),
            *product(["device fault", "allocations"], ["private", "foreign"], PARTS),
        ]
        if case[1:] != ("none", "mixed")
    ],
)
def test_each_step_fails_in_turn(sweep, fault, stream, part):
    sweep(fault, "cuda:0", stream, part)


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", ["single", "batches", "memory", "checksums"])
@pytest.mark.parametrize("fault", ["driver call", "allocation"])
def test_each_step_fails_in_turn_without_kernels_or_pools(sweep, fault, part):
    sweep(fault, "cuda:0", "private", part, **LESSER_GPU)


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", PARTS)
def test_each_allocation_fails_in_turn_on_cpu(sweep, part):
    sweep("allocation", "cpu", "private", part)


@pytest.mark.parametrize(
    ("fault", "device", "at_least"),
    [
        exhaustive("allocation", "cuda:0", 30),
        exhaustive("allocations", "cuda:0", 30),
        exhaustive("allocation", "cpu", 10),
        ("thread start", "cuda:0", 5),
        ("thread starts", "cuda:0", 5),
        ("thread starts", "cpu", 3),
    ],
)
@pytest.mark.sweep
def test_each_step_of_first_use_fails_in_turn(run, fault, device, at_least):
    failed, raised = map(int, run("support.first_use", fault, device).split())
    assert failed >= at_least
    # With any one thread missing, the others do its work.
    assert (raised == 0) == (fault == "thread start")


@pytest.mark.exhaustive
@pytest.mark.parametrize("first", range(4))
def test_each_driver_call_of_first_use_fails_in_turn(run, first):
    failed, raised = map(int, run("support.first_use", "driver call", "cuda:0", first, 4).split())
    assert failed >= raised >= 25


def test_a_call_that_waited_for_a_read_short_of_memory_is_the_only_one_to_raise(run, tmp_path):
    (tmp_path / "a").write_bytes(noise(MIB))
    assert int(run("support.waiting_use", tmp_path / "a")) >= 1
