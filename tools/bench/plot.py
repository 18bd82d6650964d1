"""Draws the README's table of whole jobs as docs/speed.png, so that the two always agree."""

import re
from pathlib import Path

from matplotlib import pyplot

ROOT = Path(__file__).resolve().parents[2]
COLOURS = ["#0072b2", "#999999", "#e69f00"]
BAR = 0.28

table = re.search(r"^\| Seconds.*?\n\n", (ROOT / "README.md").read_text(), re.M | re.S)[0]
lines = table.replace("`", "").strip().splitlines()
(title, *sides), _, *jobs = ([cell.strip() for cell in it.split("|")[1:-1]] for it in lines)

figure, axes = pyplot.subplots(figsize=(9, 4), layout="constrained")
for column, (side, colour) in enumerate(zip(sides, COLOURS), start=1):
    cells = {row + (column - 1) * BAR: job[column] for row, job in enumerate(jobs) if job[column]}
    bars = axes.barh(list(cells), list(map(float, cells.values())), BAR, color=colour, label=side)
    axes.bar_label(bars, list(cells.values()), padding=3, fontsize="small")
axes.set_yticks([row + BAR / 2 for row in range(len(jobs))], [job[0] for job in jobs])
axes.invert_yaxis()
axes.set_xlabel(f"{title} (shorter is better)")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
figure.savefig(ROOT / "docs" / "speed.png", dpi=100)
