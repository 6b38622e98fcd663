"""transformers, accelerate and peft take their NPU branch, and give the CPU's answers."""

import copy

import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file

import softnpu
from programs import regression
from programs.watching import operators_called
from support.projects import PROGRAMS, checked, free_port, relative_error, run

pytestmark = pytest.mark.slow

ROWS = [{"input_ids": row, "labels": row} for row in torch.arange(480).view(40, 12) * 7 % 61 + 1]
PROMPTS = torch.tensor([[0, 0, 0, 5, 6, 7], [3, 9, 4, 5, 6, 8], [0, 2, 2, 30, 11, 1]])


def llama(**options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes | options,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        pad_token_id=0,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config)


def forget_accelerator():
    """accelerate keeps its device and precision for the whole process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def without_earlier_accelerators():
    forget_accelerator()
    yield
    forget_accelerator()


def train(model, folder, resume=None, **options):
    """Ten steps, with a checkpoint after five. Returns the losses."""
    forget_accelerator()
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=10,
        save_steps=5,
        logging_steps=1,
        per_device_train_batch_size=4,
        learning_rate=3e-3,
        weight_decay=0.01,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=ROWS)
    trainer.train(resume and str(resume))
    assert model.device.type == ("cpu" if arguments.use_cpu else "npu")
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_trainer_in_bfloat16_follows_the_cpu(tmp_path):
    expected = train(llama(), tmp_path / "cpu", use_cpu=True)
    with checked():
        losses = train(llama(), tmp_path / "npu", bf16=True)
    assert losses[-1] < 0.9 * losses[0]
    assert 0 < relative_error(losses, expected) < 2e-3


def test_trainer_hides_gradients_from_the_cards_fused_optimizer(tmp_path):
    expected = train(llama(), tmp_path / "cpu", use_cpu=True)
    with softnpu.check() as report:
        losses = train(llama(), tmp_path / "npu", optim="adamw_torch_npu_fused")
    assert relative_error(losses, expected) < 1e-5
    assert {finding.rule for finding in report.errors} == {"fused-tensor-replaced"}


def test_trainer_resumes_to_the_same_bits(tmp_path):
    # With dropout, this holds only if the device's generator is restored too.
    whole, resumed = llama(attention_dropout=0.3), llama(attention_dropout=0.3)
    with checked():
        losses = train(whole, tmp_path / "whole", bf16=True)
        checkpoint = tmp_path / "whole" / "checkpoint-5"
        assert train(resumed, tmp_path / "resumed", checkpoint, bf16=True) == losses
    assert "npu" in torch.load(checkpoint / "rng_state.pth", weights_only=False)
    assert relative_error(resumed.state_dict(), whole.state_dict()) == 0


@pytest.mark.parametrize("padded", [True, False], ids=["padded", "unpadded"])
@pytest.mark.parametrize(
    ("attention", "operator"),
    [
        ("eager", "softmax"),
        ("sdpa", "scaled_dot_product_attention"),
        ("flash_attention_2", "npu_fusion_attention"),
    ],
)
def test_generate(attention, operator, padded, tmp_path):
    def generate(model):
        prompts = (PROMPTS if padded else PROMPTS + 1).to(model.device)
        output = model.generate(
            prompts,
            attention_mask=prompts > 0,
            max_new_tokens=6,
            return_dict_in_generate=True,
            output_logits=True,
        )
        return output.sequences.tolist(), torch.stack(output.logits)

    reference = llama().half().float().eval()
    reference.save_pretrained(tmp_path)
    expected_tokens, expected_logits = generate(reference)
    with checked(), operators_called() as operators:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, dtype=torch.float16, attn_implementation=attention, device_map="npu"
        )
        tokens, logits = generate(model)
    assert logits.is_npu and operator in operators
    assert tokens == expected_tokens
    assert relative_error(logits, expected_logits) < 5e-3


def test_a_mixture_of_experts_trains_as_on_the_cpu(tmp_path):
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=64,
        hidden_size=64,
        moe_intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        initializer_range=0.1,
    )
    reference = transformers.Qwen3MoeForCausalLM(config)
    model = copy.deepcopy(reference)
    expected = train(reference, tmp_path / "cpu", use_cpu=True)
    with checked(), operators_called() as operators:
        losses = train(model, tmp_path / "npu")
    assert "histc" in operators and losses[-1] < 0.9 * losses[0]
    assert relative_error(losses, expected) < 1e-5
    assert relative_error(model.state_dict(), reference.state_dict()) < 1e-4


def test_accelerate_launches_two_ranks_in_float16(tmp_path):
    options = ["--num_processes=2", "--mixed_precision=fp16", f"--main_process_port={free_port()}"]
    program = PROGRAMS / "accelerate_training.py"
    with checked():
        # An empty HF_HOME, so that no configuration of the user's is read.
        run("-m", "accelerate.commands.launch", *options, program, tmp_path, HF_HOME=tmp_path)

    expected = regression.change_on_cpu(torch.optim.SGD, 1.0, lr=0.05, momentum=0.9)
    all_targets = torch.stack([targets for _, targets in regression.problem()[1]])
    for rank in range(2):
        seen = torch.load(tmp_path / f"{rank}.pt")
        assert (seen["type"], seen["backend"]) == ("MULTI_NPU", "hccl")
        assert seen["device"] == f"npu:{rank}" and seen["scaler"].startswith("torch_npu.")
        assert seen["draws"][0] == seen["draws"][1]
        assert torch.equal(seen["targets"], all_targets)
        assert 0 < relative_error(seen["change"], expected) < 5e-3


def test_device_map_auto_splits_a_model_that_no_device_holds(tmp_path):
    model = llama(hidden_size=256, intermediate_size=2048, num_hidden_layers=10).eval()
    assert model.get_memory_footprint() > 64 << 20
    model.save_pretrained(tmp_path)
    code = f"""if True:
        import sys, torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="auto")
        with torch.no_grad():
            logits = model(torch.tensor({PROMPTS.tolist()}, device="npu")).logits
        devices = {{str(parameter.device) for parameter in model.parameters()}}
        torch.save((sorted(devices), logits.cpu()), sys.argv[1] + "/seen.pt")
    """
    with checked():
        run("-c", code, tmp_path, SOFTNPU_DEVICES=2, SOFTNPU_MEMORY="64MiB")
    devices, logits = torch.load(tmp_path / "seen.pt")
    assert devices == ["npu:0", "npu:1"]
    assert relative_error(logits, model(PROMPTS).logits) < 1e-4


def test_peft_trains_saves_reloads_and_merges(tmp_path):
    assert peft.utils.infer_device() == "npu"
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear")
    reference = peft.get_peft_model(llama(), config)
    model = copy.deepcopy(reference)
    train(reference, tmp_path / "cpu", use_cpu=True)
    expected = reference.eval()(PROMPTS).logits
    assert relative_error(llama()(PROMPTS).logits, expected) > 0.1

    with checked():
        train(model, tmp_path / "npu")
        model.save_pretrained(tmp_path / "adapter")
        weights = load_file(tmp_path / "adapter" / "adapter_model.safetensors", device="npu")
        assert all(weight.is_npu for weight in weights.values())
        reloaded = peft.PeftModel.from_pretrained(llama().npu(), tmp_path / "adapter")
        logits = model.eval()(PROMPTS.npu()).logits
        assert torch.equal(reloaded(PROMPTS.npu()).logits, logits)
        merged = reloaded.merge_and_unload(safe_merge=True)(PROMPTS.npu()).logits
    assert relative_error(logits, expected) < 1e-4
    assert relative_error(merged, expected) < 1e-4
