"""The C++ folders depend on each other, and on PyTorch, as docs/architecture.md says."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TABLE = re.findall(r"^\| (`csrc/.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
ROW_OF = {name: row for row, cell in enumerate(TABLE) for name in re.findall(r"csrc/(\w+)", cell)}


def includes(folder):
    """Each file under the folder, with the first part of each path that it includes."""
    found = {
        (str(file.relative_to(ROOT)), top)
        for file in (ROOT / "csrc" / folder).rglob("*.*")
        for top in re.findall(r'^\s*#\s*include\s*["<]([^/">]+)', file.read_text(), re.MULTILINE)
    }
    assert found
    return sorted(found)


def test_the_table_lists_every_folder():
    assert set(ROW_OF) == {path.name for path in (ROOT / "csrc").iterdir() if path.is_dir()}


@pytest.mark.parametrize("folder", ROW_OF)
def test_a_folder_includes_only_those_above_it(folder):
    forbidden = {name for name, row in ROW_OF.items() if row >= ROW_OF[folder]} - {folder}
    assert [(file, top) for file, top in includes(folder) if top in {*forbidden, ".."}] == []


@pytest.mark.parametrize("folder", list(ROW_OF)[:5])
def test_the_first_five_folders_know_nothing_of_pytorch(folder):
    pytorch = {"ATen", "c10", "caffe2", "torch", "pybind11", "Python.h"}
    assert [(file, top) for file, top in includes(folder) if top in pytorch] == []


# A name of PyTorch's is private if its namespace, its spelling or its header says so. An operator
# with a schema, such as at::_safe_softmax, is reached through the dispatcher and does not count.
PRIVATE = re.compile(
    r"""\b(at|c10|c10d|caffe2|torch)(::\w+)*::(impl|detail|internal|native|raw|autocast|_ops)\b
      | (\.|->|::)(\w*([uU]nsafe|UNSAFE)|\w*DO_NOT_USE)\w*
      | (\.|->)_[a-z]\w*\(
      | <(ATen|c10|torch)/([\w/]*/)?(impl/|native/|Parallel\.h|\w+_native\.h)""",
    re.VERBOSE,
)
NOT_CODE = re.compile(r'//.*|"(?:\\.|[^"\\\n])*"')


def code_outside_compat():
    files = [file for file in (ROOT / "csrc").rglob("*.*") if file.parent.name != "compat"]
    return {str(file.relative_to(ROOT)): file.read_text() for file in files}


def private_names(text):
    return [found.group() for found in PRIVATE.finditer(NOT_CODE.sub("", text))]


def test_private_names_of_pytorch_are_used_only_in_compat():
    found = {file: private_names(text) for file, text in code_outside_compat().items()}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("line", "private"),
    [
        ("torch::autograd::impl::bump_version(x);", True),
        ("at::native::copy_(x, y);", True),
        ("x.unsafeGetTensorImpl();", True),
        ("c10::Stream(c10::Stream::UNSAFE, device, 0);", True),
        ("hook->DO_NOT_USE_DEPRECATED_get_capture_hooks();", True),
        ("x._is_zerotensor();", True),
        ("#include <c10/core/impl/alloc_cpu.h>", True),
        ("runtime::detail::report(at::_safe_softmax(x, 0));", False),
        ('warn("at::native::copy_");  // x._fw_grad(0)', False),
    ],
)
def test_what_counts_as_a_private_name(line, private):
    assert bool(private_names(line)) == private


def test_parallel_loops_take_the_header_that_works_under_clang():
    users = {file: text for file, text in code_outside_compat().items() if "at::parallel_" in text}
    assert users
    assert [file for file, text in users.items() if '"compat/parallel.h"' not in text] == []


def test_only_the_cards_tables_name_a_series():
    naming = re.compile(r"\bseries::|Series::k")
    files = {file for file, text in code_outside_compat().items() if naming.search(text)}
    assert {str(Path(file).parent) for file in files} == {"csrc/card"}
