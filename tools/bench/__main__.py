"""Measures devbuf beside the raw driver, cuda.core, CuPy and PyTorch. See docs/benchmarks.md."""

import argparse
import dataclasses
import gc
import json
import re
import sys
import warnings
from pathlib import Path

import bandwidth
import batches
import calls
import messages
import sweeps
from harness import Case, measure, print_table
from peers import Peers

import devbuf

ANYWHERE = {"cpu": calls.cpu, "import": calls.imports}
ON_GPU = {
    "calls": calls.calls,
    "arrays": calls.arrays,
    "bandwidth": bandwidth.bandwidth,
    "pageable": bandwidth.pageable,
    "batches": batches.batches,
    "blocks": batches.blocks,
    "messages": messages.messages,
}
SWEEPS = {
    "sweep-staging": sweeps.staging,
    "sweep-pieces": sweeps.pieces,
    "sweep-kernels": sweeps.kernels,
}
GROUPS = {**ANYWHERE, **ON_GPU, **SWEEPS}


def results_of(group, peers, pattern):
    for case in GROUPS[group](peers):
        if not isinstance(case, Case):
            yield case
        elif re.search(pattern, case.name):
            yield list(measure(case, peers.absent, peers.idle))


def main():
    parser = argparse.ArgumentParser(prog="tools/bench/run", description=__doc__)
    parser.add_argument(
        "groups", nargs="*", help=f"of {', '.join(GROUPS)}; by default all but the sweeps"
    )
    parser.add_argument("--match", default="", help="only the cases whose name matches this regex")
    parser.add_argument("--messages", type=int, default=10_000, help="for each asyncio side")
    parser.add_argument(
        "--json", type=Path, help="write the results there too ('-': only to stdout)"
    )
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"unknown group: {', '.join(sorted(unknown))}")

    warnings.simplefilter("ignore")
    peers = Peers()
    gc.freeze()  # so that the collection before each case is quick
    peers.messages = options.messages
    device = devbuf.default_device()
    print(f"{device} ({device.name}), {device._report()['threads']} threads", file=sys.stderr)
    for library, reason in peers.absent.items():
        print(f"skipped {library}: {reason}", file=sys.stderr)

    quiet, everything = str(options.json) == "-", []
    for group in options.groups or [*ANYWHERE, *ON_GPU]:
        if not peers.has_gpu and group not in ANYWHERE:
            print(f"skipped {group}: no GPU", file=sys.stderr)
            continue
        for results in results_of(group, peers, options.match):
            everything += map(dataclasses.asdict, results)
            if not quiet:
                print_table(results)
    report = json.dumps(
        {"device": device.name, "skipped": peers.absent, "results": everything}, indent=1
    )
    if quiet:
        print(report)
    elif options.json:
        options.json.write_text(report)


main()
