"""Lightning's checkpoints as the run's.

Lightning saves in the middle of a step's or an epoch's closing work, and on a resume it skips or
repeats the rest: a validation, a log, a plateau scheduler's step. So the run's checkpoint is made
when that work is done. If the weights are still those of Lightning's file, it links to that, and
keeps beside it the little that has changed since.
"""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from toolkit._integrations._trainers._training import (
    Method,
    Training,
    assign,
    changed,
    link,
    make_way,
    override,
    read,
)
from toolkit.runs import Run
from toolkit.runs._api import OptimizerSettings, parts_of, plain, with_changes

_VERSION = 1
_FILE = "last.ckpt"
_SINCE = "since.pt"
_AVERAGES = "averages-rank{}.pt"
# The parts of Lightning's file that `_SINCE` replaces, or that a resume does not load.
_SMALL_PARTS = {"epoch", "loops", "callbacks", "lr_schedulers", "hyper_parameters"}
_SMALL_PARTS |= {"hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type"}


class Saving:
    """Saves and loads for one trainer. `training` is its `fit` in progress."""

    def __init__(self, run: Run, trainer: Any) -> None:
        self.training: Training | None = None
        self._run, self._trainer = run, trainer
        self._save = trainer.save_checkpoint
        self._since: dict[str, Any] | None = None  # Of the checkpoint that is being resumed.
        self._has_saved = False  # Lightning has, since the run's last checkpoint.
        self._linkable: Path | None = None  # Its latest whole file since then.
        self._built: dict[str, Any] | None = None  # The callbacks' settings, before any load.
        # Of the resumed epoch's logged values, until each is logged.
        self._sums: dict[str, Any] = {}
        override(trainer, "save_checkpoint", self._save_checkpoint)
        override(self._results, "update_metrics", self._update_metrics)
        if run.replaying:
            assign(trainer, _default_root_dir=str(run.dir / "trainer-output"))
            override(trainer.strategy, "remove_checkpoint", lambda *_, **__: None)

    @property
    def is_resumed(self) -> bool:
        return self.training is not None and self.training.files is not None

    def redirect_savers(self) -> None:
        """In a replay they save nothing, but they would still make links such as `last.ckpt`."""
        for saver in self._trainer.checkpoint_callbacks:
            saver.dirpath = self._trainer.default_root_dir

    def begin(self, training: Training, given: str | None, weights_only: bool | None) -> str | None:
        self.training, self._has_saved, self._linkable, self._built = training, False, None, None
        if training.files is not None:
            is_trusted = weights_only is False
            self._since = torch.load(training.files / _SINCE, "cpu", weights_only=not is_trusted)
            return str(training.files / _FILE)
        return training.first_start(self._resolve(given))

    def complete(self, checkpoint: dict[str, Any]) -> None:
        """Bring what Lightning has loaded up to the moment of the run's checkpoint."""
        self._built = self._callback_settings()
        if (since := self._since) is None or self.training is None:
            return
        checkpoint["loops"]["fit_loop"] = since["fit_loop"]
        checkpoint.update({key: since[key] for key in ("epoch", "callbacks", "lr_schedulers")})
        optimizers = checkpoint.get("optimizer_states", ())
        for state, rates in zip(optimizers, since["rates"], strict=False):
            for group, rate in zip(state.get("param_groups", ()), rates, strict=False):
                group["lr"] = rate
        then = self.training.notes.get("callbacks", {})
        for callback in self._trainer.callbacks:
            if isinstance(state := since["callbacks"].get(key := callback.state_key), dict):
                with_changes(state, then.get(key, {}), self._built[key])
                # In another folder, as under a logger's next version, it would forget its best.
                if callback in self._trainer.checkpoint_callbacks and "dirpath" in state:
                    state["dirpath"] = callback.dirpath

    def note_settings(self) -> None:
        """The optimizers are built, and have loaded nothing yet."""
        schedules = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        if self.training is not None:
            self.training.settings = [
                OptimizerSettings(
                    optimizer, [each for each in schedules if each.optimizer is optimizer]
                )
                for optimizer in self._trainer.optimizers
            ]
        self._built = self._built or self._callback_settings()

    def go_on(self) -> None:
        """Lightning has loaded all that it has saved."""
        if (training := self.training) is None or training.files is None:
            return
        training.apply_changes()
        has_stopped_early = training.notes.get("should_stop") and any(
            each.wait_count >= each.patience or (each.stopped_epoch and not each.wait_count)
            for each in self._trainer.early_stopping_callbacks
        )
        if training.is_earlier or has_stopped_early:
            assign(self._trainer, should_stop=True)

    def restore_averages(self) -> None:
        """Lightning saves neither its sums for `on_epoch` values nor the state of torchmetrics."""
        if self.training is None or self.training.files is None:
            return
        path = self.training.files / _AVERAGES.format(self._trainer.global_rank)
        module = self._trainer.lightning_module
        if path.exists():
            saved = torch.load(path, module.device, weights_only=True)
            self._sums = saved["sums"]
            for name, metric in module.named_modules():
                if name in saved["metrics"]:
                    assign(metric, **saved["metrics"][name])

    @property
    def is_between_epochs(self) -> bool:
        """Whether the checkpoint that is being resumed lies there."""
        return self._since is not None and bool(self._since["is_between_epochs"])

    def forget_restart(self, *, only_between_epochs: bool = False) -> None:
        """Nothing is left to catch up on, and a loop that thinks so skips or repeats work."""
        if self._since is None or (only_between_epochs and not self.is_between_epochs):
            return
        self._since = None
        assign(self._trainer.fit_loop, _restarting=False)
        assign(self._trainer.fit_loop.epoch_loop, restarting=False)

    def commit(self, *, must: bool, is_between_epochs: bool) -> None:
        """Make a checkpoint of the run, if Lightning has saved since the last."""
        trainer, training = self._trainer, self.training
        if training is None or not (must or self._has_saved):
            return
        limits = [getattr(saver, "save_top_k", 1) for saver in trainer.checkpoint_callbacks]
        limit = None if -1 in limits else max(sum(limits), 1)
        notes = {"callbacks": self._built, "should_stop": bool(trainer.should_stop)}
        with training.checkpoint(trainer.global_step, limit, notes) as files:
            files.mkdir(parents=True, exist_ok=True)
            since = self._state(is_between_epochs)
            with changed(trainer.strategy, checkpoint_io=_Linking(trainer, self._linkable)):
                self._save(files / _FILE, False)
            if trainer.is_global_zero:
                torch.save(since, files / _SINCE)
            averages = self._averages(is_between_epochs)
            torch.save(averages, files / _AVERAGES.format(trainer.global_rank))
        self._has_saved, self._linkable = False, None

    def _callback_settings(self) -> dict[str, Any]:
        """A setting is a value in a callback's state that its constructor takes."""
        found = {}
        for callback in self._trainer.callbacks:
            names, state = inspect.signature(type(callback)).parameters, callback.state_dict() or {}
            found[callback.state_key] = plain({key: state[key] for key in names if key in state})
        return found

    @property
    def _results(self) -> Any:
        return read(self._trainer.fit_loop.epoch_loop, "_results")

    def _averages(self, is_between_epochs: bool) -> dict[str, Any]:
        logged = {} if is_between_epochs else self._results
        return {
            "version": _VERSION,
            "sums": {
                key: each.metric_state
                for key, each in logged.items()
                if each.is_tensor and each.meta.on_epoch
            },
            "metrics": {
                name: {**module.metric_state, "_update_count": module.update_count}
                for name, module in self._trainer.lightning_module.named_modules()
                if hasattr(type(module), "metric_state")
            },
        }

    def _update_metrics(self, update: Method, key: str, *args: Any, **kwargs: Any) -> None:
        if key in self._sums:
            assign(self._results[key], **self._sums.pop(key))
        update(key, *args, **kwargs)

    def end_epoch(self) -> None:
        self._sums = {}

    def _state(self, is_between_epochs: bool) -> dict[str, Any]:
        trainer = self._trainer
        callbacks = {callback.state_key: callback.state_dict() for callback in trainer.callbacks}
        return {
            "version": _VERSION,
            "is_between_epochs": is_between_epochs,
            "epoch": trainer.current_epoch,
            "fit_loop": trainer.fit_loop.state_dict(),
            "callbacks": {key: state for key, state in callbacks.items() if state},
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "rates": [
                [group.get("lr") for group in each.param_groups] for each in trainer.optimizers
            ],
        }

    def _save_checkpoint(
        self, save: Method, filepath: Any, weights_only: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if self._run.replaying:
            return
        path = None if "://" in os.fspath(filepath) else Path(filepath).absolute()
        with parts_of(self._run).timer.excused():  # Saving a large model is no stall.
            if path is not None and self._trainer.is_global_zero:
                make_way(path)
            self._trainer.strategy.barrier()
            save(filepath, weights_only, *args, **kwargs)
        self._has_saved = True
        if not weights_only:
            self._linkable = path

    def _resolve(self, given: str | None) -> str | None:
        """Find the file that "last" means now. In a later attempt it would mean another."""
        if given != "last":
            return os.path.abspath(given) if given and os.path.exists(given) else given
        savers = self._trainer.checkpoint_callbacks
        found = [
            path
            for saver in savers
            if hasattr(saver, "save_last")
            for path in read(saver, "_find_last_checkpoints")(self._trainer)
        ]
        return max(
            found, key=lambda path: os.path.exists(path) and os.path.getmtime(path), default=None
        )


class _Linking:
    """Takes the place of Lightning's `CheckpointIO` for the run's own save.

    DeepSpeed and FSDP write their ranks' shards past it, so the run gets whole files of its own.
    """

    def __init__(self, trainer: Any, saved: Path | None) -> None:
        self._writer = trainer.strategy.checkpoint_io
        self._saved = saved if type(self._writer).__name__ == "TorchCheckpointIO" else None
        if type(self._writer).__name__ == "AsyncCheckpointIO":  # The run must wait for its file.
            self._writer = self._writer.checkpoint_io

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path, **options: Any) -> None:
        if self._saved is not None and self._saved.is_file():
            # This process has just written the file, from the very objects that it holds.
            saved = torch.load(self._saved, "cpu", weights_only=False, mmap=True)
            if _is_same(_large_parts(saved), _large_parts(checkpoint)):
                link(self._saved, path.parent.parent, f"{path.parent.name}/{path.name}")
                return
        self._writer.save_checkpoint(checkpoint, path, **options)


def _large_parts(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    optimizers = [
        {
            **state,
            "param_groups": [{**group, "lr": None} for group in state.get("param_groups", ())],
        }
        for state in checkpoint.get("optimizer_states", ())
    ]
    parts = {key: value for key, value in checkpoint.items() if key not in _SMALL_PARTS}
    return {**parts, "optimizer_states": optimizers}


def _is_same(saved: Any, now: Any) -> bool:
    """What cannot be compared counts as changed."""
    if torch.is_tensor(saved) and torch.is_tensor(now):
        return bool(saved.layout == now.layout == torch.strided and torch.equal(saved, now.cpu()))
    if isinstance(saved, Mapping) and isinstance(now, Mapping):
        return saved.keys() == now.keys() and all(_is_same(saved[key], now[key]) for key in saved)
    if isinstance(saved, list | tuple) and isinstance(now, list | tuple):
        return len(saved) == len(now) and all(map(_is_same, saved, now))
    return isinstance(now, str | int | float | None) and type(saved) is type(now) and saved == now
