"""The example that fine-tunes a pretrained model on two ranks."""

import json
import runpy
from pathlib import Path

import huggingface_hub
import pytest
from safetensors.torch import load_file

from support.projects import checked, relative_error, run, torchrun

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_lora.py"
NAMES = runpy.run_path(str(EXAMPLE))
ENDING = ["Trained on 2 x npu over hccl.", *map(" ".join, NAMES["FACTS"].items())]


def losses_in(checkpoint):
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    return [entry["loss"] for entry in state["log_history"] if "loss" in entry]


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    files = ["*.json", "*.txt", "model.safetensors"]
    huggingface_hub.snapshot_download(NAMES["MODEL"], allow_patterns=files, ignore_patterns="*/*")
    folder = tmp_path_factory.mktemp("lora")
    with checked():
        return folder, run(*torchrun(2), EXAMPLE, folder)


def test_it_learns_the_facts(whole_run):
    assert whole_run[1].splitlines()[-len(ENDING) :] == ENDING


def test_it_resumes_to_the_same_bits(whole_run, tmp_path):
    with checked():
        printed = run(*torchrun(2), EXAMPLE, tmp_path, "--resume", whole_run[0] / "checkpoint-8")
    assert printed.splitlines()[-len(ENDING) :] == ENDING
    assert not (tmp_path / "checkpoint-8").exists()
    resumed, whole = (
        load_file(folder / "checkpoint-12" / "adapter_model.safetensors")
        for folder in (tmp_path, whole_run[0])
    )
    assert relative_error(resumed, whole) == 0


def test_its_losses_are_the_cpus(whole_run, tmp_path):
    assert "Trained on 1 x cpu." in run(EXAMPLE, tmp_path, "--steps", 4, SOFTNPU_DISABLE=1)
    losses = losses_in(whole_run[0] / "checkpoint-12")[:4]
    assert relative_error(losses, losses_in(tmp_path / "checkpoint-4")) < 2e-2
