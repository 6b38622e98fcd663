"""`softnpu env`, for `eval` in a POSIX shell."""

import os
import shlex
import sys

from softnpu.host import environment

add_arguments = environment.add_arguments


def run(torch_npu: str | None) -> None:
    for name, value in environment.variables(torch_npu).items():
        sys.stdout.buffer.write(os.fsencode(f"export {name}={shlex.quote(value)}\n"))
