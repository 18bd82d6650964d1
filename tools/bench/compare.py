"""Times devbuf's sides of the benchmarks on several builds, in turns in one process.

    python tools/bench/compare.py --build OLD --build NEW calls batches

Each build is a folder that `pip install --target` has put a wheel in. The driver's own time drifts
by a tenth between processes, so separate runs cannot show a change of a few percent.
"""

import argparse
import gc
import importlib
import re
import statistics
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
OURS = {"devbuf", *(path.stem for path in HERE.glob("*.py"))} - {"__main__"}


def our_modules():
    return {name: it for name, it in sys.modules.items() if name.partition(".")[0] in OURS}


class Build:
    """One copy of devbuf, with a copy of the benchmarks that has imported it."""

    def __init__(self, folder, options):
        for name in our_modules():
            del sys.modules[name]
        sys.path.insert(0, str(folder))
        self.groups = importlib.import_module("groups").GROUPS
        self.peers = importlib.import_module("peers").Peers(options)
        sys.path.remove(str(folder))
        self.harness = sys.modules["devbuf._cli.harness"]
        self.modules = our_modules()

    def activate(self):
        sys.modules.update(self.modules)
        if "ts" in self.peers.names:
            self.peers.names["torch"].cuda.set_stream(self.peers.names["ts"])

    def cases(self, group):
        self.activate()
        for case in self.groups[group](self.peers):
            yield case
            self.activate()

    def checked_timer(self, case, side):
        timer = self.harness.timer_for(case, side, case.sides[side], self.peers.idle)

        def sample():
            self.activate()
            return timer()

        case.clear()
        self.peers.idle()
        sample()
        if not case.check():
            raise SystemExit(f"{case.name}: {side} wrote the wrong bytes")
        return sample


def medians(timers, seconds, least):
    samples = [[] for _ in timers]
    order = list(range(len(timers)))
    gc.collect()
    deadline = time.perf_counter() + seconds * len(timers)
    while len(samples[0]) < least or time.perf_counter() < deadline:
        for i in order:
            samples[i].append(timers[i]())
        order.append(order.pop(0))
    return list(map(statistics.median, samples))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="+", help="as for tools/bench/run")
    parser.add_argument("--build", type=Path, action="append", required=True)
    parser.add_argument("--match", default="", help="only the cases whose name matches this regex")
    parser.add_argument("--seconds", type=float, default=0.15, help="for each side of each build")
    options = parser.parse_args()
    builds = [Build(folder, options) for folder in options.build]
    gc.freeze()
    print(f"Microseconds on {options.build[0]}, and the change on each later build")
    for group in options.groups:
        for cases in zip(*(build.cases(group) for build in builds)):
            first = cases[0]
            if not hasattr(first, "sides") or not re.search(options.match, first.name):
                continue
            for side in filter(lambda name: "devbuf" in name, first.sides):
                timers = [build.checked_timer(case, side) for build, case in zip(builds, cases)]
                old, *others = medians(timers, options.seconds, 2 * first.samples)
                changes = "".join(f"{new / old - 1:+8.1%}" for new in others)
                print(f"{old * 1e6:11.3f}{changes}  {first.name}: {side}", flush=True)


if __name__ == "__main__":
    main()
