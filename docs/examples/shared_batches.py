"""Loader workers that decode straight into one shared batch of pinned memory.

No sample goes through a pipe, and no thread has to copy the batch into pinned memory. The workers
never start CUDA, so they can be forked.
"""

import multiprocessing

import numpy as np

import devbuf

worker = {}


def start_worker(slots, decode):
    worker.update(slots=np.asarray(slots), decode=decode)


def fill_row(slot, row, key):
    worker["decode"](key, worker["slots"][slot, row])


def batches(keys, decode, dtype, shape, *, workers=4, start_method=None):
    """Gives an Array on the GPU for each `shape[0]` keys. The last may have fewer rows.

    `decode(key, out)` writes one sample into the NumPy array `out`. While one slot is uploaded and
    used, the workers fill the other.
    """
    rows, nbytes = shape[0], np.dtype(dtype).itemsize * int(np.prod(shape))
    groups = [keys[i : i + rows] for i in range(0, len(keys), rows)]
    slots = devbuf.Buffer(2 * nbytes, kind="pinned", shareable=True).view(dtype, (2, *shape))
    context = multiprocessing.get_context(start_method)
    with context.Pool(workers, start_worker, (slots, decode)) as pool:

        def begin(number):
            group = groups[number] if number < len(groups) else []
            return pool.starmap_async(fill_row, [(number % 2, *it) for it in enumerate(group)])

        filling = begin(0)
        for number, group in enumerate(groups):
            filling.get()
            filling = begin(number + 1)
            batch = devbuf.Buffer(nbytes).view(dtype, shape)[: len(group)]
            devbuf.copy(batch, slots[number % 2, : len(group)])
            yield batch
