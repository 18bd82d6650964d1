"""Random programs against a model that orders only what the promises leave to the caller.

The model applies each call at once. The test driver runs it as late as it may, so a missing wait or
hold shows as a wrong byte or a fault. `--examples N --timeout 0` makes the run longer.
"""

import dataclasses
import gc
import mmap
import textwrap

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import devbuf
from support import KINDS, ON_TEST_DRIVER, eventually, noise, python, zeros
from support.driver import ForeignStream
from support.producers import CudaArray

# Few sizes, so that freed blocks are soon reused; the last two are staged.
sizes = st.sampled_from([96, 96, 96, 4800, 4800, 48_000, 300_000])
kinds = st.sampled_from([*KINDS, "device", "pinned"])
choices = st.integers(0, 255)


@dataclasses.dataclass(frozen=True, eq=False)
class Handle:
    """An operand, and where its bytes are in the model."""

    operand: object
    shadow: np.ndarray  # the whole allocation
    where: range
    tracked: bool = True  # a Buffer or a view of one, as promise 1 has it

    def __len__(self):
        return len(self.where)

    def __getitem__(self, key):
        whole = self.operand
        if not isinstance(whole, devbuf.Buffer) or key.step not in (None, 1):
            whole = devbuf.asarray(whole)
        return dataclasses.replace(self, operand=whole[key], where=self.where[key])

    @property
    def model(self):
        return self.shadow[self.where.start :: self.where.step][: len(self)]

    def part(self, size, choice):
        start = (0, len(self) - size, choice % (len(self) - size + 1))[choice % 3]
        return self if size == len(self) else self[start : start + size]


@dataclasses.dataclass(frozen=True, eq=False)
class Access:
    """Bytes that queued work uses. It refers to no operand, and so keeps nothing alive."""

    shadow: np.ndarray
    low: int
    high: int
    writes: bool
    tracked: bool

    @classmethod
    def of(cls, handle, writes):
        ends = handle.where[0], handle.where[-1]
        return cls(handle.shadow, min(ends), max(ends), writes, handle.tracked)

    def conflicts(self, other):
        overlap = self.shadow is other.shadow and self.low <= other.high and other.low <= self.high
        return overlap and (self.writes or other.writes)


class Lane:
    """A stream, the accesses that may be pending on it, and those that it is known to follow."""

    def __init__(self, stream):
        self.stream, self.pending, self.follows = stream, [], set()

    def follow(self, other, by_event):
        self.stream.wait(other.stream.record() if by_event else other.stream)
        self.follows |= {*other.pending, *other.follows}

    def synchronize(self):
        self.stream.synchronize()
        self.pending.clear()


def try_to_pin(buffer):
    """A partial overlap with another pin gives a plain second handle."""
    try:
        return devbuf.Buffer.pin(buffer)
    except ValueError as error:
        assert "pinned already" in str(error) and buffer.kind == "host"
    return buffer[:]


def closes(mapping):
    try:
        mapping.close()
    except BufferError:
        return False
    return True


class Program(RuleBasedStateMachine):
    def __init__(self, devices, mappings):
        super().__init__()
        self.devices, self.handles, self.mappings, self.serial = devices, [], mappings, 0
        streams = [devbuf.Stream(device) for device in (devices[0], *devices, devices[-1])]
        self.batches = []
        self.foreign = ForeignStream() if devices[0].is_cuda else None
        if self.foreign:
            assert streams[1].handle
            streams += [devbuf.Stream.wrap(self.foreign), devbuf.Stream.wrap(0, devices[-1])]
        self.lanes = [Lane(stream) for stream in streams]

    def pick(self, choice, test=lambda _: True):
        """Small choices are recent handles."""
        fitting = [it for it in reversed(self.handles) if test(it)]
        return fitting[choice % len(fitting)] if fitting else self.allocate(96, "host", 0)

    def pick_buffer(self, choice, kinds=KINDS):
        return self.pick(
            choice, lambda it: isinstance(it.operand, devbuf.Buffer) and it.operand.kind in kinds
        )

    def keep(self, handle):
        self.handles.append(handle)
        return handle

    def fresh_bytes(self, size):
        self.serial += 1
        return np.frombuffer(bytearray(noise(size, self.serial)), np.uint8)

    def order(self, choice, dsts=(), srcs=()):
        """Does the caller's share of the ordering, and returns the stream for the call."""
        lane = None if choice is None else [*self.lanes, None][choice % (len(self.lanes) + 1)]
        accesses = [Access.of(it, True) for it in dsts if len(it)]
        accesses += [Access.of(it, False) for it in srcs if len(it)]
        for other in self.lanes:
            pairs = [(a, b) for a in other.pending for b in accesses if a.conflicts(b)]
            if lane is None:
                if not all(a.tracked and b.tracked for a, b in pairs):
                    other.synchronize()
            elif other is not lane and any(a not in lane.follows for a, _ in pairs):
                lane.follow(other, by_event=choice // 8 % 2)
        if lane is None:
            return None
        lane.pending += accesses
        return lane.stream

    def check(self, handle):
        seen = np.zeros(len(handle), np.uint8)
        devbuf.copy(seen, handle.operand, stream=self.order(None, srcs=[handle]))
        np.testing.assert_array_equal(seen, handle.model)

    @initialize(first=st.lists(st.tuples(sizes, kinds, choices), min_size=3, max_size=3))
    def begin(self, first):
        for arguments in first:
            self.allocate(*arguments)

    def allocate(self, size, kind, choice):
        """Writes it at once on a stream of its own, which any work on a former life would miss."""
        device = self.devices[choice % len(self.devices)]
        buffer, shadow = devbuf.Buffer(size, device, kind=kind), self.fresh_bytes(size)
        stream = devbuf.Stream(device)
        buffer.copy_from(shadow, stream=stream)
        stream.synchronize()
        return self.keep(Handle(buffer, shadow, range(size)))

    @rule(size=sizes, kind=kinds, choice=choices)
    def add_buffer(self, size, kind, choice):
        self.allocate(size, kind, choice)

    @rule(size=sizes, how=st.sampled_from([devbuf.Buffer.wrap, devbuf.Buffer.pin, memoryview]))
    def add_mapping(self, size, how):
        mapping, shadow = mmap.mmap(-1, size), self.fresh_bytes(size)
        mapping[:] = shadow.tobytes()
        self.mappings.append(mapping)
        self.keep(Handle(how(mapping), shadow, range(size), tracked=how is not memoryview))

    @rule(which=choices, start=choices, eighths=st.integers(0, 8))
    def slice(self, which, start, eighths):
        whole = self.pick(which)
        self.keep(whole.part(len(whole) * eighths // 8, start))

    @rule(which=choices, step=st.sampled_from([-1, 2, -3]))
    def stride(self, which, step):
        self.keep(self.pick(which, len)[::step])

    @rule(which=choices)
    def wrap(self, which):
        whole = self.pick(which, lambda it: it.where.step == 1)
        self.keep(dataclasses.replace(whole, operand=devbuf.Buffer.wrap(whole.operand)))

    @rule(which=choices)
    def pin(self, which):
        whole = self.pick_buffer(which, ["host", "pinned"])
        self.keep(dataclasses.replace(whole, operand=try_to_pin(whole.operand)))

    @rule(which=choices, width=st.sampled_from([1, 2, 3, 4, 16]), lane=choices)
    def fill(self, which, width, lane):
        dst = self.pick(which)
        pattern = self.fresh_bytes(width if len(dst) % width == 0 else 1)
        devbuf.fill(dst.operand, pattern.tobytes(), stream=self.order(lane, [dst]))
        dst.model[:] = np.resize(pattern, len(dst))

    @rule(to=choices, source=choices, start=choices, lane=choices)
    def copy(self, to, source, start, lane):
        dst, src = self.pick(to), self.pick(source + 1)
        dst, src = (it.part(min(len(dst), len(src)), start) for it in (dst, src))
        devbuf.copy(dst.operand, src.operand, stream=self.order(lane, [dst], [src]))
        dst.model[:] = src.model.copy()

    @rule(to=choices, kind=kinds, lane=choices)
    def copy_from_a_temporary(self, to, kind, lane):
        dst = self.pick(to)
        src = self.allocate(len(dst), kind, to)
        devbuf.copy(dst.operand, src.operand, stream=self.order(lane, [dst], [src]))
        dst.model[:] = src.model
        self.handles.pop().operand.close()
        self.allocate(len(dst), kind, to)

    @rule(which=choices, other=choices, writes=st.booleans(), lane=choices)
    def copy_under_a_temporary_pin(self, which, other, writes, lane):
        """The operand is not the pin, so only its address says that the pin must be held."""
        host, other = self.pick_buffer(which, ["host"]), self.pick(other)
        dst, src = (it.part(min(len(host), len(other)), 0) for it in (other, host))
        dst, src = (src, dst) if writes else (dst, src)
        with try_to_pin(host.operand):
            devbuf.copy(dst.operand, src.operand, stream=self.order(lane, [dst], [src]))
        dst.model[:] = src.model.copy()

    @rule(which=choices, lane=choices)
    def upload(self, which, lane):
        dst = self.pick(which)
        data = self.fresh_bytes(len(dst))
        devbuf.copy(dst.operand, data, stream=self.order(lane, [dst]))
        dst.model[:], data[:] = data, 0

    @rule(which=choices, lane=choices)
    def download(self, which, lane):
        src = self.pick(which)
        seen = np.zeros(len(src), np.uint8)
        devbuf.copy(seen, src.operand, stream=self.order(lane, srcs=[src]))
        np.testing.assert_array_equal(seen, src.model)

    @rule(
        call=st.sampled_from(["gather", "scatter", "copy_batch"]),
        which=choices,
        others=st.lists(choices, min_size=1, max_size=3),
        count=st.sampled_from([1, 2, 5, 70]),
        lane=choices,
    )
    def batch(self, call, which, others, count, lane):
        whole = self.pick(which, lambda it: it.where.step == 1)
        others = [self.pick(it, lambda it: it.shadow is not whole.shadow) for it in others]
        others = list({id(it.shadow): it for it in others}.values())  # so that no pieces overlap
        size = min(map(len, [whole, *others])) // count
        parts = [whole[i * size : (i + 1) * size] for i in range(count)]
        pieces = [others[i % len(others)][i * size : (i + 1) * size] for i in range(count)][::-1]
        dsts, srcs = (pieces, parts) if call == "scatter" else (parts, pieces)
        used = [it[: count * size] for it in (whole, *others)]
        stream = self.order(lane, *(used[1:], used[:1])[:: 1 if call == "scatter" else -1])
        getattr(devbuf, call)(
            whole.operand if call == "gather" else [it.operand for it in dsts],
            whole.operand if call == "scatter" else [it.operand for it in srcs],
            stream=stream,
        )
        for dst, src in zip(dsts, srcs):
            dst.model[:] = src.model

    @rule(to=choices, source=choices, count=st.sampled_from([1, 3, 40]), lane=choices)
    def prepare(self, to, source, count, lane):
        """The last of the destination's parts is filled."""
        dst = self.pick(to)
        src = self.pick(source, lambda it: it.shadow is not dst.shadow)
        size = min(len(dst), len(src)) // (count + 1)
        dsts, srcs = (
            [it[i * size : (i + 1) * size] for i in range(count + 1)] for it in (dst, src)
        )
        value, srcs = int(self.fresh_bytes(1)[0]), srcs[:0:-1]
        operands = ([it.operand for it in side] for side in (dsts[:-1], srcs))
        batch = devbuf.Batch(*operands, fills=[(dsts[-1].operand, value)])
        # The model keeps no operand, so only the Batch keeps the memory.
        dsts, srcs = (
            [dataclasses.replace(it, operand=None) for it in side] for side in (dsts, srcs)
        )
        self.batches.append((batch, dsts, srcs, value))
        self.run_batch(-1, False, lane)

    @rule(which=choices, closing=st.booleans(), lane=choices)
    def run_batch(self, which, closing, lane):
        if not self.batches:
            return
        batch, dsts, srcs, value = self.batches[which % len(self.batches)]
        batch.run(stream=self.order(lane, dsts, srcs))
        for dst, src in zip(dsts, srcs):
            dst.model[:] = src.model
        dsts[-1].model[:] = value
        if closing:
            self.batches.pop(which % len(self.batches))[0].close()

    @rule(to=choices, source=choices, order=st.permutations(range(4)), lane=choices)
    def copy_blocks(self, to, source, order, lane):
        dst, src = self.pick_buffer(to), self.pick_buffer(source + 1)
        size = min(len(dst), len(src)) // 4
        dst, src = dst[: 4 * size], src[len(src) - 4 * size :]
        if size == 0 or Access.of(dst, True).conflicts(Access.of(src, False)):
            return
        blocks = [it.operand.view("uint8", (4, size)) for it in (dst, src)]
        stream = self.order(lane, [dst], [src])
        devbuf.copy_blocks(blocks[0], order[:3], blocks[1], order[1:], stream=stream)
        dst.model.reshape(4, size)[order[:3]] = src.model.reshape(4, size)[order[1:]]

    @rule(which=choices)
    def export_to_the_host(self, which):
        whole = self.pick_buffer(which, ["host", "pinned", "managed"])
        self.order(None, srcs=[whole])
        view = memoryview(whole.operand)
        assert view == whole.model.tobytes()
        self.keep(Handle(view, whole.shadow, whole.where, tracked=False))

    @rule(which=choices, dlpack=st.booleans())
    def export_to_a_consumer(self, which, dlpack):
        whole = self.pick_buffer(which, ["device", "managed"])
        buffer = whole.operand
        self.order(None, srcs=[whole])
        on_first_gpu = buffer.device.is_cuda and buffer.device == self.devices[0]
        if dlpack or not buffer.device.is_cuda:
            consumer = self.foreign
            keywords = {"stream": consumer.handle} if on_first_gpu else {}
            exported = devbuf.Array(buffer.__dlpack__(**keywords))
        else:
            exported = CudaArray(buffer, **buffer.__cuda_array_interface__)
            consumer = ForeignStream(exported.keys["stream"] or self.foreign.handle)
        if on_first_gpu and len(whole):
            seen = devbuf.Buffer(len(whole), buffer.device)
            consumer.memcpy(seen.ptr, buffer.ptr, len(whole))
            consumer.synchronize()
            assert seen.tobytes() == whole.model.tobytes()
        self.keep(Handle(exported, whole.shadow, whole.where, tracked=False))

    @rule(which=choices, lane=st.none() | choices)
    def close(self, which, lane):
        handle = self.pick_buffer(which)
        self.handles = [it for it in self.handles if it.operand is not handle.operand]
        handle.operand.close(self.order(lane))
        with pytest.raises(ValueError, match="closed"):
            handle.operand.fill(0)

    @rule(which=choices)
    def drop(self, which):
        shadow = self.pick(which).shadow
        self.handles = [it for it in self.handles if it.shadow is not shadow]

    @rule(which=choices)
    def drop_one_handle(self, which):
        self.handles.remove(self.pick(which))

    @rule(trim=st.booleans())
    def collect(self, trim):
        gc.collect(1)
        for device in self.devices * trim:
            device.trim()

    @rule(which=choices, how=st.sampled_from(["stream", "event", "poll"]))
    def wait(self, which, how):
        lane = self.lanes[which % len(self.lanes)]
        if how != "poll":
            (lane.stream if how == "stream" else lane.stream.record()).synchronize()
        if how != "poll" or lane.stream.done:
            lane.pending.clear()

    @rule(which=choices)
    def read(self, which):
        self.check(self.pick(which))

    def teardown(self):
        try:
            while self.handles:
                self.check(self.handles.pop())
        finally:
            self.batches.clear()
            for lane in self.lanes:
                lane.synchronize()
            if self.foreign:
                self.foreign.destroy()


def test_random_programs_agree_with_the_model(device, monkeypatch):
    monkeypatch.setenv("DEVBUF_DEVICE", str(device))
    devices = list(devbuf.devices()[:2]) if device.is_cuda else [device]
    mappings = []

    def all_released():
        for each in devices:
            each.trim()
        return all(map(closes, mappings))

    late = device.is_cuda and ON_TEST_DRIVER  # which finds the most, and so gets the most
    examples = max(hypothesis.settings().max_examples // (1 if late else 4), 1)
    settings = hypothesis.settings(max_examples=examples, stateful_step_count=40)
    run_state_machine_as_test(lambda: Program(devices, mappings), settings=settings)
    gc.collect()
    assert eventually(all_released)


def test_driver_runs_work_late_and_streams_out_of_order(driver, gpu):
    first, second, buffer = ForeignStream(), ForeignStream(), zeros(1, gpu, "pinned")
    seen = memoryview(buffer)
    first.memset(buffer.ptr, 1, 1)
    second.memset(buffer.ptr, 2, 1)
    assert seen[0] == 0
    second.synchronize()
    assert seen[0] == 2
    first.synchronize()
    assert seen[0] == 1
    first.destroy()
    second.destroy()


@pytest.mark.parametrize("kind", ["device", "pinned", "managed"])
def test_driver_faults_on_memory_freed_under_queued_work(driver, kind):
    code = f"""
        import devbuf
        from support.driver import ForeignStream
        stream, buffer = ForeignStream(), devbuf.Buffer(64, kind="{kind}")
        stream.memset(buffer.ptr, 1, 64)
        buffer.close()
        devbuf.default_device().trim()
        stream.synchronize()
    """
    assert "cuStreamSynchronize returned 700" in python("-c", textwrap.dedent(code)).stderr
