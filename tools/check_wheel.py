"""check_wheel.py WHEEL: fails unless the wheel is fit to publish. tools/wheel runs this."""

import email
import io
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

ROOT = Path(__file__).resolve().parents[1]
MAX_BYTES = 1_500_000
TAG = re.compile(r"-(?P<python>\w+-\w+)-manylinux_2_(?P<glibc>\d+)_(?P<processor>\w+)\.whl$")
# The extension in each wheel that we make.
EXTENSIONS = {
    ("cp39-abi3", "x86_64"): "devbuf/_native.abi3.so",
    ("cp39-abi3", "aarch64"): "devbuf/_native.abi3.so",
    ("cp314-cp314t", "x86_64"): "devbuf/_native.cpython-314t-x86_64-linux-gnu.so",
}
# The processor's name in an ELF file, and the largest page that Linux has on it.
PROCESSORS = {"x86_64": ("EM_X86_64", 4 << 10), "aarch64": ("EM_AARCH64", 64 << 10)}
ARCHITECTURES = {"x86_64": [75, 80, 90, 100, 120], "aarch64": [75, 80, 87, 90, 100, 120]}


def extension_in(wheel):
    """The extension's path inside the wheel, or None for a tag that we do not make."""
    tag = TAG.search(wheel.name)
    return tag and EXTENSIONS.get((tag["python"], tag["processor"]))


def run(*arguments):
    return subprocess.run(
        [sys.executable, "-m", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def tag_problems(wheel, _):
    claimed = TAG.search(wheel.name)
    report = run("auditwheel", "show", wheel).stdout
    pattern = rf'platform tag: "manylinux_2_(\d+)_{claimed["processor"]}"'
    earned = re.search(pattern, " ".join(report.split()))
    if not earned or int(earned[1]) > int(claimed["glibc"]):
        yield f"auditwheel disagrees with the tag:\n{report}"


def abi_problems(wheel, folder):
    if "-abi3-" not in wheel.name:
        return
    # The bare file, since a wheel is held to its tag and the buffer functions joined in 3.11.
    extension = folder / extension_in(wheel)
    result = run("abi3audit", "-v", "--strict", "--assume-minimum-abi3=3.11", extension)
    if result.returncode:
        yield f"abi3audit objects:\n{result.stdout}"


def processor_problems(wheel, folder):
    machine, page = PROCESSORS[TAG.search(wheel.name)["processor"]]
    with (folder / extension_in(wheel)).open("rb") as file:
        elf = ELFFile(file)
        if elf["e_machine"] != machine:
            yield f"it is built for {elf['e_machine']}"
        if any(segment["p_align"] < page for segment in elf.iter_segments("PT_LOAD")):
            yield f"it would not load where pages are {page:,} bytes"


def linking_problems(wheel, folder):
    with (folder / extension_in(wheel)).open("rb") as file:
        elf = ELFFile(file)
        symbols = elf.get_section_by_name(".dynsym").iter_symbols()
        exported = [
            each.name
            for each in symbols
            if each["st_shndx"] != "SHN_UNDEF" and each["st_info"]["bind"] != "STB_LOCAL"
        ]
        if exported != ["PyInit__native"]:
            yield f"it exports {exported}"
        for tag in elf.get_section_by_name(".dynamic").iter_tags():
            if tag["d_tag"] in ("DT_RPATH", "DT_RUNPATH"):
                yield "it has an rpath"
            if tag["d_tag"] == "DT_NEEDED" and tag.needed.startswith("libstdc++"):
                yield "it needs the system's libstdc++"


def cubins_in(binary):
    """The architecture and the kernels' names of each ELF file for NVIDIA's GPUs inside it."""
    for found in re.finditer(rb"\x7fELF\x02\x01\x01.{11}\xbe\x00", binary, re.DOTALL):
        elf = ELFFile(io.BytesIO(binary[found.start() :]))
        abi = elf["e_ident"]["EI_ABIVERSION"]
        names = {it.name[6:] for it in elf.iter_sections() if it.name.startswith(".text.")}
        yield elf["e_flags"] >> (8 if abi >= 8 else 0) & 0xFF, abi, names


def kernel_problems(wheel, folder):
    binary = (folder / extension_in(wheel)).read_bytes()
    if b"\n.version 8.0\n" not in binary:
        yield "its kernels are not PTX 8.0, the newest that a 525 driver loads"
    kernels = {it.decode() for it in re.findall(rb"\.entry (\w+)\(", binary)}
    cubins = list(cubins_in(binary))
    wanted = ARCHITECTURES[TAG.search(wheel.name)["processor"]]
    if (found := sorted(number for number, _, _ in cubins)) != wanted:
        yield f"it has machine code for {found}, not {wanted}"
    for number, abi, names in cubins:
        if names != kernels:
            yield f"its sm_{number} code and its PTX differ in {sorted(names ^ kernels)}"
        # CUDA 13 writes version 8 for every GPU, and its code needs driver 580.
        if number < 100 and abi != 7:
            yield f"its sm_{number} code has version {abi} of the ABI, which a 525 driver refuses"


def content_problems(wheel, folder):
    if wheel.stat().st_size >= MAX_BYTES:
        yield f"it is {wheel.stat().st_size:,} bytes"
    for path in filter(Path.is_file, folder.rglob("*")):
        name, data = path.relative_to(folder).as_posix(), path.read_bytes()
        if not re.match(r"devbuf(-[^/]*\.dist-info)?/", name):
            yield f"{name} is outside the package"
        if re.search(r"(^|[/_])(conf)?tests?[/_.]", name):
            yield f"{name} is test code"
        if data.startswith((b"\x7fELF", b"!<arch>")) and name != extension_in(wheel):
            yield f"{name} is a second binary"
        if bytes(ROOT / "build") in data:
            yield f"{name} holds a path of the machine that built it"


def metadata_problems(_, folder):
    (path,) = folder.glob("*.dist-info/METADATA")
    metadata = email.message_from_bytes(path.read_bytes())
    for field in ("Summary", "Requires-Python", "Classifier", "Description-Content-Type"):
        if field not in metadata:
            yield f"its metadata lacks {field}"
    for needed in metadata.get_all("Requires-Dist", []):
        if not re.search(r"; *extra *== *['\"][\w-]+['\"]$", needed):
            yield f"it has a runtime dependency: {needed}"


CHECKS = [
    tag_problems,
    abi_problems,
    processor_problems,
    linking_problems,
    kernel_problems,
    content_problems,
    metadata_problems,
]


def main(wheel):
    if not extension_in(wheel):
        sys.exit(f"{wheel.name}: the tag is not one that tools/wheel makes")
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
