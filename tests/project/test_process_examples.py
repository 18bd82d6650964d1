"""The manual's recipes that share memory or give it back, run small."""

import multiprocessing.connection
import threading

import numpy as np
import pytest

import devbuf
from support import ROOT, example, holding, noise, output_of
from support.sharing import Peer

EXAMPLES = ROOT / "docs/examples"
SIZES = {"a": 8, "large": 2504, "empty": 0, "b": 600, "c": 1000, "d": 400}


def test_weights_reach_an_unrelated_server(device, tmp_path, monkeypatch):
    monkeypatch.setenv("DEVBUF_DEVICE", str(device))
    address, results = str(tmp_path / "socket"), []
    with Peer() as server, multiprocessing.connection.Listener(address) as listener:
        server("import multiprocessing.connection, support")
        server("Server = support.example('weight_push').Server")
        server(f"connection = multiprocessing.connection.Client({address!r})")
        server(f"own = {{name: Buffer(n).view('f4') for name, n in sorted({SIZES}.items())}}")
        trainer = example("weight_push").Trainer(listener.accept(), 1000)
        server("it = Server(connection)")
        three_pushes = "[it.receive(own) for _ in range(3)]"
        serving = threading.Thread(target=lambda: results.extend(server(three_pushes)))
        serving.start()
        for step in range(2):
            data = {name: noise(size, size + step) for name, size in SIZES.items()}
            trainer.push({name: holding(it, device).view("f4") for name, it in data.items()})
        with pytest.raises(ValueError, match=r"no parameter \('a', 'int32'"):
            trainer.push({"b": np.zeros(150, "f4"), "a": np.zeros(2, "i4")})
        serving.join()
        assert results == [True, True, False]
        assert server("{name: it.obj.tobytes() for name, it in own.items()}") == data


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_fill_a_shared_batch(device, tmp_path, start_method):
    (tmp_path / "decoding.py").write_text(
        "from support.sharing import has_driver\ndef decode(key, out): out[:] = key, has_driver()\n"
    )
    code = f"""
        import sys
        sys.path += [{str(EXAMPLES)!r}, {str(tmp_path)!r}]
        import devbuf, decoding, shared_batches
        options = dict(workers=2, start_method={start_method!r})
        for it in shared_batches.batches(range(1, 8), decoding.decode, "u1", (3, 2), **options):
            print(it.device, *devbuf.Buffer.wrap(it).tobytes())
    """
    inherited = int(device.is_cuda and start_method == "fork")
    rows = [f" {key} {inherited}" for key in range(1, 8)]
    expected = [str(device) + "".join(rows[i : i + 3]) for i in (0, 3, 6)]
    assert output_of(code, DEVBUF_DEVICE=str(device)).splitlines() == expected


def tied_model(torch):
    layers = torch.nn.Embedding(50, 33), torch.nn.Linear(33, 33), torch.nn.Linear(33, 50)
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).bfloat16().requires_grad_(False)


def test_a_model_gives_the_same_logits_after_waking():
    torch = pytest.importorskip("torch")
    model, tokens = tied_model(torch), torch.arange(8)
    expected = model(tokens)
    weights = example("sleep").gather_parameters(model)
    weights.suspend()
    with pytest.raises(ValueError, match="suspended"):
        devbuf.fill(model[1].bias, 0)
    weights.resume()
    assert torch.equal(model(tokens), expected) and model[2].weight.data_ptr() == weights.ptr


def test_a_captured_graph_gives_the_same_logits_after_waking(real_gpu):
    torch = pytest.importorskip("torch")
    model, tokens = tied_model(torch).cuda(), torch.arange(8, device="cuda")
    expected, graph = model(tokens), torch.cuda.CUDAGraph()
    weights = example("sleep").gather_parameters(model)
    saved = weights.tobytes()
    with torch.cuda.graph(graph):
        logits = model(tokens)
    for keep in (True, False):
        weights.suspend(keep=keep)
        with devbuf.Buffer(len(weights), suspendable=True) as tenant:
            tenant.fill(0xFF)
            weights.resume()
        if not keep:
            weights.copy_from(saved)
        logits.zero_()
        graph.replay()
        assert torch.equal(logits, expected)
