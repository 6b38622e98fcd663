"""The environment variables that decide what importing does."""

import os

from _softnpu_autoload.asking import disabled as disabled


def transfer_to_npu() -> bool:
    value = os.environ.get("TORCH_TRANSFER_TO_NPU", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"TORCH_TRANSFER_TO_NPU takes 0 or 1, got {value!r}")
    return value == "1"
