"""`python -m devbuf bench`. Only its workings are tested, never its times."""

import json

import pytest

from devbuf._bench import cases
from devbuf._bench.harness import measure
from support import MIB, holding, output_of, python


def test_json_has_every_case_and_names_what_was_skipped(device):
    result = python("-m", "devbuf", "bench", "--mib", 1, "--json", "--device", device)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    ours = [it["case"] for it in report["results"] if it["side"] == "devbuf"]
    assert len(ours) == (22 if device.is_cuda else 15) and "1 MiB from pageable memory" in ours
    assert ours[-2:] == ["transpose 512 x 512 int32", "1 MiB from a cached file"]
    assert all(case in result.stderr for case in ours)
    ran = {it["side"] for it in report["results"]}
    assert {"PyTorch", "CuPy", "cuda.core"} <= ran ^ set(report["skipped"])


def test_table_needs_no_other_library(tmp_path):
    code = f"""
        import runpy, sys
        sys.modules.update(numpy=None, torch=None)
        sys.stderr = sys.stdout
        sys.argv[1:] = "bench", "--mib", "1", "--device", "cpu", "--json", {str(tmp_path / "out")!r}
        runpy.run_module("devbuf", run_name="__main__")
    """
    printed = output_of(code)
    assert "skipped NumPy" in printed and printed.count("\n  devbuf ") == 15
    assert len(json.loads((tmp_path / "out").read_text())["results"]) == 15


def test_wrong_bytes_stop_the_run(device):
    data = cases.noise(9 * MIB)
    names = {"dst": holding(data, device), "data": data}
    sides = {"right": "dst.copy_from(data)", "short": "dst[:-1].copy_from(data[:-1])"}
    with pytest.raises(SystemExit, match="short wrote the wrong bytes"):
        measure(cases.writing("copy", names, sides, names["dst"], data), (), lambda: None)
