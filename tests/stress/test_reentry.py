"""Each call from within another ends in a result or an error, and leaves the right bytes."""

import pytest

import devbuf
from support import python

# On a real GPU that other processes use too, each of many thousand waits takes a time slice.
pytestmark = pytest.mark.timeout(300)

ONLY_ON_A_GPU = {
    "Array.__cuda_array_interface__",
    "Buffer.__cuda_array_interface__",
    "Stream.__cuda_stream__",
}


def sweep(name, device, folder):
    """Returns the public names that never gave a result."""
    arguments = "-m", "support.reentry", name, device, folder
    result = python(*arguments, timeout=280, DEVBUF_DEVICE=str(device))
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return set(result.stdout.split())


def test_everything_public_is_called_from_a_signal_handler(device, tmp_path):
    # A name that only ever raised would mean that the sweep gives it the wrong arguments.
    always_refused = sweep("from_signal_handlers", device, tmp_path)
    assert always_refused == (set() if device.is_cuda else ONLY_ON_A_GPU)


def test_everything_public_is_called_from_progress(device, tmp_path):
    assert not {"copy", "Buffer.tobytes", "load_into"} & sweep("from_progress", device, tmp_path)


def test_memory_is_shared_and_closed_at_each_line_of_a_hand_over(tmp_path):
    assert "Buffer.close" not in sweep("from_each_line", devbuf.Device("cpu"), tmp_path)
