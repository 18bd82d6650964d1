"""Draws the README's plot: plot.py RESULTS.json OUT.png, from the groups pageable and counts."""

import json
import re
import sys
from pathlib import Path

from matplotlib import pyplot

COLOURS = {"devbuf": "#0072b2", "PyTorch": "#d55e00", "CuPy": "#009e73", "cuda.core": "#cc79a7"}


def draw(axes, results, pattern, point):
    for side, colour in COLOURS.items():
        found = [(re.fullmatch(pattern, it["case"]), it) for it in results if it["side"] == side]
        if points := sorted(dict(point(match, it) for match, it in found if match).items()):
            width = 2.5 if side == "devbuf" else 1.5
            axes.plot(*zip(*points), "o-", color=colour, label=side, linewidth=width, markersize=4)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


report = json.loads(Path(sys.argv[1]).read_text())
figure, (sizes, counts) = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
draw(
    sizes,
    report["results"],
    r".* from pageable memory",
    lambda _, it: (round(it["rate"] * it["median"]), it["rate"] / 1e9),
)
sizes.set(title="Upload from pageable memory", xscale="log", xlabel="size", ylabel="GB/s")
sizes.set_xticks([1 << 10, 1 << 15, 1 << 20, 1 << 25, 1 << 30])
sizes.set_xticklabels(["1 KiB", "32 KiB", "1 MiB", "32 MiB", "1 GiB"])
draw(
    counts,
    report["results"],
    r"(1|10|100|1,000|10,000) x 256 B, pinned to device",
    lambda match, it: (int(match[1].replace(",", "")), it["median"] * 1e6),
)
counts.set(title="Upload of pinned 256 B pieces", xscale="log", yscale="log")
counts.set(xlabel="pieces", ylabel="µs (lower is better)")
figure.suptitle(report["device"], fontsize="medium")
figure.savefig(sys.argv[2], dpi=100)
