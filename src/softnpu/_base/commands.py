"""How `softnpu` and `npu-smi` end."""

import os
import sys
from collections.abc import Callable


class CommandError(Exception):
    """What stopped a command and is the user's to mend. It is printed without a traceback."""


def status_of(program: str, command: Callable[[], int]) -> int:
    """Runs it, and turns the ordinary ways of being stopped into an exit status."""
    try:
        status = command()
        print(end="", flush=True)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except CommandError as error:
        print(f"{program}:", str(error).partition("\n[ERROR]")[0], file=sys.stderr)
        return 1
    return status
