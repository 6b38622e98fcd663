"""What `import torch` calls to get the npu device.

A package of its own, because PyTorch calls it halfway through `import torch_npu` too, and because
any exception here would break `import torch`.
"""

import functools
import importlib.util
import os
import sys
import warnings
from importlib.machinery import ModuleSpec
from pathlib import Path

# For each kind of GPU build, by its name in torch.version: the variable that hides its devices, and
# the files that its driver makes. /dev/dxg stands for any GPU under WSL.
_GPU_BUILDS = {
    "cuda": ("CUDA_VISIBLE_DEVICES", ("nvidia[0-9]*", "dxg")),
    "hip": ("HIP_VISIBLE_DEVICES", ("kfd", "dxg")),
    "xpu": ("ZE_AFFINITY_MASK", ("dri/renderD*", "dxg")),
}


def gpu_present(devices: Path = Path("/dev")) -> bool:
    """Whether this build of PyTorch has a GPU to use. Asks no driver, so initialises none."""
    import torch

    return any(
        getattr(torch.version, build, None)
        and os.environ.get(variable, "0").strip() not in ("", "-1")
        and any(any(devices.glob(pattern)) for pattern in patterns)
        for build, (variable, patterns) in _GPU_BUILDS.items()
    )


def _hide_from_probes() -> None:
    """transformers, accelerate and their kin import torch_npu if find_spec says that it exists, and
    then prefer it to a GPU, or fail with it. An import statement does not come this way."""
    find_spec = importlib.util.find_spec

    @functools.wraps(find_spec)
    def find_all_but_torch_npu(name: str, package: str | None = None) -> ModuleSpec | None:
        hidden = name == "torch_npu" and name not in sys.modules
        return None if hidden else find_spec(name, package)

    importlib.util.find_spec = find_all_but_torch_npu


def autoload() -> None:
    """Imports torch_npu, unless that is under way or PyTorch has a real accelerator."""
    try:
        import torch

        from softnpu import _installation

        slot_is_free = torch.device("privateuseone").type == "privateuseone"  # or its holder's name
        if "torch_npu" in sys.modules or not slot_is_free or _installation.disabled():
            return
        _installation.refuse_the_real_torch_npu()  # `import torch_npu` might reach either
        if gpu_present() and not _installation.is_on("SOFTNPU_CHECK"):  # or it would check nothing
            _hide_from_probes()
            return
        try:
            import torch_npu  # noqa: F401
        except Exception:
            _hide_from_probes()
            raise
    except Exception as error:
        # Shown, not warned: `-W error` would turn a warning back into an exception.
        message = f"SoftNPU did not load, so there is no npu device: {error}"
        warnings.showwarning(message, RuntimeWarning, __file__, 0)
