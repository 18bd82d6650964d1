"""The manual's examples run, and so does `python -m devbuf`."""

import os
import re
import subprocess
import sys

import pytest

from support import MIB, ROOT, noise, python
from support.checkpoints import encoded, small_model, write_shards

EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_in(page):
    """Each is padded, so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, each.start(1)) + each[1] for each in EXAMPLE.finditer(text)]


def demo(*arguments, **environment):
    return python("-m", "devbuf", *arguments, **environment)


def test_examples_are_found():
    assert {"README.md", "guide.md", "asyncio.md"} <= {p.name for p in PAGES if examples_in(p)}


@pytest.mark.parametrize("page", list(filter(examples_in, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, device, monkeypatch, tmp_path):
    if "import torch\n" in "".join(examples_in(page)):
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEVBUF_DEVICE", str(device))
    names = {"__name__": "__main__"}
    try:
        for code in examples_in(page):
            assert re.search(r"^\s*assert ", code, re.MULTILINE), f"checks nothing: {code.strip()}"
            exec(compile(code, str(page), "exec"), names)
    finally:
        names.clear()


def test_demo_moves_generated_data(device):
    result = demo("--mib", 4, DEVBUF_DEVICE=str(device))
    assert (result.returncode, result.stderr) == (0, "")
    assert f"device   {device} (" in result.stdout
    assert f"{4 * MIB:,} bytes, generated" in result.stdout
    assert result.stdout.count("every byte checked") == (5 if device.is_cuda else 3)
    assert ("running on cpu" in result.stdout) == (not device.is_cuda)


def test_demo_moves_a_file(device, tmp_path):
    path = tmp_path / "some data"
    path.write_bytes(noise(MIB + 3))
    result = demo(path, "--device", device)
    assert (result.returncode, result.stderr) == (0, "")
    assert f"{MIB + 3:,} bytes, {path}" in result.stdout
    assert result.stdout.count("every byte checked") == (5 if device.is_cuda else 3)


@pytest.mark.parametrize("name", ["", "model-00002-of-00002.safetensors"])
def test_demo_loads_a_model(device, tmp_path, name):
    write_shards(tmp_path, small_model())
    result = demo(tmp_path / name, "--device", device)
    assert (result.returncode, result.stderr) == (0, "")
    assert ("3 tensors, 248 bytes" if name else "5 tensors, 2,651 bytes") in result.stdout
    assert re.search(r"GB/s.*every byte checked\nbound +the (disk|host|bus)", result.stdout)


def test_demo_draws_a_bar_on_a_terminal(tmp_path):
    (tmp_path / "a.safetensors").write_bytes(encoded(small_model()))
    with open((ends := os.openpty())[0], "rb", 0) as screen, open(ends[1], "wb") as terminal:
        command = [sys.executable, "-m", "devbuf", tmp_path, "--device", "cpu"]
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
        assert f"loading  [{'#' * 30}]".encode() in screen.read(4096)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["empty.safetensors"], "truncated"),
        (["missing"], "No such file"),
        (["empty"], "empty is empty"),
        (["--device", "abacus"], "unknown device 'abacus'"),
        (["--mib", "9" * 17], "does not fit"),
        (["--mib", "0"], "--mib must be at least 1"),
    ],
)
def test_demo_explains_bad_input(arguments, message, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "empty.safetensors").touch()
    if len(arguments) == 1:
        arguments = [tmp_path / arguments[0]]
    result = demo(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and "Traceback" not in result.stderr


def test_demo_refuses_a_pipe_that_it_would_have_to_cut_short():
    result = demo("/dev/zero", "--device", "cpu")
    assert (result.returncode, result.stdout) == (2, "") and "more than 1 GiB" in result.stderr
