"""From live frames to a report's stack: what is shown, what folds, and what is not repeated."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import re
import sys
import types

from toolkit.diagnostics._capture._source import span_of
from toolkit.diagnostics._capture._variables import Scope
from toolkit.diagnostics._capture._versions import SourceChanged, source_of
from toolkit.diagnostics._model._options import Options
from toolkit.diagnostics._model._report import blank_frame
from toolkit.diagnostics._values._summary import Summarizer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from toolkit.diagnostics._capture._variables import Found
    from toolkit.diagnostics._model._schema import Entry, Fold, Frame, Variable

Place = tuple[types.FrameType, int, int]  # With the instruction and the line that it is at.

_TOOLKIT = sys.modules["toolkit"].__path__[0] + os.sep
_STANDARD_LIBRARY = os.path.dirname(collections.__path__[0]) + os.sep
_RUNNER = os.path.join(_TOOLKIT, "diagnostics", "__main__.py")
_MOST_REPEATS = 5
_INNER_FRAMES = 3  # This many of the user's frames have their arrays read whatever the size.
_HEAD, _TAIL = 10, 30  # The frames that a very deep stack keeps.


def places_of_traceback(traceback: types.TracebackType | None) -> list[Place]:
    places = []
    while traceback:
        places.append((traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno or 0))
        traceback = traceback.tb_next
    return _without_runner(places)


def places_of_stack(frame: types.FrameType | None) -> list[Place]:
    places = []
    while frame:
        places.append((frame, frame.f_lasti, frame.f_lineno or 0))
        frame = frame.f_back
    return _without_runner(places[::-1])


def _without_runner(places: list[Place]) -> list[Place]:
    """Under `python -m toolkit.diagnostics`, the stack starts where the program's does."""
    files = [place[0].f_code.co_filename for place in places[:10]]
    launch = list(itertools.takewhile(lambda file: file in (_RUNNER, "<frozen runpy>"), files))
    return places[len(launch) :] if _RUNNER in launch else places


@functools.lru_cache(maxsize=1024)
def library_of(file: str) -> str:
    """Name the package that a file belongs to, or return "" for the user's own code."""
    if file.startswith(_TOOLKIT):
        return "toolkit"
    if match := re.match(r"<frozen (\w+)|.*[/\\](?:site|dist)-packages[/\\](\w+)", file):
        return match[1] or match[2]
    if file.startswith(_STANDARD_LIBRARY):
        return file.removeprefix(_STANDARD_LIBRARY).split(os.sep)[0].removesuffix(".py")
    return ""


class StackReader:
    """Reads the stacks of one report."""

    def __init__(self, summarizer: Summarizer, options: Options) -> None:
        self._summarizer, self._options = summarizer, options

    def read(self, places: list[Place], *, fold: bool, ends_here: bool = True) -> list[Entry]:
        """Describe a stack. Unless it `ends_here`, its last frame only passed an exception on."""
        if (limit := self._options.limit) is not None:
            places = places[:limit] if limit >= 0 else places[limit:]
        folds = _folds(places, ends_here) if fold else [""] * len(places)
        shown = self._frames({i: place for i, place in enumerate(places) if not folds[i]})
        if self._options.fold:
            _mark_repeats([shown[index] for index in sorted(shown)])
        entries: list[Entry] = []
        for is_folded, group in itertools.groupby(range(len(places)), lambda i: bool(folds[i])):
            indices = list(group)
            if is_folded:
                entries.append(_fold([places[i] for i in indices], {folds[i] for i in indices}))
            else:
                entries += [shown[index][0] for index in indices]
        return entries

    def _frames(self, places: dict[int, Place]) -> dict[int, tuple[Frame, list[Found]]]:
        """Go innermost first: if time runs out, the frames that matter most have had it."""
        frames, own = {}, 0
        for index, place in reversed(places.items()):
            self._summarizer.reading.in_outer_frame = own >= _INNER_FRAMES
            record = _bare_frame(place)
            found = self._describe(place, record)
            record["variables"] = [variable for variable, _ in found]
            frames[index] = record, found
            own += not record["library"]
        self._summarizer.reading.in_outer_frame = False
        return frames

    def _describe(self, place: Place, record: Frame) -> list[Found]:
        """Put the frame's source into `record`, and return its values."""
        frame, instruction, line = place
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
        if not self._options.with_vars or (self._options.fold and _is_own_raise(place)):
            return []
        if not (source and statement):
            return [] if record["library"] else scope.without_source()
        found = scope.used_by(statement.chains, line)
        # The reason for a `raise` with nothing to show is in its condition.
        if not found and (condition := statement.condition(span)):
            record["source"] = source.guarded_excerpt(condition, statement)
            return scope.used_by(condition.chains, line)
        return found


def _is_own_raise(place: Place) -> bool:
    """The toolkit's errors say it all; the values that they were made from are noise."""
    frame, instruction, _ = place
    if not frame.f_code.co_filename.startswith(_TOOLKIT):
        return False
    import opcode

    return opcode.opname[frame.f_code.co_code[instruction]] == "RAISE_VARARGS"


def _bare_frame(place: Place) -> Frame:
    code = place[0].f_code
    frame = blank_frame(code.co_filename, place[2], code.co_qualname)
    frame["library"] = bool(library_of(code.co_filename))
    return frame


def _folds(places: list[Place], ends_here: bool) -> list[str]:
    """Give each frame's reason to fold, or "" to show it."""
    files = [frame.f_code.co_filename for frame, _, _ in places]
    folds = ["library" if library_of(file) else "" for file in files]
    if all(folds) and ends_here:
        # The user's own code may be installed: take the first package that is not Python's.
        installed = (f for f in files if "-packages" in f and not f.startswith(_TOOLKIT))
        own = library_of(next(installed, ""))
        folds = ["" if library_of(file) == own else "library" for file in files]
    visits = collections.defaultdict(list)
    for index, (frame, _, line) in enumerate(places):
        visits[id(frame.f_code), line].append(index)
    for indices in visits.values():
        if len(indices) > _MOST_REPEATS:
            for index in indices[2:-2]:
                folds[index] = folds[index] or "recursion"
    for index in [index for index, fold in enumerate(folds) if not fold][_HEAD:-_TAIL]:
        folds[index] = "depth"
    if folds and ends_here:
        folds[-1] = ""
    return folds


def _fold(places: list[Place], reasons: set[str]) -> Fold:
    distinct = list({(id(place[0].f_code), place[2]): place for place in places}.values())
    codes = [frame.f_code for frame, _, _ in distinct]
    if reasons == {"library"}:
        kind, names = "library", [library_of(code.co_filename) for code in codes]
    else:
        kind = "more" if "depth" in reasons else "recursive"
        names = [code.co_qualname for code in codes if not library_of(code.co_filename)]
    names = list(dict.fromkeys(names))
    listed = ", ".join(names[:6]) + (", ..." if len(names) > 6 else "")
    label = f"{len(places)} {kind} frame{'s' if len(places) > 1 else ''} in {listed}"
    return {"kind": "fold", "label": label, "frames": [_bare_frame(p) for p in distinct[:100]]}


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
            if len(text) <= 4 or text.startswith("<hidden"):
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
