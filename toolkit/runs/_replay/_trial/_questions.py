"""Answering what only the program's own loaders know: where a tag is, and what a batch holds."""

import contextlib
import hashlib
import pickle

from toolkit.datasets._api import BatchAddress, LoaderHandle, SequenceAddress, show_sequences
from toolkit.runs._replay._plan import Locating, OutcomeFile, Showing, Trial, Whereabouts
from toolkit.runs._store._positions import describe_batch

# A sequence need not be in every epoch, as with `partition_epoch`.
_EPOCHS_SEARCHED = 3
_ONLY_A_PLACE = (
    "This is a stream. Unless it yields tags, that is only a place in the epoch: the source's "
    "sequence of that name is another, and so is the one that --skip drops in the next epoch."
)


class Answers:
    def __init__(self, trial: Trial, notes: OutcomeFile) -> None:
        self._question = trial.question
        self._notes = notes
        self._marks = {mark.loader: mark.address for mark in trial.route.position.loaders}
        self._may_read = trial.may_read
        self._unmet = set(self._marks)
        self._found: list[Whereabouts] = []

    def are_complete_with(self, loader: str, handle: LoaderHandle) -> bool:
        """Ask a new loader, and tell whether the trial has nothing more to find out."""
        match self._question:
            case Showing(wanted, addresses, tags) if wanted == loader:
                parts = [_show(loader, handle, address, tags) for address in addresses]
                self._notes.note(shown="\n\n".join(filter(None, parts)))
                return True
            case Locating(tags, show):
                self._unmet.discard(loader)
                places = (self._locate(loader, handle, tag, show) for tag in tags)
                self._found += filter(None, places)
                self._notes.note(whereabouts=self._found)
                return not self._unmet and {place.tag for place in self._found} >= set(tags)
        return False

    def _locate(
        self, loader: str, handle: LoaderHandle, tag: str, show: bool
    ) -> Whereabouts | None:
        is_known = handle.knows(tag)
        if is_known is False:
            return None
        mark = self._marks.get(loader) or handle.next_address()
        uses = handle.find(tag, mark)
        last_use = next((use for use in reversed(uses) if use.batch <= mark.batch), None)
        for epoch in reversed(range(max(1, mark.epoch - _EPOCHS_SEARCHED + 1), mark.epoch)):
            if last_use is None and handle.resumes:
                earlier = handle.find(tag, mark._replace(epoch=epoch, batch=0, history=()))
                last_use = next(reversed(earlier), None)
        somewhere = last_use or next(iter(uses), None)
        if not (is_known or somewhere):
            return None
        shown = _show(loader, handle, somewhere, (tag,)) if show and somewhere else ""
        compares = self._may_read and len(self._marks) > 1
        content = _digest(handle, somewhere, tag) if compares and somewhere else None
        return Whereabouts(loader, tag, handle.resumes, last_use, shown, content)


def _digest(handle: LoaderHandle, address: BatchAddress, tag: str) -> bytes | None:
    with contextlib.suppress(Exception):
        seq = handle.read(SequenceAddress(address, handle.tags(address).index(tag)))
        return hashlib.sha256(pickle.dumps(dict(seq))).digest()
    return None


def _show(loader: str, handle: LoaderHandle, address: BatchAddress, tags: tuple[str, ...]) -> str:
    sequences = []
    for number, tag in enumerate(handle.tags(address)):
        try:
            sequences.append(handle.read(SequenceAddress(address, number)))
        except Exception:  # A neighbour that cannot be read is only missing from the comparison.
            if tag in tags:
                raise
    picked = [number for number, seq in enumerate(sequences) if seq.tag in tags or not tags]
    if not picked:
        return ""
    text = show_sequences(handle.dataset, sequences, picked)
    if handle.count(address) is None and any(tag.startswith("seq-") for tag in tags):
        text += f"\n{_ONLY_A_PLACE}"
    return f"In {describe_batch(loader, address)}:\n{text}"
