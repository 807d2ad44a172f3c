"""One run per combination of values, through submitit."""

import contextlib
import hashlib
import itertools
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from toolkit._errors import (
    ToolkitError,
    ToolkitFileExistsError,
    ToolkitRuntimeError,
    ToolkitValueError,
)
from toolkit._extras import require
from toolkit._logging import log
from toolkit._run_record import Status
from toolkit._secrets import MaskedArguments, redact, remember
from toolkit.diagnostics._api import printable
from toolkit.params._api import output_overrides, secrets_of, split_config
from toolkit.runs._launch._commands import check_same_config, check_same_settings, checked_tree
from toolkit.runs._launch._job import Job, without_secrets
from toolkit.runs._live._opening import RunRequest, fresh_folder
from toolkit.runs._participants._trackers import check_trackers
from toolkit.runs._report._summary import summarize
from toolkit.runs._store._folder import RunFolder, find_runs, refuse_url

MAX_RUNS = 1000
_NO_TIME_LIMIT_MINUTES = 10_000_000
_MAX_REQUEUES = 100
_MAX_NAME_LENGTH = 80
_POLL_SECONDS = 0.2
_MAX_SLURM_POLL_SECONDS = 30
_QUOTED_OR_ONE_CHARACTER = re.compile(r"""(?<![^,\s\[({:])(?:"[^"]*"|'[^']*')|.""", re.DOTALL)
_LOGS = ".submitit"

_Identity = tuple[frozenset[str], int]  # The overrides as they are recorded, and the seed.


class SweepRun(NamedTuple):
    folder: RunFolder
    command: list[str]

    @property
    def status(self) -> Status | None:
        return summarize(self.folder).status if self.folder.holds_run() else None


def plan_sweep(
    config: str, items: Sequence[str], seed_lists: Sequence[str], request: RunRequest
) -> tuple[Path, list[SweepRun]]:
    """Check every combination, and return the sweep's folder and runs.

    They get `request`'s options. A run that the folder has already keeps its place.
    """
    dir = None if request.dir is None else Path(request.dir)
    require("submitit", purpose="toolkit sweep")
    refuse_url(dir or "")
    if not (items or seed_lists):
        raise ToolkitValueError("A sweep needs values, such as lr=0.1,0.01, or --seed 0,1,2.")
    axes = [_choices(item) for item in items]
    seeds = [replace(request, seed=seed).seed for seed in _seeds(seed_lists)] or [None]
    remember(MaskedArguments([choice for axis in axes for choice in axis]).secrets)
    if (count := math.prod(map(len, axes)) * len(seeds)) > MAX_RUNS:
        raise ToolkitValueError(f"That is {count} runs; a sweep takes at most {MAX_RUNS}.")
    faults: dict[str, Sequence[str]] = {}
    wanted: list[tuple[tuple[str, ...], int | None]] = []
    for overrides in itertools.product(*axes):
        try:
            remember(secrets_of(tree := checked_tree(config, overrides)))
        except ToolkitError as error:
            faults.setdefault(redact(str(error)), overrides)
            continue
        # A config's own seed follows, or all its runs might be the same.
        follows = (
            seed_lists and "seed" in tree and not any(o.startswith("seed=") for o in overrides)
        )
        wanted += [((*overrides, f"seed={seed}") if follows else overrides, seed) for seed in seeds]
    if faults:
        lines = (f"With {' '.join(MaskedArguments(o).shown)}: {text}" for text, o in faults.items())
        raise ToolkitValueError("\n".join(["Nothing was run.", *lines]))
    check_trackers(request.trackers)
    earlier = _earlier_runs(dir, config) if dir else {}
    if earlier and len({_identity(*one) for one in wanted}) < len(set(wanted)):
        raise ToolkitValueError(
            f"Runs that differ in a secret cannot be told from those in {dir}. Use another folder."
        )

    root = dir or fresh_folder(f"{split_config(config)[0].stem}-sweep")
    options = [f"--tracker={name}" for name in request.trackers]
    if request.stop_on_nan is not None:
        options.append("--stop-on-nan" if request.stop_on_nan else "--no-stop-on-nan")
    if request.stall is not None:
        options.append(f"--stall={request.stall}")
    shared = frozenset.intersection(*(i for i, _ in [*earlier, *(_identity(*w) for w in wanted)]))
    has_seeds = len({seed or 0 for _, seed in [*earlier, *wanted]}) > 1
    taken = (re.match(r"\d*", path.name) for path in root.glob("*") if earlier)
    numbers = itertools.count(max((int(m[0]) for m in taken if m and m[0]), default=0) + 1)
    members = []
    for overrides, seed in wanted:
        if folder := earlier.get(_identity(overrides, seed)):
            check_same_settings(folder, folder.read(), config, overrides)
        else:
            varied = [o for o in MaskedArguments(overrides[: len(axes)]).shown if o not in shared]
            label = re.sub(r"[^\w.=-]+", "_", "-".join(varied))
            name = f"{next(numbers):0{len(str(count))}}-{label}"[:_MAX_NAME_LENGTH].rstrip("-")
            folder = RunFolder(root / (f"{name}-seed={seed or 0}" if has_seeds else name))
        # With --resume, the same command serves a job that the scheduler has requeued.
        run = ["run", "--dir", str(folder.path), "--resume", *options]
        run += [*([] if seed is None else [f"--seed={seed}"]), config, "--", *overrides]
        run += output_overrides(config, overrides, folder.path / "outputs")
        members.append(SweepRun(folder, [sys.executable, "-m", "toolkit", *run]))
    return root, members


def _identity(overrides: Sequence[str], seed: int | None) -> _Identity:
    return frozenset(MaskedArguments(overrides).shown), seed or 0


def _earlier_runs(root: Path, config: str) -> dict[_Identity, RunFolder]:
    folders, found = find_runs(root, depth=1), {}
    if folders and not (root / _LOGS).exists():
        raise ToolkitFileExistsError(f"{root} holds runs, and is no sweep. Choose another folder.")
    for folder in folders:
        check_same_config(folder, record := folder.read(), *split_config(config))
        outputs = os.path.join(record.dir or folder.path, "outputs")
        given = [item for item in record.attempts[0].overrides if outputs not in item]
        found[frozenset(given), record.seed] = folder
    return found


def run_locally(root: Path, members: Sequence[SweepRun], at_once: int) -> None:
    executor = require("submitit", purpose="toolkit sweep").LocalExecutor(_submitit_folder(root))
    executor.update_parameters(timeout_min=_NO_TIME_LIMIT_MINUTES, stderr_to_stdout=True)
    # The local executor hides every GPU from its jobs, unless it is told how to share them out.
    gpus = os.getenv("CUDA_VISIBLE_DEVICES")
    restore = ["-u", "CUDA_VISIBLE_DEVICES"] if gpus is None else [f"CUDA_VISIBLE_DEVICES={gpus}"]
    waiting = list(zip(members, _jobs(members, ["env", *restore]), strict=True))
    running: list[tuple[SweepRun, Any]] = []
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                member, job = waiting.pop(0)
                running.append((member, executor.submit(job)))
            time.sleep(_POLL_SECONDS)
            running = _still_running(running, {j.job_id for _, j in running if not j.done()})
    finally:
        for _, job in running:
            job.cancel()


def run_on_slurm(
    root: Path,
    members: Sequence[SweepRun],
    at_once: int | None,
    sbatch: Sequence[str],
    minutes: int,
) -> None:
    submitit = require("submitit", purpose="toolkit sweep")
    pairs = (option.lstrip("-").partition("=") for option in sbatch)
    # Spelt as submitit spells its own, each takes the place of ours.
    options = {name.replace("-", "_"): value or True for name, _, value in pairs}
    try:
        executor = submitit.SlurmExecutor(_submitit_folder(root), max_num_timeout=_MAX_REQUEUES)
        executor.update_parameters(
            job_name=root.name,
            time=minutes,
            array_parallelism=at_once or len(members),
            stderr_to_stdout=True,
            additional_parameters=options,
        )
        with executor.batch():
            running = list(zip(members, map(executor.submit, _jobs(members)), strict=True))
    except RuntimeError as error:
        raise ToolkitRuntimeError(f"Cannot submit to Slurm: {error}") from None
    array = running[0][1].job_id.partition("_")[0]
    log.info("Slurm job %s. Ctrl-C stops waiting; `scancel %s` stops the runs.", array, array)
    pause = 1.0
    while running:
        time.sleep(pause := min(pause * 1.1, _MAX_SLURM_POLL_SECONDS))
        if (queued := _queued_jobs()) is not None:
            running = _still_running(running, queued)


def _queued_jobs() -> set[str] | None:
    """Ask squeue; None if it has no answer just now.

    submitit asks sacct, and without accounting would wait for a cancelled job for ever.
    """
    command = ["squeue", "--noheader", "--array", "--all", f"--user={os.getuid()}", "--format=%i"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return set(answer.stdout.split()) if answer.returncode == 0 else None


def _jobs(members: Sequence[SweepRun], prefix: Sequence[str] = ()) -> list[Job]:
    commands = without_secrets([[*prefix, *member.command] for member in members])
    return [Job(command, m.folder.path) for command, m in zip(commands, members, strict=True)]


def _submitit_folder(root: Path) -> Path:
    """submitit and Slurm read `%` in a path as a placeholder, so they are given a link instead."""
    folder = root.absolute() / _LOGS
    if folder.exists():  # A new job may get the id of an earlier one, and would count as done.
        folder /= os.urandom(4).hex()
    if "%" not in str(folder):
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    links = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "toolkit", "sweeps")
    links.mkdir(parents=True, exist_ok=True)
    link = links / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    with contextlib.suppress(FileExistsError):
        link.symlink_to(folder)
    return link


def _still_running(
    jobs: list[tuple[SweepRun, Any]], live_ids: set[str]
) -> list[tuple[SweepRun, Any]]:
    left = []
    for member, job in jobs:
        if job.job_id in live_ids:
            left.append((member, job))
        elif member.folder.holds_run():
            with contextlib.suppress(ToolkitError):
                log.info("%s: %s", member.status, printable(str(member.folder)))
        else:
            log.info("never started: %s", printable(f"{member.folder}; see {job.paths.stdout}"))
    return left


def _seeds(lists: Sequence[str]) -> list[int]:
    try:
        return list(dict.fromkeys(int(word) for text in lists for word in text.split(",")))
    except ValueError:
        raise ToolkitValueError(
            f"--seed takes whole numbers, such as 0,1,2; found {','.join(lists)!r}."
        ) from None


def _choices(item: str) -> list[str]:
    """Split `KEY=A,B` at the commas outside brackets and quotes."""
    key, equals, text = item.partition("=")
    if not equals:
        raise ToolkitValueError(f"A sweep takes a config, and then KEY=A,B; found {item!r}.")
    values, depth = [""], 0
    for token in _QUOTED_OR_ONE_CHARACTER.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += token
    if len(values) > 1 and not all(value.strip() for value in values):
        raise ToolkitValueError(f"{item!r} has an empty value. Remove the stray comma.")
    return [f"{key}={_unquoted(value.strip())}" for value in values]


def _unquoted(value: str) -> str:
    """Quotes here only protect commas; an override takes a string verbatim."""
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value[1:-1] if quoted else value
