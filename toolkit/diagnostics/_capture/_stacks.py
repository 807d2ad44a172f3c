"""From live frames to a report's stack: what is shown, what folds, and what is not repeated."""

from __future__ import annotations

import collections
import itertools

from toolkit._secrets import HIDDEN
from toolkit.diagnostics._capture._variables import Scope
from toolkit.diagnostics._model._blanks import blank_frame
from toolkit.diagnostics._model._options import Options
from toolkit.diagnostics._source._files import SourceChanged, source_of
from toolkit.diagnostics._source._frames import LiveFrame, library_of
from toolkit.diagnostics._source._statements import span_of
from toolkit.diagnostics._values._summary import Summarizer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import TypeVar

    from toolkit.diagnostics._capture._variables import Found
    from toolkit.diagnostics._model._schema import Entry, Fold, Frame, Variable

    T = TypeVar("T")

_MOST_REPEATS = 5
_INNER_FRAMES = 3  # This many of the user's frames have their arrays read whatever the size.
_HEAD, _TAIL = 10, 30  # The frames that a very deep stack keeps.


def limited(frames: Sequence[T], limit: int | None) -> list[T]:
    """Return the first `limit` frames or, if it is negative, the last."""
    return list(frames[limit:] if limit and limit < 0 else frames[:limit])


class StackReader:
    """Reads the stacks of one report."""

    def __init__(self, summarizer: Summarizer, options: Options) -> None:
        self._summarizer, self._options = summarizer, options

    def read(self, frames: list[LiveFrame], *, fold: bool, ends_here: bool = True) -> list[Entry]:
        """Describe a stack. Unless it `ends_here`, its last frame only passed an exception on."""
        frames = limited(frames, self._options.limit)
        folds = _folds(frames, ends_here) if fold else [""] * len(frames)
        shown = self._frames({i: live for i, live in enumerate(frames) if not folds[i]})
        if self._options.fold:
            _mark_repeats([shown[index] for index in sorted(shown)])
        entries: list[Entry] = []
        for is_folded, group in itertools.groupby(range(len(frames)), lambda i: bool(folds[i])):
            indices = list(group)
            if is_folded:
                entries.append(_fold([frames[i] for i in indices], {folds[i] for i in indices}))
            else:
                entries += [shown[index][0] for index in indices]
        return entries

    def _frames(self, frames: dict[int, LiveFrame]) -> dict[int, tuple[Frame, list[Found]]]:
        """Go innermost first: if time runs out, the frames that matter most have had it."""
        records, own = {}, 0
        for index, live in reversed(frames.items()):
            self._summarizer.reading.in_outer_frame = own >= _INNER_FRAMES
            record = _bare_frame(live)
            found = self._describe(live, record)
            record["variables"] = [variable for variable, _ in found]
            records[index] = record, found
            own += not record["library"]
        self._summarizer.reading.in_outer_frame = False
        return records

    def _describe(self, live: LiveFrame, record: Frame) -> list[Found]:
        """Put the frame's source into `record`, and return its values."""
        frame, instruction, line = live.frame, live.instruction, live.line
        span = span_of(frame.f_code, instruction, line)
        source = statement = None
        try:
            if (source := source_of(frame)) and line > 0:
                statement = source.statement(frame.f_code, span)
                record["source"] = source.excerpt(span, statement)
        except SourceChanged:
            record["remark"] = "source not shown: the file has changed since it was loaded"
        if self._summarizer.guard.seconds_left() < -1:
            return []
        scope = Scope(frame, self._summarizer, self._options)
        scope.learn_secrets()
        # The toolkit's errors say it all; the values that they were made from are noise.
        is_ours = (
            library_of(record["file"]) == "toolkit" and statement and statement.is_raising(span)
        )
        if not self._options.with_vars or (self._options.fold and is_ours):
            return []
        if not (source and statement):
            return [] if record["library"] else scope.without_source()
        found = scope.used_by(statement.references, line)
        # The reason for a `raise` with nothing to show is in its condition.
        if not found and (condition := statement.condition(span)):
            record["source"] = source.guarded_excerpt(condition, statement)
            return scope.used_by(condition.references, line)
        return found


def _bare_frame(live: LiveFrame) -> Frame:
    code = live.code
    frame = blank_frame(code.co_filename, live.line, code.co_qualname)
    frame["library"] = bool(library_of(code.co_filename))
    return frame


def _folds(frames: list[LiveFrame], ends_here: bool) -> list[str]:
    """Give each frame's reason to fold, or "" to show it."""
    files = [live.code.co_filename for live in frames]
    folds = ["library" if library_of(file) else "" for file in files]
    if all(folds) and ends_here:
        # The user's own code may be installed: take the first package that is not Python's.
        installed = (f for f in files if "-packages" in f and library_of(f) != "toolkit")
        own = library_of(next(installed, ""))
        folds = ["" if library_of(file) == own else "library" for file in files]
    visits = collections.defaultdict(list)
    for index, live in enumerate(frames):
        visits[id(live.code), live.line].append(index)
    for indices in visits.values():
        if len(indices) > _MOST_REPEATS:
            for index in indices[2:-2]:
                folds[index] = folds[index] or "recursion"
    for index in [index for index, fold in enumerate(folds) if not fold][_HEAD:-_TAIL]:
        folds[index] = "depth"
    if folds and ends_here:
        folds[-1] = ""
    return folds


def _fold(frames: list[LiveFrame], reasons: set[str]) -> Fold:
    distinct = list({(id(live.code), live.line): live for live in frames}.values())
    codes = [live.code for live in distinct]
    if reasons == {"library"}:
        kind, names = "library", [library_of(code.co_filename) for code in codes]
    else:
        kind = "more" if "depth" in reasons else "recursive"
        names = [code.co_qualname for code in codes if not library_of(code.co_filename)]
    names = list(dict.fromkeys(names))
    listed = ", ".join(names[:6]) + (", ..." if len(names) > 6 else "")
    label = f"{len(frames)} {kind} frame{'s' if len(frames) > 1 else ''} in {listed}"
    return {"kind": "fold", "label": label, "frames": list(map(_bare_frame, distinct[:100]))}


def _mark_repeats(frames: list[tuple[Frame, list[Found]]]) -> None:
    """Show a value that neighbouring frames share only once.

    That is in the first of them, unless the user's innermost frame is one: it always has its
    values, because it may be all that a reader sees.
    """
    own = [index for index, (frame, _) in enumerate(frames) if not frame["library"]]
    innermost = own[-1] if own else len(frames) - 1
    runs: list[list[tuple[int, Variable]]] = []
    latest: dict[object, list[tuple[int, Variable]]] = {}
    for index, (_, found) in enumerate(frames):
        for variable, identity in found:
            text = variable["value"]
            if len(text) <= 4 or text == HIDDEN:
                continue
            key = identity if len(text) > 30 else (variable["name"], text)
            if key not in latest or latest[key][-1][0] < index - 1:
                latest[key] = []
                runs.append(latest[key])
            latest[key].append((index, variable))
    for run in runs:
        home, original = next((use for use in run if use[0] == innermost), run[0])
        for index, variable in run:
            if variable is not original:
                name = "" if variable["name"] == original["name"] else original["name"]
                side = "" if index == home else "above" if index > home else "below"
                variable["same_as"] = f"{name} {side}".strip()
