"""Plain PyTorch, with a checkpoint to resume from: `python train.py`, after `make_data.py`."""

from pathlib import Path

import torch

import h5fast

CHECKPOINT = Path("checkpoint.pt")

device = "cuda" if torch.cuda.is_available() else "cpu"
fields = ["signal", "label"]
train = h5fast.Loader(
    h5fast.Dataset("data/train/*.h5", fields), 32, shuffle="chunks", device=device
)
validation = h5fast.Loader(h5fast.Dataset("data/validation/*.h5", fields), 64, device=device)

model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 2)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
stateful = {"model": model, "optimizer": optimizer, "loader": train}

if CHECKPOINT.exists():
    for name, state in torch.load(CHECKPOINT).items():
        stateful[name].load_state_dict(state)

for epoch in range(train.epoch, train.epoch + 3):
    for batch in train:
        loss = torch.nn.functional.cross_entropy(model(batch["signal"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    # This could as well be inside the loop: the loader resumes after its latest batch.
    torch.save({name: part.state_dict() for name, part in stateful.items()}, CHECKPOINT)

    with torch.no_grad():
        right = sum((model(b["signal"]).argmax(1) == b["label"]).sum() for b in validation)
    print(f"epoch {epoch}: accuracy {right / len(validation.dataset):.0%}")
