"""`python -m devbuf bench` and tools/bench. Only their workings are tested, never their times."""

import json
import types

import pytest

import devbuf
from devbuf._cli import cases
from devbuf._cli.harness import measure, summarise
from devbuf._cli.peers import import_torch_layer
from devbuf._cli.torch_cases import torch_jobs
from support import MIB, ROOT, holding, output_of, python
from support.disk import has_direct_io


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
    assert any(".pt file" in title for title in titles) == ("PyTorch" not in report["skipped"])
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


def test_a_side_may_have_a_single_sample():
    results = summarise("job", {"one": [2.0], "three": [3.0, 5.0, 4.0]}, nbytes=8)
    found = [(it.median, it.spread, it.ratio, it.rate) for it in results]
    assert found == [(2, 0, 1, 4), (4, 0.5, 2, 2)]


def test_wrong_bytes_stop_the_run(device):
    data = cases.noise(9 * MIB)
    names = {"dst": holding(data, device), "data": data}
    sides = {"right": "dst.copy_from(data)", "short": "dst[:-1].copy_from(data[:-1])"}
    with pytest.raises(SystemExit, match="short wrote the wrong bytes"):
        measure(cases.writing("copy", names, sides, names["dst"], data), (), lambda: None)


def test_each_pytorch_job_checks_the_bytes_of_both_sides(where):
    torch = pytest.importorskip("torch")
    import_torch_layer()
    names = {"devbuf": devbuf, "torch": torch}
    peers = types.SimpleNamespace(device=devbuf.Device(where), names=names, waiting=dict)
    stock = {
        "saved": "torch.save({**weights, 'w9': weights['w9'] + 1}, path)",
        "into": "pass",
        "": "out.update({name: it.to(device, dtype).flip(0) for name, it in state.items()})",
    }
    titles = []
    for case in torch_jobs(peers, MIB):
        titles.append(case.name)
        assert [it.side for it in measure(case, (), lambda: None)] == ["devbuf", "PyTorch"]
        case.sides["PyTorch"] = next(code for word, code in stock.items() if word in case.name)
        with pytest.raises(SystemExit, match="PyTorch wrote the wrong bytes"):
            measure(case, (), lambda: None)
    assert len(set(titles)) == 4


def test_opening_expects_the_names_in_the_files_order(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools/bench")
    from job_checkpoint import opening

    (case,) = opening(tmp_path, [11])  # layer 10 sorts before layer 2
    assert [it.side for it in measure(case, (), lambda: None)] == ["devbuf"]


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing checkpoint")
def test_the_dcp_job_has_each_side_and_drops_one_with_wrong_bytes(
    where, tmp_path, monkeypatch, capsys
):
    torch = pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "tools/bench")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("job_dcp.models", lambda: {"tiny": {"a": (30, 20), "b": (7,)}})
    from job_dcp import dcp_job

    def sides_of(match):
        options, device = types.SimpleNamespace(match=match), devbuf.Device(where)
        peers = types.SimpleNamespace(
            device=device, names={"torch": torch}, options=options, absent={}
        )
        return {it[0].case.removeprefix("dcp, tiny: "): len(it) for it in dcp_job(peers)}

    assert sides_of(".") == {
        "memory, extra on the host": 4,
        "load, cached": 3,
        "save, into the page cache": 3,
        "durable, sync_files=True": 1 + has_direct_io(tmp_path),
        "training, a step": 3,
        "pause, the first": 3,
        "pause, later ones": 4,
    }, capsys.readouterr().err
    monkeypatch.setattr("devbuf.torch._mover.Mover.add", lambda *arguments: None)
    assert sides_of("load") == {"load, cached": 2}  # the patch does not reach the new process
    assert "wrong bytes" in capsys.readouterr().err
