"""What the generated code imports. It stays in Inductor's caches, so keep these signatures."""

from softnpu import _native
from torch_npu._patches.inductor.kernels import npu_kernel as npu_kernel

empty_strided_npu = _native.empty_strided
