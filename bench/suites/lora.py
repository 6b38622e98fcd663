"""A step of examples/finetune_lora.py on two ranks: npu over hccl against the CPU over Gloo."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import transformers
from examples import finetune_lora as job

from bench import Case, Row, assert_close
from bench.ranks import RANKS, on_each_rank


@functools.cache
def _stepper(device: str, dtype: torch.dtype) -> Callable[[], float]:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.MODEL)
    base = transformers.AutoModelForCausalLM.from_pretrained(job.MODEL, dtype=dtype)
    model = torch.nn.parallel.DistributedDataParallel(job.with_adapters(base).to(device).train())
    examples = [job.example_for(tokenizer, *fact) for fact in job.FACTS.items()]
    batch = transformers.DataCollatorForSeq2Seq(tokenizer)(examples[dist.get_rank() :: RANKS])
    batch = dict(batch.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

    def step() -> float:
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _step(device: str, dtype: torch.dtype) -> float:
    return _stepper(device, dtype)()


def _case() -> Case:
    ours = functools.partial(on_each_rank, _step, "npu", torch.bfloat16)
    same_dtype = functools.partial(on_each_rank, _step, "cpu", torch.bfloat16)
    wide = functools.partial(on_each_rank, _step, "cpu", torch.float32)

    def check(losses: list[float]) -> None:
        # The second step's losses depend on the first's gradients.
        expected = torch.tensor([same_dtype(), same_dtype()])
        assert_close(torch.tensor([losses, ours()]), expected, 2e-2)

    return Case(ours, {"CPU": same_dtype, "float32 CPU": wide}, check)


def rows() -> Iterator[Row]:
    yield Row("SmolLM2-135M LoRA step on two ranks, bfloat16", _case)
