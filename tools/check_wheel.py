"""check_wheel.py WHEEL: fails unless the wheel is fit to publish. tools/wheel runs this."""

import email
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

ROOT = Path(__file__).resolve().parents[1]
EXTENSION = "devbuf/_native.abi3.so"
MAX_BYTES = 1_000_000


def run(*arguments):
    return subprocess.run(
        [sys.executable, "-m", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def tag_problems(wheel, _):
    claimed = re.search(r"-cp39-abi3-manylinux_2_(\d+)_x86_64\.whl$", wheel.name)
    report = run("auditwheel", "show", wheel).stdout
    earned = re.search(r'platform tag: "manylinux_2_(\d+)_x86_64"', " ".join(report.split()))
    if not claimed:
        yield "the tag is not cp39-abi3-manylinux"
    elif not earned or int(earned[1]) > int(claimed[1]):
        yield f"auditwheel disagrees with the tag:\n{report}"


def abi_problems(_, folder):
    # The bare file, since a wheel is held to its tag and the buffer functions joined in 3.11.
    result = run("abi3audit", "-v", "--strict", "--assume-minimum-abi3=3.11", folder / EXTENSION)
    if result.returncode:
        yield f"abi3audit objects:\n{result.stdout}"


def linking_problems(_, folder):
    with (folder / EXTENSION).open("rb") as file:
        elf = ELFFile(file)
        symbols = elf.get_section_by_name(".dynsym").iter_symbols()
        exported = [each.name for each in symbols if each["st_shndx"] != "SHN_UNDEF"]
        if exported != ["PyInit__native"]:
            yield f"it exports {exported}"
        for tag in elf.get_section_by_name(".dynamic").iter_tags():
            if tag["d_tag"] in ("DT_RPATH", "DT_RUNPATH"):
                yield "it has an rpath"
            if tag["d_tag"] == "DT_NEEDED" and tag.needed.startswith("libstdc++"):
                yield "it needs the system's libstdc++"


def kernel_problems(_, folder):
    if b"\n.version 8.0\n" not in (folder / EXTENSION).read_bytes():
        yield "its kernels are not PTX 8.0, the newest that a 525 driver loads"


def content_problems(wheel, folder):
    if wheel.stat().st_size >= MAX_BYTES:
        yield f"it is {wheel.stat().st_size:,} bytes"
    for path in filter(Path.is_file, folder.rglob("*")):
        name, data = path.relative_to(folder).as_posix(), path.read_bytes()
        if not re.match(r"devbuf(-[^/]*\.dist-info)?/", name):
            yield f"{name} is outside the package"
        if re.search(r"(^|[/_])(conf)?tests?[/_.]", name):
            yield f"{name} is test code"
        if data.startswith((b"\x7fELF", b"!<arch>")) and name != EXTENSION:
            yield f"{name} is a second binary"
        if bytes(ROOT / "build") in data:
            yield f"{name} holds a path of the machine that built it"


def metadata_problems(_, folder):
    (path,) = folder.glob("*.dist-info/METADATA")
    metadata = email.message_from_bytes(path.read_bytes())
    for field in ("Summary", "Requires-Python", "Classifier", "Description-Content-Type"):
        if field not in metadata:
            yield f"its metadata lacks {field}"
    if "Requires-Dist" in metadata:
        yield "it has a runtime dependency"


CHECKS = [
    tag_problems,
    abi_problems,
    linking_problems,
    kernel_problems,
    content_problems,
    metadata_problems,
]


def main(wheel):
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
        problems = [problem for check in CHECKS for problem in check(wheel, Path(folder))]
    if problems:
        sys.exit("\n".join(f"{wheel.name}: {problem}" for problem in problems))
    print(f"The wheel is {wheel.stat().st_size:,} bytes and passed its checks.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
