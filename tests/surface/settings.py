"""Environment variables, the values that the main ones take, and the options of compiling."""

import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[2]

# A string in the sources that begins like this names a variable.
_PREFIXES = (
    *("SOFTNPU", "ASCEND", "TORCH", "TORCHINDUCTOR", "PYTORCH", "HCCL", "GLOO", "INF_NAN"),
    *("STREAMS", "TASK_QUEUE", "COMBINED", "CPU_AFFINITY", "SET_NPU", "PERF", "TEST_REPORT"),
)
_NOT_SETTINGS = {"ASCEND_PROFILER", "ASCEND_PROFILER_OUTPUT", "SOFTNPU_CHECK_JOURNALS"}
_UNPREFIXED = {"SEED", "IN_CI", "DISABLED_TESTS_FILE"}


def variables() -> set[str]:
    literal = re.compile(rf'"((?:{"|".join(_PREFIXES)})(?:_[A-Z0-9]+)+)"')
    patterns = ("csrc/**/*.cpp", "csrc/**/*.h", "src/**/*.py")
    sources = [path.read_text(encoding="utf-8") for each in patterns for path in ROOT.glob(each)]
    found = {name for source in sources for name in literal.findall(source)}
    found |= {name for name in _UNPREFIXED if any(f'"{name}"' in text for text in sources)}
    return found - _NOT_SETTINGS


def values() -> Iterator[str]:
    import torch_npu
    from softnpu import _tables
    from softnpu.checker import catalogue
    from torch_npu.dynamo.torchair.configs import compiler_config

    default = _tables.read_settings()
    yield f"setting SOFTNPU_CHIP defaults to {default.chip_name}"
    yield f"setting SOFTNPU_DEVICES defaults to {len(_tables.visible_devices())}"
    yield f"setting SOFTNPU_MEMORY defaults to {default.memory}"
    yield f"setting SOFTNPU_RULES defaults to {'card' if default.card_rules else 'off'}"
    for chip in catalogue.capacities():
        yield f"setting SOFTNPU_CHIP takes {chip}"
    for option in (*compiler_config._OPTIONS, *compiler_config._TUNING):
        yield f"option npugraph_ex {option}"
    try:
        torch_npu.npu.memory._set_allocator_settings("unknown:1")
    except (ValueError, RuntimeError) as error:
        for key in re.search(r"It takes: ([\w, ]+)", str(error))[1].split(", "):
            yield f"setting PYTORCH_NPU_ALLOC_CONF takes {key}"
