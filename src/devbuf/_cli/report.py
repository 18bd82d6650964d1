"""Runs cases, shows the progress, and gives the results as a table or as JSON."""

from __future__ import annotations

import dataclasses
import gc
import json
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path

from devbuf._cli.harness import Case, Result, measure
from devbuf._cli.peers import Peers


def show(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:,.2f} {unit}"
    if value < 1e-5:
        return f"{value * 1e9:,.0f} ns"
    return f"{value * 1e6:,.1f} us" if value < 1e-2 else f"{value * 1e3:,.1f} ms"


def print_table(results: list[Result]) -> None:
    for it in results:
        median = show(it.median, it.unit)
        rate = f"{it.rate / 1e9:9.1f} GB/s" if it.rate else ""
        print(f"  {it.side:<34}{median:>16} +-{it.spread:4.0%} {it.ratio:7.2f}x{rate}", flush=True)


def report(peers: Peers, cases: Iterable[Case | list[Result]], json_path: Path | None) -> None:
    """A path of "-" puts JSON on stdout in place of the table, and the progress on stderr."""
    warnings.simplefilter("ignore")
    gc.freeze()  # so that the collection before each case is quick
    device, only_json = peers.device, str(json_path) == "-"
    print(f"{device} ({device.name}), {device._report()['threads']} threads", file=sys.stderr)
    for library, reason in peers.absent.items():
        print(f"skipped {library}: {reason}", file=sys.stderr)
    if json_path and not only_json:
        json_path.write_text("")  # so that a bad path fails now, and not at the end
    everything = []
    for case in cases:
        title = case.name if isinstance(case, Case) else case[0].case
        print(title, file=sys.stderr if only_json else sys.stdout, flush=True)
        results = measure(case, peers.absent, peers.idle) if isinstance(case, Case) else case
        everything += [dataclasses.asdict(it) for it in results]
        if not only_json:
            print_table(results)
    whole = {"device": device.name, "skipped": peers.absent, "results": everything}
    if only_json:
        print(json.dumps(whole, indent=1))
    elif json_path:
        json_path.write_text(json.dumps(whole, indent=1))
