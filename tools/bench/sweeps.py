"""The measurements behind src/core/base/tuning.hpp: a case under several thresholds."""

import mmap
import tempfile
from pathlib import Path

import numpy as np
from batches import block_cases
from checkpoint_files import llama_shapes
from job_checkpoint import Checkpoint, kv_on_disk
from layouts import IMAGES, PERMUTATIONS, copy_case, memory_for
from peers import noise

import devbuf
from devbuf._cli.cases import BATCH, GIB, KIB, MIB, holds, pair_case, size_name
from devbuf._cli.harness import Case

NEVER = 1 << 62


def varied(case, **choices):
    """Makes the sides devbuf's, once for each setting: {label: {threshold: value}}."""
    statement, case.sides, case.unchecked = case.sides["devbuf"], {}, {}
    for label, setting in {"as built": {}, **choices}.items():
        case.sides[f"devbuf {label}"] = statement
        case.settings[f"devbuf {label}"] = setting
    case.seconds = 0.02
    return case


def values_of(name, *values):
    return {f"{name}={'never' if value == NEVER else value}": {name: value} for value in values}


def staging(peers):
    data, back, buffer = noise(GIB), np.empty(GIB, np.uint8), devbuf.Buffer(GIB)
    for size in (16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB, GIB):
        for way, dst, src in [
            ("up", buffer[:size], data[:size]),
            ("down", back[:size], buffer[:size]),
        ]:
            choices = values_of(f"streaming_{way}_min", 0, NEVER)
            if size <= 64 * KIB:
                choices = values_of("direct_upload_max", 0, 64 * KIB) if way == "up" else {}
            elif size <= 4 * MIB:
                choices |= values_of("threaded_min", 0, NEVER) | values_of(
                    "chunk_min", 64 * KIB, MIB
                )
                choices |= values_of("grain_min", 8 * KIB, 64 * KIB)
            else:
                choices |= values_of("chunk_max", MIB, 2 * MIB) | values_of(
                    "ring_bytes", 8 * MIB, 16 * MIB
                )
                choices |= values_of("streaming_up_max", 0, NEVER)
            names = {**peers.names, "dst": dst, "src": src}
            case = peers.transfer(
                f"pageable {size_name(size)} {way}",
                names,
                {"devbuf": "devbuf.copy(dst, src, stream=s)"},
                dst,
                data[:size],
                burst=max(1, min(10, 64 * MIB // size)),
            )
            yield varied(case, **choices)


def new_pages(peers):
    """A download into memory that nothing has touched."""

    def mapping(size, advice):
        made = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        made.madvise(advice)
        return made

    data, buffer, made = noise(256 * MIB), devbuf.Buffer(256 * MIB), [None]
    buffer.copy_from(data)
    for size in (16 * MIB, 64 * MIB, 256 * MIB):
        for pages, advice in [("small", mmap.MADV_NOHUGEPAGE), ("huge", mmap.MADV_HUGEPAGE)]:
            case = Case(
                f"{size_name(size)} to new {pages} pages",
                {**peers.names, "src": buffer[:size], "made": made, "mapping": mapping},
                {"devbuf": "devbuf.copy(made[0], src)"},
                check=lambda size=size: holds(made[0], data[:size]),
                before=f"made[0] = mapping({size}, {advice})",
                nbytes=size,
            )
            yield varied(case, **values_of("fault_in_min", 0, NEVER))


def pieces(peers):
    """Piece size by count, by the driver alone and by the kernel alone."""
    choices = {
        "driver": {"bus_direct_min": 0, "local_direct_min": 0},
        "kernel": {
            "bus_direct_min": NEVER,
            "local_direct_min": NEVER,
            "bus_kernel_pieces": 1,
            "local_kernel_pieces": 1,
        },
    }
    for kinds in [("device", "pinned"), ("pinned", "device"), ("device", "device")]:
        for size in (256, 4 * KIB, 64 * KIB, MIB, 4 * MIB, 16 * MIB):
            for count in (1, 2, 4, 16, 256, 4096):
                if size * count <= 256 * MIB:
                    yield varied(
                        pair_case(peers, count, size, kinds, peers.waiting({"devbuf": BATCH})),
                        **choices,
                    )


def to_host(peers):
    """What the narrower launch towards the host costs, by piece size and total."""
    choices = {
        "narrow": {"to_host_piece_min": 0, "to_host_bytes_min": 0},
        "wide": {"to_host_piece_min": NEVER},
    }
    for size in (KIB, 2 * KIB, 4 * KIB, 32 * KIB):
        for total in (MIB, 8 * MIB, 32 * MIB):
            sides = peers.waiting({"devbuf": BATCH})
            case = pair_case(peers, total // size, size, ("pinned", "device"), sides)
            yield varied(case, **choices)


def kernels(peers):
    for case in block_cases(peers, 40, 8 * KIB, False):
        yield varied(
            case, **values_of("bus_blocks", 1, 2, 8, 16), **values_of("bus_tile", 2 * KIB, 4 * KIB)
        )
    case = pair_case(peers, 4096, 32 * KIB, ("device", "device"), peers.waiting({"devbuf": BATCH}))
    yield varied(case, **values_of("local_tile", 4 * KIB, 16 * KIB))
    buffer, pattern = devbuf.Buffer(GIB), noise(16)
    names = {**peers.names, "dst": buffer, "pattern": pattern.tobytes()}
    case = peers.transfer(
        "fill 1 GiB with 16 B",
        names,
        {"devbuf": "dst.fill(pattern, stream=s)"},
        buffer,
        np.tile(pattern, GIB // 16),
    )
    yield varied(case, **values_of("fill_blocks_per_sm", 8, 16, 32, 128, 256))
    pinned = devbuf.Buffer(256 * MIB, kind="pinned")
    pinned.copy_from(noise(len(pinned)))
    for row in (256, KIB, 4 * KIB, 64 * KIB):
        src, dst = pinned.view("uint8", (-1, 2 * row))[:, :row], buffer[: 128 * MIB]
        names = {**peers.names, "dst": dst, "src": src}
        case = peers.transfer(
            f"pinned rows of {size_name(row)} up",
            names,
            {"devbuf": "devbuf.copy(dst, src, stream=s)"},
            dst,
            np.asarray(src).ravel(),
        )
        yield varied(case, **values_of("pitched_row_min", 0, NEVER))


def layouts(peers):
    memory = memory_for(peers)
    tiles = {
        f"tiles of {tile // KIB} KiB, rows of {row}": {"tiled_tile": tile, "tiled_row": row}
        for tile in (8 * KIB, 16 * KIB, 32 * KIB)
        for row in (128, 256, 512)
    }
    boxes = values_of("host_box", 16 * KIB) | values_of("host_box_run", 128, 512)
    rounds = values_of("scratch_round", 8 * MIB)
    for name, layout in list(PERMUTATIONS.items())[:4]:
        yield varied(copy_case(peers, memory, name, "on the GPU", *layout), **tiles)
        yield varied(copy_case(peers, memory, name, "on the host", *layout), **boxes)
    for to in ("bfloat16", "float64"):
        case = copy_case(
            peers, memory, f"float32 as {to}", "on the GPU", (32 << 20,), "float32", (0,), to
        )
        yield varied(case, **values_of("convert_tile", KIB, 4 * KIB, 8 * KIB))
    for way in ("up from pageable memory", "up from pinned memory", "down to pinned memory"):
        threshold = f"{'pinned' if 'pinned' in way else 'staged'}_two_hops_min"
        for shape in [(1, 100, 100, 3), (2, 224, 224, 3), (16, 224, 224, 3), IMAGES[0]]:
            case = copy_case(peers, memory, f"{shape} to NCHW", way, shape, *IMAGES[1:])
            yield varied(case, **values_of(threshold, 0, NEVER), **rounds)


def files(peers):
    def ours(case, side="devbuf", **choices):
        case.sides, yardsticks = {"devbuf": case.sides[side]}, case.unchecked
        varied(case, **choices).unchecked = yardsticks
        return case

    with tempfile.TemporaryDirectory() as folder:
        model = Checkpoint(peers, "a model", llama_shapes(), Path(folder, "model"))
        choices = values_of("cached_segment", 512 * KIB, MIB) | values_of("readers_for_bus", 256)
        choices |= values_of("ring_bytes", 16 * MIB) | values_of("chunk_max", 2 * MIB)
        yield ours(model.loading("cached", {}), "devbuf load_into", **choices)
        yield ours(model.loading_columns(), **choices, **values_of("file_gap_max", 0, 4 * KIB))
        choices = values_of("files_at_once", 4) | values_of("file_stripe", 512 * KIB, 2 * MIB)
        yield ours(model.saving(False), "devbuf, in 8 shards", **choices)
        yield ours(model.saving(True), **values_of("direct_write_max", MIB, 2 * MIB))

        cold = model.loading("cold", {}, warm_up=False, samples=2)
        cold.before += "; evict(paths)"
        cold.unchecked = {"C direct pread": "plain.read(paths, direct=True)"}
        choices = values_of("cold_segment", 4 * MIB) | values_of("ring_bytes", 64 * MIB)
        yield ours(cold, "devbuf load_into", **choices)
        for case in kv_on_disk(peers, Path(folder)):
            yield ours(case, **choices)
