"""Turning live exceptions and frames into plain data. Only capture touches a user's objects."""

from __future__ import annotations

import contextlib
import itertools
import sys
import types

from toolkit._errors import ToolkitTypeError
from toolkit._secrets import HIDDEN
from toolkit.diagnostics._capture import _messages
from toolkit.diagnostics._capture._stacks import StackReader, limited
from toolkit.diagnostics._context._layers import Layer
from toolkit.diagnostics._context._lookup import layers_of_error, layers_of_thread
from toolkit.diagnostics._model._blanks import blank_error, blank_frame
from toolkit.diagnostics._model._options import Options
from toolkit.diagnostics._report import Report, WorkerText
from toolkit.diagnostics._source._frames import LiveFrame, frames_of_traceback
from toolkit.diagnostics._values import _static as static
from toolkit.diagnostics._values._guard import Guard
from toolkit.diagnostics._values._handlers import handler_for
from toolkit.diagnostics._values._hazards import is_device_failure
from toolkit.diagnostics._values._redaction import Redactor
from toolkit.diagnostics._values._summary import WIDTH, Summarizer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from toolkit.diagnostics._model._schema import Chain, Error, Facts

_FIRST_IN_CHAIN, _LAST_IN_CHAIN = 3, 7
_MOST_MEMBERS, _MOST_ERRORS, _MOST_NESTED_GROUPS = 15, 60, 10
_ROOM_FOR_TAGS = 10_000


def capture(error: BaseException, **options: object) -> Report:
    """Describe an exception, with the values that each frame's statement uses."""
    if not isinstance(error, BaseException):
        raise ToolkitTypeError(
            f"capture takes an exception, not {type(error).__name__}. "
            "Call it as `except Exception as error: capture(error)`."
        )
    return capture_error(error, traceback_of(error), Options(options))


def capture_traceback(error: BaseException, traceback: types.TracebackType | None) -> Report:
    """Like `capture`, for a part of the exception's traceback."""
    return capture_error(error, traceback, Options({"clear_frames": False}))


def capture_error(
    error: BaseException,
    traceback: types.TracebackType | None,
    options: Options,
    guard: Guard | None = None,
) -> Report:
    try:
        with _Capture(options, guard or Guard()) as session:
            chain = session.chain(error, traceback)
            session.redactor.finish(chain)
    except Exception:
        return Report([_messages.as_python_would(error, traceback)])
    if options.clear_frames:
        session.clear_frames()
    return Report(chain)


def capture_stacks(
    stacks: list[tuple[int | None, list[LiveFrame]]], options: Options, *, fold: bool
) -> Chain:
    """Describe stacks that have no exception, each with the facts of its thread if it is given."""
    with _Capture(options, Guard()) as session:
        # A device may be what the program is waiting for.
        may_hang = any(thread is not None for thread, _ in stacks)
        session.summarizer.reading.read_devices = not (
            may_hang or _follows_device_failure(sys.exception())
        )
        records = [session.stack(thread, frames, fold) for thread, frames in stacks]
        session.redactor.finish(records)
    if options.clear_frames:
        session.clear_frames()
    return records


def capture_summaries(summaries: Sequence[Any], options: Options) -> Error:
    """Describe frames that `traceback` has extracted. They have values only if it kept them."""
    record, redactor = blank_error(), Redactor(options)
    for summary in limited(summaries, options.limit):
        file, line, function, text = summary
        frame = blank_frame(file, line or 0, function)
        if text := (text or "").strip():
            frame["source"] = [{"number": line, "text": text, "mark_start": 0, "mark_end": 0}]
        stored = getattr(summary, "locals", None) if options.with_vars else None
        for name, shown in (stored or {}).items():
            is_secret = redactor.hides(name, shown.strip("'\""))
            shown = HIDDEN if is_secret else redactor.by_form(shown[: WIDTH + 1000])[:WIDTH]
            frame["variables"].append(
                {"name": name, "scope": "local", "value": shown, "same_as": ""}
            )
        record["stack"].append(frame)
    redactor.finish([record])
    return record


def summarize(value: object) -> str:
    """Describe one value as a report would."""
    with _Capture(Options({}), Guard()) as session:
        return session.summarizer.text(value)


def traceback_of(error: BaseException) -> types.TracebackType | None:
    return _field(error, "__traceback__")  # type: ignore[no-any-return]


def _field(error: BaseException, name: str) -> Any:
    return vars(BaseException)[name].__get__(error)


def _worker_text(error: BaseException) -> WorkerText | None:
    """`multiprocessing` hands a worker's traceback over as the `tb` of a made-up cause."""
    text = static.instance_dict(_field(error, "__cause__")).get("tb")
    return text if type(text) is WorkerText else None


def _predecessor(error: BaseException) -> tuple[BaseException | None, str]:
    if _worker_text(error):
        return None, ""
    if (cause := _field(error, "__cause__")) is not None:
        return cause, "cause"
    if _field(error, "__suppress_context__"):
        return None, ""
    return _field(error, "__context__"), "context"


def _members(error: BaseException) -> tuple[BaseException, ...]:
    if not static.is_a(error, BaseExceptionGroup):
        return ()
    return vars(BaseExceptionGroup)["exceptions"].__get__(error)  # type: ignore[no-any-return]


def _follows_device_failure(error: BaseException | None) -> bool:
    """Look through everything that led here, also what `from None` keeps out of the report."""
    pending, seen = [error], set[int]()
    while pending and len(seen) < 200:
        if (one := pending.pop()) is not None and id(one) not in seen:
            seen.add(id(one))
            if is_device_failure(one):
                return True
            pending += [_field(one, "__cause__"), _field(one, "__context__"), *_members(one)]
    return False


class _Capture:
    """The making of one report."""

    def __init__(self, options: Options, guard: Guard) -> None:
        self._options, self._guard = options, guard
        self.redactor = Redactor(options)
        self.summarizer = Summarizer(self._guard, self.redactor, handler_for)
        self._reader = StackReader(self.summarizer, options)
        self._seen: set[int] = set()
        self._layers_shown: set[int] = set()
        self._frames: list[LiveFrame] = []
        self._nesting = 0

    def __enter__(self) -> _Capture:
        return self

    def __exit__(self, *exception: object) -> None:
        self._guard.close()

    def stack(self, thread: int | None, frames: list[LiveFrame], fold: bool) -> Error:
        record = blank_error()
        self._frames += frames
        record["stack"] = self._reader.read(frames, fold=fold)
        if thread is not None:
            record["context"] = self._facts(layers_of_thread(thread, frames))
        return record

    def chain(self, error: BaseException, traceback: types.TracebackType | None) -> Chain:
        if _follows_device_failure(error):
            self.summarizer.reading.read_devices = False
        linked = self._linked(error)
        tracebacks = [traceback, *(traceback_of(one) for one, _ in linked[1:])]
        stacks = [frames_of_traceback(one) for one in tracebacks]
        self._frames += itertools.chain.from_iterable(stacks)
        omitted = max(len(linked) - _FIRST_IN_CHAIN - _LAST_IN_CHAIN, 0) * self._options.fold
        for items in (linked, stacks):
            del items[_LAST_IN_CHAIN : _LAST_IN_CHAIN + omitted]
        # The facts of the whole chain stand at its end, where a reader looks first.
        errors = zip((one for one, _ in linked), stacks, strict=True)
        facts = self._facts([layer for pair in errors for layer in layers_of_error(*pair)])
        chain: Chain = []
        for index, (one, link) in enumerate(linked):
            chain[:0] = self._error(one, link, stacks[index])
            if index == _LAST_IN_CHAIN - 1:
                chain[0]["omitted_before"] = omitted
        chain[-1]["context"][:0] = [one for one in facts if one not in chain[-1]["context"]]
        return chain

    def _linked(self, error: BaseException) -> list[tuple[BaseException, str]]:
        """Return the exception and those that led to it, the latest first."""
        linked: list[tuple[BaseException, str]] = []
        while True:
            self._seen.add(id(error))
            before, link = _predecessor(error)
            if before is None or id(before) in self._seen or not self._options.chain:
                return [*linked, (error, "")]
            linked.append((error, link))
            error = before

    def _error(self, error: BaseException, link: str, frames: list[LiveFrame]) -> Chain:
        worker = _worker_text(error)
        notes = _messages.notes_of(error, self.summarizer)
        if worker:
            *causes, record = worker.chain()
            stack = self._reader.read(frames, fold=self._options.fold, ends_here=False)
            record["stack"][:0] = [*stack, {"kind": "boundary", "label": worker.origin}]
            record["notes"] += notes[worker.notes_sent :]
            return [*causes, record]
        record = blank_error()
        record["link"], record["notes"] = link, notes
        record["type"] = static.exception_name(type(error))
        record["message"] = _messages.message_of(error, self.summarizer)
        record["hint"] = _messages.hint_for(error, record["message"], frames)
        syntax = _messages.syntax_error_frame(error)
        record["stack"] = self._reader.read(frames, fold=self._options.fold, ends_here=not syntax)
        record["stack"] += [syntax] if syntax else []
        self._add_members(record, _members(error))
        return [record]

    def _add_members(self, record: Error, members: tuple[BaseException, ...]) -> None:
        self._nesting += 1
        for member in members[: _MOST_MEMBERS if self._options.fold else None]:
            is_full = len(self._seen) > _MOST_ERRORS or self._nesting > _MOST_NESTED_GROUPS
            if self._options.fold and is_full:
                break
            record["members"].append(self.chain(member, traceback_of(member)))
        self._nesting -= 1
        record["omitted_members"] = len(members) - len(record["members"])

    def _facts(self, layers: list[Layer]) -> list[Facts]:
        described = []
        for layer in sorted(layers, key=lambda layer: layer.order):
            if id(layer) not in self._layers_shown:
                self._layers_shown.add(id(layer))
                with contextlib.suppress(Exception):
                    facts = layer.describe().items()
                    described.append({name: self._fact(name, value) for name, value in facts})
        return [facts for facts in described if facts]

    def _fact(self, name: str, value: object) -> str:
        return self.summarizer.named(name, value, _ROOM_FOR_TAGS if name == "tags" else WIDTH)

    def clear_frames(self) -> None:
        for frame in (live.frame for live in self._frames):
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()
                _ = frame.f_locals  # Before 3.13 this is a copy, and reading it renews it.
