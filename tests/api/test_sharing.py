"""Shareable Buffers, and the two ways to hand one over."""

import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import devbuf
from devbuf import Buffer
from support import MIB, PATIENCE, holding, noise, output_of
from support.driver import Gate
from support.sharing import SHARED_KINDS, Peer, put_new_and_answer_slowly, shared, swap

DATA = noise(1024)


@pytest.fixture(params=SHARED_KINDS)
def kind(request):
    return request.param


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


def test_only_shareable_memory_says_so(device, kind):
    buffer, plain = shared(DATA, device, kind), holding(DATA, device, kind)
    assert (buffer.kind, buffer.device, buffer.tobytes()) == (plain.kind, plain.device, DATA)
    assert buffer.shareable and buffer[1:2].shareable and Buffer.wrap(buffer.view("f4")).shareable
    assert not plain.shareable and not buffer.copy_to().shareable
    assert "shareable" in repr(buffer)
    with pytest.raises(ValueError, match="not made with shareable=True"):
        plain.share()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kind": "managed"}, "managed memory cannot"), ({"suspendable": True}, "cannot be both")],
)
def test_what_cannot_be_shared_is_refused(device, options, message):
    with pytest.raises(ValueError, match=message):
        Buffer(8, device, shareable=True, **options)


@pytest.mark.parametrize("size", [1 << 50, (1 << 63) - 1])
def test_more_than_there_is_is_refused(device, kind, size):
    with pytest.raises(devbuf.OutOfMemoryError):
        Buffer(size, device, kind=kind, shareable=True)


def test_an_unrelated_process_reads_and_writes_each_kind(device):
    with Peer() as peer:
        for kind in SHARED_KINDS:
            buffer = shared(noise(5 * MIB + 3), device, kind)
            whole, part = buffer.share(), buffer[-9:-1].share()
            assert peer(f"it = Buffer.attach({whole!r})") is None
            facts = peer("it.nbytes, it.kind, str(it.device), it.shareable")
            assert facts == (buffer.nbytes, buffer.kind, str(buffer.device), True)
            assert peer(f"swap(Buffer.attach({part!r}), 7)")[0] == noise(5 * MIB + 3)[-9:-1]
            assert buffer[-10:].tobytes()[1:-1] == peer("it[-9:-1].tobytes()") == b"\7" * 8
            # What is attached outlives the original, and can be passed on.
            buffer.close()
            assert Buffer.attach(peer("it.share()"))[-9:-1].tobytes() == b"\7" * 8


def test_a_process_maps_an_allocation_once(device, kind):
    """Otherwise devbuf could not see that two Buffers overlap."""
    buffer = shared(DATA, device, kind)
    again = Buffer.attach(buffer.share())
    assert again.ptr == buffer.ptr == sent(buffer).ptr
    devbuf.copy(again[1:], buffer[:-1])
    assert buffer.tobytes() == DATA[:1] + DATA[:-1]


def test_no_bytes_can_be_shared_too(device, kind):
    empty, buffer = Buffer(0, device, kind=kind, shareable=True), shared(DATA, device, kind)
    for each in (empty, buffer[len(DATA) :]):
        assert Buffer.attach(each.share()).tobytes() == sent(each).tobytes() == b""


def test_a_token_works_until_its_buffer_is_closed(device, kind):
    buffer = shared(DATA, device, kind)
    part = buffer[:8]
    token, of_part, of_other = buffer.share(), part.share(), buffer[8:16].share()
    assert buffer.share() == token
    attached = [Buffer.attach(it) for it in (token, f" {token}\r\n", of_part)]
    attached.pop(0).close()
    buffer[:].close()
    part.close()
    assert Buffer.attach(token).tobytes() == DATA
    assert Buffer.attach(of_other).tobytes() == DATA[8:16]
    for stale in (of_part, token, of_other):
        with pytest.raises(ValueError, match="has been closed"):
            Buffer.attach(stale)
        buffer.close()
    assert [it.tobytes() for it in attached] == [DATA, DATA[:8]]
    with pytest.raises(ValueError, match="closed"):
        buffer.share()


def test_a_token_does_not_keep_the_memory():
    with pytest.raises(ValueError, match="closed or dropped"):
        Buffer.attach(shared(DATA, "cpu").share())


@given(st.data())
def test_a_damaged_token_gives_no_access_and_shows_no_secret(data):
    buffer = shared(DATA, "cpu")
    token = buffer.share()
    at = data.draw(st.integers(0, len(token) - 1))
    other = data.draw(
        st.sampled_from(["", "0", "f", "-", "é", "\0", "00"]).filter(token[at].__ne__)
    )
    with pytest.raises(ValueError, match=r"token|has ended") as caught:
        Buffer.attach(token[:at] + other + token[at + 1 :])
    shown = repr([caught.value, caught.value.__context__, buffer])
    assert token[-8:] not in shown and token[-32:-24] not in shown


@pytest.mark.parametrize("token", [None, b"devbuf1", 3])
def test_a_token_is_a_str(token):
    with pytest.raises(TypeError, match="the str that share"):
        Buffer.attach(token)


@pytest.mark.parametrize("hand_over", [sent, lambda it: Buffer.attach(it.share())])
@pytest.mark.parametrize("kind", ["device", "pinned"])
def test_handing_over_comes_after_queued_work(gpu, kind, hand_over):
    buffer, stream = shared(DATA, gpu, kind), devbuf.Stream(gpu)
    with Gate(stream) as gate:
        buffer[:8].fill(7, stream=stream)
        hand_over(buffer[8:])
        gate.open_soon()
        hand_over(buffer)
        assert gate.is_open


def test_views_arrive_as_they_were_sent(device, kind):
    buffer = shared(DATA, device, kind)
    table = buffer[16:].view("bfloat16", (4, -1))
    views = [buffer[3:9], devbuf.Array(buffer), table, table.T[::-2, 1:], table[1, 2], table[:0]]
    views += [buffer.view(">i4"), buffer.view("datetime64[ms]"), buffer.view("V16")]
    names = ["ptr", "nbytes", "kind", "device", "readonly", "dtype", "shape", "strides"]
    for before, after in zip(views, sent(views)):
        assert type(after) is type(before)
        assert [getattr(after, it, 0) for it in names] == [getattr(before, it, 0) for it in names]


def test_many_views_of_one_buffer_take_one_handle():
    buffer = shared(DATA, "cpu")
    stored = bytes(ForkingPickler.dumps([buffer[i : i + 4].view("f4") for i in range(0, 1024, 4)]))
    assert stored.count(b"devbuf1-") == 1
    assert b"".join(map(bytes, pickle.loads(stored))) == DATA


def test_a_handle_keeps_the_memory_until_it_is_received_once(device, kind):
    stored = ForkingPickler.dumps(shared(DATA, device, kind))
    assert pickle.loads(stored).tobytes() == DATA
    with pytest.raises(ValueError, match="received before"):
        pickle.loads(stored)


def test_closing_the_buffer_or_its_last_slice_revokes_a_handle():
    buffer, last = shared(DATA, "cpu"), shared(DATA, "cpu")[:8]
    stored = [ForkingPickler.dumps(it) for it in (buffer.view("u1"), buffer[:4], last)]
    buffer[:4].close()
    assert pickle.loads(stored.pop(1)).tobytes() == DATA[:4]
    buffer.close()
    last.close()
    for each in stored:
        with pytest.raises(ValueError, match="sender has closed"):
            pickle.loads(each)


def test_closing_what_is_unreceived_revokes_only_the_handles_that_it_stood_for(device, kind):
    def listed():
        return [it for it in devbuf.unreceived() if it.ptr == buffer.ptr]

    buffer = shared(DATA, device, kind)
    token = buffer.share()
    assert sent(buffer).tobytes() == DATA and listed() == []
    stored = [ForkingPickler.dumps(it) for it in (buffer[8:], buffer.view("f4"))]
    (whole,) = listed()
    assert (whole.kind, whole.device) == (buffer.kind, buffer.device)
    assert whole[: len(DATA)].tobytes() == DATA
    later = ForkingPickler.dumps(buffer)
    whole.close()
    for each in stored:
        with pytest.raises(ValueError, match="sender has closed"):
            pickle.loads(each)
    assert pickle.loads(later).tobytes() == Buffer.attach(token).tobytes() == DATA
    assert listed() == []


def test_a_received_handle_is_not_listed_however_slow_the_senders_thread_is(monkeypatch):
    buffer, looked = shared(DATA, "cpu"), threading.Event()
    withdraw = devbuf._handover.withdraw

    def withdraw_late(secret):
        looked.wait(PATIENCE)
        withdraw(secret)

    monkeypatch.setattr(devbuf._handover, "withdraw", withdraw_late)
    try:
        assert sent(buffer).tobytes() == DATA
        assert buffer.ptr not in [it.ptr for it in devbuf.unreceived()]
    finally:
        looked.set()


@pytest.mark.parametrize("protocol", [2, 5])
def test_plain_pickle_stores_the_bytes_and_no_token(device, kind, protocol):
    buffer = shared(DATA, device, kind)
    stored = pickle.dumps([buffer, buffer.view("u1")], protocol)
    buffer.close()
    loaded, array = pickle.loads(stored)
    assert b"devbuf1" not in stored and not loaded.shareable
    assert loaded.tobytes() == Buffer.wrap(array).tobytes() == DATA


def test_other_memory_still_travels_as_a_copy(device):
    shared(DATA, "cpu")
    buffer = holding(DATA, device)
    copies = sent([buffer, buffer.view("u1")])
    buffer.fill(0)
    assert [Buffer.wrap(it).tobytes() for it in copies] == [DATA, DATA]


def test_a_pool_works_on_each_kind_in_place(device):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for kind in SHARED_KINDS:
            buffer = shared(DATA, device, kind)
            odd = buffer.view("u1")[1::2]
            assert pool.submit(swap, odd, 0).result() == (DATA[1::2], buffer.kind)
            assert (buffer.tobytes()[::2], buffer.tobytes()[1::2]) == (DATA[::2], bytes(512))
            assert pool.submit(shared, DATA, device, kind).result().tobytes() == DATA


@pytest.mark.parametrize(
    "method", [pytest.param("fork", marks=pytest.mark.forks_among_threads), "forkserver", "spawn"]
)
def test_each_start_method(method):
    assert output_of(f"from support.sharing import hand_over_by; hand_over_by({method!r})") == ""


def test_a_worker_that_ends_finishes_the_answer_that_it_has_begun():
    context = multiprocessing.get_context("spawn")
    outbox = context.Queue()
    worker = context.Process(target=put_new_and_answer_slowly, args=(outbox, DATA))
    worker.start()
    assert outbox.get(timeout=PATIENCE).tobytes() == DATA
    worker.join()


@pytest.mark.starts_programs
def test_a_data_loader_carries_buffers():
    pytest.importorskip("torch")
    code = """
        import torch
        from support.sharing import shared
        collate = lambda items: shared(bytes(items), "cpu").view("u1", (2, 2))
        loader = torch.utils.data.DataLoader(range(8), 4, num_workers=1, collate_fn=collate)
        print([(torch.from_dlpack(it).tolist(), it.obj.shareable) for it in loader])
    """
    assert output_of(code) == "[([[0, 1], [2, 3]], True), ([[4, 5], [6, 7]], True)]"


def test_pinned_memory_is_pinned_by_its_first_use_with_a_gpu(gpu):
    buffer = shared(DATA, gpu, "pinned")
    with Peer() as peer:
        peer(f"import numpy; it = Buffer.attach({buffer.share()!r})")
        peer("numpy.asarray(it)[:2] = 1")
        peer("it[2:4].fill(2)")
        assert peer("it.kind, it.view('u1').kind, has_driver()") == ("pinned", "pinned", False)
        assert peer("it.copy_to(Buffer(len(it), 0)).tobytes()") == b"\1\1\2\2" + DATA[4:]
        assert peer("devbuf.Device(0).stats()['pinned']['in_use']") >= len(DATA)
    assert np.asarray(buffer)[:4].tolist() == [1, 1, 2, 2]


def test_gpus_are_matched_by_uuid(driver):
    buffers = [shared(DATA, 0), shared(DATA, 1), shared(DATA, 0, "pinned")]
    hidden, seen, pinned = (f"Buffer.attach({it.share()!r})" for it in buffers)
    with Peer(CUDA_VISIBLE_DEVICES="1") as peer:
        assert peer(f"str({seen}.device), {seen}.tobytes()") == ("cuda:0", DATA)
        assert peer(f"str({pinned}.device), {pinned}.tobytes()") == ("cuda:0", DATA)
        assert "cannot see; add it to CUDA_VISIBLE_DEVICES" in peer(hidden)


def test_a_gpu_without_the_virtual_memory_calls_says_so(driver):
    with Peer(TEST_DRIVER_MAPPINGS="0") as peer:
        for feature in ("shareable", "suspendable"):
            message = peer(f"Buffer(8, 0, {feature}=True)")
            assert f"{feature} memory on cuda:0" in message and "NOT_SUPPORTED" in message


def test_a_share_that_another_overtakes_gives_the_same_token(monkeypatch):
    whole = devbuf.Buffer(8, "cpu", shareable=True)
    part, offer, tokens = whole[:4], devbuf._sharing.Allocation.share, []

    def overtaken(*arguments):
        monkeypatch.undo()
        tokens.extend([offer(*arguments), part.share()])
        return tokens[0]

    monkeypatch.setattr(devbuf._sharing.Allocation, "share", overtaken)
    assert part.share() == tokens[1] != tokens[0]
    part.close()
    for token in tokens:
        with pytest.raises(ValueError, match="closed"):
            devbuf.Buffer.attach(token)


def test_an_interrupted_close_is_closed_and_can_be_repeated(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    buffer = devbuf.Buffer(4, "cpu", shareable=True)
    token, part = buffer.share(), buffer[:2]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(devbuf._sharing.Allocation, "revoke_all", interrupt)
        buffer.close()
    with pytest.raises(ValueError, match="closed"):
        devbuf.copy(buffer, b"abcd")
    buffer.close()
    with pytest.raises(ValueError, match="closed"):
        devbuf.Buffer.attach(token)
    assert part.shareable


def test_an_address_is_shareable_only_inside_its_shareable_owner():
    owner, other = devbuf.Buffer(8, "cpu", shareable=True), devbuf.Buffer(8, "cpu")
    assert devbuf.Buffer.from_address(owner.ptr + 4, 4, owner=owner).shareable
    assert not devbuf.Buffer.from_address(other.ptr, 4, owner=owner).shareable
