import itertools
import json
import os
from pathlib import Path

import pytest
import shards

import h5fast

lightning = pytest.importorskip("lightning")
import torch  # noqa: E402
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

from h5fast.torch import Sampler  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.trained, self.validated, self.draws, self.pids = [], [], [], set()

    def training_step(self, batch, _):
        self.trained += shards.ids([batch])
        if "draw" in batch:
            self.draws += batch["draw"].tolist()
            self.pids.update(batch["pid"].tolist())
        return self.layer(batch["x"]).mean()

    def validation_step(self, batch, _):
        if not self.trainer.sanity_checking:
            self.validated += batch["id"].tolist()

    def predict_step(self, batch):
        return batch["id"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)

    def on_fit_end(self):
        report = Path(self.trainer.default_root_dir, f"rank-{self.global_rank}.json")
        report.write_text(json.dumps([self.trained, self.validated, self.draws]))


def fit(folder, train, validation, checkpoint=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, default_root_dir=folder, **quiet, **options
    )
    model = Recorder()
    trainer.fit(model, train, validation, ckpt_path=checkpoint)
    return model


def three_epochs(data, **options):
    loader = h5fast.Loader(data, 8, shuffle=True, **options)
    return [batch for _ in range(3) for batch in shards.ids(loader)]


def with_draw(sample):
    return {**sample, "draw": h5fast.rng().random(), "pid": os.getpid()}


def three_epochs_of_draws(data, **options):
    loader = h5fast.Loader(data, 8, shuffle=True, **options)
    return [draw for _ in range(3) for batch in loader for draw in batch["draw"].tolist()]


@pytest.fixture
def data(tmp_path):
    return shards.dataset(tmp_path, [20, 17])


@pytest.mark.parametrize(
    ("saving", "steps"),
    [
        ({"every_n_train_steps": 1}, [2, 7, 10]),
        ({"save_on_train_epoch_end": True}, [5]),
        ({"save_on_train_epoch_end": False}, [10]),
    ],
)
def test_lightning_validates_reshuffles_and_resumes(tmp_path, data, saving, steps):
    def run(**options):
        train = h5fast.Loader(data, 8, shuffle=True, device="cpu")
        return fit(tmp_path, train, h5fast.Loader(data, 8, device="cpu"), **options)

    model = run(callbacks=ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving))
    assert model.trained == three_epochs(data)
    assert model.trained[:5] != model.trained[5:10]
    assert model.validated == list(range(37)) * 3
    for step in steps:
        assert run(checkpoint=tmp_path / f"step={step}.ckpt").trained == model.trained[step:]


def test_lightning_with_workers_resumes_with_the_same_draws(tmp_path, data):
    def run(workers, **options):
        train = h5fast.Loader(data, 8, shuffle=True, device="cpu", workers=workers)
        return fit(tmp_path, train, h5fast.Loader(data, 8, device="cpu", workers=1), **options)

    data.transform = with_draw
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=7)
    model = run(2, callbacks=saving)
    assert model.trained == three_epochs(data)
    assert model.draws == three_epochs_of_draws(data)
    assert model.validated == list(range(37)) * 3
    assert len(model.pids) == 2 * 3 and os.getpid() not in model.pids
    resumed = run(1, checkpoint=tmp_path / "step=7.ckpt")
    assert resumed.trained == model.trained[7:]
    assert resumed.draws == model.draws[37 + 16 :]


@pytest.mark.parametrize("workers", [None, 2])
def test_limited_epochs_have_new_orders(tmp_path, data, workers):
    def loader():
        if workers is None:
            return h5fast.Loader(data, 2, shuffle=True, device="cpu")
        sampler = Sampler(data, 2, shuffle=True)
        options = {"num_workers": workers, "multiprocessing_context": "fork"}
        return DataLoader(data, sampler=sampler, batch_size=None, **options)

    limits = {"limit_train_batches": 5, "limit_val_batches": 4, "num_sanity_val_steps": 3}
    model = fit(tmp_path, loader(), loader(), enable_checkpointing=False, **limits)
    assert model.trained[:5] != model.trained[5:10] != model.trained[10:]


@pytest.mark.parametrize("drop_last", [False, True])
def test_predict_keeps_sampler_settings_and_drops_no_sample(data, drop_last):
    sampler = Sampler(data, 8, shuffle=True, seed=3, drop_last=drop_last)
    trainer = lightning.Trainer(accelerator="cpu", barebones=True)
    predictions = trainer.predict(Recorder(), DataLoader(data, batch_sampler=sampler))
    assert predictions == three_epochs(data, seed=3)[:5]
    assert sampler.drop_last == drop_last


def test_on_two_ranks_lightning_leaves_the_sampler_and_the_loader_alone(tmp_path, data):
    code = """
        import sys
        sys.path.insert(0, sys.argv[2])
        from test_with_lightning import fit_on_two_ranks
        fit_on_two_ranks(sys.argv[1])
    """
    shards.run_python(code, tmp_path, Path(__file__).parent)
    data.transform = with_draw
    for kind, rank in itertools.product(["Sampler", "batch_sampler", "Loader"], range(2)):
        trained, validated, draws = json.loads((tmp_path / kind / f"rank-{rank}.json").read_text())
        assert trained == three_epochs(data, rank=rank, world_size=2)
        assert validated == list(range(18 * rank, 18 + 19 * rank)) * 3
        if kind == "Loader":
            assert draws == three_epochs_of_draws(data, rank=rank, world_size=2)


def fit_on_two_ranks(folder):
    data = h5fast.Dataset(f"{folder}/*.h5", ["id", "x"], transform=with_draw)
    for kind, train in {
        "Sampler": DataLoader(data, sampler=Sampler(data, 8, shuffle=True), batch_size=None),
        "batch_sampler": DataLoader(data, batch_sampler=Sampler(data, 8, shuffle=True)),
        "Loader": h5fast.Loader(data, 8, shuffle=True, device="cpu", workers=2),
    }.items():
        validation = h5fast.Loader(data, 8, device="cpu", workers=1)
        fit(f"{folder}/{kind}", train, validation, devices=2, strategy="ddp_fork")
