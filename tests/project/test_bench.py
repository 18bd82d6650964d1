"""`python -m devbuf bench`. Only its workings are tested, never its times."""

import json

import pytest

from devbuf._cli import cases
from devbuf._cli.harness import measure
from support import MIB, holding, output_of, python


def test_json_has_every_case_and_names_what_was_skipped(device):
    result = python("-m", "devbuf", "bench", "--mib", 1, "--json", "--device", device)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    ours = [it for it in report["results"] if it["side"] == "devbuf"]
    titles = [it["case"] for it in ours]
    # Each case that was announced has one result of devbuf's, against which the peers' are given.
    announced = result.stderr.splitlines()
    assert {it["case"] for it in report["results"]} == set(titles) <= set(announced)
    for subject in ("fill", "from pageable memory", " x 256 B", "transpose", "from a cached file"):
        assert any(subject in title for title in titles)
    assert ("1 MiB to pageable memory" in titles) == device.is_cuda
    medians = {it["case"]: it["median"] for it in ours}
    assert len(medians) == len(titles)
    for it in report["results"]:
        assert it["ratio"] == pytest.approx(it["median"] / medians[it["case"]])
        if it["case"].startswith("1 MiB"):
            assert it["rate"] == pytest.approx(MIB / it["median"])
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
    results = json.loads((tmp_path / "out").read_text())["results"]
    assert "skipped NumPy" in printed and {it["side"] for it in results} == {"devbuf"}
    assert all(f"\n{it['case']}\n  devbuf " in printed for it in results)


def test_wrong_bytes_stop_the_run(device):
    data = cases.noise(9 * MIB)
    names = {"dst": holding(data, device), "data": data}
    sides = {"right": "dst.copy_from(data)", "short": "dst[:-1].copy_from(data[:-1])"}
    with pytest.raises(SystemExit, match="short wrote the wrong bytes"):
        measure(cases.writing("copy", names, sides, names["dst"], data), (), lambda: None)
