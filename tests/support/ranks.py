"""Runs a function on several ranks, which are forks of this process and talk by gloo on loopback.

    python -m support.ranks MODULE FOLDER DEVICE

That calls the module's `main(folder)`, or else its `on_each_rank(folder, device)` on three ranks.
"""

import datetime
import importlib
import multiprocessing
import sys
import tempfile
import warnings
from pathlib import Path

from support import python


def run(module, folder, device, **environment):
    """Returns the lines that the ranks print."""
    environment |= environment_for(device)
    result = python("-m", "support.ranks", module, folder, device, timeout=280, **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()


def environment_for(device):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "DEVBUF_DEVICE": "cpu"} if device == "cpu" else {}
    return {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **hidden}


def on_ranks(count, function, *arguments):
    """Returns their exit codes. The others end too when one fails, since gloo raises in them."""

    def rank_main(rank, rendezvous):
        import torch.distributed as dist

        patience = datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", f"file://{rendezvous}", patience, count, rank)
        dist.barrier()
        function(*arguments)

    with tempfile.TemporaryDirectory() as folder:
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=rank_main, args=(it, f"{folder}/store")) for it in range(count)]
        for it in ranks:
            it.start()
        for it in ranks:
            it.join()
    return [it.exitcode for it in ranks]


def main(name, folder, device):
    warnings.simplefilter("ignore")
    # An import may start CUDA, which no fork survives. So on a GPU each rank imports for itself.
    if device == "cpu" and hasattr(module := importlib.import_module(name), "main"):
        return module.main(Path(folder))

    def each():
        importlib.import_module(name).on_each_rank(Path(folder), device)

    assert on_ranks(3, each) == [0] * 3


if __name__ == "__main__":
    main(*sys.argv[1:])
