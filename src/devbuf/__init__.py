"""Fill and copy GPU memory as fast as the hardware allows."""

from devbuf._native import (
    Array,
    Batch,
    Buffer,
    CudaError,
    Device,
    Event,
    OutOfMemoryError,
    SsizeArray,
    Stream,
    __version__,
    asarray,
    copy,
    copy_batch,
    copy_blocks,
    default_device,
    devices,
    fill,
    gather,
    scatter,
)

__all__ = [
    "Array",
    "Batch",
    "Buffer",
    "CudaError",
    "Device",
    "Event",
    "OutOfMemoryError",
    "SsizeArray",
    "Stream",
    "__version__",
    "asarray",
    "copy",
    "copy_batch",
    "copy_blocks",
    "default_device",
    "devices",
    "fill",
    "gather",
    "get_include",
    "profile",
    "scatter",
]


def get_include() -> str:
    """The folder to put on the include path, for <devbuf/devbuf.h> and <devbuf/devbuf.hpp>."""
    return f"{__path__[0]}/include"


TYPE_CHECKING = False  # importing typing would take longer than all the rest
if TYPE_CHECKING:
    from devbuf import aio as aio
    from devbuf import safetensors as safetensors
    from devbuf._profile import profile
else:

    def __getattr__(name: str) -> object:
        # These import asyncio, json and typing, so they are loaded on first use.
        if name in ("aio", "safetensors"):
            return __import__(f"devbuf.{name}", fromlist=["_"])
        if name == "profile":
            return __import__("devbuf._profile", fromlist=["_"]).profile
        raise AttributeError(f"module 'devbuf' has no attribute {name!r}")

    def __dir__() -> "list[str]":
        return sorted({*globals(), "profile"})
