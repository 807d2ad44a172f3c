import json
import math
import os
import shutil
import signal

import numpy as np
import pytest

from toolkit import runs
from toolkit.datasets import Loader, StaticDataset

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")

ROWS = np.random.default_rng(0).integers(50, size=(22, 6))
ITEMS = [{"input_ids": row, "labels": row} for row in ROWS.tolist()]


class Crash(Exception):
    pass


class At(transformers.TrainerCallback):
    """Does something when a step begins."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step + 1 == self.step:
            self.action(model)


def crash(model):
    raise Crash


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (ITEMS[index] for index in torch.randperm(22))


def our_loader():
    items = [{"input_ids": row[: 2 + index % 5]} for index, row in enumerate(ROWS)]
    return Loader(StaticDataset(items, seq_ordering="random"), max_frames=14)


DATA = {"list": lambda: ITEMS, "stream": Stream, "our loader": our_loader}


def make_trainer(output, data=ITEMS, *callbacks, **options):
    """An epoch of the list has six batches, in three steps."""
    torch.manual_seed(0)
    shape = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=4, n_layer=1, n_head=1)
    usual = {"max_steps": 8, "logging_steps": 1, "save_steps": 2, "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(
        output_dir=output,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        **usual | options,
    )
    model = transformers.GPT2LMHeadModel(shape)
    return transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=ITEMS[:5], callbacks=list(callbacks)
    )


def train(folder, data=ITEMS, *callbacks, output=None, **options):
    with runs.start({}, dir=folder, resume=True) as run:
        trainer = run.attach(
            make_trainer(output or f"{folder}-output", data, *callbacks, **options)
        )
        trainer.train()
    return trainer


def curve(folder, name="loss"):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row[name]) for row in rows if name in row]


def status(folder):
    return json.loads((folder / "run.json").read_text())["status"]


def test_attaching_keeps_the_trainers_order_and_its_logs_are_the_metrics(tmp_path):
    def no_dropout(model):
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0

    plain = make_trainer(tmp_path / "plain", ITEMS, At(1, no_dropout))
    plain.train()
    train(tmp_path / "run", ITEMS, At(1, no_dropout))
    logged = [(row["step"], row["loss"]) for row in plain.state.log_history if "loss" in row]
    assert curve(tmp_path / "run") == logged
    assert len(logged) == 8


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize("crash_at", [6, 8], ids=["in mid-epoch", "at an epoch's end"])
def test_a_resume_gives_the_whole_curve_of_an_undisturbed_run(tmp_path, kind, crash_at):
    options = {"eval_strategy": "steps", "eval_steps": 2}
    train(tmp_path / "whole", DATA[kind](), **options)
    with pytest.raises(Crash):
        train(tmp_path / "cut", DATA[kind](), At(crash_at, crash), **options)
    train(tmp_path / "cut", DATA[kind](), At(2, crash), **options)
    for name in ("loss", "eval_loss"):
        assert curve(tmp_path / "cut", name) == curve(tmp_path / "whole", name) != []


@pytest.mark.parametrize("kind", ["list", "stream"])
def test_a_resume_neither_skips_an_epochs_evaluation_nor_repeats_the_first(tmp_path, kind):
    options = {"eval_strategy": "epoch", "eval_on_start": True, "save_steps": 3, "max_steps": 4}
    with pytest.raises(Crash):
        train(tmp_path / "run", DATA[kind](), At(4, crash), **options)
    train(tmp_path / "run", DATA[kind](), At(3, crash), **options)
    assert [step for step, _ in curve(tmp_path / "run", "eval_loss")] == [0, 3, 4]


@pytest.mark.parametrize("stop_at", [2, 3], ids=["in mid-epoch", "at an epoch's end"])
def test_a_stop_saves_and_loses_no_step(tmp_path, stop_at):
    options = {"save_strategy": "no", "eval_strategy": "epoch"}
    train(tmp_path / "whole", **options)
    with pytest.raises(SystemExit) as caught:
        train(
            tmp_path / "cut",
            ITEMS,
            At(stop_at, lambda _: signal.raise_signal(signal.SIGTERM)),
            **options,
        )
    assert (caught.value.code, status(tmp_path / "cut")) == (143, "stopped")
    train(tmp_path / "cut", ITEMS, At(stop_at, crash), **options)
    for name in ("loss", "eval_loss"):
        assert curve(tmp_path / "cut", name) == curve(tmp_path / "whole", name)


def test_checkpoints_take_no_room_twice_and_outlive_the_output_folder(tmp_path):
    output = tmp_path / "output"
    with pytest.raises(Crash):
        train(tmp_path / "run", ITEMS, At(6, crash), output=output, save_total_limit=1)
    (weights,) = (tmp_path / "run/checkpoints").glob("*/trainer/model.safetensors")
    assert weights.samefile(output / "checkpoint-4/model.safetensors")
    saved = {file: file.read_bytes() for file in weights.parent.iterdir()}
    train(tmp_path / "other", output=output, learning_rate=0.5)
    assert {file: file.read_bytes() for file in saved} == saved
    shutil.rmtree(output)
    assert train(tmp_path / "run", ITEMS, At(4, crash), output=output).state.global_step == 8


def test_files_on_another_disk_are_pointed_to_and_checked(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    for crash_at in (4, 6):
        with pytest.raises(Crash):
            train(tmp_path / "run", ITEMS, At(crash_at, crash))
    assert len(curve(tmp_path / "run")) == 5
    (tmp_path / "run-output/checkpoint-4/optimizer.pt").write_text("another run's")
    with pytest.raises(FileNotFoundError, match=r"optimizer\.pt, which has been changed"):
        train(tmp_path / "run")


def test_a_nan_is_noted_at_its_step_though_the_trainer_logs_seldom(tmp_path, capfd):
    spoil = At(3, lambda model: model.lm_head.weight.data.fill_(math.nan))
    train(tmp_path / "run", ITEMS, spoil, logging_steps=8)
    assert [step for step, loss in curve(tmp_path / "run") if math.isnan(float(loss))] == [3, 8]
    assert "step 3" in capfd.readouterr().err


def test_a_checkpoint_from_outside_the_run_goes_on_at_its_place(tmp_path):
    train(tmp_path / "first")
    with runs.start({}, dir=tmp_path / "second") as run:
        trainer = run.attach(make_trainer(tmp_path / "output"))
        trainer.train(resume_from_checkpoint=tmp_path / "first-output/checkpoint-4")
    assert curve(tmp_path / "second") == curve(tmp_path / "first")[4:]


def test_of_two_trainings_each_gets_only_its_own_checkpoint(tmp_path):
    def both(folder, *callbacks):
        with runs.start({}, dir=folder, resume=True) as run:
            run.attach(make_trainer(f"{folder}-a", ITEMS[:8], max_steps=2)).train()
            run.attach(make_trainer(f"{folder}-b", ITEMS, *callbacks)).train()

    both(tmp_path / "whole")
    with pytest.raises(Crash):
        both(tmp_path / "cut", At(6, crash))
    with pytest.warns(UserWarning, match="It is trained again"):
        both(tmp_path / "cut")
    assert curve(tmp_path / "cut") == curve(tmp_path / "whole")


def test_a_report_has_the_batch_in_use_and_not_the_last_fetched(tmp_path, cli):
    items = [*ITEMS[:9], {"input_ids": [50] * 6, "labels": [0] * 6}, *ITEMS[10:]]
    trainer = make_trainer(tmp_path / "output", items)
    trainer._get_train_sampler = lambda *_: range(22)
    with pytest.raises(IndexError), runs.start({}, dir=tmp_path / "run") as run:
        run.attach(trainer).train()
    report = next((tmp_path / "run").rglob("crash*.txt")).read_text()
    assert "tags_in_use = ['seq-8', 'seq-9', 'seq-10', 'seq-11']" in report
    assert "tags in use: ['seq-8', 'seq-9', 'seq-10', 'seq-11']" in cli("report", "run").stdout


def test_trls_trainer_resumes_too(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    import tokenizers

    words = tokenizers.models.WordLevel({str(number): number for number in range(50)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="1", pad_token="0"
    )

    def fine_tune(folder, *callbacks):
        with runs.start({}, dir=folder, resume=True) as run:
            arguments = trl.SFTConfig(
                f"{folder}-output",
                per_device_train_batch_size=4,
                max_steps=5,
                logging_steps=1,
                save_steps=2,
                report_to=[],
                use_cpu=True,
                bf16=False,
            )
            trainer = trl.SFTTrainer(
                make_trainer(tmp_path / "unused").model,
                arguments,
                train_dataset=datasets.Dataset.from_dict({"input_ids": ROWS.tolist()}),
                processing_class=tokenizer,
                callbacks=list(callbacks),
            )
            run.attach(trainer).train()

    fine_tune(tmp_path / "whole")
    with pytest.raises(Crash):
        fine_tune(tmp_path / "cut", At(4, crash))
    fine_tune(tmp_path / "cut", At(2, crash))
    assert curve(tmp_path / "cut") == curve(tmp_path / "whole") != []


EXPERIMENT = """
    import torch, transformers
    from transformers.trainer_utils import get_last_checkpoint
    from toolkit import params, runs

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(2, 1)
            self.register_buffer("ballast", torch.zeros(4_200_000))  # Over 16 MB.

        def forward(self, x, labels):
            return {"loss": (self.head(x.log())[:, 0] - labels).square().mean()}

    def train():
        items = [{"x": torch.rand(2) + 1, "labels": 1.0} for _ in range(48)]
        items[41]["x"][0] = -1
        arguments = transformers.TrainingArguments(
            "output", per_device_train_batch_size=4, gradient_accumulation_steps=2, max_steps=6,
            logging_steps=3, save_steps=3, report_to=[], use_cpu=True,
        )
        trainer = transformers.Trainer(Model(), arguments, train_dataset=items)
        trainer._get_train_sampler = lambda *_: range(48)
        runs.current().attach(trainer).train(resume_from_checkpoint=get_last_checkpoint("output"))

    def config():
        return params.of(train)
"""


def test_a_replay_finds_a_nan_that_the_trainer_would_hide_and_writes_nothing(tmp_path, write, cli):
    def files():
        found = (file for name in ("r", "output") for file in (tmp_path / name).rglob("*"))
        return {file: file.stat().st_mtime_ns for file in found if file.is_file()}

    assert cli("run", write("e.py", EXPERIMENT), "--dir", "r").returncode == 0
    before = files()
    replay = cli("replay", "r", "--isolate", "--all")
    assert "since checkpoint 000001" in replay.stdout
    assert replay.stdout.splitlines()[-1] == "seq-41", replay.stdout + replay.stderr
    assert files() == before
    assert cli("resume", "r", "--skip", "seq-41").returncode == 0
    assert [step for step, loss in curve(tmp_path / "r") if math.isfinite(float(loss))] == [3, 6]
