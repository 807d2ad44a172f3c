"""A Hugging Face `Trainer` as a part of a run."""

import contextlib
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers import TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_utils import get_last_checkpoint

from toolkit import diagnostics
from toolkit._integrations._torch_loader import AttachedLoader, why_not_attachable
from toolkit._integrations._trainers._hf_feeds import Feed
from toolkit._integrations._trainers._links import link, make_way
from toolkit._integrations._trainers._training import Training, log_numbers, long_wait, override
from toolkit.datasets import Loader
from toolkit.diagnostics._api import mark_progress
from toolkit.runs import Run
from toolkit.runs._api import Loaders, Stopped, attempt_of

Method = Callable[..., Any]


def attach(run: Run, trainer: Any) -> Any:
    if attempt_of(run).find(Loaders) is None:  # Outside a run, nothing is kept.
        return trainer
    if not any(
        isinstance(callback, RunCallback) for callback in trainer.callback_handler.callbacks
    ):
        trainer.add_callback(RunCallback(run, trainer))
    return trainer


class RunCallback(TrainerCallback):  # type: ignore[misc]
    """Hears the trainer's events, and overrides the methods for which there is no event."""

    def __init__(self, run: Run, trainer: Any) -> None:
        self._run, self._attempt, self._trainer = run, attempt_of(run), trainer
        self._training: Training | None = None
        self._feed: Feed | None = None
        self._evaluated: dict[str, AttachedLoader] = {}
        self._nan: float | None = None
        self._is_stopping = self._is_due_to_stop = self._owes_save = False
        # The filter logs the recent average in place of a loss that is not finite.
        trainer.args.logging_nan_inf_filter = False
        for name in (
            "train",
            "training_step",
            "save_model",
            "get_train_dataloader",
            "get_eval_dataloader",
        ):
            override(trainer, name, getattr(self, f"_{name}"))
        if hasattr(trainer, "get_resumed_dataloader"):
            override(trainer, "get_resumed_dataloader", _skip_unless_feed)
        else:  # Older versions have no such method.
            override(transformers.trainer, "skip_first_batches", _skip_unless_feed)
        if run.replaying:
            self._keep_to_itself()
        elif trainer.args.save_only_model:
            warnings.warn(
                "With save_only_model=True, training cannot go on from the trainer's checkpoints. "
                "The run has one only after a stop.",
                stacklevel=5,
            )

    def _keep_to_itself(self) -> None:
        arguments = self._trainer.args
        arguments.output_dir, arguments.push_to_hub = str(self._run.dir / "trainer-output"), False
        os.makedirs(arguments.output_dir, exist_ok=True)
        for reporter in get_reporting_integration_callbacks(arguments.report_to):
            self._trainer.remove_callback(reporter)

    # The trainer's methods.

    def _train(
        self, train: Method, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        trainer = self._trainer
        training = self._training = Training(self._run, trainer, trainer.model)
        start = resume_from_checkpoint
        if start is True:
            start = get_last_checkpoint(trainer.args.output_dir)
        start = training.first_start(os.path.abspath(start) if start else None)
        evaluates_first = trainer.args.eval_on_start
        trainer.args.eval_on_start = evaluates_first and training.files is None
        try:
            return train(str(training.files) if training.files else start, *args, **kwargs)
        finally:
            trainer.args.eval_on_start = evaluates_first
            self._training = self._feed = None

    def _get_train_dataloader(self, make: Method) -> Any:
        trainer, training = self._trainer, self._training
        loader = trainer.train_dataset if isinstance(trainer.train_dataset, Loader) else make()
        if training is None:
            return loader
        if not (isinstance(loader, Loader) or training.is_repeated):
            loader = self._attached(loader, training.loader_name("train"), resumes=True)
        if not isinstance(loader, Loader | AttachedLoader):
            return loader
        self._feed = feed = Feed(loader, trainer.model, is_for_training=True)
        feed.is_over = lambda: trainer.state.global_step >= trainer.state.max_steps
        return feed

    def _get_eval_dataloader(self, make: Method, eval_dataset: Any = None) -> Any:
        own = self._trainer.eval_dataset
        is_named = isinstance(eval_dataset, str)
        data = own[eval_dataset] if is_named else own if eval_dataset is None else eval_dataset
        loader = data if isinstance(data, Loader) else make(eval_dataset)
        if isinstance(loader, Loader):
            return Feed(loader, self._trainer.model, is_for_training=False)
        name = f"eval_{eval_dataset}" if is_named else "eval"
        if name in self._evaluated and self._evaluated[name].handle.loader is loader:
            return self._evaluated[name]  # Its workers persist.
        if isinstance(loader := self._attached(loader, name, resumes=False), AttachedLoader):
            self._evaluated[name] = loader
        return loader

    def _attached(self, loader: Any, name: str, *, resumes: bool) -> Any:
        if isinstance(loader, AttachedLoader):
            loader.handle.has_trainer = True
            return loader
        if reason := why_not_attachable(self._attempt, loader):
            warnings.warn(f"The run cannot see the batches of {name!r}: {reason}", stacklevel=1)
            return loader
        return AttachedLoader(self._attempt, loader, name, resumes=resumes, has_trainer=True)

    def _training_step(self, step: Method, *args: Any, **kwargs: Any) -> Any:
        # It fetches all of a step's batches first, so the loader's last is not the one in use.
        waiting = self._feed.waiting if self._feed is not None else None
        facts = {"tags_in_use": waiting.popleft()} if waiting else {}
        with diagnostics.context(**facts):
            loss = step(*args, **kwargs)
        mark_progress()
        if self._training is not None and self._nan is None:
            self._nan = self._training.late_nan(loss)
        return loss

    def _save_model(
        self, save: Method, output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if output_dir is not None and self._run.replaying:  # Wherever the run's own model lies.
            output_dir = os.path.join(self._trainer.args.output_dir, Path(output_dir).name)
        with long_wait(self._run):
            if output_dir is not None and self._training and Path(output_dir) == self._saved:
                if self._trainer.args.should_save:
                    make_way(self._saved)
                self._trainer.accelerator.wait_for_everyone()
            return save(output_dir, *args, **kwargs)

    @property
    def _saved(self) -> Path:
        return Path(self._trainer.args.output_dir, f"checkpoint-{self._trainer.state.global_step}")

    # The trainer's events.

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        training, feed = self._training, self._feed
        if training is None or feed is None or not state.global_step:
            return
        if training.files is not None:
            # The run restores the generators at the first fetch. The trainer would turn them back
            # after that fetch, and so repeat what the dataset has drawn.
            own = vars(self._trainer)
            own["_load_rng_state"] = lambda _: own.pop("_load_rng_state")
        elif not args.ignore_data_skip:
            batches, steps = args.gradient_accumulation_steps, state.max_steps
            with contextlib.suppress(TypeError):  # A stream has no length.
                steps = math.ceil(len(feed) / batches)
            feed.start_at(state.global_step // steps, state.global_step % steps * batches)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (training := self._training) is None:
            return
        self._is_stopping = self._is_stopping or self._run.stopping
        # At an epoch's last step, its evaluation and log come first: a resume would skip them.
        is_stream_over = getattr(self._feed, "end_of_dataloader", False)
        if not (float(state.epoch).is_integer() or is_stream_over or control.should_training_stop):
            self._save_if_stopping(control)
        elif "epoch" in (args.eval_strategy, args.logging_strategy):
            self._owes_save, control.should_save = control.should_save, False
        if not control.should_log:
            training.tell_of_nan(state.global_step, self._nan)
        control.should_save &= not self._run.replaying

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save, self._owes_save = control.should_save or self._owes_save, False
        self._save_if_stopping(control)
        control.should_save &= not self._run.replaying

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        mark_progress()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._training is not None and self._training.is_repeated:
            return
        row = dict(logs or {})
        # With fp16, the scaler finds its scale by overflowing, and skips those steps.
        if self._trainer.accelerator.scaler is not None and not math.isfinite(
            row.get("grad_norm", 0)
        ):
            del row["grad_norm"]
        if self._training is not None and not math.isfinite(row.get("loss", 0)):
            self._training.has_told_of_nan = True
        log_numbers(self._run, state.global_step, row)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (training := self._training) is None or self._run.replaying:
            return
        if not (training.is_repeated or args.save_only_model or state.is_hyper_param_search):
            training.tell_of_nan(state.global_step, training.late_nan())
            with long_wait(self._run):
                self._trainer.accelerator.wait_for_everyone()
                with training.checkpoint(state.global_step, args.save_total_limit) as files:
                    if self._attempt.rank == 0:
                        link(self._saved, files)
        if self._is_due_to_stop:
            raise Stopped

    def _save_if_stopping(self, control: Any) -> None:
        if self._is_stopping:
            self._is_due_to_stop = control.should_save = True
            arguments = self._trainer.args
            arguments.save_only_model = False
            if arguments.save_strategy == "best":  # An evaluation would take the order back.
                arguments.save_strategy = type(arguments.save_strategy).STEPS


def _skip_unless_feed(skip: Method, loader: Any, *args: Any, **kwargs: Any) -> Any:
    return loader if isinstance(loader, Feed) else skip(loader, *args, **kwargs)
