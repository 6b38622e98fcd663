"""accelerate_training.py FOLDER: trains under `accelerate launch`, and saves what each rank saw."""

import sys

import torch
from accelerate import Accelerator
from regression import change_in, problem

folder = sys.argv[1]
accelerator = Accelerator()
model, batches = problem()
rows = torch.utils.data.TensorDataset(*map(torch.cat, zip(*batches, strict=True)))
loader = torch.utils.data.DataLoader(rows, len(batches[0][0]) // accelerator.num_processes)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
# The default scale would overflow, and skip the first steps.
accelerator.scaler.load_state_dict({**accelerator.scaler.state_dict(), "scale": 256.0})

targets_seen = []
for inputs, targets in loader:
    optimizer.zero_grad()
    accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    targets_seen.append(accelerator.gather_for_metrics(targets).cpu())

accelerator.save_state(f"{folder}/state")
accelerator.wait_for_everyone()
draw = torch.rand(4, device=accelerator.device)
accelerator.load_state(f"{folder}/state")

seen = {
    "type": accelerator.distributed_type.value,
    "backend": str(torch.distributed.get_backend()),
    "device": str(next(model.parameters()).device),
    "scaler": type(accelerator.scaler).__module__,
    "draws": [draw.tolist(), torch.rand(4, device=accelerator.device).tolist()],
    "targets": torch.stack(targets_seen),
    "change": change_in(accelerator.unwrap_model(model).state_dict()),
}
torch.save(seen, f"{folder}/{accelerator.process_index}.pt")
accelerator.end_training()
