"""First use of the device, and the calls that wait for it."""

import threading
from collections.abc import Callable

from softnpu import _native

_lock = threading.RLock()
_queued: list[Callable[[], object]] = []
_running = False


def is_initialized() -> bool:
    """Whether this process has used the device."""
    return _native.is_initialized()


def init() -> None:
    """Initializes the device. First use does so too."""
    _lazy_init()


def _is_in_bad_fork() -> bool:
    return _native.is_in_bad_fork()


def _lazy_init() -> None:
    _native.initialize()
    if _queued:
        _run_queued()


def _run_queued() -> None:
    global _running
    # Other threads wait here until the queue is empty; a queued call that comes back does not.
    with _lock:
        if _running:
            return
        _running = True
        try:
            for call in _queued:
                call()
        finally:
            _queued.clear()
            _running = False


def _lazy_call(callable: Callable[[], object], **kwargs: object) -> None:
    """Runs `callable` at first use, or now if that has come."""
    if not is_initialized():
        _queued.append(callable)
        if is_initialized():
            _run_queued()
        return
    _lazy_init()
    callable()
