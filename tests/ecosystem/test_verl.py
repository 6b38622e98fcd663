"""verl's SFT trainer, which imports Ray but does not start it."""

import json

import torch
import transformers

from support.projects import checked, relative_error, run, torchrun

STEPS, RATE = 4, 2e-3
TO_PARQUET = "import sys, pandas; pandas.read_json(sys.argv[1]).to_parquet(sys.argv[2])"


def train_on_cpu(path, chats):
    """The losses and the gradients' norms of the same steps, each over all the chats."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    rows = []
    for chat in chats:
        whole = tokenizer.apply_chat_template(chat)["input_ids"]
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True).input_ids)
        rows.append({"input_ids": whole, "labels": [-100] * start + whole[start:]})
    batch = transformers.DataCollatorForSeq2Seq(tokenizer)(rows)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    losses, norms = [], []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        losses.append(loss.item())
        optimizer.step()
    return losses, norms


def test_fsdp_on_two_ranks_follows_plain_pytorch(python, qwen3, tmp_path):
    chats = [
        [
            {"role": "user", "content": row["instruction"]},
            {"role": "assistant", "content": row["output"]},
        ]
        for row in map(json.loads, (qwen3 / "chats.jsonl").read_text().splitlines())
    ]
    (tmp_path / "chats.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
    run("-c", TO_PARQUET, tmp_path / "chats.json", tmp_path / "chats.parquet", python=python)
    options = {
        "model.path": qwen3 / "dense",
        "data.train_files": tmp_path / "chats.parquet",
        "data.train_batch_size": len(chats),
        "data.num_workers": 0,
        "optim.lr": RATE,
        "engine.use_torch_compile": False,
        "trainer.total_epochs": STEPS,
        "trainer.logger": "[file]",
        "trainer.default_local_dir": tmp_path / "checkpoints",
        "hydra.run.dir": tmp_path,
    }
    with checked():
        run(
            *(*torchrun(2), "-m", "verl.trainer.sft_trainer"),
            *(f"{name}={value}" for name, value in options.items()),
            python=python,
            VERL_FILE_LOGGER_PATH=tmp_path / "log.jsonl",
        )
    steps = [json.loads(line)["data"] for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    losses, norms = train_on_cpu(qwen3 / "dense", chats)
    assert relative_error([step["train/loss"] for step in steps], losses) < 5e-3
    assert relative_error([step["train/grad_norm"] for step in steps], norms) < 5e-2
    assert list((tmp_path / "checkpoints" / f"global_step_{STEPS}").glob("model_*_rank_1.pt"))
