"""safetensors files, written and read here without devbuf."""

import json

import numpy as np

from support import noise
from support.conversions import dtype_of, read

CODES = {"bool": "BOOL", "uint8": "U8", "int16": "I16", "int64": "I64", "float16": "F16"}
CODES |= {"bfloat16": "BF16", "float32": "F32"}
INDEX = "model.safetensors.index.json"


def tensor(dtype, *shape, seed=0):
    """Finite values, so that == compares them."""
    values = np.frombuffer(noise(int(np.prod(shape)), seed), "u1") // 2
    return values.astype(dtype_of(dtype)).reshape(shape)


def small_model(seed=0):
    return {
        "flags": tensor("bool", 3, seed=seed),
        "embed.weight": tensor("float32", 50, 12, seed=seed + 1),
        "steps": tensor("int64", seed=seed + 2),
        "layer.weight": tensor("bfloat16", 12, 10, seed=seed + 3),
        "nothing": tensor("float16", 4, 0),
    }


def framed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def header_for(tensors):
    header, end = {}, 0
    for name, it in tensors.items():
        offsets = [end, end := end + it.nbytes]
        header[name] = {
            "dtype": CODES[it.dtype.name],
            "shape": [*it.shape],
            "data_offsets": offsets,
        }
    return header


def encoded(tensors, padding=0, **metadata):
    header = header_for(tensors) | ({"__metadata__": metadata} if metadata else {})
    data = b"".join(it.tobytes() for it in tensors.values())
    return framed(json.dumps(header).encode() + b" " * padding, data)


def write_shards(folder, tensors, shard_name="model-{}.safetensors", index_name=INDEX):
    """In two shards. Returns the index."""
    folder.mkdir(exist_ok=True)
    names, shards = list(tensors), {}
    for number, part in enumerate([names[:2], names[2:]]):
        shard = shard_name.format(f"0000{number + 1}-of-00002")
        (folder / shard).write_bytes(encoded({name: tensors[name] for name in part}, format="pt"))
        shards |= dict.fromkeys(part, shard)
    (folder / index_name).write_text(json.dumps({"metadata": {}, "weight_map": shards}, indent=2))
    return folder / index_name


def header_of(path):
    """The header, and where the data starts."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:start]), start


def facts(tensors):
    """What must be equal, of NumPy's arrays or devbuf's."""
    arrays = {name: it if isinstance(it, np.ndarray) else read(it) for name, it in tensors.items()}
    return {name: (it.dtype.name, it.shape, it.tobytes()) for name, it in arrays.items()}
