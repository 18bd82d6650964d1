"""devbuf.torch.load_into, beside load_state_dict."""

import contextlib
import copy
import threading
import time

import pytest

import devbuf

torch = pytest.importorskip("torch")

from torch import nn

import devbuf.torch
from devbuf.torch import _mover
from support.torch_objects import Net, facts, flip_a_bit_of, state_of, stock_load


@pytest.fixture(params=["a.pt", "a.safetensors"])
def path(tmp_path, request):
    return tmp_path / request.param


class Renaming(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        if prefix + "gamma" in state:
            state[prefix + "weight"] = state.pop(prefix + "gamma")
        super()._load_from_state_dict(state, prefix, *rest)


class Taking(nn.Linear):
    """Each way in which loading code takes a stored tensor without copy_()."""

    def _load_from_state_dict(self, state, prefix, *rest):
        self.weight.data = state[prefix + "weight"].to(self.weight.device)
        self.bias = nn.Parameter(state[prefix + "bias"])
        self.kept = [state[prefix + "kept"]]
        self.assigned = nn.Parameter(torch.zeros(3, device=state[prefix + "assigned"].device))
        self.assigned.data = state[prefix + "assigned"]


class Counting(nn.Linear):
    count = None

    def get_extra_state(self):
        return torch.tensor([3, 4]) if self.count is None else self.count

    def set_extra_state(self, count):
        self.count = count + 1


class Overriding(Net):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(
            {k.removeprefix("old."): it for k, it in state.items()}, strict
        )


def hooked(register, hook, part=lambda it: it):
    def make(seed):
        getattr(part(net := Net(seed)), f"register_load_state_dict_{register}_hook")(hook)
        return net

    return make


def around(make):
    def whole(seed):
        net = Net(seed)
        net.part = make()
        return net

    return whole


def strip(module, state, *_):
    for name in list(state):
        state[name.removeprefix("old.")] = state.pop(name)


def double(module, state, prefix, *_):
    state[prefix + "0.weight"].mul_(2)
    state[prefix + "0.bias"] = torch.cat(
        [state[prefix + "0.bias"][3:], state[prefix + "0.bias"][:3]]
    )


def forgive(module, keys):
    keys.missing_keys.clear()
    module.shift.add_(module.head.bias[0].detach())


def overlapping(seed):
    net, flat = Net(seed), torch.rand(10)
    for name, view in {"a": flat[:6], "b": flat[4:], "c": flat[:6]}.items():
        net.register_buffer(name, view)
    return net


def prefixed(state):
    return {f"old.{name}": it for name, it in state.items()}


def without(*names):
    return lambda state: {name: it for name, it in state.items() if name not in names}


def changed(**more):
    return lambda state: {**state, **{name.replace("__", "."): it for name, it in more.items()}}


def as_type(dtype):
    return lambda state: {name: it.to(dtype) for name, it in state.items()}


same = without()
parametrisations = nn.utils.parametrizations
# A maker of modules, a change to the saved state, and `strict`.
CASES = {
    "plain": (Net, same, True),
    "from bfloat16": (Net, as_type(torch.bfloat16), True),
    "from int32": (Net, as_type(torch.int32), True),
    "to float16 from float64": (lambda seed: Net(seed).half(), as_type(torch.float64), True),
    "missing": (Net, without("shift", "body.0.bias"), False),
    "unexpected": (
        Net,
        changed(body__0__x=torch.ones(1), x__y=torch.ones(1), scale=torch.ones(6)),
        False,
    ),
    "nothing matches": (Net, prefixed, False),
    "ties that differ": (Net, changed(head__weight=torch.ones(9, 6)), True),
    "a scalar as a vector": (Net, changed(body__1__num_batches_tracked=torch.tensor([7])), True),
    "an old batch norm": (Net, without("body.1.num_batches_tracked"), True),
    "overlapping": (overlapping, changed(a=torch.ones(6), b=torch.zeros(6), c=torch.rand(6)), True),
    "channels last": (
        around(lambda: nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)),
        same,
        True,
    ),
    "recurrent": (around(lambda: nn.LSTM(3, 4)), same, True),
    "a hook that renames": (hooked("pre", strip), prefixed, True),
    "a hook that computes": (hooked("pre", double, lambda it: it.body), same, True),
    "a hook afterwards": (hooked("post", forgive), without("body.0.bias"), True),
    "an override that renames": (
        around(lambda: Renaming(2, 3)),
        lambda it: changed(part__gamma=it["part.weight"])(without("part.weight")(it)),
        True,
    ),
    "an override that takes": (
        around(lambda: Taking(2, 3)),
        changed(part__kept=torch.rand(2), part__assigned=torch.rand(3)),
        True,
    ),
    "an override of the call": (Overriding, prefixed, True),
    "extra state": (around(lambda: Counting(2, 3)), same, True),
    "weight norm": (around(lambda: parametrisations.weight_norm(nn.Linear(2, 3))), same, True),
    "orthogonal": (around(lambda: parametrisations.orthogonal(nn.Linear(3, 3))), same, True),
}


@pytest.mark.parametrize("case", CASES)
def test_it_does_what_load_state_dict_does(path, where, case):
    make, change, strict = CASES[case]
    devbuf.torch.save(change(make(1).state_dict()), path)
    ours, theirs = make(2).to(where), make(2).to(where)
    for net in (ours, theirs):
        net.head.bias.grad = torch.ones_like(net.head.bias)
    reports, before = [], ours.embed.weight
    result = devbuf.torch.load_into(
        ours, path, strict=strict, progress=lambda *it: reports.append(it)
    )
    expected = theirs.load_state_dict(devbuf.torch.load(path), strict)
    assert (type(result), result) == (type(expected), expected)
    assert state_of(ours) == state_of(theirs) and ours.embed.weight is before
    assert reports == sorted(reports) and reports[-1][0] == reports[-1][1]
    if case == "an override that takes":
        assert facts(ours.part.kept) == facts(theirs.part.kept)


class Special(nn.Parameter):
    pass


# None of these shows the stored tensor to a torch function mode.
UNSEEN = {
    "set_": lambda it, stored: it.weight.set_(stored),
    "subclass": lambda it, stored: setattr(it, "weight", Special(stored)),
    "as_subclass": lambda it, stored: it.weight.copy_(stored.as_subclass(torch.Tensor) * 2),
    "Variable": lambda it, stored: it.weight.copy_(torch.autograd.Variable(stored)),
    "set_, then copy_": lambda it, stored: it.weight.set_(stored).copy_(it.weight.flip(0)),
}


@pytest.mark.parametrize("way", UNSEEN)
@pytest.mark.parametrize("fails", [False, True])
def test_code_that_takes_a_stored_tensors_storage_gets_its_elements(tmp_path, where, way, fails):
    class Own(nn.Linear):
        @torch.no_grad()
        def _load_from_state_dict(self, state, prefix, *rest):
            UNSEEN[way](self, state["weight"])
            rest[-1].extend(["refused"] * fails)

    torch.save(nn.Linear(4, 4, False, where).state_dict(), path := tmp_path / "a.pt")
    ours, theirs = (Own(4, 4, False, where) for _ in range(2))
    if way.startswith("set_") and where != "cpu":  # on a GPU, an unread tensor has no memory
        with pytest.raises(RuntimeError, match="storage of size 0"):
            devbuf.torch.load_into(ours, path)
        return
    for load in (
        lambda: devbuf.torch.load_into(ours, path),
        lambda: theirs.load_state_dict(stock_load(path)),
    ):
        with pytest.raises(RuntimeError, match="refused") if fails else contextlib.nullcontext():
            load()
    assert type(ours.weight) is type(theirs.weight) and torch.equal(ours.weight, theirs.weight)


def test_the_last_tied_name_wins_over_one_under_a_hook(path):
    net = nn.Sequential(nn.Linear(2, 2, False), nn.Linear(2, 2, False))
    net[1].weight = net[0].weight
    net[0].register_load_state_dict_pre_hook(lambda *_: None)
    devbuf.torch.save({"0.weight": torch.zeros(2, 2), "1.weight": torch.ones(2, 2)}, path)
    devbuf.torch.load_into(net, path)
    assert net[0].weight.eq(1).all()


def test_a_state_dict_keeps_its_versions_and_its_other_values(where):
    class Versioned(nn.Linear):
        _version, notes = 2, None

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            assert metadata == {"version": 2}
            super()._load_from_state_dict(state, prefix, metadata, *rest)

        def get_extra_state(self):
            return b"notes"

        def set_extra_state(self, notes):
            self.notes = notes

    def make(seed):
        net = around(lambda: Versioned(2, 3))(seed)
        net.register_buffer("sparse", torch.rand(3, 3).to_sparse())
        return net

    (state := make(1).state_dict())["epoch"] = 3
    ours, theirs = make(2).to(where), make(2).to(where)
    assert devbuf.torch.load_into(ours, state, strict=False) == ([], ["epoch"])
    theirs.load_state_dict(state, strict=False)
    assert facts(ours.state_dict()) == facts(theirs.state_dict()) and ours.part.notes == b"notes"

    with pytest.raises(RuntimeError, match=r'"shift", expected torch.Tensor.*str'):
        devbuf.torch.load_into(net := Net(2), {**Net(1).state_dict(), "shift": "text"})
    assert state_of(net) == state_of(Net(2))


def test_a_module_that_loads_from_its_own_tensors():
    ours = nn.Sequential(*[nn.Linear(3, 3, False) for _ in range(3)])
    theirs = copy.deepcopy(ours)
    for net, load in [(ours, devbuf.torch.load_into), (theirs, nn.Module.load_state_dict)]:
        load(net, {f"{i}.weight": net[i - 1].weight.data for i in range(3)})
    assert state_of(ours) == state_of(theirs)


def test_a_source_on_the_gpu_is_read_after_the_current_stream(real_gpu, monkeypatch):
    monkeypatch.setattr(_mover, "THREAD_MIN_BYTES", 1)
    state = {str(it): torch.zeros(64, device="cuda") for it in range(200)}
    net = nn.ParameterList(torch.ones(64) for _ in state)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        torch._foreach_add_(list(state.values()), 3)
        devbuf.torch.load_into(net, state)
    assert all(it.eq(3).all() for it in net)


@pytest.mark.parametrize("step", ["start", "finish"])
def test_nothing_is_written_after_ctrl_c(path, monkeypatch, step):
    """After an interrupted start() or join(), Python can take a live thread for a dead one."""
    move, start, began, ended = _mover.Mover._move, threading.Thread.start, threading.Event(), []

    def slow(*arguments):
        began.set()
        time.sleep(0.1)
        ended.append(move(*arguments))

    def interrupted(thread):
        if step == "start":
            start(thread)
        assert began.wait(60)
        monkeypatch.setattr(thread, "is_alive", lambda: False)
        raise KeyboardInterrupt

    devbuf.torch.save(Net(1), path)
    monkeypatch.setattr(_mover, "THREAD_MIN_BYTES", 1)
    monkeypatch.setattr(_mover.Mover, "_move", slow)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if step == "start":
            patch.setattr(threading.Thread, "start", interrupted)
        else:
            patch.setattr(_mover.Mover, "finish", lambda it: interrupted(it._thread))
        devbuf.torch.load_into(Net(2), path)
    assert len(ended) == 1


def test_a_lazy_module_and_extra_state_that_is_a_nest(tmp_path):
    class Noting(nn.Module):
        def set_extra_state(self, state):
            self.notes = state

    notes = {"step": 3, "history": [torch.rand(2)]}
    state = {"0.weight": torch.rand(3, 5), "0.bias": torch.rand(3), "1._extra_state": notes}
    torch.save(state, tmp_path / "a.pt")
    model = nn.Sequential(nn.LazyLinear(3), Noting())
    devbuf.torch.load_into(model, tmp_path / "a.pt")
    assert torch.equal(model[0].weight, state["0.weight"]) and facts(model[1].notes) == facts(notes)


def test_versions_in_the_metadata_reach_the_module(tmp_path):
    state = Net().state_dict()
    del state["body.1.num_batches_tracked"]  # which version 2 of the module must have
    torch.save(state, tmp_path / "a.pt")
    with pytest.raises(RuntimeError, match=r'Missing key.*"body.1.num_batches_tracked"'):
        devbuf.torch.load_into(Net(), tmp_path / "a.pt")


def test_a_state_that_pytorch_has_to_read(tmp_path, where):
    state = Net(1).state_dict()
    state["shift"].note = "an attribute"
    torch.save(state, tmp_path / "a.pt")
    with torch.device("meta"):
        empty = Net()
    for net in (Net(2).to(where), empty):
        devbuf.torch.load_into(net, tmp_path / "a.pt", device=where)
        assert state_of(net.to(where)) == state_of(Net(1).to(where))


@pytest.mark.parametrize("make", [Net, hooked("pre", strip)], ids=["plain", "hooked"])
def test_no_tensor_is_allocated(path, monkeypatch, make):
    devbuf.torch.save(Net(1), path)
    net, dsts, add = make(2), [], _mover.Mover.add
    monkeypatch.setattr(_mover.Mover, "add", lambda *it: dsts.append(it[2].data_ptr()) or add(*it))
    devbuf.torch.load_into(net, path)
    assert set(dsts) == {it.data_ptr() for it in net.state_dict().values()}
    assert state_of(net) == state_of(Net(1))


@pytest.mark.parametrize("make", [Net, hooked("pre", strip)], ids=["plain", "hooked"])
@pytest.mark.parametrize("left_out", ["embed.weight", "head.weight", None])
def test_a_model_on_the_meta_device(path, where, monkeypatch, make, left_out):
    monkeypatch.setattr(_mover, "THREAD_MIN_BYTES", 1)
    devbuf.torch.save(as_type(torch.float64)(without(left_out)(Net(1).state_dict())), path)
    with torch.device("meta"):
        net = make(2)
    net.head.bias.requires_grad, net.head.bias.note = False, "kept"
    assert devbuf.torch.load_into(net, path, device=where) == ([], [])
    expected = Net(1).to(where)
    expected.head.bias.requires_grad = False
    assert net.shift.device == expected.shift.device and net.scale.is_cpu
    assert state_of(net.to(where)) == state_of(expected) and net.head.bias.note == "kept"


@pytest.mark.parametrize("make", [Net, hooked("pre", strip)], ids=["plain", "hooked"])
def test_what_is_not_stored_stays_on_the_meta_device(path, make):
    devbuf.torch.save(without("head.bias", "shift")(Net().state_dict()), path)
    with torch.device("meta"):
        net = make(0)
    assert devbuf.torch.load_into(net, path, strict=False) == (["shift", "head.bias"], [])
    assert [name for name, it in net.state_dict().items() if it.is_meta] == ["shift", "head.bias"]


def test_a_view_of_a_stored_tensor_need_not_be_stored(tmp_path):
    def make():
        net = nn.Linear(4, 4)
        net.register_buffer("row", net.weight.detach()[1])
        return net

    devbuf.torch.save(saved := make(), tmp_path / "a.safetensors")
    assert "row" not in devbuf.safetensors.open(tmp_path / "a.safetensors")
    devbuf.torch.load_into(net := make(), tmp_path / "a.safetensors")
    assert state_of(net) == state_of(saved)


@pytest.mark.parametrize("make", [Net, around(lambda: Renaming(2, 3))], ids=["plain", "hooked"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("head.bias"), r'Missing key\(s\) in state_dict: "head.bias"'),
        (changed(head__scale=torch.ones(1)), r'Unexpected key\(s\) in state_dict: "head.scale"'),
        (changed(head__bias=torch.ones(4)), r"size mismatch for head.bias: .*\[4\].*\[9\]"),
    ],
)
def test_names_and_shapes_are_checked_before_anything_is_written(path, make, change, message):
    devbuf.torch.save(change(make(1).state_dict()), path)
    with pytest.raises(RuntimeError, match=message):
        make(2).load_state_dict(devbuf.torch.load(path))
    with pytest.raises(RuntimeError, match=rf"(?s){path.name}.*{message}"):
        devbuf.torch.load_into(net := make(2), path)
    assert state_of(net) == state_of(make(2))


@pytest.mark.parametrize("case", ["plain", "channels last", "a hook that renames"])
def test_a_flipped_bit_is_found(tmp_path, path, where, case):
    make, change, _ = CASES[case]
    devbuf.torch.save(change((saved := make(1)).state_dict()), path, checksums=True)
    name = "part.weight" if case == "channels last" else "body.0.weight"
    weight = saved.state_dict()[name]
    flip_a_bit_of(
        path, weight.permute(0, 2, 3, 1) if weight.ndim == 4 and path.suffix == ".pt" else weight
    )
    with pytest.raises(ValueError, match=rf"{name}' of '.*{path.name}' is damaged"):
        devbuf.torch.load_into(make(2).to(where), path)
    devbuf.torch.load_into(make(2).to(where), path, verify=False)


def test_damage_is_raised_even_if_the_modules_own_code_hides_it(path):
    class Lenient(nn.Linear):
        def _load_from_state_dict(self, *arguments):
            super()._load_from_state_dict(*arguments[:-1], [])  # which drops the error messages

    devbuf.torch.save(saved := Lenient(8, 8), path, checksums=True)
    flip_a_bit_of(path, saved.weight)
    with pytest.raises(ValueError, match=r"'weight' of .* is damaged"):
        devbuf.torch.load_into(Lenient(8, 8), path)


def test_a_backward_pass_sees_that_the_weights_changed(path):
    devbuf.torch.save(Net(1), path)
    loss = (net := Net(2))().square().sum()
    devbuf.torch.load_into(net, path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_training_goes_on_as_if_unbroken(tmp_path, where):
    def begin(seed):
        net = Net(seed).to(where)
        return net, torch.optim.AdamW(net.parameters(), 0.01)

    def train(net, optimizer, steps):
        for step in steps:
            torch.manual_seed(step)
            optimizer.zero_grad()
            (loss := net().square().mean()).backward()
            optimizer.step()
            yield loss.item()

    unbroken = list(train(*begin(0), range(6)))
    net, optimizer = begin(0)
    losses = list(train(net, optimizer, range(3)))
    devbuf.torch.save(net, tmp_path / "model.safetensors", checksums=True)
    devbuf.torch.save(saved := copy.deepcopy(optimizer.state_dict()), tmp_path / "optimizer.pt")
    assert facts(stock_load(tmp_path / "optimizer.pt")) == facts(saved)
    net, optimizer = begin(1)
    devbuf.torch.load_into(net, tmp_path / "model.safetensors")
    optimizer.load_state_dict(devbuf.torch.load(tmp_path / "optimizer.pt"))
    assert losses + list(train(net, optimizer, range(3, 6))) == unbroken
