"""The files and variables by which projects find npu-smi, CANN, `acl` and torch_npu's metadata.

Projects change their behaviour when they find these, so none is installed. They are written to a
private temporary folder, which a few variables lead to.
"""

import argparse
import hashlib
import importlib.metadata
import os
import platform
import re
import shlex
import stat
import sys
import tempfile
from pathlib import Path

from _softnpu_autoload import asking
from softnpu._base import CANN_VERSION
from softnpu._base.commands import CommandError
from softnpu._base.files import replacing

_TOOLKIT = "Ascend/ascend-toolkit/latest"


def _version(text: str) -> str:
    if not re.fullmatch(r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z0-9.]+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a version such as 2.10.0.post2")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--torch-npu",
        type=_version,
        metavar="VERSION",
        help="the version of torch-npu to appear as, for requirements that pin it "
        "(default: PyTorch's)",
    )


def _private_folder() -> Path:
    """Programs will be run from it, so it must be this user's alone."""
    folder = Path(tempfile.gettempdir(), f"softnpu-{os.getuid()}")
    if os.pathsep in str(folder):
        raise CommandError(f"{folder} has a colon, so it cannot go on PATH: set TMPDIR to another")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise CommandError(f"{folder} is not a folder of yours alone: remove it, or set TMPDIR")
    return folder


def _files(version: str) -> dict[str, str]:
    machine = platform.machine()
    return {
        "bin/npu-smi": (
            f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$(readlink -f "$0").py" "$@"\n'
        ),
        # A script, because `python -m` would import from the caller's working directory.
        "bin/npu-smi.py": "from softnpu.host.smi import main\n\nraise SystemExit(main())\n",
        f"{_TOOLKIT}/{machine}-linux/ascend_toolkit_install.info": (
            f"package_name=Ascend-cann-toolkit\nversion={CANN_VERSION}\narch={machine}\nos=linux\n"
        ),
        "python/acl/__init__.py": "from acl import rt\nfrom softnpu.host.acl import get_soc_name\n",
        "python/acl/rt.py": "from softnpu.host.acl import get_device_count, memcpy\n",
        f"python/torch_npu-{version}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: torch_npu\nVersion: {version}\n"
            "Summary: The name that torch-softnpu answers to under `softnpu run`\n"
        ),
    }


def _write_tree(private: Path, version: str) -> Path:
    files = _files(version)
    tree = private / hashlib.sha256(ascii(files).encode()).hexdigest()[:12]
    for name, text in files.items():
        if not (path := tree / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(os.fsencode(text))
                draft.chmod(0o755 if text.startswith("#!") else 0o644)
    return tree


def _torch_release() -> str:
    try:
        return importlib.metadata.version("torch").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        raise CommandError("PyTorch is not installed") from None


def variables(torch_npu: str | None) -> dict[str, str]:
    """Writes the files, and returns the variables to set. Setting them twice changes nothing."""
    if asking.disabled():
        return {}
    try:
        private = _private_folder()
        tree = _write_tree(private, torch_npu or _torch_release())
        (private / "processes").mkdir(exist_ok=True)
    except OSError as error:
        raise CommandError(f"cannot write npu-smi and the files beside it: {error}") from None

    def first_in(given: str, folder: Path) -> str:
        entries = given.split(os.pathsep) if given else []
        others = (entry for entry in entries if not Path(entry).is_relative_to(private))
        return os.pathsep.join([str(folder), *others])

    no_wheels = [*os.environ.get("PIP_NO_BINARY", "").split(","), "torch-npu"]
    return {
        asking.ENABLE: "1",
        "PATH": first_in(os.environ.get("PATH", os.defpath), tree / "bin"),
        "PYTHONPATH": first_in(os.environ.get("PYTHONPATH", ""), tree / "python"),
        "ASCEND_HOME_PATH": str(tree / _TOOLKIT),
        "SOFTNPU_PROCESS_DIR": os.environ.get("SOFTNPU_PROCESS_DIR") or str(private / "processes"),
        # If a pin is not met, pip must fail rather than put the real wheel over our files.
        "PIP_NO_BINARY": ",".join(dict.fromkeys(filter(None, no_wheels))),
    }
