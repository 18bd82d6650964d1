"""Loads, saves and moves PyTorch's own objects, with the results of PyTorch's own calls."""

from devbuf.torch._load import iterate, load
from devbuf.torch._load_into import load_into
from devbuf.torch._save import save
from devbuf.torch._to import to

__all__ = ["iterate", "load", "load_into", "save", "to"]
