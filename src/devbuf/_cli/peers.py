"""The libraries under comparison, each with a stream of its own, over shared memory."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

import devbuf
from devbuf._cli.harness import library_of


def import_torch_layer() -> None:
    """Raises ImportError unless PyTorch is there, and recent enough for devbuf.torch."""
    if (version := import_module("torch").__version__) < "2.6":  # it compares as a version
        raise ImportError(f"PyTorch {version} is older than 2.6")
    import_module("devbuf.torch")


class Peers:
    """For memory `x`, a case's names have n_x for NumPy, t_x for PyTorch, c_x for CuPy and k_x for
    cuda.core. The streams are s, ts, cs and ks."""

    def __init__(self, device: devbuf.Device) -> None:
        self.device = device
        self.absent: dict[str, str] = {}
        self.names: dict[str, Any] = {"devbuf": devbuf, "s": devbuf.Stream(device)}
        self.waits = {"devbuf": "s.synchronize()"}
        self.converters: dict[str, Callable[[Any], object]] = {}
        self.ordinal = int(str(device).partition(":")[2] or 0)
        self.start("NumPy", self.start_numpy, on_cpu=True)
        self.start("PyTorch", self.start_torch, on_cpu=True)
        self.start("CuPy", self.start_cupy)
        self.start("cuda.core", self.start_core)

    def start(self, library: str, start: Callable[[], None], *, on_cpu: bool = False) -> None:
        try:
            if not on_cpu and not self.device.is_cuda:
                raise ImportError("it needs a GPU")
            start()
        except Exception as problem:  # a peer that is installed but broken can raise anything
            self.absent[library] = str(problem).strip().partition("\n")[0]

    def start_numpy(self) -> None:
        numpy = self.names["np"] = import_module("numpy")
        self.converters["n_"] = lambda it: None if devbuf.asarray(it).cuda else numpy.asarray(it)

    def start_torch(self) -> None:
        torch = import_module("torch")
        if self.device.is_cuda:
            torch.cuda.set_device(self.ordinal)
            stream = torch.cuda.Stream()
            torch.cuda.set_stream(stream)
            self.names.update(ts=stream, ts_wrapped=devbuf.Stream.wrap(stream))
            self.waits["PyTorch"] = "ts.synchronize()"
        self.names["torch"], self.converters["t_"] = torch, torch.from_dlpack

    def start_cupy(self) -> None:
        cupy, numpy = import_module("cupy"), import_module("numpy")
        cupy.cuda.Device(self.ordinal).use()
        self.names.update(cupy=cupy, cs=cupy.cuda.Stream(non_blocking=True).use())
        self.waits["CuPy"] = "cs.synchronize()"
        self.converters["c_"] = lambda it: (
            cupy.from_dlpack(it) if devbuf.asarray(it).cuda else numpy.asarray(it)
        )

    def start_core(self) -> None:
        core, utils = import_module("cuda.core"), import_module("cuda.core.utils")
        if not hasattr(utils, "copy_batch"):
            raise ImportError("this version has no copy_batch")
        device = core.Device(self.ordinal)
        device.set_current()
        self.names.update(core_utils=utils, kd=device, ks=device.create_stream())
        self.waits["cuda.core"] = "ks.sync()"
        self.converters["k_"] = lambda it: core.Buffer.from_handle(
            devbuf.asarray(it).ptr, devbuf.asarray(it).nbytes, owner=it
        )

    def idle(self) -> None:
        for wait in self.waits.values():
            exec(wait, self.names)

    def waiting(self, sides: dict[str, str]) -> dict[str, str]:
        """Ends each side with a wait for its own stream."""
        return {
            side: f"{code}\n{self.waits.get(library_of(side), '')}" for side, code in sides.items()
        }

    def scope(self, **memories: Any) -> dict[str, Any]:
        names = {**self.names, **memories}
        for prefix, convert in self.converters.items():
            for name, it in memories.items():
                names[prefix + name] = (
                    list(map(convert, it)) if isinstance(it, list) else convert(it)
                )
        return names
