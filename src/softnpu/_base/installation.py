"""Whether SoftNPU may load beside what else is installed. Nothing here imports torch."""

import importlib.metadata
import importlib.util
import mmap
import re
from pathlib import Path

HOW_TO_REBUILD = (
    "Rebuild it with `pip install --force-reinstall --no-deps --no-cache-dir SOURCE`, where SOURCE "
    "is the folder, URL or archive that torch-softnpu came from"
)


def the_real_torch_npu() -> importlib.metadata.Distribution | None:
    """Both packages own the folder torch_npu. Metadata alone, as `softnpu run` gives, owns none."""
    for found in importlib.metadata.distributions(name="torch_npu"):
        if any(file.parts[0] == "torch_npu" for file in found.files or ()):
            return found
    return None


def refuse_the_real_torch_npu() -> None:
    if found := the_real_torch_npu():
        raise ImportError(
            f"the real torch-npu {found.version} is installed in {found.locate_file('')}, and "
            "SoftNPU's torch_npu cannot live beside it. Run `pip uninstall torch-npu "
            "torch-softnpu`, and then install the one that you want."
        )


def built_for() -> str | None:
    """The PyTorch release that the native module names. Loading it under another may crash."""
    spec = importlib.util.find_spec("softnpu._native")
    if spec is None or spec.origin is None or not spec.origin.endswith(".so"):
        return None
    opening = b"SoftNPU's core, built for PyTorch "
    with (
        Path(spec.origin).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as module,
    ):
        start = module.find(opening)
        end = module.find(b".\0", start)
        return module[start + len(opening) : end].decode() if start >= 0 else None


def refuse_another_pytorch(version: str) -> None:
    """Builds of one release, such as +cpu and +cu128, are taken to be alike."""
    release = re.match(r"\d+\.\d+\.\d+", version)
    if release and (wanted := built_for()) and wanted != release[0]:
        raise ImportError(
            f"SoftNPU was built for PyTorch {wanted}, and {version} is installed now. "
            f"{HOW_TO_REBUILD}; or go back to torch=={wanted}."
        )
