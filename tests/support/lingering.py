"""Programs whose children end before all their shared memory has been received.

    python -m support.lingering NAME [ARGUMENT]

A child here would outstay the test, so a program that wrongly waits for one fails.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time

import devbuf
from devbuf import _lingering
from support import PATIENCE, eventually
from support.sharing import shared

_lingering.PATIENCE, _lingering.GRACE = 12 * PATIENCE, 0.1
# Long enough that a child which had stopped expecting a receiver would be gone.
LATE = 4 * _lingering.GRACE
fork = multiprocessing.get_context("fork")
begun = fork.Event()


def put(outbox, count):
    for number in range(count):
        outbox.put(shared(bytes([number]), "cpu").view("u1"))


def take(inbox, count, pause=LATE):
    for number in range(count):
        time.sleep(pause)
        assert bytes(inbox.get(timeout=PATIENCE)) == bytes([number])


def started(target, *arguments, context=fork):
    child = context.Process(target=target, args=arguments)
    child.start()
    return child


def joined(*children):
    for child in children:
        child.join()
        assert child.exitcode == 0


def refused(inbox):
    try:
        inbox.get(timeout=PATIENCE)
    except ValueError as problem:
        return "has ended" in str(problem) and "before you join" in str(problem)
    return False


def read_slowly():
    """Each handle that is taken renews the child's patience."""
    _lingering.PATIENCE = 2
    queue = fork.Queue()
    child = started(put, queue, 40)
    take(queue, 40, 0.1)
    joined(child)


def read_from_a_child_that_was_stopped():
    """Ctrl-Z may stop it for longer than its patience lasts."""
    _lingering.PATIENCE = 2
    queue = fork.Queue()
    child = started(lambda: queue.put(make_and_tell()))
    assert begun.wait(PATIENCE)
    time.sleep(0.1)
    os.kill(child.pid, signal.SIGSTOP)
    time.sleep(_lingering.PATIENCE)
    os.kill(child.pid, signal.SIGCONT)
    time.sleep(0.1)
    assert queue.get(timeout=PATIENCE).tobytes() == b"unread"
    joined(child)


def read_a_pool_late():
    with fork.Pool(1, maxtasksperchild=1) as pool:
        # The callback holds up the thread that reads the results.
        pool.apply_async(int, callback=lambda _: time.sleep(1.5))
        assert pool.apply_async(shared, (b"late", "cpu")).get(PATIENCE).tobytes() == b"late"


class OnlyAtExit:
    """A Queue's thread pickles it once the child has listed its last finalizers."""

    def __init__(self, buffer):
        self.buffer, self.listed = buffer, threading.Event()
        multiprocessing.util.Finalize(None, self.listed.set, exitpriority=-1)

    def __reduce__(self):
        self.listed.wait()
        return devbuf.asarray, (self.buffer,)


def send_inherited_memory_while_ending():
    queue, buffer = fork.Queue(), shared(b"\0", "cpu")
    child = started(lambda: queue.put(OnlyAtExit(buffer)))
    take(queue, 1)
    joined(child)


def join_while_a_sibling_reads():
    queue = fork.Queue()
    joined(started(put, queue, 2), started(take, queue, 2))


def join_while_a_thread_reads():
    queue = fork.Queue()
    child = started(put, queue, 1)

    def work_and_take():
        until = time.monotonic() + LATE
        while time.monotonic() < until:
            os.sched_yield()
        take(queue, 1, 0)

    reader = threading.Thread(target=work_and_take)
    reader.start()
    joined(child)
    reader.join()


def never_read():
    _lingering.PATIENCE = LATE
    queue = fork.Queue()
    child = started(put, queue, 1)
    assert eventually(lambda: not child.is_alive()) and refused(queue)


def join_before_reading(method):
    context = multiprocessing.get_context(method)
    queue = context.Queue()
    joined(*[started(put, queue, 1, context=context) for _ in range(2)])
    assert refused(queue)


def end_without_reading():
    started(put, fork.Queue(), 1)


def die_without_reading():
    """The test waits for the children too, since they have its pipes."""
    queue = fork.Queue()
    for _ in range(2):
        started(put, queue, 1)
    assert eventually(lambda: not queue.empty())
    os._exit(0)


def put_and_abandon(outbox):
    put(outbox, 1)
    outbox.cancel_join_thread()
    assert eventually(devbuf.unreceived)


def abandon_a_queue():
    child = started(put_and_abandon, fork.Queue())
    assert eventually(lambda: child.exitcode == 0)


def abandon_one_queue_of_two():
    queue, other = fork.Queue(), fork.Queue()
    child = started(lambda: put_and_abandon(other) or put(queue, 1))
    take(queue, 1)
    assert eventually(lambda: child.exitcode == 0)


def terminate_a_pool():
    # The Pool's thread may still read the result, whose sender it has killed.
    threading.excepthook = lambda it: "has ended" in str(it.exc_value) or print(it, file=sys.stderr)
    with fork.Pool(1, maxtasksperchild=1) as pool:
        pool.apply_async(int, callback=lambda _: time.sleep(2 * LATE))
        pool.apply_async(make_and_tell)
        assert begun.wait(PATIENCE)
    assert not multiprocessing.active_children()


def make_and_tell():
    multiprocessing.util.Finalize(None, begun.set, exitpriority=-9)  # just before it lingers
    return shared(b"unread", "cpu")


def tell_and_sleep():
    begun.set()
    time.sleep(PATIENCE)


def abandon_a_data_loader():
    import torch

    made = fork.Semaphore(0)

    class Batch:
        def __reduce__(self):
            made.release()
            return devbuf.asarray, (shared(b"batch", "cpu"),)

    options = {"num_workers": 1, "multiprocessing_context": fork}
    batches = iter(torch.utils.data.DataLoader(range(8), collate_fn=lambda _: Batch(), **options))
    (worker,) = multiprocessing.active_children()
    assert bytes(next(batches)) == b"batch"
    assert all(made.acquire(timeout=PATIENCE) for _ in range(3))
    # The loader gives each worker five seconds and then terminates it, which also gives status 0.
    worker.terminate = lambda: sys.stderr.write("the worker had to be terminated") and worker.kill()
    del batches
    assert worker.exitcode == 0


class LastToBeRead:
    """A Pool that is left reads its own tasks until its task thread ends, so this joins that."""

    def __reduce__(self):
        return join_the_task_thread, ()


def join_the_task_thread():
    for thread in threading.enumerate():
        if getattr(getattr(thread, "_target", None), "__name__", "") == "_handle_tasks":
            thread.join()


def leave_a_pool_with_tasks_queued():
    def in_use():
        return devbuf.Device("cpu").stats()["host"]["in_use"]

    before = in_use()
    with fork.Pool(1) as pool:
        pool.apply_async(tell_and_sleep)
        assert begun.wait(PATIENCE)
        pool.apply_async(id, (LastToBeRead(),))
        for _ in range(3):
            pool.apply_async(len, (shared(b"task", "cpu"),))
        assert eventually(lambda: len(devbuf.unreceived()) == 3)
    left = devbuf.unreceived()
    assert [it[:4].tobytes() for it in left] == [b"task"] * 3
    assert in_use() == before + sum(it.nbytes for it in left)
    for each in left:
        each.close()
    assert devbuf.unreceived() == [] and eventually(lambda: in_use() == before)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
