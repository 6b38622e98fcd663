"""Loads the native module, which takes PyTorch's one slot for an outside device, and names it."""

import importlib

import torch

from softnpu._base import installation

if (_holder := torch.device("privateuseone").type) not in ("privateuseone", "npu"):
    raise RuntimeError(
        "Two accelerators cannot be used at the same time in PyTorch: "
        f"npu needs the PrivateUse1 slot, and {_holder} holds it."
    )

installation.refuse_the_real_torch_npu()
installation.refuse_another_pytorch(torch.__version__)
try:
    importlib.import_module("softnpu._native")
except ImportError as error:
    raise ImportError(
        f"SoftNPU's native module does not load with PyTorch {torch.__version__}: {error}. "
        f"{installation.HOW_TO_REBUILD}."
    ) from error

torch.utils.rename_privateuse1_backend("npu")
