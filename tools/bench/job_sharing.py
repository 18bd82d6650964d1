"""Memory between processes, large pinned Buffers, and suspending. It needs PyTorch.

The receiver is a second process, which runs `serve`.
"""

import contextlib
import ctypes
import faulthandler
import gc
import multiprocessing
import sys

import numpy as np
from checkpoint_files import many_shapes, random_tensors
from peers import example

import devbuf
from devbuf._cli.cases import GIB, MIB
from devbuf._cli.harness import Case

TAIL = b"the last bytes.."


def serve(pipe):
    """Runs each statement that it is sent, with `it` as what came with that, and sends `answer`."""
    import torch.multiprocessing

    faulthandler.enable()
    # As in the timing process. A full collection takes 0.1 s, and could fall on either side's turn.
    gc.disable()
    torch.ones(1, device="cuda").item()
    with contextlib.suppress(ImportError):
        import cuda.core

        cuda.core.Device().set_current()
    names = {**globals(), "torch": torch, "pipe": pipe}
    with contextlib.suppress(EOFError):
        while True:
            code, names["it"] = pipe.recv()
            exec(code, names)
            pipe.send(names.pop("answer", None))
            if not code.startswith("got ="):
                del names["it"]


class Receiver:
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, code, it=None):
        self.pipe.send((code, it))

    def __call__(self, code, it=None):
        self.start(code, it)
        return self.pipe.recv()


def tail_of(memory):
    """It goes by address, so it works on any library's memory."""
    if hasattr(memory, "handle"):
        memory = devbuf.Buffer.from_address(int(memory.handle), memory.size)
    return devbuf.Buffer.wrap(memory)[-len(TAIL) :]


def opening(name, there, things, last):
    """Each side sends one thing, which the receiver drops again outside the timed part."""
    for each in things.values():
        tail_of(last(each)).copy_from(TAIL)
    last_there = "got[-1] if isinstance(got, list) else got"
    return Case(
        name,
        {"there": there, "things": things},
        {side: f"there('got = it', things[{side!r}])" for side in things},
        before="there('got, it = None, None; torch.cuda.synchronize()')",
        check=lambda: there(f"answer = tail_of({last_there}).tobytes()") == TAIL,
        seconds=0,
        samples=7,
    )


def large_buffers(peers, there):
    torch = peers.names["torch"]
    things = {"devbuf": devbuf.Buffer(8 * GIB, shareable=True)}
    things["PyTorch"] = torch.empty(8 * GIB, dtype=torch.uint8, device="cuda")
    yield opening("send and open 8 GiB", there, things, lambda it: it)
    if "cuda.core" in peers.absent:
        return
    from cuda.core import DeviceMemoryResource, DeviceMemoryResourceOptions

    for size in (4 * GIB, 8 * GIB):
        options = DeviceMemoryResourceOptions(ipc_enabled=True, max_size=size + GIB)
        pool = DeviceMemoryResource(peers.names["kd"], options)
        things = {"devbuf": devbuf.Buffer(size, shareable=True)}
        things["cuda.core"] = pool.allocate(size, stream=peers.names["ks"])
        peers.idle()
        try:
            there("got = it", things["cuda.core"])
        except EOFError:
            return print(f"cuda.core's receiver died on {size // GIB} GiB", file=sys.stderr)
        yield opening(f"send and open {size // GIB} GiB", there, things, lambda it: it)


def many_tensors(peers, there):
    weights = random_tensors(peers.names["torch"], many_shapes())
    nbytes = sum(it.nbytes for it in weights.values())
    whole, arrays, start = devbuf.Buffer(nbytes, shareable=True), [], 0
    for it in weights.values():
        arrays.append(whole[start : start + it.nbytes].view(it.dtype, it.shape))
        start += it.nbytes
    things = {"devbuf": arrays, "PyTorch": [it.clone() for it in weights.values()]}
    yield opening("send and open 6144 tensors", there, things, lambda it: it[-1])
    things.clear()
    del whole, arrays

    there("got = None; expected = random_tensors(torch, many_shapes())")
    there("own = {name: it.clone() for name, it in expected.items()}")
    there.start("server = example('weight_push').Server(pipe)")
    trainer = example("weight_push").Trainer(there.pipe, 512 * MIB)
    there.pipe.recv()
    copies = "torch._foreach_copy_([own[name] for name in it], list(it.values()))"
    yield Case(
        "push 9 GiB in 6144 tensors",
        {
            **peers.names,
            "there": there,
            "trainer": trainer,
            "weights": weights,
            "answer": there.pipe.recv,
        },
        {
            "devbuf": "there.start('server.receive(own)'); trainer.push(weights); answer()",
            "PyTorch": f"there('{copies}; torch.cuda.synchronize()', weights)",
        },
        clear=lambda: there("torch._foreach_zero_(list(own.values())); torch.cuda.synchronize()"),
        check=lambda: there("answer = all(torch.equal(own[it], expected[it]) for it in own)"),
        # The receiver closes PyTorch's handles after it has answered, so wait for that too.
        before="there('pass'); torch.cuda.ipc_collect()",
        nbytes=nbytes,
        seconds=0,
    )


def pinning(peers, size=4 * GIB):
    torch, driver, kept = peers.names["torch"], peers.names["raw"].driver, []

    def from_driver():
        start = ctypes.c_void_p()
        assert driver.cuMemHostAlloc(ctypes.byref(start), ctypes.c_size_t(size), 3) == 0
        kept.append(start)

    def free():
        for each in kept:
            if isinstance(each, ctypes.c_void_p):
                driver.cuMemFreeHost(each)
        each = None
        kept.clear()
        peers.device.trim()
        torch._C._host_emptyCache()

    def is_pinned():
        start = kept[0].value if isinstance(kept[0], ctypes.c_void_p) else devbuf.Array(kept[0]).ptr
        return devbuf.Buffer.from_address(start, size).kind == "pinned"

    yield Case(
        "allocate 4 GiB of pinned memory",
        {**peers.names, "kept": kept, "free": free, "from_driver": from_driver, "size": size},
        {
            "devbuf": "kept.append(devbuf.Buffer(size, kind='pinned'))",
            "C cuMemHostAlloc": "from_driver()",
            "PyTorch": "kept.append(torch.empty(size, dtype=torch.uint8, pin_memory=True))",
        },
        before="free()",
        check=is_pinned,
        seconds=0,
        samples=3,
    )
    free()


def sleeping(size=8 * GIB):
    weights, other = devbuf.Buffer(size, suspendable=True), devbuf.Buffer(size, suspendable=True)
    weights.fill(TAIL)
    through_host = "weights.copy_from(weights.copy_to(devbuf.Buffer(len(weights), 'cpu')))"
    yield Case(
        "suspend and resume 8 GiB",
        {"devbuf": devbuf, "weights": weights, "other": other},
        {"devbuf": "weights.suspend(); weights.resume()", "devbuf, a plain copy": through_host},
        check=lambda: (np.frombuffer(weights.tobytes(), "S16") == TAIL).all(),
        unchecked={"devbuf, keep=False": "other.suspend(keep=False); other.resume()"},
        seconds=0,
        samples=3,
    )


def sharing(peers):
    import torch.multiprocessing  # noqa: F401 (it teaches multiprocessing to send tensors)

    there = Receiver()
    yield from pinning(peers)
    yield from sleeping()
    yield from many_tensors(peers, there)
    yield from large_buffers(peers, there)
    there.pipe.close()
    there.process.join()
