"""The installed headers, and extensions that are built on them outside the checkout."""

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import devbuf
from support import FREE_THREADED, ROOT, SANITIZER, is_exported, output_of, python
from support.c_api import API, ordinal_of, table

SOURCES = ROOT / "tests/c_api"
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
if not FREE_THREADED:
    STRICT.append("-DPy_LIMITED_API=0x03090000")
# A sanitizer's runtime is for the processes that load devbuf.
PLAIN = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}


def run(*command, **environment):
    result = subprocess.run(
        list(map(str, command)),
        env={**PLAIN, **environment},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def compile_library(output, standard, *arguments, include=None):
    compiler = "c++" if "++" in standard else "cc"
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    headers = ["-I", include or devbuf.get_include(), "-isystem", sysconfig.get_path("include")]
    run(
        compiler,
        f"-std={standard}",
        *STRICT,
        *headers,
        "-shared",
        "-fPIC",
        *arguments,
        "-o",
        output,
    )
    return output


def edited_header(folder, pattern, replacement):
    text = Path(devbuf.get_include(), "devbuf/devbuf.h").read_text()
    text, count = re.subn(pattern, replacement, text, flags=re.DOTALL)
    assert count == 1
    (folder / "devbuf").mkdir()
    (folder / "devbuf/devbuf.h").write_text(text)
    return folder


def consumer(folder, include=None):
    sources = SOURCES / "importer.c", SOURCES / "user.c"
    return ctypes.PyDLL(compile_library(folder / "consumer.so", "c99", *sources, include=include))


def option(name):
    return python("-m", "devbuf", name).stdout.strip()


def test_released_abi_is_unchanged(tmp_path):
    assert compile_library(tmp_path / "abi.so", "c11", SOURCES / "released_abi.c").exists()


def test_guard_notices_a_reordered_table(tmp_path):
    include = edited_header(tmp_path, r"(  uint32_t abi_major;\n)(  uint32_t size;\n)", r"\2\1")
    with pytest.raises(AssertionError, match=r"devbuf_api\.abi_major changed"):
        compile_library(tmp_path / "abi.so", "c11", SOURCES / "released_abi.c", include=include)


@pytest.mark.parametrize("header", ["installed", "shorter", "released"])
def test_c99_consumer_of_two_translation_units(tmp_path, header):
    cut = r"  devbuf_status \(\*copy\).*?\n};", "};"
    includes = {"shorter": edited_header(tmp_path, *cut), "released": SOURCES / "released"}
    library = consumer(tmp_path, includes.get(header))
    data = ctypes.create_string_buffer(3)
    assert library.fetch_table() == 0 and library.fill_with_sevens(data, ctypes.c_ssize_t(3)) == 0
    assert data.raw == b"\7\7\7"


@pytest.mark.parametrize(
    ("pattern", "replacement", "major", "longer", "remedy"),
    [
        (r"\);\n};", ");\nvoid* later;\n};", 1, 8, "upgrade devbuf"),
        ("ABI_MAJOR 1", "ABI_MAJOR 2", 2, 0, "upgrade devbuf"),
        ("ABI_MAJOR 1", "ABI_MAJOR 0", 0, 0, "rebuild the extension"),
    ],
)
def test_mismatch_names_both_versions(tmp_path, pattern, replacement, major, longer, remedy):
    library = consumer(tmp_path, edited_header(tmp_path, pattern, replacement))
    needs = f"needs version {major} .* {table.size + longer} bytes"
    has = f"devbuf {devbuf.__version__} has version 1, with {table.size} bytes; {remedy}"
    with pytest.raises(ImportError, match=f"{needs}, but {has}"):
        library.fetch_table()


@pytest.fixture(scope="module", params=["c++17", "c++20"])
def owners(request, tmp_path_factory):
    output = tmp_path_factory.mktemp("owners") / "owners.so"
    compile_library(output, request.param, SOURCES / "owners.cpp", "-Wl,--wrap=_Znwm")
    return output, request.param


def test_cpp_header(owners, device):
    library = ctypes.CDLL(owners[0])
    assert hasattr(library, "use_writer") == (owners[1] == "c++20")
    for name in ["use_owners", "use_writer"][: 1 + (owners[1] == "c++20")]:
        use = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int)((name, library))
        assert use(API, ordinal_of(device)) == b""


def test_cpp_errors_reach_python(owners):
    copy_of = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 3)(("copy_of", ctypes.PyDLL(owners[0])))
    data = bytearray(b"abcd")
    assert copy_of(data, devbuf.Stream("cpu")).tobytes() == b"abcd" and not is_exported(data)
    with pytest.raises(ValueError, match="copy: the destination has 4 bytes but the source has 1"):
        copy_of(b"x", None)
    with pytest.raises(TypeError, match="not an operand"):
        copy_of(5, None)


def test_manuals_consumer_is_short_and_works(tmp_path, device):
    page = (ROOT / "docs/embedding.md").read_text()
    (code,) = re.findall(r"^```c\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    assert len(code.splitlines()) < 40
    (tmp_path / "wipe.c").write_text(code)
    compile_library(tmp_path / "wipe.abi3.so", "c99", tmp_path / "wipe.c")
    use = f"""
        import sys; sys.path.insert(0, {str(tmp_path)!r})
        import devbuf, wipe
        buffer = devbuf.Buffer(3, "{device}")
        buffer.fill(1)
        wipe.wipe(buffer, devbuf.Stream("{device}"))
        print(buffer.tobytes().hex())
    """
    assert output_of(use) == "000000"


def test_cpp_example_in_the_manual(device, tmp_path):
    page = (ROOT / "docs/embedding.md").read_text()
    (code,) = re.findall(r"^```cpp\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    entry = 'extern "C" void run(PyObject* a, PyObject* b) { wipe(devbuf::library::load(), a, b); }'
    (tmp_path / "wipe.cpp").write_text(code + entry)
    library = compile_library(tmp_path / "wipe.so", "c++17", tmp_path / "wipe.cpp")
    buffer = devbuf.Buffer(3, device)
    buffer.fill(1)
    run_example = ctypes.PyDLL(str(library)).run
    run_example.restype = None
    run_example(ctypes.py_object(buffer), ctypes.py_object(devbuf.Stream(device)))
    assert buffer.tobytes() == bytes(3)


def test_build_systems_find_the_headers(tmp_path):
    assert option("--include-dir") == devbuf.get_include()
    assert Path(option("--cmake-dir"), "devbuf-config.cmake").exists()
    if not shutil.which("meson") or not shutil.which("pkg-config"):
        pytest.skip("needs meson and pkg-config")
    (tmp_path / "meson.build").write_text(
        "project('finder')\n"
        f"found = dependency('devbuf', version: '=={devbuf.__version__}')\n"
        "message('at', found.get_variable('includedir'))\n"
    )
    said = run(
        "meson",
        "setup",
        "--backend=none",
        tmp_path / "out",
        tmp_path,
        PKG_CONFIG_PATH=option("--pkgconfig-dir"),
    )
    assert Path(re.search("Message: at (.*)", said)[1]).samefile(devbuf.get_include())


@pytest.fixture(scope="module")
def example(request, tmp_path_factory):
    """Gives code that puts the built example on the path."""
    name, *needs = request.param.split()
    if not importlib.util.find_spec(name):
        for module in needs:
            pytest.importorskip(module)
        folder = tmp_path_factory.mktemp(name)
        project = shutil.copytree(ROOT / "docs/examples" / name, folder / "project")
        options = "--quiet", "--no-build-isolation", "--no-deps", "--no-index", "--target", folder
        settings = {"SKBUILD_CMAKE_BUILD_TYPE": "Debug"}
        if SANITIZER == "tsan":
            # The build cannot ask devbuf, which loads only with this sanitizer's runtime.
            settings["PKG_CONFIG_PATH"] = option("--pkgconfig-dir")
            settings["devbuf_DIR"] = option("--cmake-dir")
        run(sys.executable, "-m", "pip", "install", *options, project, **settings)
        return f"import sys; sys.path.insert(0, {str(folder)!r})"
    return "pass"


@pytest.mark.skipif(FREE_THREADED, reason="the example is built on the stable ABI")
@pytest.mark.parametrize("example", ["frames mesonpy"], indirect=True)
def test_c_example_gathers_on_a_native_thread(example, device):
    code = f"""
        {example}
        import devbuf, frames, numpy as np, pytest
        from support import holding, is_exported, noise
        head, large = bytearray(b"head"), noise(3 << 20)
        joined = frames.gather([head, np.arange(6, dtype="u1")[::-2], holding(b"!", None), large])
        assert joined.tobytes() == b"head\\5\\3\\1!" + large and len(frames.gather([])) == 0
        with pytest.raises(TypeError, match="not an operand"):
            frames.gather([head, 5])
        print(joined.device, is_exported(head), frames.__file__.endswith(".abi3.so"))
    """
    assert output_of(code, DEVBUF_DEVICE=str(device)) == f"{device} False True"


@pytest.mark.skipif(FREE_THREADED, reason="the example needs the GIL")
@pytest.mark.parametrize("example", ["landing nanobind scikit_build_core"], indirect=True)
def test_cpp_example_awaits_a_write(example, device):
    code = f"""
        {example}
        import devbuf, landing, numpy as np, pytest
        from support import holding, noise
        table, large = np.arange(6, dtype="u1").reshape(2, 3).T, noise(3 << 20)
        dst = devbuf.Buffer(len(large))
        for stream in (None, devbuf.Stream()):
            dst.fill(0)
            print(landing.land(dst, [table, holding(b"!", None), large], stream) == len(large))
            assert dst.tobytes() == table.tobytes() + b"!" + large[:-7]
        with pytest.raises(ValueError, match="read-only"):
            landing.land(b"constant", [b"x"])
        with pytest.raises(TypeError, match="not an operand"):
            landing.land(dst, [5])
    """
    assert output_of(code, DEVBUF_DEVICE=str(device)) == "True\nTrue"
