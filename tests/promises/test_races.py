"""Threads that change an object while others use it get a result or an error, never a crash.

These run on any Python, but only on a free-threaded one do the threads really overlap.
"""

import concurrent.futures
import contextlib
import gc
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest

import devbuf
from support import FREE_THREADED, KIB, holding, is_exported, output_of, zeros

free_threaded = pytest.mark.skipif(not FREE_THREADED, reason="needs free-threaded Python")
TURNS = 2000


def race(change, use, users=2):
    """Repeats `change` until `use` has had its turns on each of the other threads."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(users) as pool:
            running = [pool.submit(lambda: [use() for _ in range(TURNS)]) for _ in range(users)]
            while not all(it.done() for it in running):
                change()
            return {result for it in running for result in it.result()}
    finally:
        sys.setswitchinterval(before)


def or_refusal(use, *causes):
    def attempt():
        try:
            return use()
        except ValueError as error:
            assert any(cause in str(error) for cause in causes)
            return "refused"

    return attempt


def read_by(write):
    def read(source):
        write(out := bytearray(8), source)
        return bytes(out)

    return read


def run_once(out, source):
    with devbuf.Batch([out], [source]) as batch:
        batch.run()


EIGHT = b"\0" * 8
READS = {
    "copy": read_by(devbuf.copy),
    "gather": read_by(lambda out, it: devbuf.gather(out, [it[:4], it[4:]])),
    "copy_batch": read_by(lambda out, it: devbuf.copy_batch([out], [it])),
    "Batch": read_by(run_once),
    "fill value": read_by(devbuf.fill),
    "Array": read_by(lambda out, it: devbuf.copy(out, devbuf.Array(it))),
    "wrap": lambda it: devbuf.Buffer.wrap(it).tobytes(),
    "owner": lambda it: devbuf.Buffer.from_address(it.ptr, 8, owner=it).tobytes(),
    "memoryview": lambda it: memoryview(it).tobytes(),
    "DLPack": lambda it: np.from_dlpack(it).tobytes(),
    "pickle": lambda it: pickle.loads(pickle.dumps(it)).tobytes(),
    "repr": lambda it: bytes(8 if "8 bytes" in repr(it) and len(it) == 8 else 0),
}


@free_threaded
def test_the_import_leaves_the_gil_off():
    code = "import sys, devbuf, devbuf.aio, devbuf.safetensors; print(sys._is_gil_enabled())"
    assert output_of(code) == "False"


@pytest.mark.parametrize("read", READS)
def test_a_buffer_is_closed_while_it_is_read(read):
    current = [zeros(8, "cpu")]

    def replace():
        old, current[0] = current[0], zeros(8, "cpu")
        old.close()
        holding(b"\xff" * 8, "cpu")  # which would show through if the memory had been freed

    seen = race(replace, or_refusal(lambda: READS[read](current[0]), "closed"))
    assert seen - {"refused"} == {EIGHT}


def test_a_list_of_pieces_changes_while_it_is_read():
    pieces = []

    def change():
        pieces.clear()
        pieces.extend([bytearray(b"\1") for _ in range(50)])

    def gather():
        out = bytearray(50)
        return out.count(1, 0, size := devbuf.gather(out, pieces)) == size

    assert race(change, or_refusal(gather, "the list changed")) - {"refused"} == {True}


def test_a_list_of_integers_changes_while_it_is_read():
    numbers, large = [], 10**12

    def change():
        numbers.clear()
        numbers.extend([large + turn * 0 for turn in range(50)])

    assert race(change, lambda: set(devbuf.SsizeArray(numbers)) <= {large}) == {True}


def test_an_interface_changes_while_it_is_read():
    data = np.full(1000, 7, "u1")

    class Producer:
        __array_interface__ = dict(data.__array_interface__)

    def change():
        Producer.__array_interface__.update(data.__array_interface__)

    assert race(change, lambda: devbuf.Array(Producer()).shape) == {(1000,)}


def test_a_batch_is_closed_while_it_runs():
    source = holding(b"\7" * 8, "cpu")
    batches = []

    def close():
        with contextlib.suppress(IndexError):
            batches.pop().close()

    def run():
        out = np.zeros(8, "u1")
        batches.append(batch := devbuf.Batch([out], [source]))
        batch.run()
        return out.tobytes()

    assert race(close, or_refusal(run, "closed")) - {"refused"} == {b"\7" * 8}


def test_a_wait_has_dropped_its_holds_while_other_threads_drop_theirs(gpu):
    def use():
        stream, data = streams.setdefault(threading.get_ident(), devbuf.Stream(gpu)), bytearray(8)
        owned = devbuf.Buffer.from_address(target.ptr, KIB, owner=memoryview(data))
        owned.fill(1, stream=stream)
        del owned
        stream.synchronize()
        return is_exported(data)

    streams, target = {}, devbuf.Buffer(KIB, gpu)
    assert race(lambda: devbuf.fill(bytearray(8), 1), use, users=1) == {False}


@free_threaded
def test_what_a_thread_has_learnt_about_types_goes_with_it():
    kind = type("Bytes", (bytearray,), {})
    alive, thread = weakref.ref(kind), threading.Thread(target=devbuf.fill, args=(kind(8), 1))
    thread.start()
    thread.join()
    del kind, thread
    gc.collect()
    assert alive() is None
