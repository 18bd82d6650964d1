"""The manual's examples run, and so does `python -m devbuf`."""

import os
import re
import subprocess
import sys
import zipfile

import pytest

import devbuf.safetensors
from support import MIB, ROOT, noise, python
from support.checkpoints import encoded, small_model, write_shards
from support.manual import examples_in, run_examples

README = ROOT / "README.md"
PAGES = [page for page in sorted((ROOT / "docs").rglob("*.md")) if examples_in(page)]


def demo(*arguments, **environment):
    return python("-m", "devbuf", *arguments, **environment)


def run_as_a_user(page, examples, device, monkeypatch, folder):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("DEVBUF_DEVICE", str(device))
    code = "".join(examples)
    if re.search(r"^(import|from) .*torch", code, re.MULTILINE):
        pytest.importorskip("torch")
    if re.search(r"^(import|from) .*transformers", code, re.MULTILINE):
        pytest.importorskip("devbuf.transformers")
        stand_in_for_the_hub(code)
    run_examples(page, examples)


def stand_in_for_the_hub(code):
    """transformers takes a folder before a Hub id, so each id gets one with a tiny GPT-2."""
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, n_positions=8)
    for name in re.findall(r'from_pretrained\(\s*"([\w.-]+/[\w.-]+)"', code):
        transformers.GPT2LMHeadModel(config).save_pretrained(name)


def test_examples_are_found():
    assert len(examples_in(README)) == 3
    assert {"pytorch.md", "buffers.md", "api.md"} <= {page.name for page in PAGES}


@pytest.mark.parametrize("number", range(len(examples_in(README))))
def test_each_example_in_the_readme_runs_alone(number, device, monkeypatch, tmp_path):
    run_as_a_user(README, [examples_in(README)[number]], device, monkeypatch, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, device, monkeypatch, tmp_path):
    run_as_a_user(page, examples_in(page), device, monkeypatch, tmp_path)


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
    assert "tensors verified: the checkpoint has no checksums" in result.stdout


def test_demo_verifies_checksums_and_names_a_damaged_tensor(device, tmp_path):
    path, data = tmp_path / "a.safetensors", noise(1000)
    devbuf.safetensors.save({"first": noise(30, 1), "second": data}, path, checksums=True)
    result = demo(path, "--device", device)
    assert result.returncode == 0 and "2 of 2 tensors verified: the checksums hold" in result.stdout
    path.write_bytes(path.read_bytes().replace(data, data[:-1] + bytes([data[-1] ^ 1])))
    result = demo(path, "--device", device)
    assert result.returncode == 2 and "verified" not in result.stdout
    assert re.search(r"'second'.*a\.safetensors.* is damaged", result.stderr)


def demo_and_then(before, after, *arguments):
    code = f"import sys; {before}; from devbuf._cli.main import main; status = main(); {after}"
    return python("-c", code, *arguments, "--device", "cpu")


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("a.pt", "a.pt"),
        ("any name", "any name"),
        ("pytorch_model.bin", ""),
        ("pytorch_model.bin.index.json", "pytorch_model.bin.index.json"),
        (".metadata", ""),
    ],
)
def test_demo_names_the_extra_that_pytorchs_formats_need(file, source, tmp_path):
    with zipfile.ZipFile(tmp_path / file, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    result = demo_and_then("sys.modules['torch'] = None", "sys.exit(status)", tmp_path / source)
    assert (result.returncode, result.stdout) == (2, "")
    assert "devbuf[torch]" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("name", ["a.safetensors", "a.zip", "a.bin"])
def test_demo_imports_no_pytorch_for_other_files(name, tmp_path):
    (tmp_path / "a.safetensors").write_bytes(encoded(small_model()))
    (tmp_path / "a.bin").write_bytes(b"\x80\x02" + noise(100))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("notes/text", b"words")
    result = demo_and_then("pass", "print(status, 'torch' in sys.modules)", tmp_path / name)
    assert "every byte checked" in result.stdout and result.stdout.endswith("0 False\n")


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
