"""Loads a model and verifies its checksums, or moves any other file or generated data. It prints
the rates.

`python -m devbuf bench` measures devbuf beside whichever of NumPy, PyTorch, CuPy and cuda.core
are installed.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from pathlib import Path

import devbuf

PACKAGE = Path(devbuf.get_include()).parent
FOLDERS = {
    "--include-dir": ("the C and C++ headers", devbuf.get_include()),
    "--cmake-dir": ("devbuf-config.cmake", PACKAGE / "share/cmake/devbuf"),
    "--pkgconfig-dir": ("devbuf.pc", PACKAGE / "share/pkgconfig"),
}


def parse(arguments: list[str]) -> argparse.Namespace:
    bench = arguments[:1] == ["bench"]
    parser = argparse.ArgumentParser(
        prog="python -m devbuf" + " bench" * bench, description=__doc__
    )
    parser.set_defaults(bench=bench, folder=None)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the first GPU, else cpu)")
    if bench:
        parser.add_argument("--mib", type=int, default=256, help="the largest transfer")
        parser.add_argument(
            "--json",
            nargs="?",
            const="-",
            type=Path,
            metavar="FILE",
            help="write JSON to FILE too, or to stdout in place of the table",
        )
    else:
        parser.add_argument(
            "file",
            nargs="?",
            type=Path,
            help="a .safetensors, .pt or .bin file, an index, the folder of a model or of a"
            " distributed checkpoint, or any data (default: generated)",
        )
        parser.add_argument("--mib", type=int, default=512, help="how much data to generate")
        for flag, (what, folder) in FOLDERS.items():
            parser.add_argument(
                flag,
                dest="folder",
                action="store_const",
                const=folder,
                help=f"print the folder of {what}",
            )
    options = parser.parse_args(arguments[bench:])
    if options.mib < 1:
        parser.error("--mib must be at least 1")
    return options


def run_on_pytorch(device: devbuf.Device, source: Path) -> None:
    from devbuf._cli.peers import import_torch_layer

    try:
        import_torch_layer()
    except ImportError as problem:
        raise ValueError(
            f"{source} is in PyTorch's format, so it needs the extra devbuf[torch] ({problem})"
        ) from None
    from devbuf._cli.torch_demo import demonstrate_pytorch

    demonstrate_pytorch(device, source)


def run_demo(device: devbuf.Device, file: Path | None, mib: int) -> bool:
    """Returns whether the bytes were right."""
    # Imported late, so that a build system which asks for a folder does not wait for them.
    from devbuf._cli.cases import MIB
    from devbuf._cli.demo import demonstrate
    from devbuf._cli.model_demo import demonstrate_model, is_model
    from devbuf._cli.torch_sources import needs_pytorch

    if file and needs_pytorch(file):
        run_on_pytorch(device, file)
        return True
    if file and is_model(file):
        return demonstrate_model(device, file)
    return demonstrate(device, file, mib * MIB)


def run_bench(device: devbuf.Device, mib: int, json_path: Path | None) -> None:
    from devbuf._cli.cases import MIB, headline
    from devbuf._cli.peers import Peers, import_torch_layer
    from devbuf._cli.report import report
    from devbuf._cli.torch_cases import torch_jobs

    peers = Peers(device)
    cases = headline(peers, mib * MIB)
    if "PyTorch" not in peers.absent:
        peers.start("devbuf.torch", import_torch_layer, on_cpu=True)
        if "devbuf.torch" not in peers.absent:
            cases = itertools.chain(cases, torch_jobs(peers, mib * MIB))
    report(peers, cases, json_path)


def run(options: argparse.Namespace) -> int:
    device = devbuf.Device(options.device) if options.device else devbuf.default_device()
    if options.bench:
        run_bench(device, options.mib, options.json)
        return 0
    return 0 if run_demo(device, options.file, options.mib) else 1


def main() -> int:
    options = parse(sys.argv[1:])
    if options.folder:
        print(options.folder)
        return 0
    try:
        return run(options)
    except (OSError, ValueError, OverflowError, MemoryError, devbuf.CudaError) as problem:
        print(f"devbuf: {str(problem) or 'out of memory'}", file=sys.stderr)
        return 2
