"""Fails each step of every operation in turn, and checks what is left afterwards.

    python -m support.sweep FAULT DEVICE STREAM [OPERATION ...]

It prints how many failures each operation raised.
"""

import asyncio
import contextlib
import gc
import itertools
import json
import sys

import devbuf
from support import eventually, is_exported, tuned
from support.driver import ForeignStream
from support.faults import FAULTS, DeviceFault
from support.operations import DATA, OPERATIONS, THRESHOLDS, Bench

# Pools and caches stop growing when a step is repeated, and a leak does not.
REPEATS_OF_A_LEAK = 10


def contents(destination):
    if isinstance(destination, list):
        return b"".join(map(contents, destination))
    return destination.tobytes() if isinstance(destination, devbuf.Buffer) else bytes(destination)


class Sweep:
    def __init__(self, fault, device, stream_kind):
        self.fault, self.driver = fault, fault.driver
        self.device, self.stream_kind = device, stream_kind
        self.sticky = isinstance(fault, DeviceFault)
        self.loop = asyncio.new_event_loop()
        self.loop.set_exception_handler(self.note_unexplained)
        self.unexplained = []

    def note_unexplained(self, _, context):
        if not self.fault.explains(context.get("exception")):
            self.unexplained.append(context)

    def suits(self, name):
        needs = OPERATIONS[name][2]
        # A dead context cannot end a capture.
        can_capture = self.stream_kind == "foreign" and not self.sticky
        has = {
            "gpu": self.device.is_cuda,
            "stream": self.stream_kind != "none",
            "foreign": can_capture,
        }
        return all(has[each] for each in needs if needs[each])

    @contextlib.contextmanager
    def bench(self):
        foreign = ForeignStream() if self.stream_kind == "foreign" else None
        stream = devbuf.Stream(self.device) if self.stream_kind == "private" else None
        yield Bench(self.device, devbuf.Stream.wrap(foreign) if foreign else stream, self.loop)
        if foreign:
            foreign.destroy()

    def call_once(self, on, call, step):
        """Returns whether the failure happened, and whether it was raised."""
        raised = False
        with on.around_call():
            self.fault.start(step)
            try:
                call()
                if on.stream and on.around_call is contextlib.nullcontext:
                    on.stream.synchronize()
            except Exception as error:
                self.fault.shim.stop_watching()
                if not self.fault.explains(error):
                    raise
                raised = True
            happened = self.fault.stop()
        assert happened or not raised
        hosts = [each() for each in on.pageable]
        assert not any(is_exported(each) for each in hosts if each is not None)
        return happened, raised

    def catch_up(self, on):
        """A queued call that failed unheard is reported once by its stream, and by its file."""
        files = [each() for each in on.files]
        waits = [file[:].close for file in files if file is not None]
        for wait in [on.stream.synchronize, *waits] if on.stream else waits:
            try:
                wait()
            except Exception as error:
                assert self.fault.explains(error), error

    def check_that_waits_raise(self, on, event):
        waits = [event.synchronize, lambda: event.done, lambda: on.run(lambda: event)]
        if on.stream:
            waits += (
                on.stream.synchronize,
                lambda: on.stream.done,
                lambda: on.run(lambda: on.stream),
            )
        for wait in waits:
            try:
                wait()
            except devbuf.CudaError as error:
                assert self.fault.explains(error), error
            else:
                raise AssertionError("a wait returned after a device fault")

    def trim(self):
        for device in devbuf.devices():
            with contextlib.suppress(*[devbuf.CudaError] * self.sticky):
                device.trim()

    def is_clean(self, operands):
        self.driver.drain()
        self.trim()
        gc.collect()
        in_use = [
            self.driver.bytes_in_use(i, pinned=pinned) for i in (0, 1) for pinned in (False, True)
        ]
        # A dead context takes its memory with it.
        return not any(each() is not None for each in operands) and (self.sticky or not any(in_use))

    def attempt(self, name, step, *, retry):
        make, given, _ = OPERATIONS[name]
        with self.bench() as on:
            call, destination = make(on, *given)
            event = devbuf.Stream(self.device).record() if self.sticky else None
            happened, raised = self.call_once(on, call, step)
            if happened and self.sticky:
                self.check_that_waits_raise(on, event)
            elif retry or not raised:
                if raised:
                    self.catch_up(on)
                    assert self.call_once(on, call, sys.maxsize) == (False, False)
                assert contents(destination) == on.expected
            # Whatever is freed here under queued work makes that work fault when it runs.
            with self.driver.stalled():
                del call, destination
                gc.collect()
                self.trim()
            assert eventually(lambda: self.is_clean(on.operands)), "something is still held"
            if self.sticky:
                self.driver.fault(0)
            self.catch_up(on)
            assert on.buffer(DATA[:8]).copy_to(stream=on.stream).tobytes() == DATA[:8]
        assert (self.driver.violations(), self.unexplained) == ("", [])
        return happened, raised

    def attempt_without_leak(self, name, step, *, retry):
        outcome, growing = None, set(self.resources)
        for _ in range(REPEATS_OF_A_LEAK):
            result = self.attempt(name, step, retry=retry)
            outcome = outcome or result
            assert eventually(lambda: self.is_clean([]))
            before, self.resources = self.resources, self.fault.resources()
            growing = {each for each in growing if self.resources[each] > before[each]}
            if not growing:
                return outcome
        raise AssertionError(f"a leak of {growing}")

    def all_events_are_pooled(self):
        """Events are never destroyed, so it must be possible to borrow every one at once."""
        for (ordinal, device), timing in itertools.product(
            enumerate(devbuf.devices()), (False, True)
        ):
            stream, made = devbuf.Stream(device), self.driver.events(ordinal, timing=timing)
            borrowed = [stream.record(timing=timing) for _ in range(made)]
            if self.driver.events(ordinal, timing=timing) != len(borrowed):
                return False
        return True

    def run(self, name):
        self.resources = self.fault.resources()
        raised = 0
        for step in itertools.chain([sys.maxsize], itertools.count()):
            try:
                happened, was_raised = self.attempt_without_leak(name, step, retry=False)
                if was_raised and not self.sticky:
                    self.attempt_without_leak(name, step, retry=True)
            except Exception as error:
                raise AssertionError(f"{name}, step {step}") from error
            raised += was_raised
            if not happened and step != sys.maxsize:
                break
        assert eventually(self.all_events_are_pooled), name
        return raised


def main(fault, device, stream_kind, *names):
    sweep = Sweep(FAULTS[fault](), devbuf.Device(device), stream_kind)
    for each in devbuf.devices():
        each.memory_info()
    gc.disable()
    gc.freeze()
    with tuned(**THRESHOLDS):
        results = {name: sweep.run(name) for name in names or OPERATIONS if sweep.suits(name)}
    print(json.dumps(results))
    sweep.loop.close()
    if sweep.sticky:  # the process must also end cleanly with a dead context
        sweep.driver.fault(sweep.fault.code)


if __name__ == "__main__":
    main(*sys.argv[1:])
