"""Measures devbuf beside the raw driver, cuda.core, CuPy and PyTorch. See docs/benchmarks.md."""

import argparse
import re
import sys
from pathlib import Path

from groups import ANYWHERE, GROUPS, JOBS, LAYOUTS, ON_GPU
from peers import Peers

from devbuf._cli.harness import Case
from devbuf._cli.report import report


def chosen(peers, options):
    for group in options.groups or [*ANYWHERE, *ON_GPU, *LAYOUTS, *JOBS]:
        if group not in ANYWHERE and not peers.device.is_cuda:
            print(f"skipped {group}: no GPU", file=sys.stderr)
        elif (
            group in {*LAYOUTS, *JOBS, "sweep-layouts", "sweep-files"}
            and "torch" not in peers.names
        ):
            print(f"skipped {group}: no PyTorch", file=sys.stderr)
        else:
            for case in GROUPS[group](peers):
                if not isinstance(case, Case) or re.search(options.match, case.name):
                    yield case


def main():
    parser = argparse.ArgumentParser(prog="tools/bench/run", description=__doc__)
    parser.add_argument(
        "groups", nargs="*", help=f"of {', '.join(GROUPS)}; by default all but the sweeps"
    )
    parser.add_argument("--match", default="", help="only the cases whose name matches this regex")
    parser.add_argument(
        "--without", action="append", default=[], help="leave this peer's sides out"
    )
    parser.add_argument("--messages", type=int, default=10_000, help="for each asyncio side")
    parser.add_argument(
        "--json", type=Path, help="write the results there too ('-': only to stdout)"
    )
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"unknown group: {', '.join(sorted(unknown))}")

    peers = Peers(options)
    peers.absent.update(dict.fromkeys(options.without, "it was left out"))
    report(peers, chosen(peers, options), options.json)


if __name__ == "__main__":
    main()
