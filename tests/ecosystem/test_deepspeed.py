import pytest
import torch

from programs import regression
from support.projects import PROGRAMS, checked, relative_error, run, torchrun


@pytest.fixture(scope="module")
def ranks(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    # ZeRO-3 pads a partition with `empty`, and then divides and reduces the padding with the rest.
    with checked(known=[("unwritten-read", "deepspeed")]):
        run(*torchrun(2), PROGRAMS / "deepspeed_zero.py", folder, python=python, host_tools=True)
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 3e-2)])
def test_zero_with_fused_adam_saves_resumes_and_follows_adamw(ranks, stage, precision, tolerance):
    expected = regression.change_on_cpu(torch.optim.AdamW, 1.0, lr=0.01, eps=1e-3, weight_decay=0.1)
    for seen in ranks:
        assert (seen["accelerator"], seen["backend"]) == ("npu", "hccl")
        change, operators = seen[stage, precision]
        assert {"Optimizer.step#FusedAdam.step", "aclnnInplaceFusedAdamw"} <= set(operators)
        assert relative_error(change, expected) < tolerance
