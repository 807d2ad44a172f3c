"""A run's loaders: it resumes them, and passes their moves on to the other participants."""

import contextlib
import faulthandler
import itertools
import json
import os
import signal
import sys
import tempfile
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from toolkit._errors import ResumeRefusedError, ToolkitValueError, add_note, warn
from toolkit._generators import OwnGenerators
from toolkit._run_record import read_json, write_json
from toolkit.datasets._api import (
    BatchAddress,
    LoaderHandle,
    Sample,
    SequenceAddress,
    Stage,
    accepts_changes,
    as_sample,
    differing_rows,
    digests,
    has_unlike_rows,
    sample_size,
    training_splits,
)
from toolkit.params._api import building_path
from toolkit.runs._participants._continuity import Continuity
from toolkit.runs._participants._loops._passes import Loops
from toolkit.runs._participants._loops._variables import LoopVariables
from toolkit.runs._participants._participant import (
    Attempt,
    BatchEvent,
    CheckpointEvent,
    Participant,
)
from toolkit.runs._participants._progress import Positions
from toolkit.runs._participants._provenance import DataKeeper
from toolkit.runs._store._positions import OPEN


class Loaders(Participant):
    """The `Supervisor` of every loader in the process. `passes` counts those that ran dry."""

    # Whether something else chooses the batches. Then the loops and the data are not checked.
    is_steered = False

    def __init__(
        self,
        attempt: Attempt,
        continuity: Continuity,
        positions: Positions | None,
        variables: LoopVariables | None = None,
        *,
        data: DataKeeper | None = None,
    ) -> None:
        super().__init__(attempt)
        self._continuity, self._positions, self._variables = continuity, positions, variables
        self._data = data
        self.names = LoaderNames()
        self.passes = 0
        self._to_restore = dict(
            attempt.resumed_from.state["loaders"] if attempt.resumed_from else {}
        )
        self._just_restored: set[str] = set()
        # The loader that gave the last batch, if nothing else has happened since.
        self._in_loop: tuple[weakref.ref[LoaderHandle] | None, str, bool] = None, "", False

    def start(self) -> None:
        self._loops = Loops(self.attempt, self._continuity, self._variables)

    def checkpoint(self, event: CheckpointEvent) -> None:
        states = {
            name: {**handle.state(), "content": handle.content() if event.files else {}}
            for name, handle in self.names.living().items()
            if handle.resumes
        }
        # Those yet to be made again keep their state. As they will be read back: no tuples.
        event.state["loaders"] = json.loads(json.dumps({**self._to_restore, **states}))
        if splits := training_splits():
            event.state["splits"] = splits
        self._loops.checkpoint(event)

    def adopt(self, handle: LoaderHandle) -> None:
        if handle in self.names:
            return
        name = self.names.add(handle)
        self.prepare(name, handle)
        if (state := self._to_restore.pop(name, None)) is None:
            return
        loop_was_over = self._loops.was_over(name)
        try:
            handle.restore(state, loop_was_over=loop_was_over)
            self._compare_content(handle, state)
        except Exception as error:
            add_note(error, f"While putting the loader {name!r} back where the checkpoint was")
            raise
        self._loops.follower(name).restored(handle)
        if not loop_was_over:
            self._just_restored.add(name)

    def prepare(self, name: str, handle: LoaderHandle) -> None:
        """Set a new loader up, before it is put back where it was."""
        if tags := self.skipped(name, handle, records=True):
            handle.leave_out(tags)

    def skipped(self, name: str, handle: LoaderHandle, *, records: bool) -> list[str]:
        own = still_skipped(self.attempt, name, handle, records=records)
        return list(dict.fromkeys([*own, *handle.source.left_out_elsewhere()]))

    def follow(self, handle: LoaderHandle, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        self.adopt(handle)
        return self._loops.follower(self.names[handle]).follow(handle, iterate)

    def iteration_starts(self, handle: LoaderHandle) -> None:
        name, self._in_loop = self.names[handle], (None, "", False)
        self.names.note_iteration(handle)
        if self._data:
            self._data.sample(name, handle)
        # After a resume, the first iteration goes on with the loop that the checkpoint was in.
        if name in self._just_restored:
            self._just_restored.remove(name)
        else:
            self._continuity.iteration_starts(name, handle.next_address())

    def _compare_content(self, handle: LoaderHandle, state: dict[str, Any]) -> None:
        # A replay tries repaired data, and a loader that is made for each epoch may have its own.
        is_anew = self.attempt.program.stack() and not handle.next_address().batch
        if not (self.is_steered or is_anew or accepts_changes()):
            latest = self.attempt.record.latest
            has_overrides = bool(latest.overrides or latest.changes)
            handle.expect_content(state.get("content", {}), lenient=has_overrides)

    def revise(self, handle: LoaderHandle, address: BatchAddress) -> list[SequenceAddress] | None:
        return None

    def moved(
        self,
        handle: LoaderHandle,
        address: BatchAddress,
        stage: Stage,
        tags: Callable[[], Sequence[str]],
    ) -> None:
        last, name, resumes = self._in_loop
        if last and last() is handle and stage in OPEN:
            listeners = self.attempt.listeners["batch"]
        else:
            name, resumes = self.names.moved(handle, stage), handle.resumes
            self.passes += stage == "finished"
            self._in_loop = weakref.ref(handle) if stage == "in use" else None, name, resumes
            listeners = self.attempt.joined["batch"]
        if stage != "fetching" and self._positions:
            self._positions.waited(handle.waited, stage)
            handle.waited = 0.0
        event = BatchEvent(name, address, stage, tags, resumes)
        for hear in listeners:
            hear(event)

    def failed_to_fetch(self, handle: LoaderHandle, address: BatchAddress, tags: list[str]) -> None:
        """Note a batch that the loop has not come to, so nothing else hears of it."""
        if positions := self._positions:
            event = BatchEvent(self.names[handle], address, "fetching", lambda: tags, False)
            positions.batch(event)

    def peeking(
        self, handle: LoaderHandle, address: BatchAddress, tags: Callable[[], Sequence[str]]
    ) -> contextlib.AbstractContextManager[None]:
        if (positions := self._positions) is None:
            return contextlib.nullcontext()
        return positions.peeking(BatchEvent(self.names[handle], address, "fetching", tags, False))


@dataclass
class _NameOwner:
    handle: weakref.ref[LoaderHandle]
    setup: str
    made_at: list[tuple[str, int]]
    was_iterated: bool = False
    is_iterating: bool = False


class LoaderNames:
    """Its own name, else its config path, else a number in order of creation.

    A loader that is made anew in each epoch takes over from the last, so that a resumed run, which
    skips epochs, calls it the same. None is kept alive.
    """

    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[LoaderHandle, str] = weakref.WeakKeyDictionary()
        self._holders: dict[str, _NameOwner] = {}

    def __contains__(self, handle: LoaderHandle) -> bool:
        return handle in self._names

    def __getitem__(self, handle: LoaderHandle) -> str:
        return self._names[handle]

    def living(self) -> dict[str, LoaderHandle]:
        handles = {name: holder.handle() for name, holder in self._holders.items()}
        return {name: handle for name, handle in handles.items() if handle is not None}

    def add(self, handle: LoaderHandle) -> str:
        setup = "" if handle.name else json.dumps({**handle.state(), "cutting": None})
        new = _NameOwner(weakref.ref(handle), setup, _lines_being_run())
        stem = str(handle.name) if handle.name else building_path()
        numbered = (f"{stem or 'loader'}#{number}" for number in itertools.count(2 if stem else 1))
        candidates = itertools.chain([stem] if stem else [], numbered)
        name = next(name for name in candidates if self._is_free(name, handle, new))
        self._names[handle], self._holders[name] = name, new
        return name

    def note_iteration(self, handle: LoaderHandle) -> None:
        holder = self._holders[self._names[handle]]
        # One with a name counts as used only from its first batch, as twins may be made in a row.
        holder.was_iterated |= holder.handle() is handle and handle.name is None

    def moved(self, handle: LoaderHandle, stage: Stage) -> str:
        """Note it, and return the loader's name."""
        name, has_batch = self._names[handle], stage == "fetching"
        if stage == "in use":
            return name
        holder = self._holders[name]
        if holder.handle() is handle:
            holder.was_iterated, holder.is_iterating = True, has_batch
        elif has_batch and handle.name and handle.resumes:
            if holder.handle() is not None and holder.was_iterated:
                raise ToolkitValueError(
                    f"Two loaders named {name!r} are in use, so a resume could not tell which is "
                    "which. Give each a name of its own."
                )
            holder.handle = weakref.ref(handle)
        return name

    def _is_free(self, name: str, handle: LoaderHandle, new: _NameOwner) -> bool:
        old = self._holders.get(name)
        if old is None:
            return True
        if old.setup != new.setup:
            return False
        if old.handle() is None or not handle.resumes:
            return True
        # In `loader = Loader(...)`, the old one lives until the new one is made.
        has_ended = handle.name is not None and not old.is_iterating
        return old.was_iterated and (has_ended or old.made_at == new.made_at)


def _lines_being_run() -> list[tuple[str, int]]:
    """Return what two calls share if a loop has come round to the same one again.

    Nothing else tells an unnamed loader that replaces another from one that joins it. If this
    misleads, the saved state does not fit the loader, and the resume is refused.
    """
    frames = traceback.walk_stack(sys._getframe(1))
    return [(frame.f_code.co_filename, line) for frame, line in frames]


# A skipped tag such as `seq-2` names a place, and another row takes that place when the data is
# edited. So the run notes what the row held when it was first skipped. It is read in a child
# process, since it may be skipped for crashing or hanging whoever reads it.

_VERSION = 1
_SECONDS_FOR_A_ROW = 5

# Two readings of the rows that have a tag, or None if they could not be read.
Readings = list[Sample] | None


def still_skipped(
    attempt: Attempt, loader: str, handle: LoaderHandle, *, records: bool
) -> list[str]:
    """Return the run's skipped tags of this loader that still name the rows they did."""
    if not (tags := attempt.record.skipped.get(loader)):
        return []
    path = attempt.folder.state / "skips" / f"loader-{quote(loader, safe='')}.json"
    noted: dict[str, Any] = read_json(path)["rows"] if path.exists() else {}
    attempts = attempt.record.attempts
    kept = []
    for tag in tags:
        # Skipping a tag again means the row that has it then.
        skipping = (n for n, one in enumerate(attempts) if tag in one.skipped.get(loader, ()))
        since = max(skipping, default=0)
        is_noted = noted.get(tag, {}).get("since") == since
        if is_noted and not tag[-1:].isdigit():  # It is a name, which stays with its row.
            kept.append(tag)
            continue
        found = _read_apart(handle, tag)
        if not is_noted:
            if since == len(attempts) - 1 and records:
                _require_one_row(loader, tag, found)
            noted[tag] = {"since": since, "readings": found}
        if not _is_another_row(noted[tag]["readings"], found):
            kept.append(tag)
        elif attempt.rank == 0:
            warn(
                f"The data has changed, and {tag!r} no longer holds what was skipped, so the "
                f"loader {loader!r} gives it again. To leave it out, resume with --skip again."
            )
    if attempt.rank == 0 and records:
        write_json(path, {"version": _VERSION, "rows": noted})
    return kept


def _require_one_row(loader: str, tag: str, found: Readings) -> None:
    if found and has_unlike_rows(found[0], ignored=differing_rows(*found)):
        raise ResumeRefusedError(
            f"In the loader {loader!r}, {sample_size(found[0])} different sequences have the "
            f"tag {tag!r}, and --skip would leave out them all. Give them tags of their own; for "
            "HDF files, open each as a dataset and join those with a ConcatDataset."
        )


def _is_another_row(old: Readings, new: Readings) -> bool:
    if old is None or new is None:
        # One that cannot be read now cannot be trained on. One that could not be is repaired.
        return old is None and new is not None
    random = differing_rows(*old).keys() | differing_rows(*new).keys()
    return bool(differing_rows(old[0], new[0]).keys() - random)


def _read_apart(handle: LoaderHandle, tag: str) -> Readings:
    def read(seed: int) -> Sample:
        with OwnGenerators(seed):
            return as_sample(digests(item, with_nan=True) for item in handle.items(tag))

    found: Readings = in_a_child(lambda: [read(0), read(1)])
    return found


def in_a_child(work: Callable[[], object]) -> Any:
    """Return its JSON values, or None if it has failed or taken some seconds."""
    with tempfile.TemporaryFile() as file:
        with warnings.catch_warnings(action="ignore"):  # Of threads, which the child does not use.
            child = os.fork()
        if child == 0:
            try:
                _prepare_child()
                os.write(file.fileno(), json.dumps(work()).encode())
            finally:
                os._exit(0)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)
        file.seek(0)
        return json.loads(file.read() or "null")


def _prepare_child() -> None:
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS_FOR_A_ROW)
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # A forked OpenMP pool would hang.
