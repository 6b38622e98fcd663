"""Facts about CANN's operator library."""

import sys
import types

from torch_npu.npu.aclnn.backends import version as version
from torch_npu.npu.npu_config import conv


class _Module(types.ModuleType):
    @property
    def allow_hf32(self) -> bool:
        """Another name for torch.npu.conv.allow_hf32."""
        return conv.allow_hf32

    @allow_hf32.setter
    def allow_hf32(self, allow: bool) -> None:
        conv.allow_hf32 = allow


sys.modules[__name__].__class__ = _Module
