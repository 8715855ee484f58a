"""Several ranks: `torchrun --nproc-per-node=2 train_ddp.py`, after `make_data.py`."""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # If DDP imports it later, it keeps the process group for good.
from torch.nn.parallel import DistributedDataParallel

import h5fast

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")

# No sampler and no set_epoch: the loader finds its rank, and each pass is a new epoch.
dataset = h5fast.Dataset("data/train/*.h5", ["signal", "label"])
loader = h5fast.Loader(dataset, 32, shuffle="chunks", device=device)

model = DistributedDataParallel(torch.nn.Linear(256, 2, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for epoch in range(3):
    counts = torch.zeros(2, device=device)
    for batch in loader:
        scores = model(batch["signal"].flatten(1))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, batch["label"]).backward()
        optimizer.step()
        counts[0] += (scores.argmax(1) == batch["label"]).sum()
        counts[1] += len(scores)
    dist.all_reduce(counts)
    right, seen = counts.tolist()
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: saw {seen:.0f} of {len(dataset)}, accuracy {right / seen:.0%}")

# While anything holds the group, gloo's threads run on, and they can abort Python as it exits.
del model
dist.destroy_process_group()
