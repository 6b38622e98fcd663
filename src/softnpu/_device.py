"""The checker lies below torch_npu, so whoever turns it on loads the device first."""

from _softnpu_autoload import asking
from softnpu.checker.catalogue import CheckError


def load_for_checker() -> None:
    if asking.disabled():
        raise CheckError("SOFTNPU_DISABLE has turned the device off, so nothing can be checked")
    try:
        import torch_npu  # noqa: F401
    except (ImportError, RuntimeError, ValueError) as error:
        raise CheckError(str(error)) from None
