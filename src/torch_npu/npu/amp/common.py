import torch

__all__ = ["amp_definitely_not_available"]


def amp_definitely_not_available() -> bool:
    return not torch.get_device_module("npu").is_available()
