"""Files that are written whole or not at all."""

import contextlib
import errno
import json
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path


def _descriptor_named(path: Path) -> int | None:
    if str(path.parent) in ("/dev/fd", "/proc/self/fd") and path.name.isdecimal():
        return int(path.name)
    return {"/dev/stdout": 1, "/dev/stderr": 2}.get(str(path))


@contextlib.contextmanager
def _continuing(descriptor: int) -> Iterator[Path]:
    """The file behind it may be a log, which must be neither replaced nor opened anew."""
    with tempfile.NamedTemporaryFile() as draft, open(descriptor, "wb", closefd=False) as stream:
        yield Path(draft.name)
        shutil.copyfileobj(draft, stream)


def _create(draft: Path, target: Path) -> None:
    """Until it is whole, the draft of an existing file is its owner's alone."""
    mode = 0o666
    with contextlib.suppress(FileNotFoundError):
        mode = target.stat().st_mode & 0o600
        if not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft.touch(mode, exist_ok=False)


def _take_permissions(draft: Path, target: os.stat_result) -> None:
    mode = stat.S_IMODE(target.st_mode)
    try:
        os.chown(draft, -1, target.st_gid)
    except OSError:
        mode &= ~stat.S_IRWXG  # they were given to another group
    draft.chmod(mode)
    with contextlib.suppress(OSError):  # only root may
        os.chown(draft, target.st_uid, -1)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields where to write. That becomes `path` if the block succeeds, and is removed if not.

    A path that cannot be written raises before the block.
    """
    if (descriptor := _descriptor_named(Path(path))) is not None:
        with _continuing(descriptor) as draft:
            yield draft
        return
    if Path(path).is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device stays what it is
        yield Path(path)
        return
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.partial")
    try:
        _create(draft, target)
        try:
            yield draft
            if target.exists():
                _take_permissions(draft, target.stat())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        if error.errno and error.filename in (None, draft, str(draft)):
            error.filename = os.fspath(path)  # a full disk names no file, and the draft is ours
        raise


def write_json(path: str | os.PathLike[str], content: object, indent: int | None = 2) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=indent) + "\n", encoding="ascii")
