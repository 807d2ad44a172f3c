import ast
import gc
import json
import math
import os
import re
import runpy
import shutil
import signal
import sys
import weakref
from importlib.util import find_spec

import numpy as np
import pytest

from toolkit import runs
from toolkit.datasets import Loader, StaticDataset

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*pin_memory"),
    pytest.mark.usefixtures("_smallest_heap"),
]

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
def test_a_resume_gives_the_whole_curve_of_an_undisturbed_run(tmp_path, kind):
    options = {"eval_strategy": "steps", "eval_steps": 2}
    train(tmp_path / "whole", DATA[kind](), **options)
    # It goes on in mid-epoch, and then from an epoch's end. No step before those comes again.
    for crashes in ([6], [4, 8]):
        with pytest.raises(Crash):
            train(tmp_path / "cut", DATA[kind](), *(At(at, crash) for at in crashes), **options)
    train(tmp_path / "cut", DATA[kind](), At(6, crash), **options)
    for name in ("loss", "eval_loss"):
        assert curve(tmp_path / "cut", name) == curve(tmp_path / "whole", name) != []


@pytest.mark.parametrize("kind", ["list", "stream"])
def test_a_resume_neither_skips_an_epochs_evaluation_nor_repeats_the_first(tmp_path, kind):
    options = {"eval_strategy": "epoch", "eval_on_start": True, "save_steps": 3, "max_steps": 4}
    with pytest.raises(Crash):
        train(tmp_path / "run", DATA[kind](), At(4, crash), **options)
    train(tmp_path / "run", DATA[kind](), At(3, crash), **options)
    assert [step for step, _ in curve(tmp_path / "run", "eval_loss")] == [0, 3, 4]


def test_a_stop_saves_and_loses_no_step(tmp_path):
    options = {"save_strategy": "no", "eval_strategy": "epoch"}
    train(tmp_path / "whole", **options)
    for stop_at in (2, 3):  # In mid-epoch, and at an epoch's end.
        stop = At(stop_at, lambda _: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit) as caught:
            train(tmp_path / "cut", ITEMS, stop, **options)
        assert (caught.value.code, status(tmp_path / "cut")) == (143, "stopped")
        assert len(curve(tmp_path / "cut")) == stop_at
    train(tmp_path / "cut", ITEMS, At(3, crash), **options)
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


def test_a_loss_that_stays_nan_fails_the_run_though_the_trainer_would_filter_it(tmp_path):
    spoil = At(3, lambda model: model.lm_head.weight.data.fill_(math.nan))
    with pytest.warns(UserWarning, match="NaN at step 3"), pytest.raises(FloatingPointError):
        train(tmp_path / "run", ITEMS, spoil, logging_steps=500, max_steps=500, save_steps=500)
    assert [step for step, _ in curve(tmp_path / "run")][:3] == [3, 4, 5]
    assert status(tmp_path / "run") == "crashed"


class Line(torch.nn.Module):
    """Its loss has a gradient of 1, whatever is added to it."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, labels):
        return {"loss": self.weight + labels.sum()}


def line_trainer(output, labels=(0.0,) * 8, *callbacks, **options):
    """An epoch has four steps of two items, in their order."""
    usual = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "optim": "sgd"}
    usual |= {"learning_rate": 0.1, "max_steps": 8, "logging_steps": 1, "save_steps": 2}
    arguments = transformers.TrainingArguments(
        output, report_to=[], use_cpu=True, disable_tqdm=True, **usual | options
    )
    items = [{"labels": label} for label in labels]
    trainer = transformers.Trainer(
        Line(), arguments, train_dataset=items, eval_dataset=items[:1], callbacks=list(callbacks)
    )
    trainer._get_train_sampler = lambda *_: range(len(items))
    return trainer


def train_line(folder, *callbacks, labels=(0.0,) * 8, **options):
    with runs.start({}, dir=folder, resume=True) as run:
        trainer = run.attach(line_trainer(f"{folder}-output", labels, *callbacks, **options))
        trainer.train()
    return trainer


def test_one_bad_step_is_blamed_on_its_batch_and_is_no_failure(tmp_path):
    labels = [0.0] * 2 + [math.nan] + [0.0] * 13
    with pytest.warns(UserWarning, match="NaN at step 2, in epoch 1, batch 2 "):
        trainer = train_line(tmp_path / "run", labels=labels, logging_steps=4)
    assert [(step, loss == "NaN") for step, loss in curve(tmp_path / "run")] == [
        (2, True),
        (3, False),
        (8, False),
    ]
    assert math.isfinite(trainer.state.log_history[1]["loss"])
    assert status(tmp_path / "run") == "done"


@pytest.mark.filterwarnings("ignore:loss is NaN")
def test_a_second_training_does_not_log_the_first_ones_nan(tmp_path):
    with runs.start({}, dir=tmp_path / "run") as run:
        trainer = run.attach(line_trainer(tmp_path / "out", [0.0, math.nan], max_steps=1))
        trainer.train()
        trainer.train_dataset = [{"labels": 0.0}] * 2
        trainer.train()
    assert [loss == "NaN" for _, loss in curve(tmp_path / "run")] == [True, False]


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 0.5},
        {"max_steps": 12},
        {"warmup_steps": 6},
        {"lr_scheduler_type": "cosine"},
    ],
)
def test_a_changed_schedule_wins_over_the_saved_one(tmp_path, change):
    (plain := line_trainer(tmp_path / "whole", save_strategy="no", **change)).train()
    with pytest.raises(Crash):
        train_line(tmp_path / "cut", At(5, crash))
    train_line(tmp_path / "cut", **change)
    whole = {row["step"]: row["learning_rate"] for row in plain.state.log_history[4:-1]}
    assert dict(curve(tmp_path / "cut", "learning_rate")[4:]) == pytest.approx(whole)


def test_a_changed_weight_decay_and_logging_interval_win_too(tmp_path):
    with pytest.raises(Crash):
        train_line(tmp_path / "run", At(5, crash), weight_decay=0.1)
    trainer = train_line(tmp_path / "run", weight_decay=0.25, logging_steps=2)
    assert trainer.optimizer.param_groups[0]["weight_decay"] == 0.25
    assert [step for step, _ in curve(tmp_path / "run")] == [1, 2, 3, 4, 6, 8]


def test_the_first_logged_loss_after_a_resume_is_the_mean_of_all_its_steps(tmp_path):
    train_line(tmp_path / "whole", logging_steps=3)
    with pytest.raises(Crash):
        train_line(tmp_path / "cut", At(6, crash), logging_steps=3)
    train_line(tmp_path / "cut", logging_steps=3)
    assert curve(tmp_path / "cut") == curve(tmp_path / "whole")
    cut, whole = (dict(curve(tmp_path / name, "train_loss")) for name in ("cut", "whole"))
    assert cut == pytest.approx(whole)


EVALUATING = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
# The loss falls, so by this measure the first step stays the best.
EVALUATING |= {"load_best_model_at_end": True, "greater_is_better": True}


@pytest.mark.parametrize(("patience", "last"), [(3, 4), (5, 6)])
def test_early_stopping_keeps_its_count_and_takes_a_changed_patience(tmp_path, patience, last):
    stopping = transformers.EarlyStoppingCallback
    with pytest.raises(Crash):
        train_line(tmp_path / "run", stopping(3), At(4, crash), **EVALUATING)
    shutil.rmtree(tmp_path / "run-output")
    trainer = train_line(tmp_path / "run", stopping(patience), **EVALUATING)
    assert trainer.state.global_step == last
    assert trainer.model.weight.item() == pytest.approx(0.9)  # The best, though its folder went.


def test_a_training_that_has_stopped_early_stays_stopped(tmp_path):
    def program():
        with runs.start({}, dir=tmp_path / "run", resume=True) as run:
            stopping = transformers.EarlyStoppingCallback(2)
            trainer = line_trainer(tmp_path / "out", (0.0,) * 8, stopping, **EVALUATING)
            steps.append(run.attach(trainer).train().global_step)
            raise Crash

    steps = []
    for _ in range(2):
        with pytest.raises(Crash):
            program()
    assert steps == [3, 3]


def test_with_other_batches_no_item_is_lost_or_the_resume_says_what_to_set(tmp_path):
    epochs = {"max_steps": -1, "num_train_epochs": 2, "learning_rate": 0, "labels": np.arange(8.0)}
    with pytest.raises(Crash):
        train_line(tmp_path / "run", At(3, crash), **epochs)
    with pytest.raises(ValueError, match=r"had 4 steps and has 8 now.*max_steps=14"):
        train_line(tmp_path / "run", gradient_accumulation_steps=1, **epochs)
    train_line(tmp_path / "run", gradient_accumulation_steps=1, **epochs | {"max_steps": 14})
    assert [loss - 1 for _, loss in curve(tmp_path / "run")[2:]] == [*range(4, 8), *range(8)]


def test_a_version_without_a_name_that_is_relied_on_or_too_old_is_refused(tmp_path, monkeypatch):
    trainer = line_trainer(tmp_path / "out")
    with runs.start({}, dir=tmp_path / "run") as run:
        monkeypatch.delattr(transformers.Trainer, "_load_rng_state")
        with pytest.raises(RuntimeError, match=r"relies on Trainer\._load_rng_state"):
            run.attach(trainer)
        monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.44.2")
        with pytest.raises(ImportError, match=r"needs transformers 4\.57 or later"):
            run.attach(trainer)


def test_a_checkpoint_from_outside_the_run_goes_on_at_its_place(tmp_path):
    train(tmp_path / "first")
    with runs.start({}, dir=tmp_path / "second") as run:
        trainer = run.attach(make_trainer(tmp_path / "output"))
        trainer.train(resume_from_checkpoint=tmp_path / "first-output/checkpoint-4")
    assert curve(tmp_path / "second") == curve(tmp_path / "first")[4:]


def two_trainings(folder, *callbacks, skips=False, shares=False, **first):
    with runs.start({}, dir=folder, resume=True) as run:
        one = line_trainer(f"{folder}-a", max_steps=3, **first)
        if not skips:
            run.attach(one).train()
        two = line_trainer(f"{folder}-b", (1.0,) * 8, *callbacks)
        two.model = two.model_wrapped = one.model if shares else two.model
        run.attach(two).train()
    return one.model.weight.item(), two.model.weight.item()


def test_of_two_trainings_the_first_is_loaded_and_the_second_goes_on(tmp_path):
    whole = two_trainings(tmp_path / "whole", save_steps=3)
    for step in (4, 8):
        with pytest.raises(Crash):
            two_trainings(tmp_path / "cut", At(step, crash), save_steps=3)
    shutil.copytree(tmp_path / "cut", tmp_path / "copy/cut")
    assert two_trainings(tmp_path / "cut", save_steps=3, learning_rate=0.0) == whole
    assert curve(tmp_path / "cut") == curve(tmp_path / "whole")
    assert two_trainings(tmp_path / "copy/cut", At(6, crash), skips=True) == (1.0, whole[1])


@pytest.mark.filterwarnings("ignore:.*It is trained again")
def test_a_first_training_that_saved_nothing_is_repeated_only_if_that_is_harmless(tmp_path):
    whole = two_trainings(tmp_path / "whole", shares=True, save_strategy="no")
    with pytest.raises(Crash):
        two_trainings(tmp_path / "cut", At(6, crash), shares=True, save_strategy="no")
    with pytest.raises(ValueError, match="would give other weights"):
        two_trainings(tmp_path / "cut", save_strategy="no")
    assert two_trainings(tmp_path / "cut", shares=True, save_strategy="no") == whole


def test_a_checkpoint_of_the_programs_own_after_the_training_has_its_result(tmp_path):
    def program(*callbacks):
        with runs.start({}, dir=tmp_path / "run", resume=True) as run:
            trainer = run.attach(line_trainer(tmp_path / "out", (0.0,) * 8, *callbacks))
            trainer.train()
            run.watch(model=trainer.model)
            with run.checkpoint():
                weights.append(trainer.model.weight.item())
            raise Crash

    weights = []
    for callbacks in ([], [At(1, crash)]):
        with pytest.raises(Crash):
            program(*callbacks)
    assert weights == [pytest.approx(0.55)] * 2


def test_a_run_that_has_crashed_keeps_no_model_alive(tmp_path):
    models = []
    with pytest.raises(Crash):
        train_line(tmp_path / "run", At(2, lambda m: models.append(weakref.ref(m))), At(3, crash))
    gc.collect()
    assert models[0]() is None


def test_a_report_has_the_batch_in_use_and_not_the_last_fetched(tmp_path, command):
    items = [*ITEMS[:9], {"input_ids": [50] * 6, "labels": [0] * 6}, *ITEMS[10:]]
    trainer = make_trainer(tmp_path / "output", items)
    trainer._get_train_sampler = lambda *_: range(22)
    with pytest.raises(IndexError), runs.start({}, dir=tmp_path / "run") as run:
        run.attach(trainer).train()
    report = next((tmp_path / "run").rglob("crash*.txt")).read_text()
    assert "tags_in_use = ['seq-8', 'seq-9', 'seq-10', 'seq-11']" in report
    assert "tags in use: ['seq-8', 'seq-9', 'seq-10', 'seq-11']" in command("report", "run")[1]


def tags_at_the_crash(folder, trainer, method="train"):
    with pytest.raises(IndexError), runs.start({}, dir=folder) as run:
        getattr(run.attach(trainer), method)()
    report = next(folder.rglob("crash*.txt")).read_text()
    return ast.literal_eval(re.findall(r"\btags = (\[.*\])", report)[-1])


@pytest.mark.parametrize("kind", DATA)
def test_a_report_has_no_batch_of_a_training_that_failed_before(tmp_path, kind):
    kept = []  # As a sweep or a notebook keeps them.
    for name in ("first", "second"):
        trainer = make_trainer(tmp_path / "out", DATA[kind](), At(1, crash))
        with pytest.raises(Crash) as caught, runs.start({}, dir=tmp_path / name) as run:
            run.attach(trainer).train()
        kept.append((trainer, caught))
        report = next((tmp_path / name).rglob("crash*.txt")).read_text()
        assert len(re.findall(r"\btags = \[", report)) == 1


@pytest.mark.parametrize(("method", "prefix"), [("train", ""), ("evaluate", "eval/")])
def test_tags_come_from_the_id_column_that_the_trainer_removes(tmp_path, method, prefix):
    datasets = pytest.importorskip("datasets")
    items = [{"id": f"doc{number}", **item} for number, item in enumerate(ITEMS)]
    items[9]["input_ids"] = [50] * 6
    trainer = make_trainer(tmp_path / "out", datasets.Dataset.from_list(items).shuffle(seed=1))
    trainer.eval_dataset = trainer.train_dataset
    trainer.args.gradient_accumulation_steps = 1
    assert f"{prefix}doc9" in tags_at_the_crash(tmp_path / "run", trainer, method)


FINE_TUNING = """
import datasets, tokenizers, transformers, trl

def build(output="output", has_ids=False, count=8, **options):
    # Row 6 has a token that the model lacks. Of rows 1 and 4, only the prompt fits.
    rows = [{"input_ids": [2, 50 if n == 6 else n, 3, 4, 5]} for n in range(count)]
    for n, row in enumerate(rows):
        row["completion_mask"] = [0, 0, 0, 0, 1] if n in (1, 4) else [0, 1, 1, 1, 1]
        row.update({"id": f"doc{n}"} if has_ids else {})
    words = tokenizers.models.WordLevel({str(number): number for number in range(50)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="1", pad_token="0"
    )
    usual = dict(per_device_train_batch_size=1, num_train_epochs=1, max_length=4, bf16=False)
    arguments = trl.SFTConfig(
        output, completion_only_loss=True, report_to=[], use_cpu=True, **usual | options
    )
    shape = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=4, n_layer=1, n_head=1)
    model, data = transformers.GPT2LMHeadModel(shape), datasets.Dataset.from_list(rows)
    return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
"""


@pytest.mark.parametrize(
    ("options", "tag"),
    [
        ({}, "seq-6"),
        ({"shuffle_dataset": True}, "seq-6"),
        ({"max_length": None}, "seq-6"),
        ({"has_ids": True, "shuffle_dataset": True}, "doc6"),
        ({"has_ids": True, "packing": True, "packing_strategy": "wrapped"}, "prepared-7"),
    ],
)
def test_a_tag_is_the_users_row_after_trl_has_dropped_others(tmp_path, write, options, tag):
    pytest.importorskip("trl")
    build = runpy.run_path(write("e.py", FINE_TUNING))["build"]
    assert tags_at_the_crash(tmp_path / "run", build(tmp_path / "out", **options)) == [tag]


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
# Here no token is unknown, and row 43 makes the loss NaN. It is number 41 of those that trl keeps.
UNDER_TRL = FINE_TUNING.replace("50 if n == 6 else n", "n")
UNDER_TRL += """
import torch
from transformers.trainer_utils import get_last_checkpoint
from toolkit import params, runs

def train():
    steps = dict(gradient_accumulation_steps=2, max_steps=6, logging_steps=3, save_steps=3)
    trainer = build(count=50, per_device_train_batch_size=4, **steps)
    trainer.model.register_buffer("ballast", torch.zeros(4_200_000))  # Over 16 MB.
    trainer.model.transformer.wte.register_forward_hook(
        lambda _, given, output: output + (1 - 2.0 * (given[0] == 43)).log()[..., None]
    )
    trainer._get_train_sampler = lambda *_: range(48)
    runs.current().attach(trainer).train(resume_from_checkpoint=get_last_checkpoint("output"))

def config():
    return params.of(train)
"""


@pytest.mark.filterwarnings("ignore:loss is NaN")
def test_a_replay_names_the_users_row_behind_a_hidden_nan_and_writes_nothing(
    tmp_path, write, cli, command
):
    """trl's trainer is a subclass, so one replay does. The oldest transformers has no trl."""
    program, tag = (UNDER_TRL, "seq-43") if find_spec("trl") else (EXPERIMENT, "seq-41")

    def files():
        found = (file for name in ("r", "output") for file in (tmp_path / name).rglob("*"))
        return {file: file.stat().st_mtime_ns for file in found if file.is_file()}

    assert command("run", write("e.py", program), "--dir", "r")[0] == 1
    before = files()
    replay = cli("replay", "r", "--isolate", "--all")
    assert "since checkpoint 000001" in replay.stdout
    assert replay.stdout.splitlines()[-1] == tag, replay.stdout + replay.stderr
    assert files() == before
    assert command("resume", "r", "--skip", tag)[0] == 0
    assert [step for step, loss in curve(tmp_path / "r") if math.isfinite(float(loss))] == [3, 6]
