"""Build step: finds CUDA's headers, and compiles the kernels into a C++ source file.

    embed_kernels.py include-dir
    embed_kernels.py nvtx-include-dir
    embed_kernels.py compile KERNELS.cu SOURCE_ROOT OUTPUT.cpp [PROCESSOR]

The machine code is for the GPUs found beside PROCESSOR. Without one, there is only PTX.

NVIDIA's PyPI packages come first, since a 525 driver accepts both the PTX that their NVRTC 12.0
writes and the machine code that their ptxas 12.9 makes of it.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Machine code for X.y also runs on every X.z above it, so these serve all GPUs from Turing to
# Blackwell. Jetson GPUs are outside that rule, so Orin (8.7) gets its own.
ARCHITECTURES = [75, 80, 90, 100, 120]
ARM_ARCHITECTURES = [87]


def toolkit_roots(package: str) -> Iterator[Path]:
    yield from (Path(entry, "nvidia", package) for entry in sys.path)
    yield from (Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ)
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parents[1]
    yield Path("/usr/local/cuda")


def find(package: str, pattern: str) -> Path:
    for root in toolkit_roots(package):
        for path in sorted(root.glob(pattern)):
            return path.resolve()
    requirement = "nvidia-" + package.replace("_", "-") + "-cu12"
    sys.exit(f"{pattern} was not found: pip install {requirement}, or set CUDA_HOME")


def compile_ptx(source: Path, source_root: Path) -> str:
    library = find("cuda_nvrtc", "lib*/libnvrtc.so.*")
    # NVRTC opens this by name, and its folder is not on the search path.
    for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    nvrtc = ctypes.CDLL(str(library))
    program = ctypes.c_void_p()

    def fetch(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    count = ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    architectures = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(architectures)
    options = [
        f"--gpu-architecture=compute_{min(architectures)}".encode(),
        b"--std=c++17",
        b"--device-as-default-execution-space",
        b"--include-path=" + os.fsencode(source_root),
    ]
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None
    )
    if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
        sys.exit(fetch("ProgramLog"))
    return fetch("PTX")


def assemble(ptx: str, architectures: list[int]) -> dict[int, bytes]:
    """A cubin for each architecture. The ptxas of another Toolkit may not know them all."""
    ptxas = find("cuda_nvcc", "bin/ptxas")
    known = subprocess.check_output([ptxas, "--help"], text=True)
    cubins = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.ptx").write_text(ptx)
        for number in architectures:
            if f"'sm_{number}'" in known:
                command = [str(ptxas), f"-arch=sm_{number}", "kernels.ptx", "-o", "kernels.cubin"]
                subprocess.check_call(command, cwd=folder)
                cubins[number] = Path(folder, "kernels.cubin").read_bytes()
    return cubins


def as_cpp(ptx: str, cubins: dict[int, bytes]) -> str:
    lines = ['#include "cuda/kernels/kernel_images.hpp"', "namespace devbuf::cuda {"]
    lines.append(f'const char* kernel_ptx() noexcept {{ return R"ptx({ptx})ptx"; }}')
    lines.append("const char* kernel_cubin([[maybe_unused]] int architecture) noexcept {")
    for number, cubin in cubins.items():
        escaped = "".join(map("\\{:o}".format, cubin))
        lines.append(f'alignas(64) static const char sm_{number}[] = "{escaped}";')
        lines.append(f"if (architecture == {number}) return sm_{number};")
    return "\n".join([*lines, "return nullptr;", "}", "}", ""])


def main(command: str, *arguments: str) -> None:
    if command == "include-dir":
        print(find("cuda_runtime", "include/cudaTypedefs.h").parent)
        return
    if command == "nvtx-include-dir":
        print(find("nvtx", "include/nvtx3/nvToolsExt.h").parents[1])
        return
    source, source_root, output, *processor = arguments
    ptx = compile_ptx(Path(source), Path(source_root))
    architectures = ARCHITECTURES + (ARM_ARCHITECTURES if processor == ["aarch64"] else [])
    Path(output).write_text(as_cpp(ptx, assemble(ptx, architectures) if processor else {}))


if __name__ == "__main__":
    main(*sys.argv[1:])
