"""Sends the CUDA calls of the whole process to npu, for transfer_to_npu."""

import functools
import inspect
import types
import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.utils._device
import torch.utils._triton

from torch_npu import npu, profiler
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu._patches.after_import import after_import
from torch_npu._patches.redirect import redirected, redirected_class, using_hccl

_SIZED = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_TORCH_FUNCTIONS = (
    *_SIZED,
    *(f"{name}_like" for name in _SIZED),
    *("tensor", "as_tensor", "scalar_tensor", "empty_strided", "randperm", "normal"),
    *("arange", "range", "linspace", "logspace", "eye", "tril_indices", "triu_indices"),
    *(f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")),
    *(f"sparse_{name}_tensor" for name in ("coo", "csr", "csc", "bsr", "bsc", "compressed")),
    *("frombuffer", "from_file", "load", "set_default_device", "get_device_module"),
)
_TENSOR_METHODS = (
    *("pin_memory", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"),
    "new_tensor",
)


def _redirect(owner: Any, names: Iterable[str], takes_index: bool = False) -> None:
    for name in names:
        wrapper = redirected(getattr(owner, name), takes_index)
        if inspect.ismodule(owner):  # pickle finds a function by its name, and checks its identity
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        setattr(owner, name, wrapper)


def _overwrite_namesakes(target: types.ModuleType, source: types.ModuleType) -> None:
    for name in dir(source):
        value = getattr(source, name)
        is_ours = getattr(value, "__module__", "").startswith(("torch_npu", "torch.npu", "softnpu"))
        if name.startswith("_") or not is_ours or not hasattr(target, name):
            continue
        if inspect.isfunction(value):
            takes_device = any("device" in each for each in inspect.signature(value).parameters)
            value = redirected(value) if takes_device else value
        elif name in ("device", "Stream", "ExternalStream"):
            value = redirected_class(value)
        setattr(target, name, value)


def _replace_cuda_module(cuda: Any) -> None:
    _overwrite_namesakes(cuda, npu)
    _overwrite_namesakes(cuda.amp, npu.amp)
    _overwrite_namesakes(cuda.random, npu.random)
    cuda.CUDAGraph = npu.NPUGraph
    cuda.DoubleTensor = cuda.FloatTensor
    # It is filled at first use, so it has to be looked up each time.
    del cuda.default_generators
    cuda.__getattr__ = _cuda_attribute


def _cuda_attribute(name: str) -> Any:
    if name == "default_generators":
        return npu.default_generators
    raise AttributeError(f"module 'torch.cuda' has no attribute {name!r}")


def _redirect_tensors(tensor: Any, module: Any, storage: Any) -> None:
    # `with torch.device(...)` knows the factories by identity, and caches them at this call.
    torch.utils._device._device_constructors()
    _redirect(torch, _TORCH_FUNCTIONS)
    _redirect(torch.fft, ["fftfreq", "rfftfreq"])
    _redirect(tensor, _TENSOR_METHODS)
    _redirect(tensor, ["to"], takes_index=True)
    _redirect(module, ["to", "to_empty"], takes_index=True)
    _redirect(torch.amp.autocast, ["__init__"])
    torch.UntypedStorage.__new__ = staticmethod(redirected(torch.UntypedStorage.__new__))  # type: ignore[method-assign]
    for name in ("Generator", "Event"):
        setattr(torch, name, redirected_class(getattr(torch, name)))
    tensor.cuda, tensor.is_cuda = redirected(tensor.npu), tensor.is_npu
    module.cuda = redirected(module.npu)
    storage.is_cuda = storage.is_npu
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(tensor.to)  # type: ignore[attr-defined]


def _redirect_device_type() -> None:
    """DataParallel and distributed checkpoints take an available torch.cuda for CUDA itself."""

    def replace(module: Any) -> None:
        module._get_available_device_type = lambda: "npu" if npu.is_available() else None

    for name in ("_utils", "nn.parallel.data_parallel", "distributed.checkpoint.filesystem"):
        after_import(f"torch.{name}")(replace)


def _redirect_distributed(distributed: Any) -> None:
    for owner in (distributed, distributed.distributed_c10d):
        owner.init_process_group = using_hccl(owner.init_process_group)
        owner.new_group = using_hccl(owner.new_group)
    distributed.is_nccl_available = distributed.is_hccl_available
    distributed.ProcessGroupNCCL = ProcessGroupHCCL
    _redirect(torch.nn.parallel.DistributedDataParallel, ["__init__"])

    @after_import("torch.distributed.device_mesh")
    def redirect_meshes(device_mesh: Any) -> None:
        _redirect(device_mesh.DeviceMesh, ["__init__"])
        _redirect(device_mesh, ["init_device_mesh"])
        distributed.init_device_mesh = device_mesh.init_device_mesh

    @after_import("torch.distributed.fsdp")
    def redirect_fsdp(fsdp: Any) -> None:
        _redirect(fsdp.FullyShardedDataParallel, ["__init__"])


def _redirect_profiler(pytorchs: Any) -> None:
    for name in ("profile", "schedule", "tensorboard_trace_handler"):
        setattr(pytorchs, name, getattr(profiler, name))
    # A stand-in, because PyTorch's own code needs the members of its enum as they are.
    activities = profiler.ProfilerActivity.__members__
    pytorchs.ProfilerActivity = types.SimpleNamespace(
        **{**pytorchs.ProfilerActivity.__members__, **activities, "CUDA": activities["NPU"]}
    )


def _not_scripted(obj: Any, *args: Any, **kwargs: Any) -> Any:
    # TorchScript cannot compile the wrappers that now stand for the factories.
    warnings.warn(
        "torch.jit.script and torch.jit.script_method are disabled by transfer_to_npu.",
        RuntimeWarning,
        stacklevel=2,
    )
    return obj


def install() -> None:
    _replace_cuda_module(torch.cuda)
    _redirect_tensors(torch.Tensor, torch.nn.Module, torch.TypedStorage)
    _redirect_device_type()
    if torch.distributed.is_available():
        _redirect_distributed(torch.distributed)
    _redirect_profiler(torch.profiler)
    if hasattr(torch.jit, "script"):  # until PyTorch 2.15
        torch.jit.script = torch.jit.script_method = _not_scripted  # type: ignore[assignment]
    torch.utils._triton.has_triton = functools.cache(lambda **_: False)
    # Where Triton is installed, Dynamo would go on to compare a capability that is now None.
    torch.utils._triton.has_triton_package = functools.cache(lambda: False)
