"""Upstream's public names exist here, at its paths and with its parameters."""

import inspect
import runpy
from pathlib import Path

import pytest
import torch

api = runpy.run_path(Path(__file__).parents[2] / "scripts" / "api_page.py")
SIGNATURES = api["signatures"]()


def parameters(function):
    return list(inspect.signature(function).parameters.values())


def test_names_and_signatures():
    wrong = []
    for name, signature in SIGNATURES.items():
        if signature == "(*args, **kwargs)":  # upstream wraps it, and hides its parameters
            assert callable(api["resolve"](name))
            continue
        expected = parameters(eval(f"lambda {signature[1:-1]}: None", {"torch": torch}))
        actual = [p.replace(annotation=p.empty) for p in parameters(api["resolve"](name))]
        for index, (ours, theirs) in enumerate(zip(actual, expected, strict=False)):
            if theirs.default is ... and ours.default is not ours.empty:
                actual[index] = ours.replace(default=...)
        if actual != expected:
            wrong.append(f"{name}({', '.join(map(str, actual))}) should be {signature}")
    assert not wrong, "\n".join(wrong)


def test_what_is_marked_as_missing_says_why():
    marked = {name: getattr(api["resolve"](name), "_status", ("",)) for name in SIGNATURES}
    refused = [
        name for name, mark in marked.items() if mark[0] in ("not built yet", "needs a card")
    ]
    assert "torch_npu.npu.init_dump" in refused
    for name in refused:
        with pytest.raises(NotImplementedError, match="ERR00007") as raised:
            api["resolve"](name)()
        assert marked[name][1] in str(raised.value)


def test_the_page_is_current():
    assert api["PAGE"].read_text() == api["render"](), "run python scripts/api_page.py"
