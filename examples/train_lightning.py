"""Lightning, with validation and early stopping: `python train_lightning.py`.

Run `make_data.py` first.
"""

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping

import h5fast


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 2))

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.network(batch["signal"]), batch["label"])

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        right = self.network(batch["signal"]).argmax(1) == batch["label"]
        self.log("accuracy", right.float().mean(), batch_size=len(right), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05)


def loader(folder: str, shuffle: bool | str) -> h5fast.Loader:
    dataset = h5fast.Dataset(f"data/{folder}/*.h5", ["signal", "label"])
    # Lightning moves tensors to each rank's device, but leaves numpy arrays where they are.
    return h5fast.Loader(dataset, 32, shuffle=shuffle, device="cpu")


if __name__ == "__main__":
    stopping = EarlyStopping("accuracy", mode="max", patience=2)
    trainer = lightning.Trainer(max_epochs=10, callbacks=[stopping], logger=False)
    trainer.fit(Classifier(), loader("train", "chunks"), loader("validation", False))
    trainer.print(f"best accuracy {stopping.best_score:.0%}")
