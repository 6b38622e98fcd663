"""Whether this program has asked for the device, and what those who probe for it are told."""

import os
import warnings
from collections.abc import Callable

from _softnpu_autoload import callers

ENABLE = "SOFTNPU_ENABLE"

# Any value of these asks for the device, and so does a switch that is not off.
_SETTINGS = (
    *("SOFTNPU_CHIP", "SOFTNPU_DEVICES", "SOFTNPU_MEMORY"),
    *("SOFTNPU_RULES", "SOFTNPU_ISA", "SOFTNPU_PROCESS_DIR"),
)
_SWITCHES = (ENABLE, "SOFTNPU_CHECK", "TORCH_TRANSFER_TO_NPU")

# From `import torch` until the device has loaded, if naming it is what will load it.
waiting = False
seed: int | None = None  # the last that PyTorch was given meanwhile

_failed = False
_cached_answers: set[Callable[[], None]] = set()  # each one's cache_clear
_told_no_at_import: set[str] = set()


def _value(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()


def is_on(variable: str) -> bool:
    """A value that is neither on nor off counts as off here, and is named at first use."""
    return _value(variable) in ("1", "true", "on", "yes")


def disabled() -> bool:
    return is_on("SOFTNPU_DISABLE")


def asked() -> bool:
    """By a setting, by a parent process, or by the import statements that are now being run."""
    return not (disabled() or _failed) and (
        any(map(_value, _SETTINGS))
        or any(_value(name) not in ("", "0", "false", "off", "no") for name in _SWITCHES)
        or callers.about_to_import_torch_npu()
    )


def _show(message: str) -> None:
    """Shown, not warned: `-W error` would turn a warning into an exception in someone's import."""
    warnings.showwarning(message, RuntimeWarning, __file__, 0)


def give_up(error: Exception) -> None:
    global _failed
    _failed = True
    _show(f"SoftNPU did not load, so there is no npu device: {error}")


def answer_probe() -> bool:
    """Whether there is a device. Those who may remember a no are noted."""
    if asked():
        return True
    _cached_answers.update(callers.caches_of_probes())
    _told_no_at_import.update(callers.library_being_imported())
    return False


def refuse_a_probe() -> None:
    """Runs first in torch_npu. A library that only tries the import is probing."""
    if callers.import_is_a_librarys_probe() and not answer_probe():
        raise ModuleNotFoundError("No module named 'torch_npu'", name="torch_npu")


def finish_import() -> None:
    """From now on probes say yes, in child processes too."""
    global waiting
    waiting = False
    os.environ[ENABLE] = "1"
    while _cached_answers:
        _cached_answers.pop()()
    if _told_no_at_import:
        _show(
            f"{' and '.join(sorted(_told_no_at_import))} looked for an NPU before this program "
            "asked for one, and may not take the branches that a card would. Put `import "
            f"torch_npu` among the first imports, or set {ENABLE}=1."
        )
