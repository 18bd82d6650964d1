"""Fills tensors in a few large batches, on a second thread while the caller allocates the next.

Allocating stays on the caller's thread, since PyTorch keeps the current stream, the memory pool
and inference mode for each thread.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterable
from typing import NamedTuple

import torch

from devbuf import Array
from devbuf._checkpoints import checksums
from devbuf._checkpoints.held_file import HeldFile
from devbuf._checkpoints.tensors import Meter, Progress, check_progress, describe
from devbuf.torch._tensors import CONVERSIONS, CPU, allocate, dtype_of, has_plain_bytes

# Less than this is not worth a thread.
THREAD_MIN_BYTES = 32 << 20
# Each batch ends in a wait. But Ctrl-C and `progress` do not reach the thread within a batch.
BATCH_BYTES = 1 << 30


class Piece(NamedTuple):
    name: str
    dst: Array
    src: Array
    crc: int | None
    converts: bool


class Mover:
    """Use it in `with`, on one thread. Leaving the block drops whatever has not been started.

    `files` are those of the sources, and `total` is the count of bytes that `progress` is given.
    """

    def __init__(
        self,
        files: Iterable[HeldFile] = (),
        progress: Progress = None,
        total: int = 0,
        batch_bytes: int = BATCH_BYTES,
    ) -> None:
        check_progress(progress)
        self._files = collections.defaultdict(list)
        for file in files:
            self._files[file.buffer.path].append(file)
        self._progress, self._total, self._batch_bytes = progress, total, batch_bytes
        self._pending: collections.deque[Piece] = collections.deque()
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None  # the last one that was made
        self._active: threading.Thread | None = None  # only this thread may take pieces
        self._moving = threading.RLock()  # which a thread holds while it takes and moves pieces
        self._can_start = True
        self._failure: BaseException | None = None
        self._landed = self._landed_bytes = self._added_bytes = self._bypassed_bytes = 0
        self.added = 0

    def __enter__(self) -> Mover:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()
        self._pending.clear()
        self._failure = None

    def add(self, name: str, dst: torch.Tensor, src: Array, crc: int | None = None) -> None:
        """Queues `dst.copy_(src)`, and a check of the bytes against `crc`."""
        stored = dtype_of(name, src)
        if (stored, dst.dtype) not in CONVERSIONS or not has_plain_bytes(dst):
            self._copy_by_pytorch(name, dst, src, crc)
            return
        if dst.is_cuda:
            self._follow_stream(dst.get_device())
        if src.path is None and (home := src.device).is_cuda and torch.cuda.is_initialized():
            self._follow_stream(int(str(home).removeprefix("cuda:")))
        self._pending.append(Piece(name, describe(name, dst), src, crc, stored != dst.dtype))
        self.added += 1
        self._added_bytes += src.nbytes
        if not self._active and self._added_bytes - self._landed_bytes >= THREAD_MIN_BYTES:
            self._start()

    def _follow_stream(self, gpu: int) -> None:
        """Puts the thread's work after that of the caller's current stream on that GPU."""
        known = self._streams.get(gpu)
        # The public call makes a Stream, which takes longer than all the rest of add().
        if known is None or known.cuda_stream != torch._C._cuda_getCurrentRawStream(gpu):
            self._stop()
            if known is not None:
                known.synchronize()  # for the pieces that are still pending
            self._streams[gpu] = torch.cuda.current_stream(gpu)

    def wait(self, count: int) -> None:
        """Returns once the pieces have landed that had been queued when `added` was `count`."""
        if self._landed < count:
            with self._changed:
                self._changed.wait_for(lambda: self._landed >= count or not self._active)
        while self._landed < count:
            self._raise_failure()
            for gpu in self._streams:  # a generator can be resumed under another stream
                self._follow_stream(gpu)
            self._move_batch(self._batch_bytes)

    def finish(self) -> None:
        """Moves the rest on this thread, where `progress` belongs."""
        self._stop()
        self._raise_failure()
        self._move_batch(None, self._progress)

    def _copy_by_pytorch(self, name: str, dst: torch.Tensor, src: Array, crc: int | None) -> None:
        self._bypassed_bytes += src.nbytes
        if dst.is_meta:
            return
        between = allocate(name, src, dst.device if has_plain_bytes(dst) else CPU)
        self._move([Piece(name, describe(name, between), src, crc, False)], None)
        with torch.no_grad():
            dst.copy_(between)
        if dst.is_cuda:
            torch.cuda.current_stream(dst.device).synchronize()

    def _start(self) -> None:
        if self._failure or not self._can_start:
            return
        self._thread = self._active = threading.Thread(target=self._run, name="devbuf move")
        try:
            self._thread.start()
        except RuntimeError:  # no thread starts while Python is ending
            self._active, self._can_start = None, False

    def _run(self) -> None:
        thread = threading.current_thread()
        with self._moving:
            try:
                # devbuf orders each use of a tensor after the calling thread's current stream.
                for stream in self._streams.values() if self._active is thread else ():
                    torch.cuda.set_stream(stream)
                while self._pending and self._active is thread:
                    self._move_batch(self._batch_bytes)
            except BaseException as problem:
                self._failure = problem
            with self._changed:
                if self._active is thread:
                    self._active = None
                self._changed.notify()

    def _stop(self) -> None:
        """The lock decides, since Ctrl-C in start() or join() makes a live thread look dead."""
        self._active = None
        with self._moving:
            thread = self._thread
        # A generator that owns a Mover can be collected on the Mover's own thread.
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join()

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _move_batch(self, limit: int | None, progress: Progress = None) -> None:
        batch: list[Piece] = []
        size = 0
        while self._pending and (limit is None or not batch or size < limit):
            batch.append(self._pending.popleft())
            size += batch[-1].src.nbytes
        count = len(batch)
        self._move(batch, progress)
        batch.clear()  # so that the caller's last reference to a tensor is what frees it
        with self._changed:
            self._landed += count
            self._landed_bytes += size
            self._changed.notify()

    def _move(self, batch: list[Piece], progress: Progress) -> None:
        def report(more: int, _: int) -> None:
            if progress is not None:
                done = self._landed_bytes + self._bypassed_bytes + more
                progress(min(done, self._total), self._total)

        names, dsts, srcs, crcs, converts = zip(*batch) if batch else [()] * 5
        Meter(None if progress is None else report, srcs).copy(names, dsts, srcs, any(converts))
        if self._files:
            for path in {it.path for it in srcs}:
                for file in self._files.get(path, ()):
                    file.check_intact()
        checksums.verify(names, dsts, srcs, crcs)
