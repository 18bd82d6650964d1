"""Storage for torch.distributed.checkpoint, in PyTorch's own format. See docs/distributed.md."""

from devbuf.torch.dcp._reader import FileSystemReader
from devbuf.torch.dcp._writer import FileSystemWriter

__all__ = ["FileSystemReader", "FileSystemWriter"]
