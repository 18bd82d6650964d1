"""profile(): which route each call took, how long it took, and why no quicker one would do."""

from __future__ import annotations

from typing import NamedTuple

from devbuf._native import Recorder

REMEDIES = {
    "pageable": "reuse a Buffer of kind='pinned', or pin the memory once with Buffer.pin",
    "only partly pinned": "pin the whole range in one piece; parts of it then share that pin",
    "strided on the host": "keep the host's side dense, and slice or transpose on the GPU's side",
    "waited for a producer": "pass stream=, so that the GPU waits instead of this thread",
    "waited for staging": "pin the memory, or queue less on a stream that is held up",
    "kernels not loaded": "run python -m devbuf, which says why",
}


class Record(NamedTuple):
    """One call. Where it has several routes, kinds or reasons, they are joined by ", "."""

    operation: str
    route: str
    src_kind: str
    dst_kind: str
    nbytes: int
    pieces: int
    seconds: float
    reason: str


class profile:
    """Within `with profile() as p:`, records the calls of all threads. It changes no route."""

    def __init__(self) -> None:
        self._recorder = Recorder()

    def __enter__(self) -> profile:
        """Starts recording, and returns the profile."""
        self._recorder.start()
        return self

    def __exit__(self, *exception: object) -> None:
        """Stops recording."""
        self._recorder.stop()

    @property
    def records(self) -> list[Record]:
        """The first 100,000 calls, in the order in which they ended."""
        return list(map(Record._make, self._recorder.records()))

    @property
    def dropped(self) -> int:
        """How many calls came after those."""
        return self._recorder.dropped

    def __str__(self) -> str:
        """A table with a row for each sort of call, the slowest first, and then the remedies."""
        sorts: dict[tuple[str, ...], list[Record]] = {}
        for it in self.records:
            sorts.setdefault((*it[:4], it.reason), []).append(it)
        rows = [["operation", "route", "from", "to", "calls", "bytes", "pieces", "ms", "reason"]]
        for sort, calls in sorted(sorts.items(), key=lambda it: -sum(c.seconds for c in it[1])):
            nbytes, pieces, seconds = map(sum, zip(*(it[4:7] for it in calls)))
            totals = f"{len(calls):,}", f"{nbytes:,}", f"{pieces:,}", f"{seconds * 1e3:,.3f}"
            rows.append([*sort[:4], *totals, sort[4]])
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join(map("{:{}{}}".format, row, "<<<<>>>><", widths)).rstrip() for row in rows
        ]
        found = {reason for sort in sorts for reason in sort[4].split(", ")}
        lines += [f"{reason}: {it}" for reason, it in REMEDIES.items() if reason in found]
        if self.dropped:
            lines.append(f"{self.dropped:,} later calls were not recorded")
        return "\n".join(lines)
