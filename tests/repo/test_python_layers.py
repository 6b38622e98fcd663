"""What the Python in src/ may name. The sources are read, and not run."""

import ast
import graphlib
import re
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[2]
SOURCES = {
    path.relative_to(ROOT / "src").as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted((ROOT / "src").rglob("*.py"))
}
OUTSIDE = {
    name: tree for name, tree in SOURCES.items() if not re.search("/_(compat|patches)/", name)
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def imports(nodes):
    """The full name of each thing that is imported, and the name that it gets."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((each.name, each.asname or each.name.split(".")[0]) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module}.{x.name}", x.asname or x.name) for x in node.names)


def our_own_names():
    """Those that the sources outside the package define, the bindings, and Python's own."""
    bindings = "".join(path.read_text() for path in (ROOT / "csrc" / "python").glob("*.cpp"))
    names = {"_asdict", "_make", "_replace", "_getframe"}
    names |= {*re.findall(r'\.def\(\s*"(_\w+)"', bindings)}
    for file, tree in OUTSIDE.items():
        names.update(file.removesuffix(".py").split("/"))
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                names.add(node.attr)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
    return names


def reaches_into_pytorch(tree, ours):
    """Each private name that is not ours, and each change to something imported from torch."""
    imported = [pair for pair in imports(ast.walk(tree)) if pair[0].split(".")[0] == "torch"]

    def is_pytorchs(node):
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id in (alias for _, alias in imported)

    yield from (name for name, _ in imported if any(map(is_private, name.split("."))))
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()) if is_pytorchs(node):
                yield ast.unparse(node)
            case ast.Attribute(attr=name) if is_private(name):
                if name not in ours or is_pytorchs(node):
                    yield ast.unparse(node)
            case ast.Call(ast.Name("setattr" | "delattr" | "vars"), [owner, *_]):
                if is_pytorchs(owner):
                    yield ast.unparse(node)
            case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(str(name)), *_]):
                if is_private(name) and name not in ours:
                    yield ast.unparse(node)
            case ast.keyword(arg=str(name)) if is_private(name):
                yield name
            case ast.Constant(str(text)) if re.fullmatch(r"torch(\.\w+)*\._[\w.]+", text):
                yield text


def test_only_one_package_reaches_into_pytorch():
    ours = our_own_names()
    found = [
        (file, use) for file, tree in OUTSIDE.items() for use in reaches_into_pytorch(tree, ours)
    ]
    assert found == [], "move these to src/torch_npu/_compat"


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "import torch; torch.cuda._lazy_init()",
        "operator._schema",
        "getattr(operator, '_schema', None)",
        "storage(_internal=True)",
        "sys.modules.get('torch._inductor.config')",
        "from torch import nn; nn.Module.to = to",
        "import torch.distributed as dist; vars(dist).update(gather=gather)",
    ],
)
def test_each_way_of_reaching_in_is_seen(line):
    assert list(reaches_into_pytorch(ast.parse(line), ours={"_lazy_init"}))


def test_no_module_is_in_a_circle_of_imports():
    """`make lint` holds the layers, but import-linter looks past a package's own __init__."""
    graph = grimp.build_graph("softnpu", "torch_npu", "_softnpu_autoload", cache_dir=None)
    imported = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imported).static_order())) == len(SOURCES)
