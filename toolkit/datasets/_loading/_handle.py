"""Where a loader is, and its walk through the epochs, for any `BatchSource` of batches."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from toolkit._errors import ToolkitIndexError
from toolkit.datasets._base._spec import Seq
from toolkit.datasets._loading._source import (
    BatchAddress,
    BatchSource,
    EpochReading,
    Fetched,
    Position,
    Purpose,
    SequenceAddress,
    Share,
)
from toolkit.datasets._loading._supervisor import (
    Stage,
    Supervisor,
    is_asked_for_one_batch,
    is_in_charge,
    outer_frames,
    supervisor,
)
from toolkit.diagnostics._api import loop_context, mark_progress

# Tells a trainer that fetches ahead of the end, while the iteration stays open for its last batch.
NO_MORE = object()
# An iteration's site is a hash of the lines that began it, or else one of these.
_NEXT_OF_ITER, _NEVER_A_LOOK = -1, 0


class _Look(NamedTuple):
    """An iteration that has given one batch and no more, or several such in a row.

    Attributes:
        start: Where the next pass goes on, so that it misses none of those batches.
    """

    start: Position
    site: int


@dataclass(eq=False)
class _Iteration:
    """The batch that one iteration is at. A crash report may keep it, so it holds no handle.

    Attributes:
        known_tags: That batch's, or None where the source has them.
        given: The address and tags of the batch that was handed out last.
    """

    source: BatchSource
    address: BatchAddress
    supervisor: Supervisor | None
    known_tags: list[str] | None
    site: int = _NEVER_A_LOOK
    is_fetched_ahead: bool = False
    given: tuple[BatchAddress, list[str] | None] | None = None
    is_open: bool = True

    def tags(self) -> Sequence[str]:
        known = self.known_tags
        return self.source.tags_for_report(self.address) if known is None else known

    def facts(self) -> dict[str, object]:
        epoch, batch, *_ = self.address
        place = {"loader": self.source.label, "epoch": epoch, "batch": batch}
        return {**place, "tags": self.tags(), **self.source.more_facts()}


@dataclass(eq=False)
class _Cursor:
    """A position, and the reading that is under way from it.

    Attributes:
        iteration: The open iteration that read last.
        before_held: The position before a batch that a trainer has fetched, and not used yet.
        is_restored: The position was loaded, and no iteration has gone on from it yet.
        resumes_in_loop: It was saved inside the user's loop. At the end of an epoch that loop then
            gets an empty pass, so that the code after it still runs for this epoch.
    """

    position: Position
    share: Share
    purpose: Purpose = "loop"
    reading: EpochReading | None = None
    iteration: _Iteration | None = None
    before_held: Position | None = None
    look: _Look | None = None
    is_restored: bool = False
    resumes_in_loop: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "reading": None, "iteration": None, "look": None}

    def move_to(self, position: Position) -> None:
        self.stop_reading()
        self.position, self.iteration, self.before_held, self.look = position, None, None, None
        self.is_restored = self.resumes_in_loop = False

    def stop_reading(self) -> None:
        reading, self.reading = self.reading, None
        if reading is not None:
            reading.close()

    def pause_reading(self) -> None:
        if self.reading is not None and not self.reading.can_go_on():
            self.stop_reading()


class LoaderHandle:
    """A loader keeps its handle alive; a run holds it weakly. Asking never moves the loader.

    Addresses are those of the batches as planned, before any sequence is left out or swapped.

    All iterations share the handle's cursor, unless each is a whole epoch. One of a `fixed_epoch`
    takes a cursor away with it. Where the source `restarts`, each has its own, and the handle's is
    that of the iteration that read last.

    Attributes:
        dataset: The toolkit's dataset behind it, if there is one.
        fixed_epoch: The epoch that each iteration is the whole of, as for an evaluation.
        has_trainer: The loop counts epochs and batches itself, so it must not be given an empty
            pass, nor an epoch with a batch fewer, and a run does not check it.
        is_fetched_ahead: A trainer holds the next batch while it works on one.
        waited: The seconds spent on planning and reading batches, since a run last cleared it.
    """

    waited = 0.0

    def __init__(self, source: BatchSource, share: Share, *, fixed_epoch: int | None) -> None:
        self.source, self.dataset, self.fixed_epoch = source, source.dataset, fixed_epoch
        self.has_trainer = self.is_fetched_ahead = False
        self._cursor = _Cursor(Position(fixed_epoch or 1), share)
        self._used = self._cursor.position  # After the last batch of all.
        self._latest: _Iteration | None = None  # The last to read, also once it is over.
        self._look_sites = {_NEXT_OF_ITER}
        self._follows_launcher = True
        self._replayed_share: Share | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    # Where it is.

    @property
    def name(self) -> str | None:
        """What the user called the loader, if anything."""
        return self.source.name

    @property
    def resumes(self) -> bool:
        """False for a loader that starts afresh in each iteration."""
        return not self.fixed_epoch

    @property
    def epoch(self) -> int:
        """What the user sees as `loader.epoch`."""
        position = self._cursor.position
        return position.passes + 1 if self.source.restarts else position.epoch

    @property
    def share(self) -> Share:
        return self._cursor.share

    @property
    def last_tags(self) -> list[str]:
        """Those of the batch that was handed out last."""
        if self._latest is None or self._latest.given is None:
            return []
        address, tags = self._latest.given
        return tags or self.source.tags_for_report(address)

    def position(self) -> Position:
        """Return where it is, after the last batch that reached the loop. It is quick."""
        return self._cursor.before_held or self._cursor.position

    def next_address(self) -> BatchAddress:
        """Return the address at which an iteration would begin. It may be past its epoch's end."""
        return self.position().address(self.share)

    def state(self, position: Position | None = None) -> dict[str, Any]:
        """Return a position, by default the present one, as JSON values."""
        state = self.source.state(position or self.position(), self.share)
        if position is None and (look := self._cursor.look) and look.site == _NEXT_OF_ITER:
            state["looked_from"] = [look.start.step, look.start.sequences]
        return state

    def content(self) -> dict[str, Any]:
        """Return a sample of the data, as JSON values. It may read some."""
        return self.source.content(self.position(), self.share, self._used) if self.resumes else {}

    # Moving it.

    def restore(self, state: Mapping[str, Any], *, loop_was_over: bool) -> None:
        """Go on from `state`. With `loop_was_over`, the code after the user's loop has run."""
        position = self.source.position_in(state, self.share)
        if not self.resumes:
            return
        cursor = self._move_to(position)
        cursor.is_restored = cursor.resumes_in_loop = True
        if (start := state.get("looked_from")) and not position.history:
            cursor.look = _Look(Position(position.epoch, *start), _NEXT_OF_ITER)
        if loop_was_over:
            self.end_iteration()

    def expect_content(self, saved: Mapping[str, Any], *, lenient: bool) -> None:
        """After `restore`, refuse other data: at once, or before the next batch.

        `lenient` accepts other values in some keys, if the rest show that the rows are the same.
        """
        if self.resumes:
            self.source.expect_content(saved, lenient=lenient)

    def end_iteration(self) -> None:
        """After `restore`, do what a `break` would have done just after that state was saved."""
        cursor = self._cursor
        cursor.resumes_in_loop = False
        if self.source.restarts and cursor.position.step and cursor.iteration is None:
            cursor.move_to(cursor.position.next_epoch())

    def use_held_batch(self) -> None:
        """The trainer that fetches ahead has learnt of the end, and takes up its last batch."""
        self._cursor.before_held = None

    def go_to(self, address: BatchAddress) -> None:
        """Make the next iteration begin at `address`, and go on from there as that rank."""
        epoch, batch, rank, world_size, changes = address
        history = tuple((steps, done) for steps, done in changes)
        done = dict(history).get(batch, 0)
        cursor = self._move_to(Position(epoch, batch, done, history, passes=epoch - 1))
        cursor.share, cursor.is_restored = (rank, world_size), True

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless a position in it was just loaded."""
        if self.resumes and not (epoch == self.epoch and self._cursor.is_restored):
            self._move_to(Position(epoch))

    def fix_epoch(self, epoch: int | None) -> None:
        self.fixed_epoch = epoch
        if epoch:
            self._move_to(Position(epoch))

    def deal_to(self, share: Share, *, follows_launcher: bool) -> None:
        """Go on as another rank. A replay's rank replaces a launcher's, but not the user's own."""
        cursor, self._follows_launcher = self._cursor, follows_launcher
        share = (follows_launcher and self._replayed_share) or share
        if share != cursor.share:
            cursor.stop_reading()
            cursor.position, cursor.share = cursor.position.dealt_anew(), share

    def replay_as(self, rank: int, world_size: int) -> None:
        """Give that rank's batches, and ask `Supervisor.revise` about each before it is read.

        They are then read in this process, with the random draws that a worker would have made,
        and without disturbing the global generators in any way that the run did not. A run calls
        this first, before `restore`. A loader that is not dealt out to ranks stays so.
        """
        self._cursor.stop_reading()
        self.source.is_replayed, self._replayed_share = True, (rank, world_size)
        if self._follows_launcher:
            self._cursor.share = self._replayed_share

    def leave_out(self, tags: Collection[str]) -> None:
        """From now on, never read these sequences. All other batches stay as they were.

        With one rank a batch shrinks, and is passed over if it is left empty. With several, a
        sequence from a neighbouring batch takes each place, so that the batch keeps its shape.
        """
        self._cursor.stop_reading()
        self.source.leave_out(tags)

    def succeed(self, earlier: "LoaderHandle") -> None:
        """Go on counting epochs, or a loader that is made for each epoch would repeat one order."""
        self._cursor = replace(earlier._cursor, share=self.share, reading=None)

    def _move_to(self, position: Position) -> _Cursor:
        if self.source.restarts:  # An open iteration keeps its own.
            self._cursor = _Cursor(position, self.share)
        self._cursor.move_to(position)
        return self._cursor

    # Looking at its data.

    def data_since(self, address: BatchAddress) -> int:
        """Return the epoch in which the run came to the dataset that it had at `address`.

        A program may give a loader one shard after another, and only the present one can be read.
        """
        return self.source.data_since(address)

    def count(self, address: BatchAddress) -> int | None:
        """Count that rank's batches in that epoch; None if only reading would tell."""
        return self.source.count(address)

    def tags(self, address: BatchAddress) -> list[str]:
        """Name the batch's sequences; none past the epoch's end. Only a stream is read for it."""
        return self.source.tags(address)

    def lengths(self, address: BatchAddress) -> list[tuple[int, ...]] | None:
        """Return each sequence's length in every key with a time axis, if that needs no reading."""
        return self.source.lengths(address)

    def read(self, sequence: SequenceAddress) -> Seq:
        """Read one sequence, to show it to a person."""
        return self.source.read(sequence)

    def items(self, tag: str) -> list[Any]:
        """Read every stored sequence that has this tag, also if it is left out."""
        return self.source.items(tag)

    def knows(self, tag: str) -> bool | None:
        """Tell whether any epoch could hold this tag; None if only reading all would tell."""
        return self.source.knows(tag, self._cursor.position.epoch)

    def find(self, tag: str, address: BatchAddress) -> list[BatchAddress]:
        """Return the batches, of all ranks, that hold `tag` in the epoch of `address`, in order.

        The search starts at the last change of ranks. A stream may be endless, so it is searched
        only up to the step of `address`, and as far as it can be read.
        """
        return self.source.find(tag, address)

    def read_again(self, address: BatchAddress) -> Iterator[Any]:
        """Give an epoch's batches from `address` on, without moving or telling the supervisor."""
        position = Position(address.epoch, address.batch, history=address.history)
        iteration = _Iteration(self.source, position.address(self.share), None, [])
        return self._iterate(iteration, _Cursor(position, self.share, "again"))

    def peek(self) -> Any:
        """Return the next batch without moving; after an epoch's last, the next epoch's first."""
        here = self._cursor.position
        for start in (here, here.next_epoch()) if here.step else (here,):
            with contextlib.closing(self.source.open(start, self.share, "peek")) as reading:
                for number in itertools.takewhile(reading.has, itertools.count(start.step)):
                    address = start._replace(step=number).address(self.share)
                    if (fetched := self._peek_at(reading, address)) is None:
                        break
                    if fetched.tags != []:
                        return reading.deliver(address, fetched)
        raise ToolkitIndexError(f"{self.source} has no batch to peek at: the epoch is empty.")

    def _peek_at(self, reading: EpochReading, address: BatchAddress) -> Fetched | None:
        peek, watching = _Iteration(self.source, address, None, None), supervisor()
        with watching.peeking(self, address, peek.tags) if watching else contextlib.nullcontext():
            if watching and self.source.is_replayed:
                reading.revise(address, watching.revise(self, address))
                peek.known_tags = reading.tags(address)
            try:
                return reading.fetch(address)
            except BaseException:
                with loop_context(peek.facts):
                    raise

    # Iterating.

    def meet_supervisor(self) -> Supervisor | None:
        """Return the run's supervisor, which by then has put this loader where it resumes."""
        if watching := supervisor():
            watching.adopt(self)
        return watching

    def followed(self, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Return what `iter(loader)` gives: `iterate()`, through a run that follows the loop."""
        watching = self.meet_supervisor()
        if watching and self.resumes and not self.has_trainer:
            return watching.follow(self, iterate)
        return iterate()

    def iterate(self) -> Generator[Any, None, None]:
        watching, site = self.meet_supervisor(), self._site()
        if site == _NEXT_OF_ITER and self._cursor.iteration:  # That loop must not lose the batch.
            return (batch for batch in [self.peek()])
        if watching:
            watching.iteration_starts(self)
        if not self.source.restarts:
            began = time.perf_counter()
            self._find_rest_of_epoch(site)
            self.waited += time.perf_counter() - began
        address = self._cursor.position.address(self.share)
        iteration = _Iteration(self.source, address, watching, [], site, self.is_fetched_ahead)
        if not self.fixed_epoch:
            return self._iterate(iteration, None)
        own = _Cursor(self._cursor.position, self.share)
        self._move_to(Position(self.fixed_epoch))
        return self._iterate(iteration, own)

    def blame(self, address: BatchAddress, tags: list[str]) -> None:
        """Let a crash report show this batch in place of the one that the loop was at."""
        if self._latest is not None:
            self._latest.address, self._latest.known_tags = address, tags

    def _site(self) -> int:
        if self.has_trainer or self.fixed_epoch or self.source.restarts:
            return _NEVER_A_LOOK
        if is_asked_for_one_batch():
            return _NEXT_OF_ITER  # No hash is -1.
        return hash(tuple((id(frame.f_code), frame.f_lineno) for frame in outer_frames()))

    def _find_rest_of_epoch(self, site: int) -> None:
        """Go back to batches that no loop has used, or on to the next epoch if none is left."""
        cursor = self._cursor
        if cursor.look is not None and site != _NEVER_A_LOOK:
            self._look_sites.add(cursor.look.site)
            if site not in self._look_sites:  # Looks in a row give one batch after another.
                cursor.move_to(cursor.look.start)
        if cursor.before_held:
            cursor.move_to(cursor.before_held)
        cursor.pause_reading()
        count = self.count(cursor.position.address(cursor.share))
        if count is not None and cursor.position.step >= count and self._may_roll_over(cursor):
            cursor.move_to(cursor.position.next_epoch())
            self._find_rest_of_epoch(site)

    def _may_roll_over(self, cursor: _Cursor) -> bool:
        """Tell whether an iteration that finds its epoch used up takes the next one."""
        stays = self.source.restarts or cursor.resumes_in_loop
        return cursor.position.step > 0 and (self.has_trainer or not stays)

    def _iterate(self, iteration: _Iteration, own: _Cursor | None) -> Generator[Any, None, None]:
        cursor, outer = own or self._cursor, None
        if self.source.restarts and cursor.iteration:  # An earlier iteration is still open.
            outer, cursor = cursor, _Cursor(cursor.position.next_epoch(), cursor.share)
        stage: Stage | None = None
        is_exiting = sys.is_finalizing  # At exit, a loop may be closed after our globals are gone.
        try:
            with loop_context(iteration.facts):
                may_roll_over = self._may_roll_over(cursor)
                yield from self._batches(iteration, cursor)
                if may_roll_over and not iteration.given:  # Only reading shows a stream's end.
                    cursor.move_to(cursor.position.next_epoch())
                    yield from self._batches(iteration, cursor)
            stage = "finished"
        except GeneratorExit:
            stage = "abandoned" if self._latest is iteration else None
            raise
        except BaseException:
            cursor.stop_reading()
            raise
        finally:
            if not is_exiting():
                self._leave(iteration, cursor, outer, ran_dry=stage == "finished")
                if stage:
                    self._report(iteration, stage)
            iteration.supervisor = None  # The run must not live on for the sake of a report.

    def _batches(self, iteration: _Iteration, cursor: _Cursor) -> Generator[Any, None, None]:
        epoch, site, is_ahead = cursor.position.epoch, iteration.site, iteration.is_fetched_ahead
        # A loop that is resumed may have only one batch left to take.
        may_be_look = site == _NEXT_OF_ITER or not (site == _NEVER_A_LOOK or cursor.is_restored)
        cursor.is_restored = cursor.resumes_in_loop = False
        iteration.address = cursor.position.address(cursor.share)
        while cursor.position.epoch == epoch:  # `set_epoch` or another iteration may change it.
            if not (cursor.iteration is iteration is self._latest and cursor is self._cursor):
                self._take_over(iteration, cursor)
            reading = cursor.reading or self._open(cursor)
            before = cursor.position
            address = before.address(cursor.share)
            if (fetched := self._fetch(iteration, reading, address)) is None:
                break
            cursor.position = Position(epoch, before.step + 1, fetched.done, *before[3:])
            if fetched.tags == []:
                continue
            held, iteration.given = iteration.given, (address, fetched.tags)
            cursor.before_held = before if is_ahead else None
            iteration.address, iteration.known_tags = (is_ahead and held) or iteration.given
            self._report(iteration, "in use")
            if may_be_look and not held:
                cursor.look = _Look(cursor.look.start if cursor.look else before, site)
            else:
                cursor.look = None
            if cursor is self._cursor:
                self._used = cursor.position
            yield reading.deliver(address, fetched)
        if is_ahead and iteration.given and self.source.restarts:
            iteration.address, iteration.known_tags = iteration.given
            self._report(iteration, "in use")
            yield NO_MORE

    def _take_over(self, iteration: _Iteration, cursor: _Cursor) -> None:
        """Make this the iteration that says where the loader is."""
        cursor.iteration = iteration
        if cursor.purpose != "loop":
            return
        self._latest = iteration
        if cursor is not self._cursor and self.source.restarts and self.resumes:
            own, last, self._cursor = cursor.position, self._cursor.position, cursor
            newest, passes = max(own.newest, last.newest), max(own.passes, last.passes)
            cursor.position = own._replace(newest=newest, passes=passes)

    def _open(self, cursor: _Cursor) -> EpochReading:
        position, began = cursor.position, time.perf_counter()
        reading = cursor.reading = self.source.open(position, cursor.share, cursor.purpose)
        self.waited += time.perf_counter() - began
        newest = max(position.newest, position.epoch)
        cursor.position = position._replace(batches=reading.batches, cut=reading.cut, newest=newest)
        return reading

    def _fetch(
        self, iteration: _Iteration, reading: EpochReading, address: BatchAddress
    ) -> Fetched | None:
        if reading.batches is None or address.batch < reading.batches:
            sequences = None
            if self.source.is_replayed and iteration.supervisor and reading.has(address.batch):
                sequences = iteration.supervisor.revise(self, address)
                reading.revise(address, sequences)
            tags = reading.tags(address)
            if sequences is None or tags:  # A batch that a replay has emptied is not reported.
                iteration.address, iteration.known_tags = address, tags
                self._report(iteration, "fetching")
        # The delivery is not timed, since a copy to a device may wait for the step before.
        began = time.perf_counter()
        fetched = reading.fetch(address)
        self.waited += time.perf_counter() - began
        return fetched

    def _leave(
        self, iteration: _Iteration, cursor: _Cursor, outer: _Cursor | None, *, ran_dry: bool
    ) -> None:
        iteration.is_open = False
        is_inner = outer is not None and (outer.position.step > 1 or iteration.address.batch == 0)
        if cursor.iteration is iteration:
            cursor.iteration = None
            cursor.pause_reading()
        if self.source.restarts or (ran_dry and cursor.position.epoch == iteration.address.epoch):
            cursor.move_to(cursor.position.next_epoch(ran_dry=ran_dry))
        # A loop that has this one inside it goes on. A look that is merely still held does not.
        loop = outer.iteration if outer and is_inner and not self.has_trainer else None
        if outer and loop and loop.is_open and self._cursor.iteration is None:
            outer.position = outer.position._replace(newest=self._cursor.position.newest)
            self._cursor, self._latest = outer, loop

    def _report(self, iteration: _Iteration, stage: Stage) -> None:
        mark_progress()
        # An iteration may be collected long after its run has ended.
        if iteration.supervisor and is_in_charge(iteration.supervisor):
            iteration.supervisor.moved(self, iteration.address, stage, iteration.tags)
