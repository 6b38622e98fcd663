"""Trains a small network on several devices with DistributedDataParallel.

torchrun --nproc-per-node=4 examples/train_ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_npu  # noqa: F401

STEPS = 60
BATCH = 240  # over all ranks, so that any number of them learns the same


def main() -> None:
    device = int(os.environ["LOCAL_RANK"])
    torch.npu.set_device(device)
    dist.init_process_group("hccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1)).npu()
    model = DistributedDataParallel(network, device_ids=[device])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

    for step in range(1, STEPS + 1):
        points = torch.randn(BATCH, 2)[rank::ranks].npu()
        loss = nn.functional.mse_loss(model(points), points.prod(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 20 == 0:
            mean = loss.detach()
            dist.all_reduce(mean, dist.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step}: loss {mean.item():.4f} on {ranks} ranks")

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
