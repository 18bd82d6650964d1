"""Queues writes to three files on one stream, and ends in a given way without waiting for them.

    python endings.py WAY DEVICE FOLDER

The write to "good" can succeed, and those to "bad1" and "bad2" fail. It is run as a script, and
imports late, since it matters whether a child or its parent imports devbuf first.
"""

import os
import resource
import sys
import threading

LIMIT = 4096
DATA = b"written"
kept = []


def queue_writes(device, folder, keep=True):
    import asyncio

    import devbuf
    from support import holding
    from support.disk import Disk

    disk, stream, memory = Disk.under(folder), devbuf.Stream(device), holding(DATA, device)
    places = [
        devbuf.Buffer.open(disk / name, "x", nbytes=start + len(DATA))[start:]
        for name, start in [("bad1", LIMIT), ("good", 0), ("bad2", LIMIT)]
    ]
    kept.extend([stream, *places] * keep)
    sys.dont_write_bytecode = True  # which the limit would cut short
    resource.setrlimit(resource.RLIMIT_FSIZE, (LIMIT, LIMIT))
    disk.stalled = True

    async def start():
        for place in places:
            devbuf.aio.Writer(place, stream=stream).write(memory)

    if device == "cpu":  # where only aio writes in the background
        asyncio.run(start())
    else:
        for place in places:
            place.copy_from(memory, stream=stream)
    disk.resume_after(0.1)


def exit_with_3(*where):
    queue_writes(*where)
    sys.exit(3)


def uncaught(*where):
    queue_writes(*where)
    raise KeyError


def from_a_daemon(*where):
    """It goes on writing elsewhere for ever, which must not keep the process alive."""
    import asyncio
    import tempfile

    import devbuf

    async def keep_writing(file):
        writer, last = devbuf.aio.Writer(file), asyncio.sleep(0)
        while True:
            writer.seek(0)
            before, last = last, writer.write(DATA)
            started.set()
            await before

    def work():
        queue_writes(*where)
        with tempfile.TemporaryFile() as theirs:
            asyncio.run(keep_writing(devbuf.Buffer.open(theirs, "w", nbytes=len(DATA))))

    started = threading.Event()
    threading.Thread(target=work, daemon=True).start()
    started.wait()


def from_a_late_thread(*where):
    import devbuf.aio  # noqa: F401 (asyncio cannot be imported once the main thread has ended)

    def work():
        threading.main_thread().join()
        queue_writes(*where)

    threading.Thread(target=work).start()


def in_a_bare_fork(*where):
    import devbuf  # noqa: F401

    if os.fork() == 0:
        queue_writes(*where)
    else:
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))


def in_a_child(method, target=queue_writes, imported=False):
    def way(*where):
        if imported:
            import devbuf  # noqa: F401
        import multiprocessing

        context = multiprocessing.get_context(method)
        if imported and method == "forkserver":
            context.set_forkserver_preload(["devbuf"])
        child = context.Process(target=target, args=where)
        child.start()
        child.join()
        sys.exit(child.exitcode)

    return way


# Each has its exit status.
WAYS = {
    "return": (queue_writes, 0),
    "everything dropped": (lambda *where: queue_writes(*where, keep=False), 0),
    "sys.exit": (exit_with_3, 3),
    "exception": (uncaught, 1),
    "daemon thread": (from_a_daemon, 0),
    "spawn": (in_a_child("spawn"), 0),
    "os.fork": (in_a_bare_fork, 0),
    "fork": (in_a_child("fork"), 0),
    "fork after import, sys.exit": (in_a_child("fork", exit_with_3, imported=True), 3),
    "fork, late thread": (in_a_child("fork", from_a_late_thread), 0),
    "fork, daemon thread": (in_a_child("fork", from_a_daemon), 0),
    "forkserver": (in_a_child("forkserver"), 0),
    "forkserver after import, exception": (in_a_child("forkserver", uncaught, imported=True), 1),
}

if __name__ == "__main__":
    WAYS[sys.argv[1]][0](*sys.argv[2:])
