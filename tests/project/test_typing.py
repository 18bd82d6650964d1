"""The stubs are true, and everything public explains itself."""

import ast
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import devbuf

PACKAGE = Path(devbuf.__file__).parent
# Python gives the buffer slots these names from 3.12 on. Type checkers want them on every version.
UNNAMED_SLOTS = ["__buffer__", "__release_buffer__"] if sys.version_info < (3, 12) else []
EXPLAINED_BY_THE_CLASS = {"__init__", "__repr__", "__dict__", "__weakref__"}


def public_objects():
    """Every public module, what its __all__ names, and the members that devbuf gives a class."""
    modules = [each.name for each in pkgutil.iter_modules(devbuf.__path__, "devbuf.")]
    for module_name in ["devbuf", *(name for name in modules if "._" not in name)]:
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as problem:
            if problem.name.partition(".")[0] not in ("torch", "transformers"):  # the extras
                raise
            continue
        yield module_name, module
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            if callable(value):
                yield f"{module_name}.{name}", value
            if inspect.isclass(value):
                for member in members_of(value):
                    yield f"{module_name}.{name}.{member}", getattr(value, member)


def members_of(cls):
    ours = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "devbuf"]
    for name in sorted({name for base in ours for name in vars(base)}):
        value = getattr(cls, name)
        is_code = callable(value) or inspect.isdatadescriptor(value)
        is_private = name.startswith("_") and not name.endswith("__")
        if is_code and not is_private and name not in EXPLAINED_BY_THE_CLASS:
            yield name


PUBLIC = dict(public_objects())


@pytest.mark.starts_programs
def test_stubtest_agrees_with_the_extension(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "allowed").write_text("".join(f".*\\.{name}\n" for name in UNNAMED_SLOTS))
    options = ["--concise", "--allowlist=allowed", "--ignore-unused-allowlist"]
    result = subprocess.run(
        [sys.executable, "-m", "mypy.stubtest", *options, "devbuf._native"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("cls", [devbuf.Buffer, devbuf.Array])
def test_what_the_stubs_inherit_exists(cls):
    """stubtest does not look for the members of a base that only the stubs have."""
    stubs = ast.parse((PACKAGE / "_native.pyi").read_text(encoding="utf-8"))
    (base,) = (node for node in stubs.body if getattr(node, "name", None) == "_Memory")
    names = {node.name for node in base.body if isinstance(node, ast.FunctionDef)}
    assert "ptr" in names and names - set(UNNAMED_SLOTS) <= set(dir(cls))


# Each line that ends in "wrong" must fail the type check, and no other. The classes stand for
# libraries that are slow to check or not installed, and have those libraries' signatures.
TYPED_PROGRAM = """
import array, ctypes, mmap
from typing import Any, Optional
import numpy as np
from typing_extensions import CapsuleType
from devbuf import Array, Buffer, Device, Stream, copy, copy_batch, fill, gather

class Tensor:
    def __dlpack__(self, *, stream: Optional[Any] = -1, copy: Optional[bool] = None) -> Any: ...
class JaxArray:
    def __dlpack__(self) -> Any: ...
class CupyArray:
    __cuda_array_interface__: dict[str, Any]
class TorchDevice:
    type: str
    index: int
class TorchStream:
    device_index: int
class CupyStream:
    def __cuda_stream__(self) -> tuple[int, int]: return 0, 1

def use(buffer: Buffer, mapped: mmap.mmap, capsule: CapsuleType, anything: object) -> None:
    copy(np.zeros(3), np.float32(1), stream=Stream(TorchDevice()))
    copy(Tensor(), JaxArray(), stream=TorchStream())
    copy(CupyArray(), capsule, stream=CupyStream())
    gather(mapped, [b"", bytearray(), memoryview(b""), array.array("i"), ctypes.c_int()], stream=0)
    copy_batch({"a": Tensor()}.values(), Array(buffer).copy_to(), progress=lambda a, b: a / b)
    same: Tensor = buffer.copy_to(Tensor())
    Buffer(1, "cpu"), Buffer(1, 0), Buffer(1, Device("cuda"))
    Stream().wait(Stream().record())
    copy("oops", b"")  # wrong
    copy(buffer, 3)  # wrong
    copy(buffer, [1, 2])  # wrong
    fill(anything, 0)  # wrong
    gather(buffer, ["a"])  # wrong
    buffer.copy_to("a")  # wrong
    fill(buffer, 0, stream="cuda")  # wrong
    fill(buffer, 0, stream=buffer)  # wrong
    Buffer(1, 0.5)  # wrong
    Buffer(1, Stream())  # wrong
    copy_batch([], [], progress=lambda done: done)  # wrong
"""


@pytest.mark.starts_programs
def test_a_type_check_refuses_wrong_operands_devices_and_streams(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(TYPED_PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "program.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    refused = set(map(int, re.findall(r"^program.py:(\d+): error", result.stdout, re.M)))
    lines = enumerate(TYPED_PROGRAM.splitlines(), 1)
    assert refused == {number for number, it in lines if it.endswith("# wrong")}, result.stdout


def test_the_package_is_marked_as_typed():
    assert (PACKAGE / "py.typed").is_file()


def test_each_sort_of_public_name_is_found():
    names = "fill Buffer Buffer.pin Buffer.ptr Array.__dlpack__ aio aio.Reader.tell"
    assert {f"devbuf.{name}" for name in names.split()} <= set(PUBLIC)


def test_everything_public_has_a_docstring():
    assert [name for name, value in PUBLIC.items() if not (value.__doc__ or "").strip()] == []


def has_signature(value):
    try:
        inspect.signature(value)
    except ValueError:
        return False
    return True


def test_everything_that_users_call_has_a_signature():
    made_by_devbuf = {"devbuf.CudaError", "devbuf.OutOfMemoryError", "devbuf.Event"}
    lacking = {
        name for name, value in PUBLIC.items() if callable(value) and not has_signature(value)
    }
    assert lacking <= made_by_devbuf
