"""Calls everything public from within a running call, on that call's own operands and stream.

    python -m support.reentry SWEEP DEVICE FOLDER

It prints the public names that never gave a result. A hang ends it with a traceback.
"""

import asyncio
import collections
import contextlib
import ctypes
import faulthandler
import gc
import importlib
import inspect
import itertools
import operator
import pickle
import signal
import sys
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import devbuf
from devbuf import Buffer, aio, safetensors
from support import KIB, ON_TEST_DRIVER, PATIENCE, noise, tuned
from support.disk import SMALL_CHUNKS, file_of
from support.driver import ForeignStream, Gate

# Every call writes these same bytes, so the result is known in whatever order they run.
PATTERN = noise(256)
DATA = PATTERN * 256
HALF = len(DATA) // 2
REFUSALS = ValueError, RuntimeError, TypeError, BufferError, AttributeError, EOFError, OSError
CLOSERS = "close", "__exit__"
NOT_CALLED = "__new__", "__init__", "__getattribute__", "__release_buffer__", "__delitem__"


def public_api():
    """Gives (name, class, member) for each member, and (name, None, callable) for the rest."""
    for module in map(importlib.import_module, ["devbuf", "devbuf.aio", "devbuf.safetensors"]):
        for name in module.__all__:
            value = getattr(module, name)
            if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
                continue
            if value is not devbuf.Event:
                yield name, None, value
            bases = [it for it in getattr(value, "__mro__", ()) if "devbuf" in it.__module__]
            for member in sorted({member for base in bases for member in vars(base)}):
                found = getattr(value, member)
                is_code = callable(found) or inspect.isdatadescriptor(found)
                is_private = member.startswith("_") and not member.endswith("__")
                if is_code and not is_private and member not in (*NOT_CALLED, "__weakref__"):
                    yield f"{name}.{member}", value, member


API = list(public_api())
gave_a_result = set()
parameters_of = {}


class Scene:
    """The operands of one running call.

    With `whole`, the nested calls get those very objects, and close them in the end. Otherwise they
    get the first halves, so that the second shows whether the running call did its work.
    """

    def __init__(self, device, folder, dst, src, stream, whole):
        self.device, self.folder, self.whole, self.entered = device, folder, whole, False
        self.stream = devbuf.Stream(device)
        self.on = None if stream == "none" else self.stream
        if stream == "given out":
            self.stream.handle  # noqa: B018
        self.dst, self.src = self.memory(dst, bytes(len(DATA))), self.memory(src, DATA)
        self.kept, self.event = self.dst[:], self.stream.record(timing=True)
        self.batch = devbuf.Batch([self.dst], [self.src])
        self.stored, self.saved = folder / "stored.safetensors", folder / "saved.safetensors"
        self.checkpoint = safetensors.open(self.stored)
        self.shared = Buffer(8, "cpu", shareable=True)
        self.nested = Nested(self, *(it if whole else it[:HALF] for it in (self.dst, self.src)))

    def memory(self, kind, data):
        if kind == "file":
            path = self.folder / ("src" if data is DATA else "dst")
            path.unlink(missing_ok=True)
            return file_of(path, data)
        if kind == "bytearray":
            return Buffer.wrap(bytearray(data))
        if kind in ("device", "host"):
            made = Buffer(len(data), self.device, kind=kind, suspendable=True)
        elif kind == "shareable":
            made = Buffer(len(data), self.device, shareable=True)
        else:
            made = Buffer(len(data), self.device, kind=kind)
        made.copy_from(data)
        return made

    def reenter(self, only_closers=False):
        """Twice, so that each call also comes after whatever the others have left queued."""
        self.entered = True
        closers = [it for it in API if it[2] in CLOSERS]
        others = [] if only_closers else [it for it in API if it not in closers]
        for each in [*others, *others[::-1], *closers * self.whole]:
            self.nested.call(*each)

    def check(self, running):
        """The running call may be refused only because a nested one has closed its operands."""
        try:
            running()
        except ValueError as problem:
            assert self.whole and "closed" in str(problem), problem
            return
        self.stream.synchronize()
        if self.kept.suspended:
            self.kept.resume()
        assert self.kept.tobytes() == DATA


class Nested:
    """Finds each call's arguments by the names of its parameters."""

    def __init__(self, scene, dst, src):
        self.scene, self.operands = scene, [dst, src]
        rows = [it.view("u1", (-1, len(PATTERN))) for it in self.operands]
        batch = scene.batch if scene.whole else devbuf.Batch([dst], [src])
        self.instances = [dst, src, *rows, batch, scene.checkpoint, scene.shared]
        self.instances += [scene.stream, scene.event, scene.device, devbuf.SsizeArray([0])]
        self.instances += [devbuf.profile()]
        self.instances += [aio.Writer(dst, stream=scene.on), aio.Reader(src, stream=scene.on)]
        stored = {"w": scene.checkpoint["w"][: len(dst)]}
        self.by_name = dict(
            dst=dst, src=src, dsts=[dst], srcs=[src], obj=dst, value=PATTERN, stream=scene.on,
            device=scene.device, spec=scene.device, event_or_stream=scene.stream, later=scene.event,
            nbytes=8, n=1, offset=0, key=slice(1), dtype="u1", protocol=5, flags=0, sync=False,
            type=None, traceback=None, token=scene.shared.share(), source=scene.stored,
            tensors={"w": src}, path=scene.saved if scene.whole else scene.folder / "a.safetensors",
            file=scene.folder / "dst", ptr=scene.shared.ptr, dst_index=[0], src_index=[1],
        )  # fmt: skip
        self.by_call = {
            "copy_blocks": dict(dst=rows[0], src=rows[1]),
            "load_into": dict(dsts={"w": dst.view("u1")}, source=stored),
            "Array.__array__": dict(dtype=None),
            "Buffer.__array__": dict(dtype=None),
            "Buffer.__dlpack__": dict(stream=None),
            "Array.__dlpack__": dict(stream=None),
            "Array.reshape": dict(shape=-1),
            "Checkpoint.__getitem__": dict(key="w", name="w"),
            "Stream.wrap": dict(obj=scene.stream),
            "SsizeArray.index": dict(value=0),
            "SsizeArray.__setitem__": dict(key=0, value=0),
            **{f"Writer.{it}": dict(pieces=src[:256]) for it in ("write", "write_some")},
            **{f"Reader.{it}": dict(pieces=dst[:256]) for it in ("read", "read_some")},
        }

    def bind(self, name, function):
        """A KeyError here means that a new parameter needs a value in `by_name`."""
        if name not in parameters_of:
            parameters_of[name] = inspect.signature(function).parameters.values()
        known, positional, named = {**self.by_name, **self.by_call.get(name, {})}, [], {}
        for it in parameters_of[name]:
            if it.kind in (it.VAR_POSITIONAL, it.VAR_KEYWORD):
                positional += [known[it.name]] if it.name in known else []
            elif it.kind == it.POSITIONAL_ONLY:
                positional.append(known[it.name])
            elif it.default is it.empty or (it.name in known and name != "Buffer.open"):
                named[it.name] = known[it.name]
        return partial(function, *positional, **named)

    def call(self, name, cls, member):
        if cls is None:
            return self.attempt(name, self.bind(name, member))
        found = [it for it in self.instances if isinstance(it, cls)]
        assert found, f"{name} needs an instance to be called on"
        for it in found:
            if member == "__await__":
                self.attempt(name, partial(asyncio.run, awaited(lambda it=it: it)))
            elif not callable(getattr(cls, member)):
                self.attempt(name, partial(getattr, it, member))
            elif cls in (aio.Writer, aio.Reader) and name in self.by_call:
                self.attempt(
                    name, partial(asyncio.run, awaited(self.bind(name, getattr(it, member))))
                )
            elif member == "suspend":
                self.attempt(name, it.suspend)
                self.attempt("Buffer.resume", it.resume)
            else:
                self.attempt(name, self.bind(name, getattr(it, member)))

    def attempt(self, name, call):
        with contextlib.suppress(*REFUSALS):
            if isinstance(result := call(), devbuf.Event):
                result.synchronize()
            gave_a_result.add(name)


async def awaited(start):
    await start()


def in_c(*calls):
    """Makes the calls with no Python code between them, so a signal's handler runs within one."""
    collections.deque(map(operator.methodcaller("__call__"), calls), 0)


def copy(it):
    return [partial(devbuf.copy, it.dst, it.src, stream=it.on)]


def then(wait):
    """A call that waits for a queued copy."""
    return lambda it: [*copy(it), wait(it)]


def pieces(buffer, count=4):
    size = len(buffer) // count
    return [buffer[i * size : (i + 1) * size] for i in range(count)]


def rows(buffer):
    return buffer.view("u1", (2, -1))


def sources(it):
    return [it.src, rows(it.src)[::-1]]


OPERATIONS = {
    "fill": lambda it: partial(devbuf.fill, it.dst, PATTERN),
    "strided": lambda it: partial(devbuf.copy, rows(it.dst)[::-1], rows(it.src)),
    "gather": lambda it: partial(devbuf.gather, it.dst, pieces(it.src)),
    "scatter": lambda it: partial(devbuf.scatter, pieces(it.dst), it.src),
    "copy_batch": lambda it: partial(devbuf.copy_batch, pieces(it.dst), pieces(it.src)),
    "copy_blocks": lambda it: partial(
        devbuf.copy_blocks, rows(it.dst), [0, 1], rows(it.src), [1, 0]
    ),
    "Batch.run": lambda it: it.batch.run,
}
WAITS = {
    "Stream.synchronize": lambda it: it.stream.synchronize,
    "Event.synchronize": lambda it: partial(
        collections.deque, map(devbuf.Event.synchronize, map(devbuf.Stream.record, [it.stream]))
    ),
    "tobytes": lambda it: it.dst.tobytes,
    "pickle": lambda it: partial(pickle.dumps, it.dst),
    "suspend": lambda it: it.dst.suspend,
}


def running_calls(device):
    """Gives (name, dst's kind, src's kind, stream, stalled, what makes the calls from a Scene)."""
    streams = ["none", "private", "given out"][: 2 + device.is_cuda]
    routes = [("device", "host"), ("host", "device"), ("device", "file"), ("file", "device")]
    routes += [("bytearray", "device"), ("file", "file")]
    for (dst, src), stream in itertools.product(routes, streams):
        # On a private stream, a transfer between a file and the GPU runs in the background.
        if not (device.is_cuda and stream == "private" and {dst, src} == {"file", "device"}):
            yield "copy", dst, src, stream, False, copy
    for name, make in OPERATIONS.items():
        yield name, "device", "device", "none", device.is_cuda, lambda it, make=make: [make(it)]
    for src in ("device", "host", "file"):
        checksum = lambda it: [partial(devbuf.crc32_batch, sources(it)), *copy(it)]  # noqa: E731
        yield "crc32_batch", "device", src, "none", device.is_cuda, checksum
    # This one runs the handler while it is still reading its arguments.
    batch = lambda it: [partial(devbuf.Batch, [it.dst], [it.src]), *copy(it)]  # noqa: E731
    yield "Batch", "device", "device", "none", False, batch
    if not device.is_cuda:
        return
    for stream in streams:
        yield "download", "host", "device", stream, True, copy
    for name, wait in WAITS.items():
        yield name, "device", "managed", "private", True, then(wait)
    yield (
        "export",
        "pinned",
        "device",
        "private",
        True,
        then(lambda it: partial(memoryview, it.dst)),
    )
    yield "share", "shareable", "device", "private", True, then(lambda it: it.dst.share)
    for name in ("flush", "close"):
        yield name, "file", "device", "private", True, then(operator.attrgetter(f"dst.{name}"))
    resume = lambda it: it.dst.copy_from(DATA) or it.dst.suspend() or [it.dst.resume]  # noqa: E731
    yield "resume", "device", "device", "none", False, resume


def interrupt(scene, calls, stalled):
    """Returns whether the handler ran within one of the calls."""
    over, inside = [], []
    with contextlib.ExitStack() as stack:
        gate = stalled and stack.enter_context(Gate(scene.on or ForeignStream(0)))

        def handler(*_):
            inside.append(not over)
            if gate:
                gate.open()
            scene.reenter()

        signal.signal(signal.SIGUSR1, handler)
        send = partial(ctypes.CDLL(None)["raise"], signal.SIGUSR1)
        scene.check(partial(in_c, send, *calls, partial(over.append, True)))
    return inside == [True]


def from_signal_handlers(device, folder):
    for name, dst, src, stream, stalled, make in running_calls(device):
        for whole in (False, True):
            with case(name, dst, src, stream, stalled, whole):
                # A real driver can wait for a stalled stream when it frees memory or loads code.
                if stalled:
                    device.trim()
                    scene = Scene(device, folder, dst, src, stream, False)
                    scene.check(partial(in_c, *make(scene)))
                scene = Scene(device, folder, dst, src, stream, whole)
                inside = interrupt(scene, make(scene), stalled)
                # A real GPU can finish so soon that a call never looks for signals.
                assert inside or (device.is_cuda and not ON_TEST_DRIVER), "the handler came late"


def load(it):
    loaded = safetensors.load(it.checkpoint, it.device, progress=it.report)
    devbuf.copy(it.kept, loaded["w"])


def load_into(it):
    safetensors.load_into({"w": it.dst.view("u1")}, it.checkpoint, progress=it.report)


def save(it):
    safetensors.save({"w": it.src}, it.saved, sync=False, progress=it.report)
    devbuf.copy(it.kept, safetensors.open(it.saved)["w"])


def from_progress(device, folder):
    kinds = ["device", "pinned", "host"] if device.is_cuda else ["host"]
    for running, kind, whole in itertools.product([load, load_into, save], kinds, [False, True]):
        with case(running.__name__, kind, whole):
            scene = Scene(device, folder, kind, kind, "none", whole)
            scene.report = lambda done, total, it=scene: 0 < done < total and once(it)
            scene.check(partial(running, scene))
            assert scene.entered


def once(scene, **options):
    if not scene.entered:
        scene.reenter(**options)


def hand_over(scene):
    received = pickle.loads(ForkingPickler.dumps(scene.dst))
    Buffer.attach(scene.dst.share()).copy_from(scene.src)
    received.close()


def from_each_line(device, folder):
    """A handler can run at any line of the Python code that hands over shared memory."""

    def traced(running, at_line):
        def trace(frame, event, _):
            if not frame.f_globals["__name__"].startswith("devbuf."):
                return None
            if event == "line":
                at_line(frame)
            return trace

        sys.settrace(trace)
        try:
            running()
        finally:
            sys.settrace(None)

    # This comes first, since the first offer starts the thread that serves them.
    with case("the first offer"):
        buffer, tokens = Buffer(8, device, shareable=True), []

        def offer(frame):
            if frame.f_code.co_name == "__init__":
                tokens.append(buffer[:].share())

        traced(lambda: tokens.append(buffer.share()), offer)
        assert len(tokens) > 1 and all(Buffer.attach(it).ptr == buffer.ptr for it in tokens)
    with case("every line"):
        scene, seen = Scene(device, folder, "shareable", "host", "none", False), set()

        def at_new_line(frame):
            if (line := (frame.f_code, frame.f_lineno)) not in seen:
                seen.add(line)
                pickle.loads(ForkingPickler.dumps(scene.dst))
                scene.reenter()

        scene.check(partial(traced, partial(hand_over, scene), at_new_line))
    for step in itertools.count():
        with case("closing at line", step):
            scene, lines = (
                Scene(device, folder, "shareable", "host", "none", True),
                itertools.count(),
            )

            def close(_, scene=scene, lines=lines, step=step):
                if next(lines) == step:
                    once(scene, only_closers=True)

            scene.check(partial(traced, partial(hand_over, scene), close))
        if not scene.entered:
            return


@contextlib.contextmanager
def case(*what):
    faulthandler.dump_traceback_later(3 * PATIENCE, exit=True)
    gc.collect()
    try:
        yield
    except Exception as problem:
        raise AssertionError(f"in the case {what}") from problem


def main(sweep, device, folder):
    faulthandler.enable()
    gc.freeze()
    gc.disable()  # a Scene is in a cycle, so it is now freed only between cases
    device, folder = devbuf.Device(device), Path(folder)
    safetensors.save({"w": DATA}, folder / "stored.safetensors", sync=False)
    (folder / "dst").touch()
    # With no helpers, the calling thread copies every grain, and looks for signals after each.
    with tuned(**{**SMALL_CHUNKS, "threaded_min": 128 * KIB, "signal_interval_us": 0}):
        globals()[sweep](device, folder)
    faulthandler.cancel_dump_traceback_later()
    print(*sorted({name for name, _, _ in API} - gave_a_result))


if __name__ == "__main__":
    main(*sys.argv[1:])
