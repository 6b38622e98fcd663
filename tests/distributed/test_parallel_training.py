"""PyTorch's ways of training on several ranks follow one CPU process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import rand as distributed_rand
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import softnpu
import torch_npu
from support.ranks import Ranks, scenarios

pytestmark = pytest.mark.slow

STEPS = 3


def perceptron():
    return nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 7))


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def batch(step, shape=(7,)):
    return torch.randn(2, 12, *shape, generator=torch.Generator().manual_seed(step))


def train(model, rank=0, size=1, device="npu", shape=(7,), steps=range(STEPS), optimizer=None):
    optimizer = optimizer or optimizer_of(model)
    for step in steps:
        inputs, targets = batch(step, shape).chunk(size, 1)[rank].to(device)
        optimizer.zero_grad()
        mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model


def follows(model, reference):
    expected = reference.state_dict()
    assert model.state_dict()
    for name, value in model.state_dict().items():
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        torch.testing.assert_close(whole.cpu(), expected[name], rtol=0, atol=1e-5)


def alone(model, **options):
    return train(copy.deepcopy(model), device="cpu", **options)


def sharded(model, size):
    mesh = init_device_mesh("npu", (size,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def ddp(rank, size):
    reference = alone(model := perceptron())
    model[0].weight.data += rank  # wrapping gives every rank the first one's
    train(DistributedDataParallel(model.npu(), device_ids=[rank], bucket_cap_mb=1e-4), rank, size)
    follows(model, reference)


def ddp_times_its_steps(rank, size):
    model = DistributedDataParallel(perceptron().npu())
    train(model, rank, size)
    assert model._get_ddp_logging_data()["avg_forward_compute_time"] > 0


def ddp_with_unused_parameters(rank, size):
    model = perceptron()
    model[0].spare = nn.Parameter(torch.ones(3))
    reference = alone(model)
    train(DistributedDataParallel(model.npu(), find_unused_parameters=True), rank, size)
    follows(model, reference)
    assert model[0].spare.grad is None


def ddp_with_sync_batch_norm(rank, size):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 3, 1))
    reference = alone(model, shape=(3, 5, 5))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model).npu()
    train(DistributedDataParallel(model), rank, size, shape=(3, 5, 5))
    follows(model, reference)


def fsdp(rank, size):
    reference = alone(model := perceptron())
    model[0] = FullyShardedDataParallel(model[0], device_id=rank)
    follows(train(FullyShardedDataParallel(model, device_id=rank), rank, size), reference)


def fsdp2(rank, size):
    reference = alone(model := perceptron())
    follows(train(sharded(model, size), rank, size), reference)


def tensor_parallelism(rank, size):
    reference = alone(model := perceptron())
    mesh = init_device_mesh("npu", (size,))
    parallelize_module(model.npu(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    follows(train(model), reference)


def resharding_and_random_dtensors(rank, size):
    mesh = init_device_mesh("npu", (size,))
    whole = torch.randn(7, 5)
    moved = distribute_tensor(whole.npu(), mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    assert torch.equal(moved.to_local().cpu(), whole.chunk(size, 1)[rank])
    drawn = distributed_rand(size * 8, device_mesh=mesh, placements=[Shard(0)]).full_tensor()
    assert len(set(drawn.tolist())) == size * 8


def fused_operators_on_dtensors(rank, size):
    def layer(x, gamma, cos, sin):
        normed = torch_npu.npu_rms_norm(x, gamma)[0]
        return torch_npu.npu_swiglu(torch_npu.npu_rotary_mul(normed, cos, sin))

    mesh = init_device_mesh("npu", (size,))
    sizes = [(2, 6, 3, 8), (8,), (1, 6, 1, 8), (1, 6, 1, 8)]
    wholes = [torch.randn(each).npu().requires_grad_() for each in sizes]
    places = [Shard(1), Replicate(), Shard(1), Shard(1)]
    parts = [distribute_tensor(x, mesh, [at]) for x, at in zip(wholes, places, strict=True)]
    expected, actual = layer(*wholes), layer(*parts)
    assert actual.placements == (Shard(1),)
    (expected.square().sum() + actual.full_tensor().square().sum()).backward()
    for ours, theirs in [
        (actual, expected),
        *((a.grad, b.grad) for a, b in zip(parts, wholes, strict=True)),
    ]:
        torch.testing.assert_close(ours.full_tensor().cpu(), theirs.cpu(), rtol=1e-4, atol=1e-4)


def pipelining(rank, size):
    model = nn.Sequential(*(perceptron() for _ in range(size)))
    reference = alone(model)
    stage = PipelineStage(model[rank].npu(), rank, size, torch.device("npu", rank))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=mse_loss)
    optimizer = optimizer_of(model[rank])
    for step in range(STEPS):
        inputs, targets = batch(step).npu()
        optimizer.zero_grad()
        schedule.step(*[inputs][: rank == 0], target=targets if rank == size - 1 else None)
        optimizer.step()
    follows(model[rank], reference[rank])


def save(rank, size, folder):
    model = sharded(perceptron(), size)
    train(model, rank, size, optimizer=(optimizer := optimizer_of(model)))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    checkpoint.save(state, checkpoint_id=folder)
    dist.barrier()


def resume(rank, size, folder):
    reference = alone(perceptron(), steps=range(2 * STEPS))
    model = sharded(perceptron(), size)
    weights, moments = get_state_dict(model, optimizer := optimizer_of(model))
    checkpoint.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    follows(train(model, rank, size, steps=range(STEPS, 2 * STEPS), optimizer=optimizer), reference)


@pytest.fixture(scope="module")
def groups():
    with Ranks(2) as two, Ranks(3) as three:
        yield {2: two, 3: three}


@pytest.mark.parametrize("size", [2, 3])
@scenarios(globals())
def test_follows_one_process(groups, size, scenario):
    groups[size].run(scenario)


def checked(rank, size, scenario):
    with softnpu.check() as report:
        scenario(rank, size)
    return [str(finding) for finding in report.errors]


@scenarios(globals())
def test_the_checker_sees_no_fault(groups, scenario):
    assert groups[2].run(checked, scenario) == [[], []]


def test_a_checkpoint_of_two_ranks_resumes_on_three(groups, tmp_path):
    groups[2].run(save, tmp_path)
    groups[3].run(resume, tmp_path)


def scaled_fsdp(rank, size, fused, offload):
    """The loss is so small that its float16 gradients are zero unless it is scaled."""
    tiny, model = 2.0**-24, perceptron()
    reference = alone(model, steps=(0, 2, 3))
    model = FullyShardedDataParallel(
        model,
        device_id=rank,
        mixed_precision=MixedPrecision(torch.float16, torch.float16),
        cpu_offload=CPUOffload(offload),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 / tiny, momentum=0.9, fused=fused)
    scaler = ShardedGradScaler(init_scale=2.0**30)
    for step in range(4):
        inputs, targets = batch(step).chunk(size, 1)[rank].npu()
        optimizer.zero_grad()
        scaler.scale(mse_loss(model(inputs).float(), targets) * tiny).backward()
        if step == 1 and rank == 1:
            next(model.parameters()).grad[0] = torch.inf  # in this rank's shard alone
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0**29
    whole = {name: value.cpu() for name, value in model.state_dict().items()}
    torch.testing.assert_close(whole, dict(reference.state_dict()), rtol=0, atol=2e-4)


@pytest.mark.parametrize(("fused", "offload"), [(False, False), (True, False), (False, True)])
def test_float16_fsdp_is_scaled_and_all_ranks_skip_an_overflow(groups, fused, offload):
    groups[2].run(scaled_fsdp, fused, offload)


def fused_optimizer_under(rank, size, wrap, options):
    reference = alone(model := perceptron())
    model = wrap(model.npu(), **options)
    fused = torch_npu.optim.NpuFusedSGD(model.parameters(), lr=0.1, momentum=0.9)
    train(model, rank, size, optimizer=fused)
    follows(model.module if wrap is DistributedDataParallel else model, reference)


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (DistributedDataParallel, {}),
        (DistributedDataParallel, {"gradient_as_bucket_view": True}),
        (
            DistributedDataParallel,
            {"gradient_as_bucket_view": True, "find_unused_parameters": True},
        ),
        (FullyShardedDataParallel, {}),
        (sharded, {"size": 2}),
        (FullyShardedDataParallel, {"use_orig_params": True}),
    ],
)
def test_a_fused_optimizer_follows_one_process(groups, wrap, options):
    groups[2].run(fused_optimizer_under, wrap, options)
