"""The order of the folders under src, which docs/dev/architecture.md describes."""

import collections
import graphlib
import re

import pytest

from support import ROOT

SRC = ROOT / "src"
MAP = ROOT / "docs/dev/architecture.md"
CORE = [
    f"core/{it}"
    for it in ("base", "array", "plan", "backend", "host_copy", "files", "stream", "memory", "ops")
]
CUDA = [f"cuda/{it}" for it in ("driver", "kernels", "resources", "transfer", "device")]
PYTHON = [
    f"python/{it}"
    for it in ("binding", "protocols", "torch", "importer", "objects", "ops", "types", "c_api")
]
# A folder may include itself and those before it in its row.
ORDERS = [CORE, [*CORE, "host"], [*CORE, *CUDA], [*CORE, *PYTHON]]
MAY_INCLUDE = {folder: row[: i + 1] for row in ORDERS for i, folder in enumerate(row)}
MAY_INCLUDE["python/module"] = [*MAY_INCLUDE, "python/module"]
FOREIGN_HEADERS = {"cuda": "cuda", "Python.h": "python", "devbuf/": "python"}


@pytest.fixture(scope="module")
def sources():
    """The text of each C++ file, by its path from src."""
    paths = [path for pattern in ("*.[ch]pp", "*.cu") for path in SRC.rglob(pattern)]
    assert len(paths) > 100
    return {path.relative_to(SRC).as_posix(): path.read_text() for path in paths}


def includes_in(text):
    return re.findall(r'#include "(.+)"', text)


def folder_of(path):
    return path.rpartition("/")[0]


def unit_of(path):
    """A header and the source file of the same name are one unit."""
    return path.rpartition(".")[0]


def test_includes_go_one_way(sources):
    for path, text in sources.items():
        for header in includes_in(text):
            assert folder_of(header) in MAY_INCLUDE[folder_of(path)], f"{path} includes {header}"


def test_only_their_own_layers_see_cuda_and_python(sources):
    for path, text in sources.items():
        for header, layer in FOREIGN_HEADERS.items():
            assert f"#include <{header}" not in text or path.startswith(layer), path


def test_no_units_include_each_other_in_a_circle(sources):
    uses = collections.defaultdict(set)
    for path, text in sources.items():
        uses[unit_of(path)] |= set(map(unit_of, includes_in(text))) - {unit_of(path)}
    # The CycleError of a failure lists the units.
    assert set(graphlib.TopologicalSorter(uses).static_order()) == set(map(unit_of, sources))


def test_the_map_lists_every_folder(sources):
    listed = re.findall(r"^\| `src/([\w/]+)`", MAP.read_text(), re.M)
    assert set(listed) == {*map(folder_of, sources), "devbuf"}


def test_the_map_names_only_files_that_exist(sources):
    text = MAP.read_text()
    for name in re.findall(r"`(?:src/)?([\w/]+\.[ch]pp)`", text):
        assert any(f"/{path}".endswith(f"/{name}") for path in sources), name


def test_the_map_lists_the_modules_that_cpp_imports(sources):
    imported = re.findall(r'ImportModule\("(devbuf\.\w+)"', "".join(sources.values()))
    listed = re.findall(r"^\| `(devbuf\.\w+)`", MAP.read_text(), re.M)
    assert imported and set(listed) == set(imported)
