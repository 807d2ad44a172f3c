"""The libraries that an observed program may use: for its settings, its batches and its Trainer.

Each is joined when the program imports it, and none is changed in what it computes.
"""

import functools
import importlib
import inspect
import os
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from toolkit import diagnostics
from toolkit._generators import random_state, restore_random
from toolkit._libraries import Patches
from toolkit._run_record import read_json, write_json
from toolkit.runs import Run
from toolkit.runs._api import (
    TRAINER,
    BatchEvent,
    CheckpointEvent,
    Participant,
    attempt_of,
    first_nan,
    point_to,
    pointer_to,
    save_settings,
    shielded,
)

Method = Callable[..., Any]
_MOST_ACCUMULATED = 4096


def observe(run: Run, settings_only: bool) -> None:
    libraries = _Libraries(run)
    attempt_of(run).join(libraries)
    libraries.follow(settings_only)


class _Libraries(Participant):
    def __init__(self, run: Run) -> None:
        super().__init__(attempt_of(run))
        self._run, self._patches = run, Patches()
        self._settings: dict[str, Any] = {}
        self._trainer: int | None = None  # The id of the first, while it trains.
        self._has_trained = False
        self._saved: Path | None = None
        self._lineages: Any = None  # Of its loaders, once PyTorch is joined.
        self._training: list[Any] = []  # The sources of the Trainer's training batches.
        self._is_in_epoch = False
        self._last_in_use: object = None
        self._handed_out: deque[list[str]] | None = None  # The tags of batches yet to be used.

    def follow(self, settings_only: bool) -> None:
        joins: dict[str, Callable[[Any], None]] = {
            "argparse": self._join_argparse,
            "hydra.core.hydra_config": self._join_hydra,
            "tyro": self._join_tyro,
        }
        if not settings_only:
            joins |= {
                "torch": self._join_torch,
                "transformers.trainer": self._join_transformers,
                "lightning.pytorch.trainer.trainer": self._join_lightning,
                "pytorch_lightning.trainer.trainer": self._join_lightning,
            }

        def join(module: ModuleType) -> None:
            with shielded:
                joins[module.__name__](module)

        self._patches.on_import(joins, join)

    def close(self) -> None:
        self._patches.undo()

    def _wrap(self, owner: Any, name: str, method: Method) -> None:
        """`method` is given the old one first."""
        old = getattr(owner, name)

        @functools.wraps(old)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return method(old, *args, **kwargs)

        self._patches.replace(owner, name, wrapper)

    def _join_torch(self, torch: Any) -> None:
        self._lineages = _torch_loader("_observed").follow_loaders(self._run, self._patches)

    # Settings.

    def _join_argparse(self, argparse: Any) -> None:
        def parse(old: Method, parser: Any, args: Any = None, namespace: Any = None) -> Any:
            parsed, rest = old(parser, args, namespace)
            is_hydras = hasattr(parsed, "hydra_help")
            if (args is None or list(args) == sys.argv[1:]) and not is_hydras:
                with shielded:
                    self._note_settings(vars(parsed), rest)
            return parsed, rest

        self._wrap(argparse.ArgumentParser, "parse_known_args", parse)

    def _join_hydra(self, module: Any) -> None:
        def set_config(old: Method, holder: Any, config: Any) -> None:
            old(holder, config)
            with shielded:  # Resolving would call the program's resolvers one more time.
                values = sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)
                self._note_settings({key: values[key] for key in values if key != "hydra"})

        self._wrap(module.HydraConfig, "set_config", set_config)

    def _join_tyro(self, tyro: Any) -> None:
        def cli(old: Method, *args: Any, **kwargs: Any) -> Any:
            if hasattr(parsed := old(*args, **kwargs), "__dataclass_fields__"):
                with shielded:
                    self._note_settings(vars(parsed))
            return parsed

        self._wrap(tyro, "cli", cli)

    def _note_settings(self, values: Mapping[str, Any], unparsed: Sequence[str] = ()) -> None:
        self._settings |= values
        writes = self.attempt.rank == 0 and not self._run.replaying
        save_settings(self._settings, self.attempt.folder if writes else None, unparsed)

    # Trainers. The run's checkpoint `trainer` points to the one that the Trainer saved last.

    def _join_transformers(self, module: Any) -> None:
        def train(old: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(old).bind(trainer, *args, **kwargs)
            if call.arguments.get("resume_from_checkpoint") is True:
                with shielded:
                    last = module.get_last_checkpoint(trainer.args.output_dir)
                    call.arguments["resume_from_checkpoint"] = last or True
            return self._train(old, call, "resume_from_checkpoint")

        def save(old: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
            result = old(trainer, *args, **kwargs)
            if not trainer.args.save_only_model:
                folder = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
                with shielded:
                    loader = trainer.callback_handler.train_dataloader
                    source = self._sources().get(getattr(loader, "base_dataloader", None))
                    at = source and source.handle.position()
                    self._training = [source]
                    self._is_in_epoch = bool(at and 0 < at.step < (at.batches or 0))
                self._note_saved(trainer, folder)
            return result

        def load_draws(old: Method, trainer: Any, *args: Any, **kwargs: Any) -> None:
            # In mid-epoch it does this after it has fetched a step's batches, which may have drawn.
            passes = (source.passes for source in self._sources().values() if source)
            goes_on = id(trainer) == self._trainer and any(one and one.goes_on for one in passes)
            drawn = random_state() if goes_on else {}
            old(trainer, *args, **kwargs)
            restore_random(drawn)

        def remove_columns(old: Method, trainer: Any, dataset: Any, *args: Any, **kw: Any) -> Any:
            stripped = old(trainer, dataset, *args, **kw)
            with shielded:
                hf = importlib.import_module("toolkit._integrations._trainers._hf")
                if tags := hf.tags_of_rows(
                    trainer, dataset, is_training=dataset is trainer.train_dataset
                ):
                    _torch_loader("_followed").tags_of_dataset[stripped] = tags
            return stripped

        def gather(old: Method, *args: Any, **kwargs: Any) -> Any:
            self._handed_out = deque(maxlen=_MOST_ACCUMULATED)
            self.attempt.mute(self.batch, False)
            return old(*args, **kwargs)

        def step(old: Method, *args: Any, **kwargs: Any) -> Any:
            # It fetches all of a step's batches first, so the loader's last is not the one in use.
            facts = {"tags_in_use": self._handed_out.popleft()} if self._handed_out else {}
            with diagnostics.context(**facts):
                return old(*args, **kwargs)

        self._wrap(module.Trainer, "train", train)
        self._wrap(module.Trainer, "_save_checkpoint", save)
        self._wrap(module.Trainer, "_remove_unused_columns", remove_columns)
        self._wrap(module.Trainer, "get_batch_samples", gather)
        self._wrap(module.Trainer, "training_step", step)
        self._wrap(module.Trainer, "_load_rng_state", load_draws)

    def batch(self, event: BatchEvent) -> None:
        place = event.loader, event.address
        if self._handed_out is None:
            self.attempt.mute(self.batch)
        elif event.stage == "in use" and self._last_in_use != place:
            self._last_in_use = place
            self._handed_out.append(list(event.tags()))

    def _join_lightning(self, module: Any) -> None:
        def fit(old: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
            if self._run.replaying and self.attempt.world_size == 1:
                lightning = importlib.import_module("toolkit._integrations._trainers._lightning")
                lightning.train_alone(trainer.strategy)
            return self._train(
                old, inspect.signature(old).bind(trainer, *args, **kwargs), "ckpt_path"
            )

        def save(old: Method, trainer: Any, *args: Any, **kwargs: Any) -> None:
            old(trainer, *args, **kwargs)
            with shielded:
                given = inspect.signature(old).bind(trainer, *args, **kwargs).arguments
                if not given.get("weights_only") and self._can_go_on(trainer):
                    self._note_saved(trainer, Path(given["filepath"]))

        self._wrap(module.Trainer, "fit", fit)
        self._wrap(module.Trainer, "save_checkpoint", save)

    def _can_go_on(self, trainer: Any) -> bool:
        """Tell whether Lightning could go on from here, and note where its training loaders are."""
        if id(trainer) != self._trainer or (loaders := trainer.fit_loop._combined_loader) is None:
            return False
        loop, sources = trainer.fit_loop.epoch_loop, self._sources()
        progress = loop.batch_progress.current
        self._training = [sources.get(one) for one in loaders.flattened]
        self._is_in_epoch = progress.ready > 0 and not trainer.is_last_batch
        if progress.ready != progress.processed:  # As after an exception.
            return False
        if trainer.is_last_batch and not trainer.validating:
            return True
        # Before version 2.5 it would take a batch again, or leave one out.
        is_able = hasattr(loop, "restarted_on_last") and not loop._should_accumulate()
        are_followed = all(one and one.handle.position().step for one in self._training)
        return is_able and (are_followed or not self._is_in_epoch)

    def _sources(self) -> dict[Any, Any]:
        lineages = self._lineages.of_loader if self._lineages else {}
        return {loader: lineage.source for loader, lineage in lineages.items()}

    def _train(self, train: Method, call: inspect.BoundArguments, start: str) -> Any:
        """Begin the first training where this attempt does. `start` names the argument."""
        if self._has_trained:
            return train(*call.args, **call.kwargs)
        with shielded:
            call.arguments[start] = self._start_of_training(call.arguments.get(start))
            self._lineages.has_trainer = True
        self._has_trained, self._trainer = True, id(call.args[0])
        try:
            return train(*call.args, **call.kwargs)
        finally:
            self._trainer = self._handed_out = None

    def _start_of_training(self, given: Any) -> Any:
        """A program that looks for its newest checkpoint would find a later one by now."""
        attempt, record = self.attempt, self.attempt.record
        if attempt.resumed_from and (file := attempt.resumed_from.state.get("file")):
            return file
        note = attempt.folder.state / "attached" / "training1.json"
        is_as_first = record.observed and not record.observed.added
        if note.exists() and (self._run.replaying or (len(record.attempts) > 1 and is_as_first)):
            return read_json(note)["start"]
        if attempt.rank == 0:
            path = os.fspath(given) if isinstance(given, str | os.PathLike) else given
            write_json(note, {"version": 1, "start": path})
        return given

    def _note_saved(self, trainer: Any, path: Path) -> None:
        nan = first_nan(self.attempt.folder)
        if id(trainer) != self._trainer or self._run.replaying or (nan and nan.is_lasting):
            return
        start = self.attempt.resumed_from
        if start and start.step == self.attempt.step:  # Lightning may end that epoch once more.
            if self.attempt.rank == 0:
                point_to(start, path.absolute())
            return
        self._saved = path.absolute()
        try:
            with shielded:
                self._run.checkpoint(TRAINER)
        finally:
            self._saved = None

    def checkpoint(self, event: CheckpointEvent) -> None:
        if self._saved is None:
            return
        if self.attempt.rank == 0:
            event.state.update(pointer_to(self._saved))
        for loader, source in self._sources().items():
            if source and source.passes and event.files:
                trains = source in self._training
                goes_on = trains and self._is_in_epoch
                source.passes.save(loader, event.files, trains=trains, goes_on=goes_on)


def _torch_loader(module: str) -> Any:
    return importlib.import_module(f"toolkit._integrations._torch_loader.{module}")
