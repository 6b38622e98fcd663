"""Loads the device on request. torch_npu imports `asking`, so this cannot be there."""

import os

from _softnpu_autoload import asking


def load_device() -> None:
    """Loads it, or waits for the thread that is loading it."""
    os.environ[asking.ENABLE] = "1"
    import torch_npu  # noqa: F401
