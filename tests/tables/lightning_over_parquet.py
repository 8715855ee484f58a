"""Trains on two ranks over Parquet shards: python lightning_over_parquet.py SHARDS REPORTS"""

import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping

import h5fast


def bytes_read():
    """What this process has asked the kernel to read."""
    return int(Path("/proc/self/io").read_text().split()[1])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 1)
        self.epochs = []

    def on_train_epoch_start(self):
        self.epochs.append({"train": [], "batches": 0, "validation": []})

    def training_step(self, batch, _):
        self.epochs[-1]["train"] += batch["id"].tolist()
        self.epochs[-1]["batches"] += 1
        return self.layer(batch["x"]).square().mean()

    def validation_step(self, batch, _):
        self.epochs[-1]["validation"] += batch["id"].tolist()
        # It never improves, so early stopping ends the run.
        self.log("loss", 1.0, sync_dist=True, batch_size=len(batch["id"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def main(shards, reports):
    def loader(shuffle, **options):
        dataset = h5fast.Dataset(shards, ["id", "x"])
        return h5fast.Loader(dataset, 256, shuffle=shuffle, device="cpu", **options)

    model, train = Model(), loader("chunks")
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=10,
        callbacks=[EarlyStopping("loss", patience=2)],
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, train, loader(False))
    report = {"epochs": model.epochs, "len": len(train), "bytes": []}
    for shuffle in (False, "chunks"):
        # Prefetching would add the start of the next epoch to this one's bytes.
        before, fresh = bytes_read(), loader(shuffle, prefetch=0)
        batches = iter(fresh)
        for _ in range(len(fresh)):
            next(batches)
        report["bytes"].append(bytes_read() - before)
    Path(reports, f"{trainer.global_rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
