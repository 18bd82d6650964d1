"""Times the sides of a case in turn, in one process, and checks what each one wrote."""

import dataclasses
import gc
import statistics
import time
import timeit
from collections.abc import Callable

import devbuf


@dataclasses.dataclass
class Case:
    """Each side is a statement. One that contains {n} does its own looping.

    A side's name starts with its library's, and the ratios are against the first side.
    """

    name: str
    names: dict
    sides: dict
    clear: Callable = lambda: None
    check: Callable = lambda: True
    burst: int = 1
    nbytes: int = 0
    seconds: float = 0.2  # for each side, roughly
    before: str = "pass"  # run ahead of each sample, untimed
    unchecked: dict = dataclasses.field(default_factory=dict)  # yardsticks that write other bytes
    settings: dict = dataclasses.field(default_factory=dict)  # devbuf's thresholds, for each side


@dataclasses.dataclass
class Result:
    case: str
    side: str
    median: float
    spread: float  # the interquartile range over the median
    ratio: float
    unit: str = "s"
    rate: float = 0


def library_of(side):
    return side.split(" ")[0].rstrip(",")


def summarise(case, samples, *, unit="s", nbytes=0):
    first = statistics.median(next(iter(samples.values())))
    for side, values in samples.items():
        low, median, high = statistics.quantiles(values, n=4)
        yield Result(
            case, side, median, (high - low) / median, median / first, unit, nbytes / median
        )


def timer_for(case, side, statement, idle):
    looping = "{n}" in statement
    timer = timeit.Timer(statement.replace("{n}", str(case.burst)), case.before, globals=case.names)

    def sample():
        usual = {
            name: devbuf._native._tune(name, it) for name, it in case.settings.get(side, {}).items()
        }
        seconds = timer.timeit(1 if looping else case.burst) / case.burst
        for name, value in usual.items():
            devbuf._native._tune(name, value)
        idle()
        return seconds

    return sample


def measure(case, absent, idle):
    """`idle` waits for the device, between samples."""
    timers = {}
    for side, statement in {**case.sides, **case.unchecked}.items():
        if library_of(side) in absent:
            continue
        timers[side] = timer_for(case, side, statement, idle)
        case.clear()
        idle()
        timers[side]()
        if side in case.sides and not case.check():
            raise SystemExit(f"{case.name}: {side} wrote the wrong bytes")
    samples = {side: [] for side in timers}
    gc.collect()
    deadline = time.perf_counter() + case.seconds * len(timers)
    order = list(timers)
    while len(samples[order[0]]) < 5 or time.perf_counter() < deadline:
        for side in order:
            samples[side].append(timers[side]())
        order.append(order.pop(0))
    return summarise(case.name, samples, nbytes=case.nbytes)


def show(value, unit):
    if unit != "s":
        return f"{value:,.2f} {unit}"
    if value < 1e-5:
        return f"{value * 1e9:,.0f} ns"
    return f"{value * 1e6:,.1f} us" if value < 1e-2 else f"{value * 1e3:,.1f} ms"


def print_table(results):
    print(results[0].case)
    for it in results:
        median = show(it.median, it.unit)
        rate = f"{it.rate / 1e9:9.1f} GB/s" if it.rate else ""
        print(
            f"  {it.side:<34}{median:>16} ±{it.spread:4.0%} {it.ratio:7.2f}x{rate}",
            flush=True,
        )
