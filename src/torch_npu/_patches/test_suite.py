"""Points PyTorch's device-generic tests at npu, for torch_npu.testing."""

import os
from typing import Any

import torch

from torch_npu._patches.after_import import after_import


def _stand_in_for_cuda(common_utils: Any) -> None:
    common_utils.TEST_CUDA = common_utils.TEST_PRIVATEUSE1


def _disable_tests_by_chip(common_utils: Any) -> None:
    """PyTorch has read DISABLED_TESTS_FILE, but takes its tags for platforms of its own."""
    if not common_utils.disabled_tests_dict:
        return
    other_chips = "A2" if "910A" in torch.get_device_module("npu").get_device_name(0) else "910A"
    common_utils.disabled_tests_dict = {
        test: (reason, [])
        for test, (reason, tags) in common_utils.disabled_tests_dict.items()
        if other_chips not in tags
    }


def _run_cuda_tests(common_device_type: Any) -> None:
    common_device_type.onlyCUDA = common_device_type.onlyPRIVATEUSE1


def _fake_collectives(_: Any) -> None:
    devices = torch.distributed.Backend.backend_capability["fake"]
    if "npu" not in devices:
        devices.append("npu")


def install() -> None:
    os.environ["PYTORCH_TESTING_DEVICE_FOR_CUSTOM"] = "privateuse1"
    os.environ["PYTORCH_TESTING_DEVICE_EXCEPT_FOR"] = "cuda,cpu"
    for module, change in (
        ("common_utils", _stand_in_for_cuda),
        ("common_utils", _disable_tests_by_chip),
        ("common_device_type", _run_cuda_tests),
        ("distributed.fake_pg", _fake_collectives),
    ):
        after_import(f"torch.testing._internal.{module}")(change)
