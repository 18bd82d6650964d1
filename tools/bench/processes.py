"""New processes that time a side's first call, and the host memory that a process holds."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def start(stack, script, *arguments):
    """As in a new container, the driver's cache of compiled code is empty."""
    child = subprocess.Popen(
        [sys.executable, script, *arguments],
        env=os.environ | {"CUDA_CACHE_PATH": stack.enter_context(tempfile.TemporaryDirectory())},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    stack.callback(child.wait)
    stack.callback(child.kill)
    return child


def open_answers():
    """Gives a child its line to the parent. What libraries print then goes to stderr."""
    answers = os.fdopen(os.dup(1), "w", 1)
    os.dup2(2, 1)
    return answers


def serve_once(prepare):
    """All that a child does. `prepare` takes its arguments, and returns the work, which takes the
    parent's line and returns the answer."""
    answers = open_answers()
    work = prepare(*sys.argv[1:])
    print("ready", file=answers)
    print(json.dumps(work(sys.stdin.readline())), file=answers)
    os._exit(0)  # an orderly end takes seconds, and would disturb the next side


def resident_bytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def host_bytes(device):
    staging = device.stats()["staging"]
    return resident_bytes() + staging["in_use"] + staging["cached"]
