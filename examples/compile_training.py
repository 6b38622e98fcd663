"""Trains a small network with fused operators, eagerly and compiled, and prints both losses.

Usage: python examples/compile_training.py [inductor | npugraphs | npu | npugraph_ex]
"""

import sys

import torch

import torch_npu


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(32))
        self.up, self.down = torch.nn.Linear(32, 128), torch.nn.Linear(64, 32)

    def forward(self, x, target):
        hidden = torch_npu.npu_swiglu(self.up(torch_npu.npu_rms_norm(x, self.scale)[0]))
        return torch.nn.functional.mse_loss(x + self.down(hidden), target)


def losses(backend=None):
    torch.manual_seed(0)
    model = Block().npu()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    forward = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    for _ in range(30):
        x = torch.randn(64, 32, device="npu")
        loss = forward(x, x.abs())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


if __name__ == "__main__":
    backend = sys.argv[1] if len(sys.argv) > 1 else "inductor"
    for name, chosen in (("eager", None), (backend, backend)):
        print(f"{name:>12}:", *(f"{loss:.4f}" for loss in list(losses(chosen))[::5]))
