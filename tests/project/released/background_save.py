"""Saves checkpoints while training goes on. Training pauses only for a copy to pinned memory."""

from concurrent.futures import ThreadPoolExecutor

import devbuf


class Saver:
    """It keeps pinned memory for one copy of the tensors, since pinning is slow."""

    def __init__(self, tensors):
        arrays = {name: devbuf.Array(tensor) for name, tensor in tensors.items()}
        self.snapshot = {
            name: devbuf.Buffer(it.nbytes, kind="pinned").view(it.dtype, it.shape)
            for name, it in arrays.items()
        }
        self.thread = ThreadPoolExecutor(1)
        self.saving = None

    def save(self, tensors, path, **options):
        """On return the tensors may change. Call wait() before the program ends."""
        self.wait()
        if tensors.keys() != self.snapshot.keys():
            raise KeyError(f"these names have changed: {tensors.keys() ^ self.snapshot.keys()}")
        devbuf.copy_batch([self.snapshot[name] for name in tensors], tensors.values())
        self.saving = self.thread.submit(devbuf.safetensors.save, self.snapshot, path, **options)

    def wait(self):
        """Returns once the last save is on the disk, or raises its error."""
        saving, self.saving = self.saving, None
        if saving:
            saving.result()
