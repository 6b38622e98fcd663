"""What `torch_npu.npu` is under SOFTNPU_DISABLE=1: a machine with no device."""

from typing import NoReturn


class NoNativeModule:
    """An import finder. Most submodules need the native one, which changes PyTorch as it loads."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "softnpu._native":
            raise ImportError("this needs the npu device, and SOFTNPU_DISABLE turned it off")


def is_available() -> bool:
    return False


def is_initialized() -> bool:
    return False


def device_count() -> int:
    return 0


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"torch_npu.npu.{name} needs a device, and SOFTNPU_DISABLE turned it off")
