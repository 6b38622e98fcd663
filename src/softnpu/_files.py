"""Files that are written whole or not at all."""

import contextlib
import os
import shutil
import tempfile
import threading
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


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields where to write. That becomes `path` if the block succeeds, and is removed if not."""
    if (descriptor := _descriptor_named(Path(path))) is not None:
        with _continuing(descriptor) as draft:
            yield draft
        return
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device stays what it is
        yield Path(path)
        return
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name[:40]}.{threading.get_native_id()}.partial")
    try:
        yield draft
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, draft, str(draft)):
            error.filename = os.fspath(path)  # a full disk names no file, and the draft is ours
        raise
    finally:
        draft.unlink(missing_ok=True)
