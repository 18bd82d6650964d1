"""Prepared batches, the cost of being watched, and calls beside a busy thread. It needs PyTorch."""

import contextlib
import sys
import threading

import numpy as np
from peers import contents, example, noise

import devbuf
from devbuf._cli.cases import BATCH, BURST, pair_case, writing
from devbuf._cli.harness import Case

FOREACH = "torch._foreach_copy_(t_dsts, t_srcs, True)"


def thousand_pieces(peers):
    def case(kinds, sides, ending="", **options):
        made = pair_case(peers, 1000, 256, kinds, sides, burst=10, **options)
        names, made.name = made.names, made.name + ending
        names["batch"] = devbuf.Batch(names["dsts"], names["srcs"])
        if "PyTorch" in sides:
            names["tensors"] = devbuf.Batch(names["t_dsts"], names["t_srcs"])
        return made

    sides = {"devbuf Batch": "batch.run(stream=s)", "devbuf copy_batch": BATCH}
    yield case(("device", "pinned"), sides, ", to enqueue")
    yield case(("device", "pinned"), peers.waiting(sides))
    own = "{}stream=ts_wrapped)\nts_wrapped.synchronize()"
    sides = peers.waiting({**sides, "PyTorch": FOREACH})
    sides["devbuf Batch, tensors on their stream"] = own.format("tensors.run(")
    sides["devbuf Batch, tensors on another"] = "tensors.run(stream=s)\ns.synchronize()"
    sides["devbuf copy_batch, on their stream"] = own.format("devbuf.copy_batch(t_dsts, t_srcs, ")
    yield case(("device", "device"), sides)


def step_inputs(peers):
    torch, inputs = peers.names["torch"], example("step_inputs")
    step, cleared = inputs.StepInputs(), inputs.layout(1, 1, 1)[1]
    gpu = {name: torch.from_dlpack(it) for name, it in step.gpu.items()}
    for seed, it in enumerate(step.host.values()):
        devbuf.copy(it, noise(it.nbytes, seed))
    pairs = [(gpu[name], torch.from_numpy(it)) for name, it in step.host.items()]
    fills = [(gpu[name], it[2]) for name, it in cleared.items()]

    def clear():
        for it in step.gpu.values():
            devbuf.fill(it, b"\x55")

    def check():
        copied = all(np.array_equal(contents(dst), contents(src)) for dst, src in pairs)
        return copied and all(bool((dst == value).all()) for dst, value in fills)

    calls = "for a, b in pairs: a.copy_(b, True)\nfor a, b in fills: a.fill_(b)"
    names = {**peers.names, "step": step, "pairs": pairs, "fills": fills}
    names["graph"] = torch.cuda.CUDAGraph()
    with torch.cuda.graph(names["graph"]):
        exec(calls, names)
    sides = {"devbuf": "step.send(s)", "PyTorch": calls, "PyTorch, as a graph": "graph.replay()"}
    yield Case("24 small copies and fills, to enqueue", names, sides, clear, check, 10)
    yield Case("24 small copies and fills", names, peers.waiting(sides), clear, check, 10)


def watched(peers):
    for device, stream in [("cpu", "None"), (peers.device, "s")]:
        dst = devbuf.Buffer(256, device)
        loop = f"for _ in range({{n}}): dst.fill(7, stream={stream})"
        sides = {"devbuf": loop, "devbuf, in a profile": f"with watching:\n {loop}"}
        # A profile is full after 100,000 calls, so each sample has a new one.
        yield writing(
            f"fill 256 B on {device}, watched",
            {**peers.names, "dst": dst},
            sides,
            dst,
            b"\7" * 256,
            burst=BURST,
            before="watching = devbuf.profile().__enter__(); watching.__exit__()",
        )


@contextlib.contextmanager
def busy_thread(switch_interval):
    def spin():
        while not over.is_set():
            pass

    over, usual = threading.Event(), sys.getswitchinterval()
    sys.setswitchinterval(switch_interval)
    (thread := threading.Thread(target=spin)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        sys.setswitchinterval(usual)


def beside_a_busy_thread(peers):
    dst = devbuf.Buffer(24 * 256)
    names = peers.scope(dst=dst, parts=[dst[i * 256 : (i + 1) * 256] for i in range(24)])
    names["batch"] = devbuf.Batch(fills=[(it, 7) for it in names["parts"]])
    sides = {
        "devbuf": "dst.fill(7, stream=s)",
        "devbuf, a Batch of 24": "batch.run(stream=s)",
        "cuda.core": "k_dst.fill(7, stream=ks)",
        "CuPy": "c_dst.data.memset_async(7, 24 * 256, cs)",
        "PyTorch": "t_dst.fill_(7)",
    }
    for interval in (0.005, 0.0001):
        with busy_thread(interval):
            title = f"a small fill beside a busy thread, switching every {interval * 1e3:g} ms"
            yield writing(title, names, sides, dst, b"\7" * len(dst), burst=10, seconds=0)


def prepared(peers):
    for cases in (thousand_pieces, step_inputs, watched, beside_a_busy_thread):
        yield from cases(peers)
