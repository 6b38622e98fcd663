"""Whole models, through transformers. ResNet-50 and distilgpt2 are downloaded."""

import copy
import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from timeit import Timer

import torch
import transformers

from bench import Case, Row, assert_close
from bench.measure import Work
from bench.peers import peak

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# Rounding errors add up over a model's layers.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}

Model = torch.nn.Module


def _placed(model: Model, device: str, dtype: torch.dtype) -> Model:
    return copy.deepcopy(model).to(device, dtype)


def _cpu_name(dtype: torch.dtype) -> str:
    return "CPU" if dtype == torch.float32 else "float32 CPU"


def _cpu_linear_reaches_half_of_peak() -> bool:
    x, weight = torch.randn(1024, 512), torch.randn(2048, 512)
    at_peak = peak(2 * 1024 * 512 * 2048)
    linear = min(Timer(partial(torch.nn.functional.linear, x, weight)).repeat(5, 1))
    return linear < 2 * at_peak.factor * min(Timer(at_peak.run).repeat(5, 1))


def _training_step(dtype: torch.dtype) -> Case:
    config = transformers.GPT2Config(
        vocab_size=4096,
        n_positions=128,
        n_embd=384,
        n_layer=4,
        n_head=6,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config)
    tokens = torch.randint(config.vocab_size, (8, 128))

    def stepper(device: str, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        placed, batch = _placed(model, device, dtype), tokens.to(device)
        # Adam's default epsilon is zero in float16.
        optimizer = torch.optim.AdamW(placed.parameters(), lr=1e-5, eps=1e-4)

        def step() -> torch.Tensor:
            optimizer.zero_grad()
            loss = placed(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            return loss

        return step

    peer = stepper("cpu", torch.float32)
    least = 1.0
    if dtype == torch.float32:
        least = 1.1 if _cpu_linear_reaches_half_of_peak() else 1.3
    return Case(
        ours=stepper("npu", dtype),
        peers={_cpu_name(dtype): peer},
        # The two devices drop different elements.
        check=lambda loss: assert_close(loss, peer(), 2e-2),
        target={_cpu_name(dtype): least},
    )


def _onnx_runtime(model: Model, example: torch.Tensor) -> dict[str, Work]:
    try:
        import onnxruntime
    except ImportError:
        return {}
    exported = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (example,), exported, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise its idle threads spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(exported.getvalue(), options)
    return {"ONNX Runtime": partial(session.run, None, {"x": example.numpy()})}


class _FirstOutput(Model):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


def _inference(model: Model, x: torch.Tensor, dtype: torch.dtype, least: float | None) -> Case:
    model = _FirstOutput(model).eval().requires_grad_(False)
    on_npu = x.to("npu", dtype if x.is_floating_point() else x.dtype)
    peers = {_cpu_name(dtype): partial(model, x)}
    if dtype == torch.float32:
        peers |= _onnx_runtime(model, x)
    return Case(
        ours=partial(_placed(model, "npu", dtype), on_npu),
        peers=peers,
        check=lambda result: assert_close(result[:2], model(x[:2]), TOLERANCES[dtype]),
        target={_cpu_name(dtype): least} if least else {},
    )


def _resnet(dtype: torch.dtype) -> Case:
    # With random weights, its 53 layers magnify the rounding of the half types.
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return _inference(model, torch.randn(32, 3, 224, 224), dtype, 2.0)


def _bert(dtype: torch.dtype) -> Case:
    model = transformers.BertModel(transformers.BertConfig())
    return _inference(model, torch.randint(30000, (8, 128)), dtype, None)


def _decoding(dtype: torch.dtype) -> Case:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]])

    def generate(model: Model, prompt: torch.Tensor) -> torch.Tensor:
        return model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=32,
            eos_token_id=[],
            do_sample=False,
            pad_token_id=50256,
        )

    def check(tokens: torch.Tensor) -> None:
        # A half type may break a near tie the other way, so each token is held to the CPU's scores.
        with torch.no_grad():
            scores = model(tokens.cpu()).logits[0, len(prompt[0]) - 1 : -1, :50256]
        chosen = scores.gather(1, tokens.cpu()[0, len(prompt[0]) :, None])[:, 0]
        assert (scores.amax(1) - chosen).max() <= 10 * TOLERANCES[dtype], "unlikely tokens"

    return Case(
        ours=partial(generate, _placed(model, "npu", dtype), prompt.npu()),
        peers={_cpu_name(dtype): partial(generate, model, prompt)},
        check=check,
        target={_cpu_name(dtype): 1.3 if dtype == torch.float32 else 1.5},
    )


def rows() -> Iterator[Row]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for title, case in (
        ("GPT-2 training step, 4 layers of 384, 8 by 128 tokens", _training_step),
        ("ResNet-50 inference, batch 32", _resnet),
        ("BERT-base inference, 8 by 128 tokens", _bert),
        ("distilgpt2, 32 greedy tokens", _decoding),
    ):
        for dtype in FLOATS:
            yield Row(f"{title}, {str(dtype).removeprefix('torch.')}", partial(case, dtype))
