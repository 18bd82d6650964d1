"""devbuf.torch.save and to, beside torch.save, the safetensors library and `.to()`."""

import collections.abc
import copy
import random
import zipfile

import pytest

import devbuf
from support import MIB

torch = pytest.importorskip("torch")

from torch import nn

import devbuf.torch
from devbuf.torch import _mover, _to, _zips
from support.torch_objects import (
    DTYPES,
    Net,
    Point,
    each_tensor,
    facts,
    filled,
    random_nest,
    state_of,
    stock_load,
)


@pytest.fixture
def small_counts(monkeypatch):
    """Sends small conversions on the host the way that tensors go between devices."""
    monkeypatch.setattr(_to, "CONVERTED_MIN_BYTES", 0)
    monkeypatch.setattr(_to, "AHEAD_BYTES", 400)
    monkeypatch.setattr(_mover, "THREAD_MIN_BYTES", 1)


def test_a_saved_nest_is_what_torch_save_writes(tmp_path, where):
    ours, theirs = tmp_path / "ours.pt", tmp_path / "theirs.pt"
    for seed in range(30):
        devbuf.torch.save(obj := random_nest(seed, where), ours, sync=False)
        torch.save(obj, theirs)
        expected = facts(stock_load(theirs))
        assert facts(stock_load(ours)) == facts(devbuf.torch.load(ours)) == expected, seed
        assert facts(torch.load(ours, mmap=True, weights_only=True), False) == facts(obj, False)
        with zipfile.ZipFile(ours) as mine, zipfile.ZipFile(theirs) as other:
            assert mine.testzip() is None
            for name in mine.namelist():
                assert mine.read(name) == other.read(name.replace("archive/", "theirs/"))


def test_storages_are_aligned_and_pytorch_knows_their_offsets(tmp_path):
    state = {"x" * i: torch.arange(i + 1, dtype=torch.uint8) for i in range(70)}
    devbuf.torch.save(state, path := tmp_path / "a.pt")
    data = path.read_bytes()
    assert all(it.data_ptr() % 64 == 0 for it in torch.load(path, mmap=True).values())
    for name, it in stock_load(path, "meta").items():
        if (start := getattr(it.untyped_storage(), "_checkpoint_offset", None)) is not None:
            assert list(data[start : start + it.numel()]) == state[name].tolist()


def test_a_zip_of_more_records_than_the_short_form_counts():
    data = devbuf.asarray(b"x")
    pieces = _zips.frame((str(i), data, 1) for i in range(66_000))
    file = devbuf.Buffer(sum(it.nbytes for it in pieces), "cpu")
    devbuf.gather(file, pieces)
    records = _zips.read_records(file)
    assert len(records) == 66_000 and records["65999"].data.tobytes() == b"x"


def test_a_module_is_saved_as_its_state_dict(tmp_path, where):
    reports = []
    net = Net().to(where)
    devbuf.torch.save(net, tmp_path / "a.pth", progress=lambda *it: reports.append(it))
    assert facts(stock_load(tmp_path / "a.pth")) == facts(net.state_dict())
    assert reports[-1][0] == reports[-1][1] > 0


def test_safetensors_files_have_the_librarys_bytes(tmp_path, where):
    library = pytest.importorskip("safetensors.torch")
    ours, theirs = tmp_path / "ours.safetensors", tmp_path / "theirs.safetensors"
    rng = random.Random(0)
    tensors = {
        str(it): filled(rng, (3, 4), it).to(where) for it in DTYPES if it != torch.complex128
    }
    devbuf.torch.save(tensors, ours, metadata={"format": "pt"})
    library.save_file(tensors, theirs, {"format": "pt"})
    assert ours.read_bytes() == theirs.read_bytes()
    devbuf.torch.save(net := Net(1).to(where), ours)
    library.save_model(net, str(theirs))
    assert ours.read_bytes() == theirs.read_bytes()
    devbuf.torch.save(net, ours, checksums=True)
    library.load_model(other := Net(2).to(where), ours)
    assert state_of(other) == state_of(net)


def test_safetensors_gets_the_values_of_views(tmp_path):
    whole = torch.rand(3, 4, dtype=torch.complex64)
    state = {"conjugate": whole.conj(), "turned": whole.T, "whole": whole}
    devbuf.torch.save(state, tmp_path / "a.safetensors")
    assert facts(devbuf.torch.load(tmp_path / "a.safetensors"), False) == facts(state, False)


@pytest.mark.parametrize("dtype", [None, "float16", "float64", "int32"])
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_to_of_random_nests(where, small_counts, dtype):
    dtype = dtype and getattr(torch, dtype)
    for seed in range(20):
        nest = random_nest(seed, where)
        for device in {"cpu", where}:
            expected = each_tensor(nest, lambda it, device=device: it.to(device, dtype))
            assert facts(devbuf.torch.to(nest, device, dtype=dtype)) == facts(expected), seed


def test_to_keeps_the_kind_of_each_container(where, small_counts):
    def nest(it):
        packed = nn.utils.rnn.PackedSequence(it, torch.tensor([2, 1]))
        return [
            Point(it, "y"),
            collections.defaultdict(list, a=it),
            collections.UserDict(b=[it]),
            packed,
        ]

    tensor = torch.rand(3)
    given = nest(tensor)
    got = devbuf.torch.to(given, where, dtype=torch.float16)
    assert facts(got, False) == facts(nest(tensor.to(where, torch.float16)), False)
    assert facts(given) == facts(nest(tensor)) and got[1].default_factory is list
    assert devbuf.torch.to(tensor, "cpu") is tensor


def test_gradients_flow_through_to(where, small_counts):
    leaf = torch.ones(3, requires_grad=True)
    devbuf.torch.to([leaf], where, dtype=torch.float64)[0].sum().backward()
    assert leaf.grad.tolist() == [1, 1, 1]

    def moved(it):
        return devbuf.torch.to(it, where, dtype=torch.float64)

    assert torch.vmap(moved)(torch.ones(2, 3)).sum() == 6


def busy_module():
    net = Net()
    net().sum().backward()
    net.convolution = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    net.recurrent, net.again = nn.GRU(2, 3), net.body
    net.head.register_buffer("shared", net.shift)
    net.register_buffer("sparse", torch.eye(3).to_sparse())
    net.register_buffer("part", torch.rand(4, 4)[:, :2])
    return net


@pytest.mark.parametrize("flag", [None, "swap", "overwrite"])
@pytest.mark.parametrize("dtype", [None, "bfloat16", "float64"])
def test_to_of_a_module(where, small_counts, request, dtype, flag):
    dtype = dtype and getattr(torch, dtype)
    ours, theirs = busy_module(), busy_module()
    if flag:
        del ours.recurrent, theirs.recurrent  # PyTorch 2.6 cannot swap its weights
        change = getattr(torch.__future__, f"set_{flag}_module_params_on_conversion")
        request.addfinalizer(lambda: change(False))
        change(True)
    weight, attributes = ours.embed.weight, set(vars(ours))
    for device, kind in [(where, dtype), ("cpu", None), ("meta", None)][: 2 if flag else 3]:
        assert devbuf.torch.to(ours, device, dtype=kind) is ours
        assert state_of(ours) == state_of(theirs.to(device, kind))
        assert (ours.embed.weight is weight) == (flag != "overwrite" and device != "meta")
    assert set(vars(ours)) == attributes


def test_to_moves_a_module_in_batches_and_frees_it_as_it_goes(where, monkeypatch):
    monkeypatch.setattr(_to, "AHEAD_BYTES", 6 * MIB)
    net = nn.ParameterList(torch.rand(MIB) for _ in range(10))
    expected = copy.deepcopy(net).to(where, torch.float16)
    olds = [torch.multiprocessing.reductions.StorageWeakRef(it.untyped_storage()) for it in net]
    both, add = [], _mover.Mover.add

    def note(*arguments):
        both.append(len(both) + 1 - sum(it.expired() for it in olds))
        add(*arguments)

    monkeypatch.setattr(_mover.Mover, "add", note)
    devbuf.torch.to(net, where, dtype=torch.float16)
    assert len(both) == 10 and max(both) == 3 and state_of(net) == state_of(expected)


def test_to_respects_a_modules_own_to(small_counts):
    class Fixed(nn.Linear):
        def to(self, device, dtype=None):
            if dtype is torch.float16:
                raise ValueError("it is quantised")
            return super().to(device, torch.float64)

    with pytest.raises(ValueError, match="it is quantised"):
        devbuf.torch.to(net := Fixed(2, 2), "cpu", dtype=torch.float16)
    assert devbuf.torch.to(net, "cpu", dtype=torch.bfloat16).weight.dtype is torch.float64
    with pytest.raises(TypeError, match="only accepts floating point"):
        devbuf.torch.to(Net(), "cpu", dtype=torch.int32)
    with pytest.raises(NotImplementedError, match="to_empty"):
        devbuf.torch.to(nn.Linear(2, 2, device="meta"), "cpu")


def test_to_respects_a_modules_own_apply_and_memory_format(where, small_counts):
    class Staying(nn.Linear):
        def _apply(self, convert):
            return self

    class Doubling(nn.Linear):
        def _apply(self, convert):
            self.weight.data.mul_(2)
            return super()._apply(convert)

    class Whole(nn.Sequential):
        def to(self, *arguments):
            return super().to(*arguments, memory_format=torch.channels_last)

    theirs = Whole(nn.Linear(2, 2), Staying(9, 9), Doubling(3, 3), nn.Conv2d(3, 4, 2))
    with devbuf.profile() as profile:
        ours = devbuf.torch.to(copy.deepcopy(theirs), where, dtype=torch.float16)
    assert state_of(ours) == state_of(theirs.to(where, torch.float16))
    assert 0 < sum(it.nbytes for it in profile.records) < theirs[1].weight.nbytes


def test_to_leaves_a_mapping_of_another_class_as_it_was(small_counts):
    class Wrapping(collections.abc.MutableMapping):
        def __init__(self, inner):
            self.inner = inner

        def __getitem__(self, key):
            return self.inner[key]

        def __setitem__(self, key, value):
            self.inner[key] = value

        def __iter__(self):
            return iter(self.inner)

        __delitem__ = __len__ = None

    given = Wrapping({"a": torch.ones(3)})
    assert devbuf.torch.to(given, "cpu", dtype=torch.float16)["a"].dtype is torch.float16
    assert given["a"].dtype is torch.float32


def test_to_comes_after_the_current_stream(real_gpu, small_counts):
    net = nn.Linear(64, 64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        torch.cuda._sleep(200_000_000)
        net.weight.fill_(3)
        devbuf.torch.to(net, "cpu")
    assert (net.weight == 3).all()
