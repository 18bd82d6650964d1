"""The jobs of devbuf.torch beside the stock calls: load, load_into, to and save."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from devbuf._cli.cases import noise, size_name
from devbuf._cli.harness import Case
from devbuf._cli.peers import Peers

TENSORS = 64


def torch_jobs(peers: Peers, size: int) -> Iterator[Case]:
    torch, device = peers.names["torch"], str(peers.device)
    # These are whole numbers from 1 to 255, which bfloat16 holds exactly.
    parts = torch.from_dlpack(noise(size // 4)).chunk(TENSORS)
    state = {f"w{number}": it.float() for number, it in enumerate(parts)}
    module = torch.nn.ParameterDict({name: it.to(device, copy=True) for name, it in state.items()})
    weights = module.state_dict()
    out: dict[str, Any] = {}
    # On cpu there is nowhere to move to, so there `to` converts instead.
    dtype = torch.float32 if peers.device.is_cuda else torch.bfloat16

    def holds(found: Mapping[str, Any], kind: object = torch.float32) -> bool:
        return found.keys() == state.keys() and all(
            (str(it.device), it.dtype) == (device, kind)
            and torch.equal(it.cpu().float(), state[name])
            for name, it in found.items()
        )

    with tempfile.TemporaryDirectory(prefix="devbuf-bench-") as folder:
        path = os.path.join(folder, "model.pt")
        names = {**peers.names, "state": state, "module": module, "weights": weights, "out": out}
        names.update(os=os, path=path, device=device, dtype=dtype)

        def job(name: str, ours: str, stock: str, check: Callable[[], bool], **more: Any) -> Case:
            sides = peers.waiting({"devbuf": ours, "PyTorch": stock})
            options = {
                "nbytes": size,
                "seconds": 0.06,
                "samples": 3,
                "before": "out.clear()",
                **more,
            }
            return Case(f"{size_name(size)} {name}", names, sides, check=check, **options)

        yield job(
            "saved to a .pt file, in the page cache",
            "devbuf.torch.save(weights, path, sync=False)",
            "torch.save(weights, path)",
            lambda: holds(torch.load(path, weights_only=True, mmap=True)),
            before="if os.path.exists(path): os.remove(path)",
        )
        torch.save(state, path)
        yield job(
            "loaded from a cached .pt file",
            "out.update(devbuf.torch.load(path, device))",
            "out.update(torch.load(path, device, weights_only=True))",
            lambda: holds(out),
        )
        yield job(
            "loaded into a module",
            "devbuf.torch.load_into(module, path)",
            "module.load_state_dict(torch.load(path, weights_only=True, mmap=True))",
            lambda: holds(weights),
            clear=lambda: [it.zero_() for it in weights.values()],
        )
        yield job(
            f"of tensors to {device if peers.device.is_cuda else 'bfloat16'}",
            "out.update(devbuf.torch.to(state, device, dtype=dtype))",
            "out.update({name: it.to(device, dtype) for name, it in state.items()})",
            lambda: holds(out, dtype),
        )
