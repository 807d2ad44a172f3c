import functools
import gc
import importlib
import json
import math
import shutil
import signal
import weakref
from pathlib import Path

import numpy as np
import pytest

from toolkit import runs
from toolkit.datasets import Loader, StaticDataset

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning.pytorch")
data = torch.utils.data
harmless = pytest.mark.filterwarnings(
    "ignore:.*does not have many workers",
    "ignore:Checkpoint directory",
    "ignore:The number of training batches",
    "ignore:.*LeafSpec",
)
pytestmark = [harmless, pytest.mark.usefixtures("_smallest_heap")]

ROWS = np.random.default_rng(0).random((22, 3), dtype=np.float32)
ITEMS = [{"x": row} for row in ROWS]


class Crash(Exception):
    pass


class Stream(data.IterableDataset):
    def __iter__(self):
        return (ITEMS[index] for index in torch.randperm(22))


DATA = {
    "DataLoader": lambda: data.DataLoader(ITEMS, 4, shuffle=True),
    "smaller batches": lambda: data.DataLoader(ITEMS, 2, shuffle=True),
    "stream": lambda: data.DataLoader(Stream(), 4),
    "our loader": lambda: Loader(StaticDataset(ITEMS, seq_ordering="random"), batch_size=4),
}


def crash():
    raise Crash


def stop():
    signal.raise_signal(signal.SIGTERM)


def fit(folder, kind="DataLoader", at=None, saving=None, package=lightning, **options):
    """Three epochs of six batches. `at` has what to do in which batch. Returns the batches run."""
    ran = []

    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(
                torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
            )

        def training_step(self, batch, index):
            ran.append(6 * self.current_epoch + index + 1)
            spoilt = (at or {}).get(ran[-1], lambda: None)()
            loss = self.net(batch["x"]).square().mean() + (spoilt or 0)
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, index):
            self.log("val", self.net(batch["x"]).square().mean(), batch_size=len(batch["x"]))

        def on_train_epoch_end(self):
            self.log("rate", self.optimizers().param_groups[0]["lr"])

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=1)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val"}

    class Data(package.LightningDataModule):
        def train_dataloader(self):
            return DATA[kind]()

        def val_dataloader(self):
            return data.DataLoader(ITEMS[:5], 4)

    with runs.start({}, dir=folder, resume=True) as run:
        usual = {"max_epochs": 3, "log_every_n_steps": 1, "logger": False}
        trainer = package.Trainer(
            accelerator="cpu",
            default_root_dir=f"{folder}-output",
            enable_progress_bar=False,
            enable_model_summary=False,
            callbacks=[package.callbacks.ModelCheckpoint(**saving)] if saving else [],
            **usual | options,
        )
        run.attach(trainer).fit(Model(), Data())
    return ran


def rows(folder):
    logged = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: row[name] for name in row if name != "_time"} for row in logged]


EVERY_OTHER = {"saving": {"every_n_train_steps": 2}}
CASES = {
    "between epochs": ({}, 9, 7),
    "in mid-epoch": (EVERY_OTHER, 9, 9),
    "at an epoch's last step": (EVERY_OTHER, 8, 7),
    "by steps": ({"max_epochs": -1, "max_steps": 16}, 9, 7),
    "after a validation": ({"val_check_interval": 2, "log_every_n_steps": 3}, 10, 9),
    "with accumulation": ({**EVERY_OTHER, "accumulate_grad_batches": 2}, 10, 9),
    "with short epochs": ({"limit_train_batches": 4}, 9, 7),
    "with loaders made anew": ({**EVERY_OTHER, "reload_dataloaders_every_n_epochs": 1}, 9, 9),
    "with weights alone": ({"saving": {"save_weights_only": True}}, 9, 7),
    "of a stream": ({**EVERY_OTHER, "kind": "stream"}, 9, 9),
    "of a stream before its last batch": (
        {"saving": {"every_n_train_steps": 1}, "kind": "stream"},
        12,
        12,
    ),
    "of a stream between epochs": ({"kind": "stream"}, 9, 7),
    "of a stream that is made anew": (
        {"kind": "stream", "reload_dataloaders_every_n_epochs": 1},
        9,
        7,
    ),
    "of our loader": ({**EVERY_OTHER, "kind": "our loader"}, 9, 9),
    "of our loader between epochs": ({"kind": "our loader"}, 9, 7),
}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    @functools.cache
    def rows_of(**options):
        folder = tmp_path_factory.mktemp("whole") / "run"
        fit(folder, enable_checkpointing=False, **options)
        return rows(folder)

    return lambda saving=None, **options: rows_of(**options)  # Saving changes no number.


@pytest.mark.parametrize("case", CASES)
def test_a_resume_gives_every_row_of_an_undisturbed_run(tmp_path, undisturbed, case):
    options, crash_at, goes_on_at = CASES[case]
    with pytest.raises(Crash):
        fit(tmp_path / "cut", at={crash_at: crash}, **options)
    assert fit(tmp_path / "cut", **options)[0] == goes_on_at
    assert rows(tmp_path / "cut") == undisturbed(**options)
    assert {"loss", "val", "rate"} <= {name for row in rows(tmp_path / "cut") for name in row}


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_a_stop_saves_after_a_whole_step(tmp_path, name):
    pytest.importorskip(name)
    package = importlib.import_module(name)
    options = {"package": package, "enable_checkpointing": False, "accumulate_grad_batches": 2}
    fit(tmp_path / "whole", **options)
    # In mid-step and at an epoch's end. Batch 8 ends the first one's step, and must not come again.
    for at in ({7: stop, 9: crash}, {8: crash, 12: stop}):
        with pytest.raises(SystemExit) as caught:
            fit(tmp_path / "cut", at=at, **options)
        assert caught.value.code == 143
        assert json.loads((tmp_path / "cut/run.json").read_text())["status"] == "stopped"
    assert fit(tmp_path / "cut", **options)[0] == 13
    assert rows(tmp_path / "cut") == rows(tmp_path / "whole")


def test_a_stop_waits_for_an_accumulation_under_manual_optimization(tmp_path):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = torch.nn.Linear(1, 1), False

        def training_step(self, batch, index):
            if index == 0:
                stop()
            self.manual_backward(self.net(batch.float()).sum())
            if index % 3 == 2:
                self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False
    )
    with pytest.raises(SystemExit), runs.start({}, dir=tmp_path / "run") as run:
        run.attach(trainer).fit(Model(), data.DataLoader(range(9)))
    assert trainer.global_step == 1


def test_lightnings_file_is_the_runs_and_its_own_logger_still_writes(tmp_path):
    fit(tmp_path / "run", logger=lightning.loggers.CSVLogger(tmp_path / "csv"))
    (ours,) = (tmp_path / "run/checkpoints").rglob("*.ckpt")
    (theirs,) = (tmp_path / "csv").rglob("*.ckpt")
    assert ours.samefile(theirs)
    assert "loss" in next((tmp_path / "csv").rglob("metrics.csv")).read_text()


def test_lightnings_own_checkpoint_holds_nothing_of_ours(tmp_path):
    fit(tmp_path / "run", max_epochs=1, **EVERY_OTHER)
    saved = torch.load(next((tmp_path / "run-output").rglob("*.ckpt")))
    assert "combined_loader" not in saved["loops"]["fit_loop"]
    assert all(key.startswith("ModelCheckpoint") for key in saved["callbacks"])


@pytest.mark.parametrize(("crash_at", "first"), [(5, "seq-16"), (6, "seq-20")])
def test_a_report_has_a_streams_batch_in_use_and_not_the_one_ahead(tmp_path, crash_at, first):
    with pytest.raises(Crash):
        fit(tmp_path / "run", "stream", {crash_at: crash})
    assert f"tags = ['{first}'" in next((tmp_path / "run").rglob("crash*.txt")).read_text()


def test_an_epoch_that_is_resumed_with_more_batches_still_ends_with_a_validation(tmp_path):
    with pytest.raises(Crash):
        fit(tmp_path / "run", at={5: crash}, max_epochs=1, **EVERY_OTHER)
    fit(tmp_path / "run", "smaller batches", max_epochs=1, **EVERY_OTHER)
    # Four batches of 4 are done, and the other 6 items make three batches of 2.
    assert [row["step"] for row in rows(tmp_path / "run") if "val" in row] == [7]


def test_a_nan_is_noted_at_its_step_though_lightning_logs_seldom(tmp_path):
    with pytest.warns(UserWarning, match="NaN at step 3, in epoch 1, batch 2 "):
        fit(tmp_path / "run", at={3: lambda: math.nan}, log_every_n_steps=50, max_epochs=1)
    found = [(row["step"], row["loss"] == "NaN") for row in rows(tmp_path / "run") if "loss" in row]
    assert found == [(3, True), (4, False)]


class Line(lightning.LightningModule):
    """Its weight grows by the rate in each step. Epochs have four steps."""

    def __init__(self, crash_at=None, lr=1.0, length=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.largest = pytest.importorskip("torchmetrics").MaxMetric()
        self.crash_at, self.lr, self.length, self.rates = crash_at, lr, length, []

    def training_step(self, batch, index):
        if self.global_step + 1 == self.crash_at:
            crash()
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        self.largest.update(-self.weight.detach())
        self.log("mean", self.weight.item(), on_step=False, on_epoch=True, batch_size=1)
        self.log("largest", self.largest, on_step=False, on_epoch=True)
        return -self.weight

    def validation_step(self, batch, index):
        self.log("val", self.weight.item())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr)
        if self.length is None:
            return optimizer
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.length)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit_line(folder, model, *callbacks, fails_after=False, batches=None, **saving):
    saver = lightning.callbacks.ModelCheckpoint(**{"dirpath": f"{folder}-output"} | saving)
    with runs.start({}, dir=folder, resume=True) as run:
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=4,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            callbacks=[*callbacks, saver],
        )
        loaders = (data.DataLoader(torch.zeros(size, 1)) for size in (4, 1))
        run.attach(trainer).fit(model, batches or next(loaders), next(loaders))
        if fails_after:
            crash()
    return trainer


@pytest.mark.parametrize(
    ("before", "after"), [({}, {"lr": 0.5}), ({"length": 16}, {"lr": 0.5, "length": 32})]
)
def test_a_changed_rate_or_schedule_wins_over_the_saved_one(tmp_path, before, after):
    fit_line(tmp_path / "whole", whole := Line(**after))
    with pytest.raises(Crash):
        fit_line(tmp_path / "cut", Line(6, **before))
    fit_line(tmp_path / "cut", resumed := Line(**after))
    assert resumed.rates == pytest.approx(whole.rates[4:])


@pytest.mark.parametrize("kind", ["DataLoader", "our loader"])
@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 4}], ids=["epochs", "steps"])
def test_a_module_that_asks_for_the_number_of_steps_resumes_exactly(tmp_path, kind, saving):
    """Lightning then begins to iterate before it has loaded its checkpoint."""

    class Asking(Line):
        def training_step(self, batch, index):
            return super().training_step(batch, index) * batch["x"].sum() * (index + 1)

        def configure_optimizers(self):
            self.length = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    fit_line(tmp_path / "whole", whole := Asking(), batches=DATA[kind](), **saving)
    with pytest.raises(Crash):
        fit_line(tmp_path / "cut", Asking(10), batches=DATA[kind](), **saving)
    fit_line(tmp_path / "cut", resumed := Asking(), batches=DATA[kind](), **saving)
    assert resumed.weight.item() == whole.weight.item()


def test_a_run_that_has_crashed_keeps_no_model_alive(tmp_path):
    alive = weakref.ref(model := Line(3))
    with pytest.raises(Crash):
        fit_line(tmp_path / "run", model)
    del model
    gc.collect()
    assert alive() is None


def test_an_epochs_averages_cover_its_batches_before_the_resume(tmp_path):
    with pytest.raises(Crash):
        fit_line(tmp_path / "run", Line(7), every_n_train_steps=2)
    fit_line(tmp_path / "run", Line(), every_n_train_steps=2)
    found = [(row["mean"], row["largest"]) for row in rows(tmp_path / "run") if "mean" in row]
    assert found == [(1.5, 0), (5.5, -4), (9.5, -8), (13.5, -12)]


@pytest.mark.parametrize("crash_at", [10, None], ids=["in training", "after it"])
def test_an_average_of_the_weights_has_every_epochs_update(tmp_path, crash_at):
    if not hasattr(lightning.callbacks, "WeightAveraging"):
        pytest.skip("It came with Lightning 2.6.")

    class EachEpoch(lightning.callbacks.WeightAveraging):
        def should_update(self, step_idx=None, epoch_idx=None):
            return epoch_idx is not None

    early = {"save_on_train_epoch_end": False}
    with pytest.raises(Crash):
        fit_line(tmp_path / "run", Line(crash_at), EachEpoch(), fails_after=True, **early)
    fit_line(tmp_path / "run", model := Line(), EachEpoch(), **early)
    assert model.weight.item() == pytest.approx(np.mean([4, 8, 12, 16]))


def test_what_a_hook_does_to_the_weights_after_lightnings_save_is_kept(tmp_path):
    class Halving(Line):
        def on_train_batch_end(self, *_):
            self.weight.data.mul_(0.5)

    with pytest.raises(Crash):
        fit_line(tmp_path / "run", Halving(3), every_n_train_steps=2)
    fit_line(tmp_path / "run", model := Halving(), every_n_train_steps=2)
    assert model.weight.item() == 1 - 0.5**16


@pytest.mark.parametrize(
    ("crash_at", "patience", "epochs"), [(10, 2, 3), (10, 3, 4), (None, 2, 3), (None, 3, 4)]
)
def test_early_stopping_goes_on_with_todays_patience(tmp_path, crash_at, patience, epochs):
    stopping = lightning.callbacks.EarlyStopping
    with pytest.raises(Crash):
        fit_line(tmp_path / "run", Line(crash_at), stopping("val", patience=2), fails_after=True)
    trainer = fit_line(tmp_path / "run", Line(), stopping("val", patience=patience))
    assert trainer.global_step == 4 * epochs


def test_the_best_checkpoint_stays_the_best_in_another_folder(tmp_path):
    with pytest.raises(Crash):
        fit_line(tmp_path / "run", Line(6), monitor="val", dirpath=tmp_path / "a")
    trainer = fit_line(tmp_path / "run", Line(), monitor="val", dirpath=tmp_path / "b")
    assert trainer.checkpoint_callback.best_model_path == str(tmp_path / "a/epoch=0-step=4.ckpt")


@pytest.mark.filterwarnings("ignore:The run cannot see the batches")
def test_data_that_the_run_cannot_see_is_not_resumed_in_mid_epoch(tmp_path):
    options = {"batches": range(4), "every_n_train_steps": 2}
    with pytest.raises(Crash):
        fit_line(tmp_path / "run", Line(3), **options)
    with pytest.raises(ValueError, match="would begin that epoch again"):
        fit_line(tmp_path / "run", Line(), **options)


def test_a_trainer_that_spawns_is_refused(tmp_path):
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn")
    with (
        runs.start({}, dir=tmp_path / "run") as run,
        pytest.raises(ValueError, match="strategy='ddp'"),
    ):
        run.attach(trainer)


def fit_sample(folder, stop_at=None):
    """Made the runs in `samples/`, with `stop_at=2`. The numbers depend on no random draw."""

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, index):
            if index + 1 == stop_at:
                stop()
            self.log_dict({"item": batch.item(), "weight": self.weight.item()})
            return -self.weight * batch.item()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1, momentum=0.5)

    with runs.start({}, dir=folder, resume=True) as run:
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            log_every_n_steps=1,
            enable_checkpointing=False,
            **quiet,
        )
        run.attach(trainer).fit(Model(), data.DataLoader([1.0, 2.0, 3.0, 4.0], shuffle=True))


@pytest.mark.parametrize("sample", ["lightning-v1", "lightning-v2"])
def test_a_run_that_an_earlier_version_stopped_goes_on(tmp_path, sample):
    shutil.copytree(Path(__file__).with_name("samples") / sample, tmp_path / "run")
    fit_sample(tmp_path / "run", stop_at=1)  # Which it would reach only by starting again.
    found = [(row["step"], row["item"], row["weight"]) for row in rows(tmp_path / "run")]
    assert found == [
        (1, 1.0, 0.0),
        (2, 2.0, 1.0),
        (3, 4.0, 3.5),
        (4, 3.0, 8.75),
    ]  # As if undisturbed.


EXPERIMENT = """
    import lightning, torch
    from toolkit import params, runs

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(2, 3)

        def training_step(self, batch, index):
            loss = torch.nn.functional.cross_entropy(self.head(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def train(devices: int = 1):
        items = [(torch.rand(2), 7 if index == 29 else index % 3) for index in range(40)]
        saver = lightning.pytorch.callbacks.ModelCheckpoint("output", every_n_train_steps=2)
        trainer = lightning.Trainer(
            max_epochs=1, accelerator="cpu", devices=devices, callbacks=[saver], log_every_n_steps=1
        )
        runs.current().attach(trainer).fit(Model(), torch.utils.data.DataLoader(items, 4))

    def config():
        return params.of(train)
"""


def test_a_replay_names_the_item_and_writes_nothing(tmp_path, write, cli, command):
    def files():
        found = (file for file in tmp_path.rglob("*") if "__pycache__" not in file.parts)
        return {file: file.stat().st_mtime_ns for file in found if file.is_file()}

    assert command("run", write("e.py", EXPERIMENT), "--dir", "r")[0] == 1
    before = files()
    replay = cli("replay", "r", "--isolate")
    assert replay.stdout.splitlines()[-1] == "seq-29", replay.stdout + replay.stderr
    assert files() == before
    assert command("resume", "r", "--skip", "seq-29")[0] == 0
    assert [row["step"] for row in rows(tmp_path / "r")] == list(range(1, 11))
