"""The two dozen small copies and fills that an inference server makes before each step.

They are always between the same bytes, so they are prepared once, and a step costs one launch.
"""

import numpy as np

import devbuf


def layout(tokens, sequences, blocks):
    """The type and shape of what the scheduler writes, and of what each step must find reset."""
    inputs = {name: ("int64", (tokens,)) for name in ("input_ids", "positions", "slot_mapping")}
    counts = "seq_lens", "context_lens", "query_start", "logit_index", "top_k", "seeds", "adapters"
    inputs |= {name: ("int32", (sequences,)) for name in counts}
    knobs = "temperature", "top_p", "min_p", "presence", "frequency"
    inputs |= {name: ("float32", (sequences,)) for name in knobs}
    inputs["block_table"] = "int32", (sequences, blocks)
    cleared = {name: ("int32", (sequences,), -1) for name in ("sampled", "draft", "stop_reason")}
    cleared |= {name: ("int32", (64,), 0) for name in ("expert_counts", "tile_counters", "locks")}
    cleared |= {"max_logit": ("float32", (sequences,), -np.inf), "scale": ("float32", (1,), 1)}
    return inputs, cleared


def array(dtype, shape, kind):
    nbytes = np.dtype(dtype).itemsize * int(np.prod(shape))
    return devbuf.Buffer(nbytes, kind=kind).view(dtype, shape)


class StepInputs:
    """Write into the NumPy arrays of `host`, call send(), and run the model on `gpu`."""

    def __init__(self, tokens=512, sequences=64, blocks=128):
        inputs, cleared = layout(tokens, sequences, blocks)
        pinned = {name: array(*it, "pinned") for name, it in inputs.items()}
        self.host = {name: np.asarray(it) for name, it in pinned.items()}
        self.gpu = {name: array(*it[:2], "device") for name, it in (inputs | cleared).items()}
        self.batch = devbuf.Batch(
            [self.gpu[name] for name in pinned],
            pinned.values(),
            fills=[(self.gpu[name], it[2]) for name, it in cleared.items()],
        )

    def send(self, stream):
        """The GPU reads `host` later, so leave that alone until the step's results are back."""
        self.batch.run(stream=stream)
