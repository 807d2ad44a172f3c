"""Lightning's checkpoints as the run's.

Lightning saves in the middle of a step's or an epoch's closing work, and on a resume it skips or
repeats the rest: a validation, a log, a plateau scheduler's step. So the run's checkpoint is made
when that work is done. It links to Lightning's file, and keeps beside it the little that has
changed since.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from toolkit._integrations._trainers._links import link, make_way
from toolkit._integrations._trainers._training import Training, long_wait, override
from toolkit.runs import Run

_VERSION = 1
_FILE = "last.ckpt"
_SINCE = "since.pt"


class Saving:
    def __init__(self, run: Run, trainer: Any) -> None:
        self.training: Training | None = None
        self._run, self._trainer = run, trainer
        self._save = trainer.save_checkpoint
        self._since: dict[str, Any] | None = None  # Of the checkpoint that is being resumed.
        # Lightning's last save since ours: its path if that can be linked, and at which batch.
        self._saved: tuple[Path | None, int] | None = None
        override(trainer, "save_checkpoint", self._save_checkpoint)
        if run.replaying:
            trainer._default_root_dir = str(run.dir / "trainer-output")
            override(trainer.strategy, "remove_checkpoint", lambda *_, **__: None)

    def redirect_savers(self) -> None:
        """In a replay they save nothing, but they would still make links such as `last.ckpt`."""
        for saver in self._trainer.checkpoint_callbacks:
            saver.dirpath = self._trainer.default_root_dir

    def begin(self, training: Training, given: str | None, weights_only: bool | None) -> str | None:
        """Return the `ckpt_path` to fit with."""
        self.training, self._saved = training, None
        if training.files is not None:
            is_trusted = weights_only is False
            self._since = torch.load(training.files / _SINCE, "cpu", weights_only=not is_trusted)
            return str(training.files / _FILE)
        return training.first_start(self._resolve(given))

    def complete(self, checkpoint: dict[str, Any]) -> None:
        """Bring what Lightning has loaded up to the moment of the run's checkpoint."""
        if (since := self._since) is None:
            return
        checkpoint["loops"]["fit_loop"] = since["fit_loop"]
        checkpoint.update({key: since[key] for key in ("epoch", "callbacks", "lr_schedulers")})
        for state, rates in zip(
            checkpoint.get("optimizer_states", ()), since["rates"], strict=False
        ):
            for group, rate in zip(state.get("param_groups", ()), rates, strict=False):
                group["lr"] = rate

    def forget_restart(self, *, only_between_epochs: bool = False) -> None:
        """Nothing is left to catch up on, and a loop that thinks so skips or repeats work."""
        if self._since is None or (only_between_epochs and not self._since["is_between_epochs"]):
            return
        self._since = None
        self._trainer.fit_loop._restarting = self._trainer.fit_loop.epoch_loop.restarting = False

    def commit(self, *, must: bool, is_between_epochs: bool) -> None:
        """Make a checkpoint of the run, if Lightning has saved since the last."""
        trainer, training = self._trainer, self.training
        if training is None or not (must or self._saved):
            return
        (path, batch), self._saved = self._saved or (None, -1), None
        is_usable = path is not None and batch == self._batches and path.exists()
        is_usable = trainer.strategy.broadcast(is_usable)
        training.tell_of_nan(trainer.global_step, training.late_nan())
        limits = [getattr(saver, "save_top_k", 1) for saver in trainer.checkpoint_callbacks]
        limit = None if -1 in limits else max(sum(limits), 1)
        checkpoint = training.checkpoint(trainer.global_step, limit, all_ranks=not is_usable)
        with long_wait(self._run), checkpoint as files:
            since = self._state(is_between_epochs)
            if not is_usable:
                self._save_and_wait(files / _FILE)
            if trainer.is_global_zero:
                if is_usable and path is not None:
                    link(path, files / _FILE)
                torch.save(since, files / _SINCE)

    @property
    def _batches(self) -> int:
        return int(self._trainer.fit_loop.epoch_loop.batch_progress.total.processed)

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
        self,
        save: Callable[..., None],
        filepath: Any,
        weights_only: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if self._run.replaying:
            return
        path = None if "://" in os.fspath(filepath) else Path(filepath).absolute()
        with long_wait(self._run):
            if path is not None and self._trainer.is_global_zero:
                make_way(path)
            self._trainer.strategy.barrier()
            save(filepath, weights_only, *args, **kwargs)
        if self.training is not None:
            is_whole = not (weights_only or self._saves_later)
            self._saved = (path, self._batches) if is_whole else self._saved or (None, -1)

    @property
    def _saves_later(self) -> bool:
        return type(self._trainer.strategy.checkpoint_io).__name__ == "AsyncCheckpointIO"

    def _save_and_wait(self, path: Path) -> None:
        strategy = self._trainer.strategy
        own = strategy.checkpoint_io
        strategy.checkpoint_io = own.checkpoint_io if self._saves_later else own
        try:
            self._save(path, False)
        finally:
            strategy.checkpoint_io = own

    def _resolve(self, given: str | None) -> str | None:
        """Find the file that "last" means now. In a later attempt it would mean another."""
        if given != "last":
            return os.path.abspath(given) if given and os.path.exists(given) else given
        savers = self._trainer.checkpoint_callbacks
        found = [
            path
            for saver in savers
            if hasattr(saver, "_find_last_checkpoints")
            for path in saver._find_last_checkpoints(self._trainer)
        ]
        return max(
            found, key=lambda path: os.path.exists(path) and os.path.getmtime(path), default=None
        )
