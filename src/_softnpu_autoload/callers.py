"""Reads from the call stack who is asking about the device: the program, or a library."""

import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType

# The instructions that a run of import statements compiles to, with a `try` around some of them.
_OF_IMPORTS = (
    *("IMPORT_", "LOAD_CONST", "LOAD_SMALL_INT", "STORE_NAME", "STORE_FAST", "STORE_GLOBAL"),
    *("POP_TOP", "SWAP", "ROT_TWO", "CALL_INTRINSIC_1", "EXTENDED_ARG", "NOP", "SETUP_FINALLY"),
)
_MACHINERY = ("importlib", "_softnpu_autoload", "torch_npu")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def stack() -> Iterator[FrameType]:
    """Innermost first, without SoftNPU's frames and those of the import system."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if package_of(frame) not in _MACHINERY and "<frozen " not in frame.f_code.co_filename:
            yield frame
        frame = frame.f_back


def _is_library(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return is_installed and package_of(frame) != "__main__"


def _imports_lead_to_torch_npu(frame: FrameType) -> bool:
    import dis

    rest = [each for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti]
    if not rest or rest[0].opname != "IMPORT_NAME":
        return False
    for instruction in rest:
        if not instruction.opname.startswith(_OF_IMPORTS):
            break
        if instruction.opname == "IMPORT_NAME" and instruction.argval.split(".")[0] == "torch_npu":
            return True
    return False


def about_to_import_torch_npu() -> bool:
    """Whether only import statements lie between here and the program's own `import torch_npu`.

    Sorted imports put accelerate first, which must not be told that there is no device.
    """
    return any(
        any(name.startswith("torch_npu") for name in frame.f_code.co_names)
        and not _is_library(frame)
        and _imports_lead_to_torch_npu(frame)
        for frame in stack()
    )


def import_is_a_librarys_probe() -> bool:
    """Whether an installed package makes the present import, and would go on if that failed."""
    frame = next(stack(), None)
    if frame is None or not _is_library(frame):
        return False
    import ast
    import linecache

    def goes_on(node: ast.AST) -> bool:
        match node:
            case ast.Try(body=body, handlers=handlers):
                forgives = any(not isinstance(each.body[-1], ast.Raise) for each in handlers)
            case ast.With(body=body, items=items):
                forgives = any("suppress(" in ast.unparse(item) for item in items)
            case _:
                return False
        return forgives and body[0].lineno <= frame.f_lineno <= (body[-1].end_lineno or 0)

    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return any(map(goes_on, ast.walk(ast.parse(source))))


def is_looking_up_by_name(frame: FrameType) -> bool:
    """True for hasattr(owner, name) and getattr(owner, name), and False for owner.name."""
    import dis

    return "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]


@functools.lru_cache(maxsize=256)
def probes_for_npu(code: CodeType, offset: int) -> bool:
    """Whether the instruction calls hasattr(owner, "npu") or getattr(owner, "npu", default)."""
    import dis

    done = [each for each in dis.get_instructions(code) if each.offset <= offset][::-1]
    names = [each.argval for each in done if each.opname.startswith("LOAD_")]
    return "CALL" in done[0].opname and (
        (names[:1] == ["npu"] and "hasattr" in names[2:3])
        or (names[1:2] == ["npu"] and done[0].arg == 3)
    )


def caches_of_probes() -> Iterator[Callable[[], None]]:
    """The cache_clear of each running function such as transformers' is_torch_npu_available."""
    for frame in stack():
        name = frame.f_code.co_name
        if "npu" in name.split("_") and hasattr(frame.f_globals.get(name), "cache_clear"):
            yield frame.f_globals[name].cache_clear


def library_being_imported() -> list[str]:
    """The innermost, if any. It may keep what it is told in a constant."""
    modules = (frame for frame in stack() if frame.f_code.co_name == "<module>")
    return [package_of(frame) for frame in modules if _is_library(frame)][:1]
