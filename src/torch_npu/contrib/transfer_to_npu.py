"""Importing this module sends the CUDA calls of the whole process to npu."""

import os
import warnings

from softnpu._base import switches as _switches

if not _switches.disabled():
    from torch_npu._patches import cuda

    if os.environ.get("RANK", "0") == "0" and os.environ.get("TORCH_NPU_WARNING_DISABLE") != "1":
        warnings.warn(
            "transfer_to_npu: torch.cuda, Tensor.cuda and Module.cuda now mean their npu versions, "
            "device 'cuda' means 'npu', and backend 'nccl' means 'hccl'.",
            ImportWarning,
            stacklevel=1,
        )
    cuda.install()
