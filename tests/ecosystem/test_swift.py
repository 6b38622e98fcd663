import json

import pytest

from support.projects import PROGRAMS, checked, free_port, relative_error, run

FUSED = {"npu_rms_norm", "npu_swiglu", "npu_rotary_mul", "npu_fusion_attention"}
# With --check_model, ms-swift would ask its hub about a local model.
OPTIONS = """
    --model_type qwen3 --template qwen3_nothinking --tuner_type lora --lora_dropout 0
    --max_steps 5 --per_device_train_batch_size 2 --gradient_accumulation_steps 1
    --learning_rate 5e-3 --logging_steps 1 --dataset_shuffle false --train_dataloader_shuffle false
    --dataloader_num_workers 0 --add_version false --report_to none --use_hf true
    --check_model false
"""
ON_NPU = "--torch_dtype bfloat16 --attn_impl flash_attn --padding_free true"


@pytest.fixture(scope="module")
def sft(python, qwen3, tmp_path_factory):
    def sft(options, **environment):
        """Runs `swift sft`. Returns the losses, the gradients' norms and the operators called."""
        folder = tmp_path_factory.mktemp("swift")
        run(
            *(python.with_name("swift"), "sft", *OPTIONS.split(), *options.split()),
            *("--model", qwen3 / "dense", "--dataset", qwen3 / "chats.jsonl"),
            *("--output_dir", folder, "--external_plugins", PROGRAMS / "swift_plugin.py"),
            python=python,
            OPERATORS_FILE=folder / "operators.json",
            HF_HOME=folder,
            MODELSCOPE_CACHE=folder,
            **environment,
        )
        state = json.loads((folder / "checkpoint-5" / "trainer_state.json").read_text())
        steps = [entry for entry in state["log_history"] if "loss" in entry]
        operators = set(json.loads((folder / "operators.json").read_text()))
        return [step["loss"] for step in steps], [step["grad_norm"] for step in steps], operators

    return sft


@pytest.fixture(scope="module")
def on_cpu(sft):
    return sft("--torch_dtype float32 --use_cpu true", SOFTNPU_DISABLE=1)


@pytest.fixture(scope="module")
def on_one_rank(sft):
    with checked():
        return sft(ON_NPU, ASCEND_RT_VISIBLE_DEVICES=0)


def assert_follows(actual, expected):
    (losses, norms, operators), (expected_losses, expected_norms, _) = actual, expected
    assert operators >= FUSED
    assert len(losses) == 5 and losses[-1] < 0.9 * losses[0]
    assert relative_error(losses, expected_losses) < 5e-3
    assert relative_error(norms, expected_norms) < 5e-2


def test_sft_follows_the_cpu(on_one_rank, on_cpu):
    assert_follows(on_one_rank, on_cpu)


def test_ring_attention_on_two_ranks_follows_one_rank(sft, on_one_rank):
    with checked():
        ring = sft(
            f"{ON_NPU} --sequence_parallel_size 2",
            ASCEND_RT_VISIBLE_DEVICES="0,1",
            NPROC_PER_NODE=2,
            MASTER_PORT=free_port(),
        )
    assert {"ZigZagRingFlashAttnVarlenFunc", "npu_fusion_attention_grad"} <= ring[2]
    assert_follows(ring, on_one_rank)
