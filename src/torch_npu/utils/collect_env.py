"""A report of the environment, for bug reports: `python -m torch_npu.utils.collect_env`."""

import os
from collections import namedtuple
from pathlib import Path

from torch.utils import collect_env

from torch_npu import version
from torch_npu._errors import ErrorCode, error_suffix, warn
from torch_npu.npu._cann import CANN_VERSION

_LABELS = {
    "torch_version": "PyTorch version",
    "torch_npu_version": "torch_npu version",
    "is_debug_build": "Is debug build",
    "gcc_version": "GCC version",
    "clang_version": "Clang version",
    "cmake_version": "CMake version",
    "os": "OS",
    "libc_version": "Libc version",
    "python_version": "Python version",
    "python_platform": "Python platform",
    "pip_version": "pip version",
    "pip_packages": "pip packages",
    "conda_packages": "conda packages",
    "caching_allocator_config": "Caching allocator config",
    "is_xnnpack_available": "Is XNNPACK available",
    "cpu_info": "CPU",
    "cann_version": "CANN version",
}

SystemEnv = namedtuple("SystemEnv", _LABELS)  # type: ignore[misc]


def get_torch_npu_version() -> str:
    return version.__version__


def get_torch_npu_install_path() -> str:
    """The directory that holds the package."""
    return str(Path(version.__file__).parent.parent)


def get_cann_version() -> str:
    return CANN_VERSION


def check_path_owner_consistent(path: str) -> None:
    """Warns if the path belongs to another user."""
    if not Path(path).exists():
        raise RuntimeError(f"The path does not exist: {path}{error_suffix(ErrorCode.PARAMETER)}")
    if Path(path).stat().st_uid != os.getuid():
        warn(f"The owner of {path} is not the current user.")


def check_directory_path_readable(path: str) -> None:
    check_path_owner_consistent(path)
    if Path(path).is_symlink():
        raise RuntimeError(
            f"The path is a symbolic link: {path}{error_suffix(ErrorCode.PARAMETER)}"
        )
    if not os.access(path, os.R_OK):
        raise RuntimeError(f"The path is not readable: {path}{error_suffix(ErrorCode.PARAMETER)}")


def get_env_info() -> SystemEnv:
    facts = collect_env.get_env_info()._asdict() | {
        "torch_npu_version": get_torch_npu_version(),
        "cann_version": f"{CANN_VERSION} (SoftNPU acts as it)",
        "caching_allocator_config": os.environ.get("PYTORCH_NPU_ALLOC_CONF", ""),
    }
    return SystemEnv(*(facts[field] for field in _LABELS))


def pretty_str(envinfo: SystemEnv) -> str:
    lines = []
    for field, label in _LABELS.items():
        value = getattr(envinfo, field)
        text = "Could not collect" if value is None else str(value)
        lines.append(f"{label}:\n{text}\n" if "\n" in text else f"{label}: {text}")
    return "\n".join(lines)


def get_pretty_env_info() -> str:
    return pretty_str(get_env_info())


def main() -> None:
    print(get_pretty_env_info())


if __name__ == "__main__":
    main()
