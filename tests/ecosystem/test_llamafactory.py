import json

import pytest

from support.projects import PROGRAMS, checked, relative_error, run

SHARED = {"npu_rms_norm", "npu_swiglu", "npu_rotary_mul"}
FUSED = {
    "dense": SHARED,
    "moe": SHARED | {"npu_moe_token_permute", "npu_moe_token_unpermute", "npu_grouped_matmul"},
}


@pytest.fixture(scope="module")
def folder(python, qwen3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llamafactory")
    (qwen3 / "dataset_info.json").write_text(json.dumps({"chats": {"file_name": "chats.jsonl"}}))

    def train(device, options, **environment):
        files = [folder / f"{device}-{model}.json" for model in FUSED]
        for model, file in zip(FUSED, files, strict=True):
            config = {
                "model_name_or_path": str(qwen3 / model),
                "stage": "sft",
                "do_train": True,
                "finetuning_type": "lora",
                "dataset": "chats",
                "dataset_dir": str(qwen3),
                "template": "qwen3_nothink",
                "output_dir": str(file.with_suffix("")),
                "max_steps": 5,
                "per_device_train_batch_size": 2,
                "learning_rate": 5e-3,
                "logging_steps": 1,
                "report_to": "none",
            }
            file.write_text(json.dumps(config | options))
        program = PROGRAMS / "llamafactory_sft.py"
        run(program, *files, python=python, HF_HOME=folder, **environment)

    train("cpu", {"use_cpu": True, "bf16": True}, SOFTNPU_DISABLE=1)
    with checked():
        train("npu", {"bf16": True, "use_v1_kernels": True}, SOFTNPU_DEVICES=1)
    return folder


@pytest.mark.parametrize("model", FUSED)
def test_lora_with_the_npu_kernels_follows_the_unfused_cpu_run(folder, model):
    def logged(device, name):
        state = json.loads((folder / f"{device}-{model}" / "trainer_state.json").read_text())
        return [entry[name] for entry in state["log_history"] if name in entry]

    assert FUSED[model] <= set(json.loads((folder / f"npu-{model}" / "operators.json").read_text()))
    losses = logged("npu", "loss")
    assert len(losses) == 5 and losses[-1] < 0.9 * losses[0]
    assert relative_error(losses, logged("cpu", "loss")) < 5e-3
    assert relative_error(logged("npu", "grad_norm"), logged("cpu", "grad_norm")) < 5e-2
