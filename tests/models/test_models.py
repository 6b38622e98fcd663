"""Pretrained models give the CPU's answers. Each test skips if its model cannot be downloaded."""

import functools
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

from support import run_python

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "generate_text.py"


@functools.cache
def download(name):
    files = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"], "ignore_patterns": "*/*"}
    try:
        return huggingface_hub.snapshot_download(name, **files)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def test_distilgpt2_generates_the_same_tokens_from_tiled_weights():
    path = download("distilbert/distilgpt2")
    result = run_python(f"""
        import runpy, sys, torch_npu, transformers
        example = runpy.run_path({str(EXAMPLE)!r})
        tokenizer = transformers.AutoTokenizer.from_pretrained({path!r})
        model = transformers.AutoModelForCausalLM.from_pretrained({path!r})
        expected = example["generate"](model, tokenizer, "Once upon a time", 24)
        model = example["to_tiled_npu"](model)
        formats = [torch_npu.get_npu_format(parameter) for parameter in model.parameters()]
        assert formats.count(torch_npu.Format.FRACTAL_NZ) == 6 * 4, formats
        assert example["generate"](model, tokenizer, "Once upon a time", 24) == expected
        assert len(expected) == 4 + 24

        sys.argv[1:] = ["Once upon a time", "--tokens", "24"]
        example["main"]()
        print(tokenizer.decode(expected))
    """)
    heading, text = result.stdout.split("\n\n", 1)
    assert heading == "distilbert/distilgpt2 on npu:0, projections in FRACTAL_NZ"
    assert text.startswith("Once upon a time") and text == text[: len(text) // 2] * 2


def test_resnet_50():
    model = transformers.ResNetForImageClassification.from_pretrained(
        download("microsoft/resnet-50")
    )
    ramp = torch.linspace(-2, 2, 224)
    rings = torch.sin(6 * torch.hypot(ramp, ramp[:, None]))
    checks = torch.sign(torch.sin(5 * ramp) * torch.sin(5 * ramp[:, None]))
    images = torch.stack([rings, checks])[:, None] * torch.tensor([1, 0.5, -1]).view(3, 1, 1)

    expected = model(images).logits
    logits = model.npu()(images.npu()).logits
    assert logits.is_npu
    torch.testing.assert_close(logits.cpu(), expected, atol=1e-3, rtol=1e-4)
    assert logits.topk(5).indices.tolist() == expected.topk(5).indices.tolist()


def test_bert_on_a_padded_batch():
    path = download("google-bert/bert-base-uncased")
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    model = transformers.BertForMaskedLM.from_pretrained(path)
    batch = tokenizer(
        ["The capital of France is [MASK].", "[MASK] you."], padding=True, return_tensors="pt"
    )

    expected = model(**batch).logits
    logits = model.npu()(**batch.to("npu")).logits
    torch.testing.assert_close(logits.cpu(), expected, atol=1e-3, rtol=1e-4)
    guesses = logits[batch.input_ids == tokenizer.mask_token_id].argmax(-1)
    assert tokenizer.convert_ids_to_tokens(guesses.tolist())[0] == "paris"


def test_whisper_tiny():
    path = download("openai/whisper-tiny")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(path)
    seconds = torch.arange(32000) / 16000
    chirp = torch.sin(2 * torch.pi * 220 * seconds * (1 + seconds))
    extract = transformers.WhisperFeatureExtractor.from_pretrained(path)
    features = extract(chirp.numpy(), sampling_rate=16000, return_tensors="pt").input_features

    def transcribe(features):
        output = model.generate(
            features,
            language="en",
            max_new_tokens=8,
            return_dict_in_generate=True,
            output_logits=True,
        )
        return output["sequences"].tolist(), torch.stack(output["logits"]).cpu()

    expected_tokens, expected_logits = transcribe(features)
    model.npu()
    tokens, logits = transcribe(features.npu())
    assert tokens == expected_tokens
    torch.testing.assert_close(logits, expected_logits, atol=2e-3, rtol=1e-4)
