"""Times the sides of a case in turn, in one process, and checks what each one wrote."""

from __future__ import annotations

import dataclasses
import gc
import statistics
import time
import timeit
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from devbuf._native import _tune


@dataclasses.dataclass
class Case:
    """Each side is a statement. One that contains {n} does its own looping.

    A side's name starts with its library's, and the ratios are against the first side.
    """

    name: str
    names: dict[str, Any]
    sides: dict[str, str]
    clear: Callable[[], object] = lambda: None
    check: Callable[[], object] = lambda: True
    burst: int = 1
    nbytes: int = 0
    seconds: float = 0.2  # for each side, roughly
    samples: int = 5  # at least
    warm_up: bool = True  # without it, the run that is checked is also the first sample
    before: str = "pass"  # run ahead of each sample, untimed
    # Yardsticks that write other bytes.
    unchecked: dict[str, str] = dataclasses.field(default_factory=dict)
    # devbuf's thresholds, for each side.
    settings: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Result:
    case: str
    side: str
    median: float
    spread: float  # the interquartile range over the median
    ratio: float
    unit: str = "s"
    rate: float = 0


def library_of(side: str) -> str:
    return side.split(" ")[0].rstrip(",")


def summarise(
    case: str, samples: Mapping[str, Sequence[float]], *, unit: str = "s", nbytes: int = 0
) -> list[Result]:
    first = statistics.median(next(iter(samples.values())))
    results = []
    for side, values in samples.items():
        # Before Python 3.13, quantiles() refuses a single sample.
        low, median, high = statistics.quantiles(values, n=4) if len(values) > 1 else [*values] * 3
        spread = (high - low) / median
        results.append(Result(case, side, median, spread, median / first, unit, nbytes / median))
    return results


def timer_for(case: Case, side: str, code: str, idle: Callable[[], object]) -> Callable[[], float]:
    looping = "{n}" in code
    timer = timeit.Timer(code.replace("{n}", str(case.burst)), case.before, globals=case.names)

    def sample() -> float:
        usual = {name: _tune(name, it) for name, it in case.settings.get(side, {}).items()}
        seconds = timer.timeit(1 if looping else case.burst) / case.burst
        for name, value in usual.items():
            _tune(name, value)
        idle()
        return seconds

    return sample


def measure(case: Case, absent: Container[str], idle: Callable[[], object]) -> list[Result]:
    """`idle` waits for the device, between samples."""
    timers = {}
    samples: dict[str, list[float]] = {}
    for side, code in {**case.sides, **case.unchecked}.items():
        if library_of(side) in absent:
            continue
        timers[side] = timer_for(case, side, code, idle)
        case.clear()
        idle()
        first = timers[side]()
        samples[side] = [] if case.warm_up else [first]
        if side in case.sides and not case.check():
            raise SystemExit(f"{case.name}: {side} wrote the wrong bytes")
    gc.collect()
    deadline = time.perf_counter() + case.seconds * len(timers)
    order = list(timers)
    while len(samples[order[0]]) < case.samples or time.perf_counter() < deadline:
        for side in order:
            samples[side].append(timers[side]())
        order.append(order.pop(0))
    return summarise(case.name, samples, nbytes=case.nbytes)
