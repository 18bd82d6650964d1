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
    crc32,
    crc32_batch,
    default_device,
    devices,
    fill,
    gather,
    scatter,
    unreceived,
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
    "crc32",
    "crc32_batch",
    "default_device",
    "devices",
    "fill",
    "gather",
    "get_include",
    "profile",
    "scatter",
    "unreceived",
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
    import sys as _sys

    class _OnFirstUse:
        """A name that would import asyncio, json or typing."""

        def __init__(self, module: str, member: str = "") -> None:
            self.module, self.member = module, member

        def __get__(self, *_: object) -> object:
            module = __import__(self.module, fromlist=["_"])
            return getattr(module, self.member) if self.member else module

    # With a module-level __getattr__ in its place, threads on free-threaded Python would contend
    # for the reference count of each function that they look up here.
    class _Package(type(_sys)):
        aio = _OnFirstUse("devbuf.aio")
        safetensors = _OnFirstUse("devbuf.safetensors")
        profile = _OnFirstUse("devbuf._profile", "profile")

        def __dir__(self) -> "list[str]":
            return sorted({*globals(), "profile"})

    _sys.modules[__name__].__class__ = _Package
