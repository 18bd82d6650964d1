"""Files for tests, and a disk that is slow, fails or lacks features."""

import contextlib
import ctypes
import os
import sys
import threading
from pathlib import Path

import devbuf
from support import KIB, PATIENCE, python, script_at

# So that a few pages go through several chunks, segments, stripes and threads.
SMALL_CHUNKS = {
    **dict.fromkeys(["chunk_min", "chunk_max"], 16 * KIB),
    **dict.fromkeys(["cached_segment", "cached_segment_max", "cold_segment"], 4 * KIB),
    **dict.fromkeys(["direct_write_max", "file_stripe"], 4 * KIB),
    **dict.fromkeys(["direct_io_min", "direct_write_min", "threaded_min"], 0),
    "ring_bytes": 48 * KIB,
    "file_gap_max": 100,
    "in_place_min": 256,
    "file_fill_block": 100,
    "disk_threads": 4,
}


def file_of(path, data, mode="r+", **options):
    path.write_bytes(data)
    return devbuf.Buffer.open(path, mode, **options)


def evict(path):
    """Drops a file from the page cache."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def has_direct_io(folder):
    try:
        os.close(os.open(folder / "probe", os.O_CREAT | os.O_RDWR | os.O_DIRECT))
    except OSError:
        return False
    finally:
        (folder / "probe").unlink(missing_ok=True)
    return True


QUIRKS = ["short_calls", "interruptions", "no_reserving", "no_mapping"]
QUIRKS += ["no_direct_open", "no_direct_calls", "no_resizing"]
COUNTS = ["calls", "reads", "writes", "bytes_read", "bytes_written", "direct_bytes", "status_calls"]


class Disk(ctypes.Structure):
    """The state in preload/faulty_disk.cpp."""

    _fields_ = (
        *((name, ctypes.c_long) for name in [*QUIRKS, "stalled", "one_inode"]),
        *((name, ctypes.c_long) for name in ["fail_at", "fail_with"]),
        *((name, ctypes.c_long) for name in [*COUNTS, "in_flight"]),
        ("folder", ctypes.c_char * 512),
        ("log", ctypes.c_char * 4096),
    )

    @classmethod
    def under(cls, folder):
        find = ctypes.CDLL(None).faulty_disk
        find.restype = ctypes.c_void_p
        disk = cls.from_address(find())
        disk.folder = os.fsencode(os.path.realpath(folder))
        return disk

    def __truediv__(self, name):
        return Path(os.fsdecode(self.folder), name)

    def reset(self, fail_at=0, fail_with=0):
        """Counts from 0 again. The call `fail_at` fails with that errno, or kills the process."""
        for name in COUNTS:
            setattr(self, name, 0)
        ctypes.memset(ctypes.addressof(self) + Disk.log.offset, 0, Disk.log.size)
        self.fail_at, self.fail_with = fail_at, fail_with

    @contextlib.contextmanager
    def stalling(self):
        """Meanwhile no read or write returns. A call that waits for one fails the test."""
        self.stalled = True
        watchdog = self.resume_after(PATIENCE)
        yield
        watchdog.cancel()
        assert self.stalled, "something waited for the disk"
        self.stalled = False

    def resume_after(self, seconds):
        timer = threading.Timer(seconds, setattr, (self, "stalled", False))
        timer.daemon = True
        timer.start()
        return timer


def preloaded(build):
    """The environment of a process that can have a Disk."""
    return {"LD_PRELOAD": f"{build}/preload/libfaulty_disk.so {os.environ.get('LD_PRELOAD', '')}"}


def on_faulty_disk(test):
    """Runs `test(disk, device)` in a process of its own, on each device."""

    def outer(build, tmp_path, device):
        where = test.__code__.co_filename, test.__name__
        result = python("-m", "support.disk", *where, tmp_path, device, **preloaded(build))
        assert (result.returncode, result.stderr) == (0, ""), result.stderr

    outer.inner, outer.pytestmark = test, getattr(test, "pytestmark", [])
    return outer


if __name__ == "__main__":
    source, name, folder, device = sys.argv[1:]
    getattr(script_at(source), name).inner(Disk.under(folder), devbuf.Device(device))
