"""Makes transformers' own from_pretrained and save_pretrained move their bytes through devbuf.

transformers has no public way to do that, so this file replaces a few of its private functions.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from devbuf import safetensors
from devbuf._checkpoints.drafts import sync_folder
from devbuf._checkpoints.tensors import REFUSALS
from devbuf.torch._pretrained import Reader, Request
from devbuf.torch._tensors import has_plain_bytes

__all__ = ["enabled"]

_Function = Callable[..., Any]


class _Load(NamedTuple):
    reader: Reader
    copies: dict[int, tuple[Any, Any]]  # by its id, each converter and its latest copy
    unsliced: set[int]  # the id of each of the stock code's futures that gives a whole tensor


_current: ContextVar[_Load | None] = ContextVar("devbuf.transformers", default=None)
_lock = threading.RLock()
_blocks: dict[object, tuple[int, bool]] = {}  # each open block's thread and `verify`, in order
_installed = contextlib.ExitStack()


@contextlib.contextmanager
def enabled(*, verify: bool = True) -> Iterator[None]:
    """Within the block, from_pretrained and save_pretrained go through devbuf, on every thread.

    Their results are transformers' own. With `verify`, a tensor must match its CRC-32, if the file
    has one, unless it is sliced or devbuf converts it.

        with devbuf.transformers.enabled():
            model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", device_map="cuda")
    """
    block = object()
    try:
        with _lock:
            _blocks[block] = threading.get_ident(), verify
            if len(_blocks) == 1:
                _install()
        yield
    finally:
        with _lock:
            _blocks.pop(block, None)
            if not _blocks:
                _installed.close()


def _verifying() -> bool | None:
    """What this thread's last block says, or else the strictest. With no block it is None."""
    with _lock:
        own = [verify for thread, verify in _blocks.values() if thread == threading.get_ident()]
        return own[-1] if own else max((verify for _, verify in _blocks.values()), default=None)


def _load_pretrained_model(stock: _Function, *args: Any, **options: Any) -> Any:
    """Spans the reading of one checkpoint, which is a model's or an adapter's."""
    given = inspect.signature(stock).bind(*args, **options).arguments
    verify = _verifying()
    load = None
    with contextlib.ExitStack() as stack:
        if verify is not None and given["state_dict"] is None and given["checkpoint_files"]:
            # The hooks must outlast this load, even if another thread leaves the last block.
            stack.enter_context(enabled(verify=verify))
            load = _Load(stack.enter_context(Reader(given["checkpoint_files"], verify)), {}, set())
        stack.callback(_current.reset, _current.set(load))
        result = stock(*args, **options)
        if load:
            load.reader.verify_left()
        return result


def _spawn_materialize(
    stock: _Function,
    thread_pool: object,
    tensor: object,
    device: object = None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Any:
    """Learns a tensor's device and type. Without a pool, the stock function returns a callable."""
    load = _current.get()
    known = options.keys() <= {"sharding_op", "tensor_idx"}
    if not (load and known and (where := load.reader.device_for(tensor, device))):
        future = stock(thread_pool, tensor, device, dtype, **options)
        if load and options.get("sharding_op") is None:
            load.unsliced.add(id(future))
        return future
    load.reader.frugal = thread_pool is None
    shard = None
    if (sharding := options.get("sharding_op")) is not None:
        index = options.get("tensor_idx")
        shard = functools.partial(sharding.shard_tensor, tensor_idx=index, dtype=dtype)
    fallback = stock(None, tensor, device, dtype, **options)
    return Request(load.reader, fallback, tensor, where, dtype, shard)


def _add_tensor(
    stock: _Function, self: Any, target_key: str, source_key: str, source_pattern: str, future: Any
) -> Any:
    """Learns a tensor's name, and the parameter that it is for."""
    if type(future) is Request:
        future.reader.plan(future, source_key, self, source_pattern, hasattr(self, "operations"))
        if not future.parts and future.shard is None:
            future.reader.left.append(source_key)
    elif (load := _current.get()) and id(future) in load.unsliced:
        load.reader.left.append(source_key)
    return stock(self, target_key, source_key, source_pattern, future)


def _deepcopy(stock: _Function, x: Any, *args: Any, **options: Any) -> Any:
    """Offers the latest copy of a converter again, if no tensor was added to it.

    transformers copies a converter for each tensor of each expert, and keeps one copy for each
    parameter. Making the others takes longer than reading the model.
    """
    load = _current.get()
    if not load or args or options or not hasattr(x, "layer_targets"):
        return stock(x, *args, **options)
    _, copy = load.copies.get(id(x), (None, None))
    if copy is None or copy.layer_targets or copy.collected_tensors:
        load.copies[id(x)] = x, (copy := stock(x))
    return copy


def _safe_save_file(
    stock: _Function, tensors: dict[str, Any], filename: str, metadata: Any = None, **options: Any
) -> None:
    if not options and all(map(has_plain_bytes, tensors.values())):
        # A refusal has changed nothing. The stock code then saves the file, or gives its own error.
        with contextlib.suppress(*REFUSALS):
            return safetensors.save(tensors, filename, metadata=metadata)
    stock(tensors, filename, metadata=metadata, **options)
    _sync([Path(filename)])


def _save_pretrained(
    stock: _Function, self: object, save_directory: str, *args: Any, **options: Any
) -> Any:
    """Durable weights are of no use without their index and their configuration."""
    result = stock(self, save_directory, *args, **options)
    folder = Path(save_directory).absolute()
    _sync([*folder.glob("*config.json"), *folder.glob("*.index*.json")])
    with contextlib.suppress(PermissionError, FileNotFoundError):
        sync_folder(folder.parent)  # the folder may be new
    return result


def _sync(files: list[Path]) -> None:
    """They are all in one folder."""
    for path in filter(Path.is_file, files):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    if files:
        sync_folder(files[0].parent)


# Each function that we replace, its replacement, and the parameters that we rely on.
_HOOKS: dict[str, tuple[_Function, str]] = {
    "modeling_utils.PreTrainedModel._load_pretrained_model": (
        _load_pretrained_model,
        "model state_dict checkpoint_files",
    ),
    "core_model_loading.spawn_materialize": (_spawn_materialize, "thread_pool tensor device dtype"),
    "core_model_loading.WeightTransform.add_tensor": (
        _add_tensor,
        "self target_key source_key source_pattern future",
    ),
    "core_model_loading.deepcopy": (_deepcopy, "x"),
    "modeling_utils.safe_save_file": (_safe_save_file, "tensors filename metadata"),
    "modeling_utils.PreTrainedModel.save_pretrained": (_save_pretrained, "self save_directory"),
}


def _install() -> None:
    """Installs all the hooks, or none."""
    places = {path: _find(path, parameters.split()) for path, (_, parameters) in _HOOKS.items()}
    for path, place in places.items():
        if place is None:
            return _warn_once(path)
    for (hook, _), (owner, name) in zip(_HOOKS.values(), filter(None, places.values())):
        _installed.enter_context(_replacing(owner, name, hook))


@contextlib.contextmanager
def _replacing(owner: Any, name: str, hook: _Function) -> Iterator[None]:
    """If other code wraps our wrapper meanwhile, both stay, and ours then only passes calls on."""
    stock, active = vars(owner)[name], True
    function = getattr(stock, "__func__", stock)

    @functools.wraps(function)
    def wrapper(*args: Any, **options: Any) -> Any:
        return hook(function, *args, **options) if active else function(*args, **options)

    ours = wrapper if function is stock else type(stock)(wrapper)  # a static or class method
    try:
        setattr(owner, name, ours)
        yield
    finally:
        active = False
        if vars(owner).get(name) is ours:
            setattr(owner, name, stock)


def _find(path: str, parameters: list[str]) -> tuple[Any, str] | None:
    """The module or class that has the function, and its name there, if it is as we expect."""
    module, *classes, name = path.split(".")
    try:
        start: Any = importlib.import_module(f"transformers.{module}")
        owner = functools.reduce(getattr, classes, start)
        found = list(inspect.signature(getattr(owner, name)).parameters)
    except (ModuleNotFoundError, AttributeError, TypeError):
        return None
    return (owner, name) if name in vars(owner) and found[: len(parameters)] == parameters else None


@functools.cache
def _warn_once(path: str) -> None:
    warnings.warn(
        f"transformers {transformers.__version__} has no {path} of the form that devbuf needs, so"
        " it loads and saves without devbuf; upgrade devbuf, or install a release of transformers"
        " that devbuf's manual lists",
        RuntimeWarning,
        stacklevel=5,
    )
