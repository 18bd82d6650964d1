"""The kinds of failure that can be injected, in a process that has inject_failures preloaded."""

import ctypes
import gc
import os

import devbuf
from support.driver import Controls

# Long enough to fail all of a call's error handling, and short enough for retries to get through.
BURST = 50


class Fault:
    """Fails the attempt with a given number, counting from start()."""

    def __init__(self):
        self.driver = Controls()
        self.shim = ctypes.PyDLL(None)
        self.shim.find_libraries()

    def start(self, step):
        self.schedule(step)
        self.shim.start_watching()

    def stop(self):
        """Returns whether the failure happened."""
        return bool(self.shim.stop_watching())

    def resources(self):
        """What a leak would use up, apart from events and the GPU's memory."""
        gc.collect()
        return {
            "heap blocks": self.shim.live_blocks(),
            "streams and user objects": self.driver.streams_and_user_objects(),
            "handles and reservations": self.driver.handles_and_reservations(),
            "descriptors": len(os.listdir("/proc/self/fd")),
        }


class DriverCall(Fault):
    code, sticky = 999, False

    def schedule(self, step):
        self.driver.fail_anywhere(step, code=self.code, sticky=self.sticky)

    def stop(self):
        super().stop()
        return self.driver.stop_failing()

    def explains(self, error):
        return type(error) is devbuf.CudaError and error.code == self.code


class DeviceFault(DriverCall):
    code, sticky = 719, True


class Allocation(Fault):
    count = 1

    def schedule(self, step):
        self.shim.fail_allocations(ctypes.c_long(step), ctypes.c_long(self.count))

    def explains(self, error):
        return isinstance(error, MemoryError)


class Allocations(Allocation):
    count = BURST


class ThreadStart(Fault):
    count = 1

    def schedule(self, step):
        self.shim.fail_thread_starts(ctypes.c_long(step), ctypes.c_long(self.count))

    def explains(self, error):
        return type(error) is RuntimeError and "refused to start a worker" in str(error)


class ThreadStarts(ThreadStart):
    count = 1 << 30


FAULTS = {
    "driver call": DriverCall,
    "device fault": DeviceFault,
    "allocation": Allocation,
    "allocations": Allocations,
    "thread start": ThreadStart,
    "thread starts": ThreadStarts,
}
