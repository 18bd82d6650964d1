"""Fails each step of a process's first calls in turn, each time in a new process.

    python -m support.first_use FAULT DEVICE [FIRST STRIDE]

These calls start the driver, open the GPU, fill the pools and start the threads. It prints how many
steps failed, and how many of those failures were raised.
"""

import asyncio
import gc
import itertools
import os
import signal
import sys
import weakref

import devbuf
import devbuf.aio
from support import PATIENCE, eventually, is_exported, tuned
from support.faults import FAULTS, ThreadStart
from support.operations import DATA, SIZE, THRESHOLDS, Host
from support.producers import CudaArray

SURVIVED, RAISED, NO_FAILURE = range(10, 13)


class Program:
    def __init__(self, device):
        self.device, self.stream = device, None
        self.source, self.result = Host(DATA), Host(SIZE)
        self.loop = asyncio.new_event_loop()

    async def read(self, buffer):
        await devbuf.aio.Reader(buffer, stream=self.stream).read(self.result)

    def run(self):
        self.stream = self.stream or devbuf.Stream(self.device)
        buffer = devbuf.Buffer(SIZE, self.device)
        buffer.copy_from(self.source, stream=self.stream)
        self.loop.run_until_complete(self.read(buffer))
        # The wait drops the last hold on this pin, and leaves unpinning to a thread.
        buffer[:8].copy_from(devbuf.Buffer.pin(Host(8)), stream=self.stream)
        self.stream.synchronize()

    def holds_go_without_a_wait(self):
        array = CudaArray(devbuf.Buffer(8, self.device))
        alive = weakref.ref(array)
        devbuf.fill(array, 0, stream=self.stream)
        del array
        return eventually(lambda: alive() is None)


def attempt(fault, device, step):
    signal.alarm(3 * PATIENCE)
    program, raised, logged = Program(device), False, []
    program.loop.set_exception_handler(lambda _, context: logged.append(context["exception"]))
    fault.start(step)
    try:
        program.run()
    except Exception as error:
        fault.shim.stop_watching()
        if not fault.explains(error):
            raise
        raised = True
    happened = fault.stop()
    assert all(map(fault.explains, logged))
    assert not is_exported(program.source) and not is_exported(program.result)
    if isinstance(fault, ThreadStart) and device != "cpu":
        assert program.holds_go_without_a_wait()
    if raised:
        program.run()
    assert program.result == DATA and fault.driver.violations() == ""
    program.loop.close()
    return RAISED if raised else SURVIVED if happened else NO_FAILURE


def main(fault_name, device, first="0", stride="1"):
    fault, outcomes = FAULTS[fault_name](), []
    os.environ["DEVBUF_DEVICE"] = device
    gc.freeze()
    with tuned(**THRESHOLDS):
        for step in itertools.count(int(first), int(stride)):
            if os.fork() == 0:
                sys.exit(attempt(fault, device, step))
            outcome = os.waitstatus_to_exitcode(os.wait()[1])
            if outcome == NO_FAILURE:
                break
            assert outcome in (SURVIVED, RAISED), f"step {step} ended with {outcome}"
            outcomes.append(outcome)
    print(len(outcomes), outcomes.count(RAISED))


if __name__ == "__main__":
    main(*sys.argv[1:])
