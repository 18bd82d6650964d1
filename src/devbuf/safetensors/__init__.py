"""Loads and saves .safetensors checkpoints, straight between the files and any memory."""

from devbuf.safetensors._checkpoint import Checkpoint, load, load_into, open
from devbuf.safetensors._save import save

__all__ = ["Checkpoint", "load", "load_into", "open", "save"]
