"""Programs that never name the device. Each runs in a forked child, and prints what it got."""

import hashlib
import importlib.util
import io
import os
import sys
import warnings
from pathlib import Path

import accelerate
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

PROGRAMS = []
program = PROGRAMS.append


def forked(function):
    """Its exit status."""
    if not (child := os.fork()):
        try:
            function()
        except BaseException as error:
            print("raised", repr(error))
        sys.stdout.flush()
        os._exit(0)
    return os.waitpid(child, 0)[1]


def show(*values):
    for value in values:
        if isinstance(value, torch.Tensor):
            bits = hashlib.sha256(value.detach().contiguous().view(-1).view(torch.uint8).numpy())
            value = f"{value.device} {value.dtype} {value.stride()} {bits.hexdigest()}"
        print(" ", value, flush=True)


def show_here_and_in_a_child(function):
    show(function())
    show(forked(lambda: show(function())))


@program
def probes():
    show(*map(importlib.util.find_spec, ("torch_npu", "torchair", "torch.npu")))
    show(hasattr(torch, "npu"), getattr(torch, "npu", None), hasattr(torch.ops.npu, "npu_swiglu"))
    show(torch.accelerator.is_available(), torch.accelerator.current_accelerator())
    show(torch.accelerator.device_count(), torch.get_device_module().__name__)
    show(transformers.utils.is_torch_npu_available(), accelerate.utils.is_npu_available())
    show(torch.has_cuda)  # its warning names this line
    show(dist.Backend.backend_list, torch.utils.checkpoint.DefaultDeviceType.get_device_type())
    show(sorted(name for name in os.environ if name.startswith(("GOMP", "SOFTNPU_E"))))


@program
def swin_with_position_bias():
    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 4}
    model = transformers.SwinModel(transformers.SwinConfig(depths=[2], num_heads=[2], **sizes))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    show(model.eval()(torch.randn(1, 3, 16, 16))[0])


@program
def llama_with_an_additive_mask():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = transformers.LlamaModel(
        transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    )
    show(model(torch.arange(6)[None], attention_mask=torch.randn(1, 1, 6, 6))[0])


@program
def accelerate_chooses_its_device():
    accelerator = accelerate.Accelerator()
    show(accelerator.device, accelerator.prepare(nn.Linear(2, 2)).weight)
    show(transformers.TrainingArguments(os.devnull, report_to=[]).device)


@program
def default_process_group():
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(nn.Linear(3, 2))
    model(torch.randn(4, 3)).sum().backward()
    show(dist.get_backend_config(), model.module.weight.grad)


@program
def data_parallel():
    show(nn.DataParallel(nn.Linear(3, 2))(torch.randn(4, 3)))


@program
def pinned_loader():
    loader = torch.utils.data.DataLoader(torch.randn(4, 3), pin_memory=True)
    show_here_and_in_a_child(lambda: [batch.is_pinned() for batch in loader])


@program
def compiled():
    def step(x):
        return x.sin() + (hasattr(torch, "npu") and torch.npu.is_available())

    compile_whole = torch.compile(backend="aot_eager", fullgraph=True)
    show_here_and_in_a_child(lambda: compile_whole(step)(torch.randn(3)))


@program
def forked_generator():
    def draw():
        with torch.random.fork_rng():
            return torch.rand(3)

    show_here_and_in_a_child(draw)


@program
def training_with_checkpointing():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout()).to(torch.float64)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        checkpoint(model, torch.randn(2, 2, 5, 5).double(), use_reentrant=False).std().backward()
        optimizer.step()
        return model[0].weight

    show_here_and_in_a_child(step)


@program
def saving_and_scripting():
    model = nn.Linear(3, 2)
    for as_zip in (True, False):
        torch.save(model.state_dict(), file := io.BytesIO(), _use_new_zipfile_serialization=as_zip)
        file.seek(0)
        show(*torch.load(file).values())
    show(torch.jit.script(model)(torch.randn(1, 3)))


@program
def profiled():
    with torch.profiler.profile() as profile:
        torch.ones(2).add(1)
    show(profile.activities, sorted(event.key for event in profile.key_averages()))


@program
def another_backend_takes_the_slot():
    torch.utils.rename_privateuse1_backend("other")
    torch.utils.generate_methods_for_privateuse1_backend()
    show(torch.device("other:1"), torch.ones(1).is_other)


def run(function):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as warned:
        function()
    show([(Path(each.filename).name, str(each.message)) for each in warned])
    show("softnpu._native" in sys.modules)


# Imported once for all, as that takes most of the time.
assert transformers.SwinModel and transformers.LlamaModel and transformers.TrainingArguments
for each in PROGRAMS:
    print(each.__name__, flush=True)
    show(forked(lambda each=each: run(each)))
