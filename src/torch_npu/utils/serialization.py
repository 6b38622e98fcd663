"""Saving in the background, and upstream's name for torch.load."""

import contextlib
import io
import multiprocessing.util
import os
import pickle
import sys
import threading
from pathlib import Path
from typing import Any

import torch
from torch.serialization import load

from softnpu import _native
from softnpu._base.files import replacing

__all__ = ["load", "save_async"]

_last_writer: threading.Thread | None = None


def _write(
    data: io.BytesIO, draft: Path, replace: contextlib.ExitStack, previous: threading.Thread | None
) -> None:
    if previous:
        previous.join()
    try:
        with replace:
            draft.write_bytes(data.getbuffer())
    except BaseException:
        _native.fail_at_exit()
        raise


def _wait_for_writers() -> None:
    if _last_writer:
        _last_writer.join()


def _end_child() -> None:
    """multiprocessing ends a forked one with os._exit, which runs no exit handler."""
    _wait_for_writers()
    sys.stdout.flush()
    sys.stderr.flush()
    _native.exit_if_failed()


def _write_later(data: io.BytesIO, path: Path) -> None:
    global _last_writer
    if not path.parent.is_dir():
        raise RuntimeError(f"save_async: the parent directory {path.parent} does not exist")
    replace = contextlib.ExitStack()
    draft = replace.enter_context(replacing(path))
    writer = threading.Thread(
        target=_write, args=(data, draft, replace, _last_writer), daemon=False
    )
    writer.start()
    _last_writer = writer
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _end_child, exitpriority=-sys.maxsize)


def save_async(
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    model: torch.nn.Module | None = None,
) -> None:
    """torch.save, with the writing left to a thread that the interpreter waits for at exit.

    The values are taken before it returns, so `model` needs no guarding against the next step.
    A path appears whole or not at all, and saves land in the order in which they were asked for.
    A write that fails later makes the exit status non-zero. An open file is written at once, since
    the caller may close it next.
    """
    is_path = isinstance(f, str | os.PathLike)
    if not is_path and not hasattr(f, "write"):
        raise TypeError(f"save_async: expected a path or a binary file, got {f!r}")
    data = io.BytesIO()
    torch.save(
        obj,
        data,
        pickle_module,
        pickle_protocol,
        _use_new_zipfile_serialization,
        _disable_byteorder_record,
    )
    if is_path:
        _write_later(data, Path(f).absolute())
    else:
        _wait_for_writers()
        f.write(data.getbuffer())
        f.flush()
