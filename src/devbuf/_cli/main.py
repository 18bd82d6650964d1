"""Loads a safetensors model, or moves any other file or generated data. It checks every byte and
prints the rates.

`python -m devbuf bench` measures devbuf beside whichever of NumPy, PyTorch, CuPy and cuda.core
are installed.
"""

from __future__ import annotations

import argparse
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
            help="a .safetensors file, its index or its folder, or any data (default: generated)",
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


def run(options: argparse.Namespace) -> int:
    # Imported late, so that a build system which asks for a folder does not wait for them.
    from devbuf._cli.cases import MIB, headline
    from devbuf._cli.demo import demonstrate
    from devbuf._cli.model_demo import demonstrate_model, is_model
    from devbuf._cli.peers import Peers
    from devbuf._cli.report import report

    device = devbuf.Device(options.device) if options.device else devbuf.default_device()
    if not options.bench and options.file and is_model(options.file):
        return 0 if demonstrate_model(device, options.file) else 1
    if not options.bench:
        return 0 if demonstrate(device, options.file, options.mib * MIB) else 1
    peers = Peers(device)
    report(peers, headline(peers, options.mib * MIB), options.json)
    return 0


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
