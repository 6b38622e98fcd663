"""The temporary folders that journals lie in.

A folder's maker keeps it locked, so one without a lock is a killed process's. A marker in it says
whether its journals are whole. Changing that takes only a rename, which a full disk still allows.
"""

import contextlib
import fcntl
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from softnpu.checker.catalogue import CheckError

_PREFIX = "softnpu-check-"
_MARKER = "errno-"  # and the number of the first error in writing a journal, or 0

FOLDER_VARIABLE = "SOFTNPU_CHECK_JOURNALS"


def environment_for(folder: Path) -> dict[str, str]:
    """What makes a process keep its journal in `folder`."""
    return {"SOFTNPU_CHECK": "1", FOLDER_VARIABLE: str(folder)}


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@functools.cache
def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            # A folder gets its marker only once it is locked.
            if folder.lstat().st_uid == os.getuid() and any(folder.glob(f"{_MARKER}*")):
                with _locked(folder):
                    shutil.rmtree(folder)


def _remove(folder: Path, maker: int) -> None:
    if os.getpid() == maker:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def journal_folder() -> Iterator[Path]:
    with contextlib.ExitStack() as cleanup:
        try:
            _remove_abandoned(Path(tempfile.gettempdir()))
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
            cleanup.callback(_remove, folder, os.getpid())
            with contextlib.suppress(OSError):  # NFS has no such lock, so nobody else gets it
                cleanup.enter_context(_locked(folder))
            (folder / f"{_MARKER}0").touch()
        except OSError as error:
            raise CheckError(f"cannot make a folder for the findings: {error}") from None
        yield folder


def mark_incomplete(folder: Path, error: OSError) -> None:
    with contextlib.suppress(FileNotFoundError):  # another process was first, or the report is over
        (folder / f"{_MARKER}0").rename(folder / f"{_MARKER}{error.errno}")


def check_whole(folder: Path) -> None:
    """A report that lacks findings must not pass for a clean one."""
    for marker in folder.glob(f"{_MARKER}[1-9]*"):
        reason = os.strerror(int(marker.name.removeprefix(_MARKER)))
        raise CheckError(
            f"there is no report, since findings could not be written under {folder.parent}: "
            f"{reason}. Make room there, or set TMPDIR"
        )
