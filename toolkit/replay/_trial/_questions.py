"""Answering what only the program's own loaders know: where a tag is, and what a batch holds."""

import contextlib
import hashlib
import inspect
import itertools
import os
import pickle
import re
import shlex
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from toolkit._libraries import Patches, library_of
from toolkit._split_names import role_by_name
from toolkit.datasets import Seq
from toolkit.datasets._api import (
    BatchAddress,
    Contents,
    Findings,
    Indices,
    LoaderHandle,
    Names,
    Problem,
    Role,
    Rows,
    Section,
    Selection,
    SequenceAddress,
    Shown,
    Viewer,
    find_problems,
    leaves_of,
    stored_columns,
)
from toolkit.replay._experiment import Experiment, Probe
from toolkit.replay._protocol import Notes
from toolkit.replay._trial import _looking
from toolkit.replay._trial._editing import awaits_data, batches_before, may_read
from toolkit.runs._api import describe_batch, hear_of_files

# A sequence need not be in every epoch, as with `partition_epoch`.
_EPOCHS_SEARCHED = 3
_MOST_BATCHES_READ = 64  # Of a step's earlier batches, only the tags are shown.
_MOST_FILES = 3
_LABEL_KEY = re.compile(r"1|y|label|target|class|classes")

# After so many draws for each known sequence, a new one would have come up.
_ROUNDS = 12


class Stretch(NamedTuple):
    """A loader's batches up to `last`, from the one that follows `after`, or else from its first.

    `has_paused` says that steps without this loader lie between the two.
    """

    loader: str
    last: BatchAddress
    after: BatchAddress | None
    has_paused: bool = False

    def holds(self, address: BatchAddress) -> bool:
        return (self.after[:2] if self.after else (0, 0)) < address[:2] <= self.last[:2]


@dataclass(frozen=True)
class Showing(Probe):
    """Asks for sequences as a person reads them, by loader: `tags` in these batches, or else all.

    Attributes:
        for_page: With pictures and sound.
        skipped: The `(loader, tag)` that the run had been told to leave out by then.
    """

    stretches: tuple[Stretch, ...]
    tags: tuple[str, ...] = ()
    all_ranks: bool = False
    skipped: frozenset[tuple[str, str]] = frozenset()
    for_page: bool = False


@dataclass(frozen=True)
class Browsing(Probe):
    """Asks each loader for its first `count` sequences, as a person reads them."""

    count: int
    for_page: bool


@dataclass(frozen=True)
class Locating(Probe):
    """Asks each loader for the `Whereabouts` of these tags, as the user gave them."""

    tags: tuple[str, ...]
    show: bool = False
    stretches: tuple[Stretch, ...] = ()
    for_page: bool = False


@dataclass(frozen=True)
class Checking(Probe):
    """Asks for every loader's `Findings` and `Contents`. The options are those of `data check`."""

    epoch: int | None
    limit: int | None


class Whereabouts(NamedTuple):
    """A loader that has a tag.

    Attributes:
        last_use: The latest batch with it, up to the failure.
        content: A digest of the sequence, where that can be read and other loaders may have it.
        uses: The batches with it in the stretches that were asked for.
    """

    given: str
    loader: str
    tag: str
    resumes: bool
    last_use: BatchAddress | None
    shown: Section | None = None
    content: bytes | None = None
    uses: tuple[BatchAddress, ...] = ()


class Answers:
    """`are_complete` says that the trial may end at the next batch."""

    def __init__(self, experiment: Experiment, notes: Notes) -> None:
        self._question = experiment.get(Probe)
        self._notes = notes
        self._marks = {mark.loader: mark.address for mark in experiment.horizon.position.loaders}
        self._may_read = may_read(experiment)
        self._asked: set[str] = set()
        self._answered: set[str] = set()  # Those that have come to the data that is asked about.
        self._found: dict[tuple[str, str, str], Whereabouts] = {}
        self._checked: defaultdict[str, set[str]] = defaultdict(set)  # Each loader's tags.
        self._roles: list[Role] = []
        self._wholes: list[object] = []  # Are kept, so that their ids stay their own.
        self.are_complete = False

    def are_complete_with(self, loader: str, handle: LoaderHandle) -> bool:
        """Ask a new loader, or one with new data. Tell whether nothing is left to find out."""
        is_new = loader not in self._asked
        self._asked.add(loader)
        if isinstance(self._question, Showing):
            return self._show(loader, handle, self._question)
        if loader not in self._marks or not awaits_data(handle, self._marks[loader]):
            self._answered.add(loader)
        has_all = self._answered >= self._marks.keys()
        match self._question:
            case Locating(words) as question:
                meant = ((given, tag) for given in words for tag in _readings(given, loader))
                places = (self._locate(loader, handle, *both, question) for both in meant)
                self._found |= {place[:3]: place for place in places if place}
                known = [place for place in self._found.values() if place.loader == loader]
                if known or is_new:
                    self._notes.put("answers", (Locating, loader), known)
                # Not at once: the next line of the program may make another loader.
                self.are_complete = has_all and {key[0] for key in self._found} >= set(words)
            case Browsing(count, for_page) if is_new:
                first = _show_first(handle, count, for_page)._replace(title=f"Loader {loader!r}")
                self._notes.put("answers", (Browsing, loader), first)
                self.are_complete = self._asked >= self._marks.keys()
            case Checking() as question:
                here = handle.next_address()
                if is_new or not self._checked[loader].issuperset(handle.tags(here)):
                    title = loader if is_new else f"{loader} in epoch {here.epoch}"
                    self._check(loader, title, handle, question)
                self.are_complete = has_all
        return False

    def _show(self, loader: str, handle: LoaderHandle, question: Showing) -> bool:
        own = [stretch for stretch in question.stretches if stretch.loader == loader]
        if own and loader not in self._answered and not awaits_data(handle, own[0].last):
            self._answered.add(loader)
            found = [part for one in own for part in _show_stretch(handle, one, question)]
            self._notes.put("answers", (Showing, loader), found)
        return self._answered >= {stretch.loader for stretch in question.stretches}

    def _check(self, loader: str, title: str, handle: LoaderHandle, question: Checking) -> None:
        key, contents = (Checking, title), Contents(self._role(loader, handle))
        # Reading may kill us.
        self._notes.put("answers", key, (Findings(complete=False), contents))
        findings = _check_loader(handle, question, contents, self._wholes, self._checked[loader])
        self._notes.put("answers", key, (findings, contents))

    def _role(self, loader: str, handle: LoaderHandle) -> Role:
        """Loaders that begin anew with training, or with evaluation, are another fold's."""
        theirs = getattr(handle.source, "loader", None)
        names = [loader, *_looking.variables_holding(handle if theirs is None else theirs)]
        names += [getattr(handle.dataset, "part", "")]
        # PyTorch's loaders only show what they are for by their order.
        sampler = getattr(theirs, "sampler", None)
        is_in_order = type(sampler).__name__ == "SequentialSampler" and bool(self._roles)
        role = Role(role_by_name(map(str, names)), bool(handle.fixed_epoch) or is_in_order, True)
        kinds = [one.is_held_out for one in (*self._roles, role)]
        fold = sum(now == kinds[0] != before for before, now in itertools.pairwise(kinds))
        self._roles.append(role._replace(path=(str(fold),)))
        return self._roles[-1]

    def _locate(
        self, loader: str, handle: LoaderHandle, given: str, tag: str, question: Locating
    ) -> Whereabouts | None:
        is_known = handle.knows(tag)
        if is_known is False:
            return None
        mark = self._marks.get(loader) or handle.next_address()
        if awaits_data(handle, mark):  # The run has gone through all of this dataset.
            mark = (here := handle.next_address())._replace(batch=handle.count(here) or 0)
        uses, last_use, since = [], None, handle.data_since(mark)
        # Planning an epoch may read sequences, and so fail on the very one that is looked for.
        with contextlib.suppress(Exception) if is_known else contextlib.nullcontext():
            uses = handle.find(tag, mark)
            last_use = next((use for use in reversed(uses) if use.batch <= mark.batch), None)
            first = max(since, mark.epoch - _EPOCHS_SEARCHED + 1)
            for epoch in reversed(range(first, mark.epoch)):
                if last_use is None and handle.resumes:
                    earlier = handle.find(tag, mark._replace(epoch=epoch, batch=0, history=()))
                    last_use = next(reversed(earlier), None)
        somewhere = last_use or next(iter(uses), None)
        if not (is_known or somewhere):
            return None
        shown = None
        if question.show and somewhere:
            shown = _show(loader, handle, somewhere, (tag,), question.for_page)
        elif question.show and (dataset := handle.dataset) is not None:
            shown = Viewer(dataset, question.for_page).tagged(dataset, [tag])
            shown = shown._replace(title=f"In no recent batch of the loader {loader!r}")
        compares = self._may_read and len(self._marks) > 1
        content = _digest(handle, somewhere, tag) if compares and somewhere else None
        own = (one for one in question.stretches if one.loader == loader)
        stretches = [one for one in own if handle.data_since(one.last) == since]
        within = (use for one in stretches for use in handle.find(tag, one.last) if one.holds(use))
        return Whereabouts(given, loader, tag, handle.resumes, last_use, shown, content, (*within,))


def _readings(given: str, loader: str) -> list[str]:
    """Return the tags of `loader` that a word of the user may mean. It undoes `spelt`."""
    words = [given]
    if "\\" in given:
        with contextlib.suppress(UnicodeError), warnings.catch_warnings(action="ignore"):
            words.append(given.encode("ascii").decode("unicode_escape"))
    words += [word.removeprefix(f"{loader}:") for word in words]
    return list(dict.fromkeys(filter(None, words)))


def _digest(handle: LoaderHandle, address: BatchAddress, tag: str) -> bytes | None:
    with contextlib.suppress(Exception):
        seq = handle.read(SequenceAddress(address, handle.tags(address).index(tag)))
        return hashlib.sha256(pickle.dumps(dict(seq))).digest()
    return None


def _show_stretch(handle: LoaderHandle, stretch: Stretch, question: Showing) -> Iterator[Section]:
    loader, last, after, has_paused = stretch
    bound = after[:2] if after else (0, 0)
    if not handle.resumes and (has_paused or bound > last[:2]):  # It has begun a new pass.
        bound = (0, 0)
    earlier = itertools.takewhile(lambda one: one[:2] > bound, batches_before(handle, last))
    ranks = range(last.world_size) if question.all_ranks else [last.rank]
    batches = [one._replace(rank=rank) for one in [last, *earlier][::-1] for rank in ranks]
    for number, address in enumerate(batches):
        tags = [tag for tag in handle.tags(address) if (loader, tag) not in question.skipped]
        tags = [tag for tag in tags if tag in question.tags] if question.tags else tags
        if tags and (question.tags or number >= len(batches) - _MOST_BATCHES_READ):
            yield _show(loader, handle, address, tags, question.for_page)
        elif tags:
            yield Section(f"In {describe_batch(loader, address)}: {shlex.join(tags)}")


def _show(
    loader: str, handle: LoaderHandle, address: BatchAddress, tags: Collection[str], for_page: bool
) -> Section:
    """Show these sequences beside the others of their batch."""
    places = [(tag, SequenceAddress(address, at)) for at, tag in enumerate(handle.tags(address))]
    shown = _look_at(handle, places, tags, for_page)
    return shown._replace(title=f"In {describe_batch(loader, address)}")


def _show_first(handle: LoaderHandle, count: int, for_page: bool) -> Section:
    if (dataset := handle.dataset) is not None:
        return Viewer(dataset, for_page, _names(handle, None, ())).first(dataset, count)
    places = _Batched(handle, None, count).places
    return _look_at(handle, places, dict(places), for_page)


def _look_at(
    handle: LoaderHandle,
    places: Sequence[tuple[str, SequenceAddress]],
    tags: Collection[str],
    for_page: bool,
) -> Section:
    sequences, unreadable = [], []
    for tag, address in places:
        try:
            sequences.append(handle.read(address))
        except Exception as error:  # A user's code may raise anything, and that is what to show.
            if tag in tags:
                unreadable.append(Shown(tag, problem=f"{type(error).__name__}: {error}"))
    picked = [number for number, seq in enumerate(sequences) if seq.tag in tags]
    names = _names(handle, places[0][1], sequences[0]) if sequences else {}
    shown = Viewer(handle.dataset, for_page, names).in_batch(sequences, picked)
    addresses, everything = dict(places), [*shown.sequences, *unreadable]
    for one in everything if handle.dataset is None else ():  # Our own datasets know their files.
        one.places += _files_of(handle, addresses[one.tag])
    return shown._replace(sequences=everything)


def _files_of(handle: LoaderHandle, address: SequenceAddress) -> list[str]:
    """Read it again, and see what Python opens. An index or a module was opened the first time."""
    opened: dict[str, None] = {}
    patches = Patches()
    hear_of_files(lambda path, is_written: is_written or opened.setdefault(path), patches)
    with contextlib.suppress(Exception):
        handle.read(address)
    patches.undo()
    return [path for path in opened if os.path.isfile(path) and not library_of(path)][:_MOST_FILES]


def _names(
    handle: LoaderHandle, address: SequenceAddress | None, keys: Collection[str]
) -> dict[str, Names]:
    """Find what the program knows: its tokenizer, and classes as torchvision lists them."""
    names, keys = {}, keys or (handle.dataset.spec if handle.dataset is not None else ())
    if "input_ids" in keys and (tokenizer := _looking.the_tokenizer()) is not None:
        names["input_ids"] = names["labels"] = Names(len(tokenizer), tokenizer.decode, least_axes=1)
    whole, _ = (address and handle.source.origin(address)) or (None, None)
    classes = inspect.getattr_static(whole, "classes", None)
    if isinstance(classes, list | tuple) and classes and all(type(one) is str for one in classes):
        names |= dict.fromkeys(filter(_LABEL_KEY.fullmatch, keys), Names.of(classes))
    return names


def _check_loader(
    handle: LoaderHandle,
    question: Checking,
    contents: Contents,
    wholes: list[object],
    tags: set[str],
) -> Findings:
    """Adds to `wholes` and `tags` what it reads of another library's loader."""
    epoch, limit, note = question.epoch, question.limit, contents.note
    seen: set[tuple[int, int]] = set()

    def note_foreign(seq: Seq, rows: Any, index: int) -> None:
        tags.add(seq.tag)
        arrays = Seq(seq.tag, {key: seq[key] for key in seq if key != "origin"})
        whole, key = handle.source.origin(rows.places[index][1]) or (None, None)
        if not isinstance(key, int):
            contents.add(arrays, None, None)
        elif (id(whole), key) not in seen:  # A sampler may draw one item many times.
            seen.add((id(whole), key))
            wholes.append(whole)
            stored = _stored_item(whole, key)
            leaves = (leaf for _, leaf in leaves_of(stored) if isinstance(leaf, str | os.PathLike))
            place = repr(stored) if any(map(os.path.isfile, leaves)) else f"{id(whole)}:{key}"
            contents.add(arrays, stored or None, place)

    try:
        if (dataset := handle.dataset) is None:
            selection = Selection(None, [_Batched(handle, epoch, limit)], limit)  # type: ignore[arg-type]
        elif epoch is None:
            selection = Selection.stored(dataset, limit)
        else:
            selection = Selection.one_epoch(dataset, epoch, limit)
    except Exception as error:
        return Findings(complete=False, problems=[Problem.of(error)])
    return find_problems(selection, lambda: None, note_foreign if dataset is None else note)


def _stored_item(dataset: Any, index: int) -> dict[str, Any]:
    """Take an item from a dataset's arrays and lists, as it is before any augmentation."""
    stored = {}
    for name, column in stored_columns(dataset).items():
        with contextlib.suppress(TypeError, RuntimeError):
            is_tensor = not isinstance(column, list | np.ndarray)
            stored[name] = column[index].numpy() if is_tensor else column[index]
    return stored


class _Batched(Rows):
    """One epoch of another library's loader, on all ranks."""

    def __init__(self, handle: LoaderHandle, epoch: int | None, limit: int | None) -> None:
        self._handle = handle
        start = handle.next_address()
        start = start._replace(epoch=epoch or start.epoch, history=())
        self.places = list(itertools.islice(self._walk(start), limit))

    def _walk(self, start: BatchAddress) -> Iterator[tuple[str, SequenceAddress]]:
        """Yield each sequence once. A sampler that draws with replacement may never end."""
        seen: set[str] = set()
        for rank in range(start.world_size):
            repeats = 0
            for number in itertools.count():
                address = start._replace(batch=number, rank=rank)
                if not (tags := self._handle.tags(address)) or repeats > _ROUNDS * (len(seen) + 1):
                    break
                for at, tag in enumerate(tags):
                    repeats = repeats + 1 if tag in seen else 0
                    if not repeats:
                        seen.add(tag)
                        yield tag, SequenceAddress(address, at)

    def __len__(self) -> int:
        return len(self.places)

    def read(self, index: int) -> dict[str, Any]:
        seq = self._handle.read(self.places[index][1])
        return {key: np.asarray(value) for key, value in seq.items()}

    def tags(self, indices: Indices) -> list[str]:
        return [self.places[index][0] for index in indices]

    def lengths(self, key: str) -> Indices:
        return np.array([len(self.read(index)[key]) for index in range(len(self))], np.int64)
