"""The names of upstream's native module that other projects call."""

from torch_npu._C import _distributed_c10d as _distributed_c10d
from torch_npu._compat import storage_use_count as _storage_Use_Count  # noqa: F401
from torch_npu.npu import get_soc_version as _npu_get_soc_version  # noqa: F401
