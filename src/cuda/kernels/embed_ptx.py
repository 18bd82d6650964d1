"""Build step: finds CUDA's headers, and compiles the kernels to PTX inside a C++ source file.

    embed_ptx.py include-dir
    embed_ptx.py nvtx-include-dir
    embed_ptx.py compile KERNELS.cu SOURCE_ROOT OUTPUT.cpp

NVIDIA's PyPI packages come first, since their NVRTC 12.0 writes PTX that a 525 driver accepts.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path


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


def main(command: str, *paths: str) -> None:
    if command == "include-dir":
        print(find("cuda_runtime", "include/cudaTypedefs.h").parent)
        return
    if command == "nvtx-include-dir":
        print(find("nvtx", "include/nvtx3/nvToolsExt.h").parents[1])
        return
    source, source_root, output = map(Path, paths)
    output.write_text(
        "namespace devbuf::cuda {\nconst char* kernel_ptx() noexcept {\n"
        f'return R"ptx({compile_ptx(source, source_root)})ptx";\n'
        "}\n}\n"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
