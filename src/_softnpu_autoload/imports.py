"""What SoftNPU adds to the import system. softnpu.pth installs it as Python starts, since a library
may look for torch_npu before anyone has imported torch.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from _softnpu_autoload import asking
from _softnpu_autoload._compat import NATIVE_MODULE

# They exist once torch_npu is imported.
_PROVIDED = ("torch.npu", "torchair", "npugraph_ex")


class _BeforeTorch:
    """An import finder that finds nothing. Some things must precede PyTorch's libraries."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        if name not in ("torch", NATIVE_MODULE) or asking.disabled():
            return
        if path and "torch_npu" not in sys.modules and not asking.asked():
            from _softnpu_autoload import device_name

            device_name.interpose(torch_folder=path[0])


class _Provided:
    """Finder and loader: importing one of these modules is importing torch_npu."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        waits = name in _PROVIDED and "torch_npu" not in sys.modules and not asking.disabled()
        return ModuleSpec(name, cls) if waits else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(placeholder: ModuleType) -> None:
        del sys.modules[placeholder.__name__]
        import torch_npu  # noqa: F401

        importlib.import_module(placeholder.__name__)


def _is_hidden() -> bool:
    from softnpu._base.installation import the_real_torch_npu

    return not ("torch_npu" in sys.modules or the_real_torch_npu() or asking.answer_probe())


def _hide_from_probes() -> None:
    """transformers and accelerate import torch_npu if find_spec says that it exists, and then take
    their NPU branches, also for CPU tensors. An import statement does not come this way."""
    find_spec = importlib.util.find_spec

    @functools.wraps(find_spec)
    def find_if_asked_for(name: str, package: str | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] == "torch_npu" and _is_hidden():
            if name != "torch_npu":
                raise ModuleNotFoundError("No module named 'torch_npu'", name="torch_npu")
            return None
        spec = find_spec(name, package)
        return (
            None
            if name in _PROVIDED and spec and spec.loader is _Provided and _is_hidden()
            else spec
        )

    importlib.util.find_spec = find_if_asked_for


@functools.cache
def install() -> None:
    _hide_from_probes()
    sys.meta_path.insert(0, _BeforeTorch)
    sys.meta_path.append(_Provided)
