"""An observed program that starts its ranks itself, with `torch.multiprocessing.spawn`.

The program keeps the run's folder, and lends the run to its ranks. If they take no step, it takes
the run back. The record names the part of the program that had the run last, and a trial runs that
part in its own process.
"""

import contextlib
import functools
import importlib
import inspect
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from toolkit import _startup
from toolkit._errors import contextmanager
from toolkit._libraries import Patches
from toolkit._secrets import known_secrets, remember, withheld
from toolkit.runs._live._lifecycle import print_crash, taking_part
from toolkit.runs._live._run import Run
from toolkit.runs._participants._snapshots import FirstDraws
from toolkit.runs._store._folder import RunFolder, heartbeat
from toolkit.runs._store._metrics import size_of

_JOIN_SECONDS = 1


def observe(run: Run, *, settings_only: bool = False) -> None:
    importlib.import_module("toolkit._integrations._observed").observe(run, settings_only)


def _on_spawn(patches: Patches, instead: Callable[..., None]) -> None:
    """`instead` gets the call's number, and the call with its arguments by name.

    With `join=False` the program goes on beside its children, which may only be its helpers.
    """
    numbers, process = itertools.count(1), os.getpid()

    def hook(torch: Any) -> None:
        module = sys.modules["torch.multiprocessing.spawn"]
        original = module.start_processes

        @functools.wraps(original)
        def start_processes(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(original).bind(*args, **kwargs)
            call.apply_defaults()
            is_main = threading.current_thread() is threading.main_thread()
            if not (call.arguments["join"] and is_main and os.getpid() == process):
                return original(*args, **kwargs)
            return instead(next(numbers), functools.partial(original, **call.arguments))

        for owner in (module, torch.multiprocessing):
            patches.replace(owner, "start_processes", start_processes)

    patches.on_import(["torch"], hook)


@contextmanager
def lending(folder: RunFolder, rank: int, world_size: int) -> Iterator[Run]:
    """Take part in the run, except while spawned ranks have it."""

    def lend(number: int, spawn: "functools.partial[Any]") -> None:
        attempt = first._attempt
        if attempt.step or attempt.end or attempt.world_size > 1:
            spawn()
            return
        own_part.close()
        size, part = spawn.keywords["nprocs"], f"spawn{number}"
        _note_part(folder, part, size)
        secrets = known_secrets(), [*withheld]
        ranks = _Ranks(spawn.keywords["fn"], str(folder.path), size, part, sys.orig_argv, *secrets)
        try:
            context = spawn(fn=ranks, join=False)
            while not context.join(_JOIN_SECONDS):
                heartbeat()
        finally:
            if folder.read().status in ("running", "done") and not size_of(folder.metrics):
                _note_part(folder, part := f"after-{part}", 1)
                ending = sys.excepthook  # It ends the run, and prints `first`'s report.
                again = own_part.enter_context(taking_part(folder, 0, 1, part=part))
                sys.excepthook, first._attempt = ending, again._attempt
                observe(again)

    patches = Patches()
    with contextlib.ExitStack() as own_part:
        first = own_part.enter_context(taking_part(folder, rank, world_size))
        _on_spawn(patches, lend)
        try:
            yield first
        finally:
            patches.undo()


def _note_part(folder: RunFolder, part: str, world_size: int) -> None:
    record = folder.read()
    record.status, record.observed = (
        "running",
        record.observed and replace(record.observed, part=part),
    )
    record.latest.ended, record.latest.world_size = None, world_size
    record.latest.distributed = True
    folder.write(record)


@dataclass
class _Ranks:
    """Is sent to each rank in place of the program's function."""

    function: Callable[..., object]
    folder: str
    world_size: int
    part: str
    command: list[str]
    secrets: list[str]
    withheld: list[str]

    def __call__(self, rank: int, *args: object) -> None:
        sys.orig_argv, withheld[:] = self.command, self.withheld
        remember(self.secrets)
        _startup.take_ownership(is_driver=False)
        folder, run = RunFolder(self.folder), None
        try:
            with taking_part(folder, rank, self.world_size, fatal=True, part=self.part) as run:
                observe(run)
                self.function(rank, *args)
        except BaseException as error:
            if run is not None and run._attempt.process == os.getpid():
                print_crash(run._attempt, error)
            raise


def observe_in_trial(run: Run, part: str) -> None:
    """Follow the program only in that `part`, so that its loaders have the names that they had."""
    attempt, patches = run._attempt, Patches()

    def enter() -> None:
        FirstDraws(attempt, part).start()
        observe(run)

    def stand_in(number: int, spawn: "functools.partial[Any]") -> None:
        if part == f"spawn{number}":
            enter()
            spawn.keywords["fn"](attempt.rank, *spawn.keywords["args"])
            raise SystemExit
        spawn()
        if part == f"after-spawn{number}":
            enter()

    # The program had none of these, and may take them for a sign of torchrun.
    rank, size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
    for name in ("LOCAL_RANK", "TORCHELASTIC_RUN_ID"):
        os.environ.pop(name, None)
    address = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"

    def meet_the_trials_ranks(torch: Any) -> None:
        original = torch.distributed.init_process_group

        @functools.wraps(original)
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            own = {"init_method": address, "store": None, "rank": rank, "world_size": size}
            return original(**given | own)

        patches.replace(torch.distributed, "init_process_group", init_process_group)

    if part.startswith("spawn"):
        patches.on_import(["torch"], meet_the_trials_ranks)
    _on_spawn(patches, stand_in)
    observe(run, settings_only=True)
