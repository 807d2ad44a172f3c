"""Turning live exceptions and frames into plain data. Only capture touches a user's objects."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import types
from types import TracebackType

from toolkit._errors import ToolkitTypeError
from toolkit._secrets import HIDDEN, redact
from toolkit.diagnostics import _inspection as static
from toolkit.diagnostics._arrays import holds_lost_array, is_device_failure
from toolkit.diagnostics._context import Layer, layers_of_error, layers_of_thread
from toolkit.diagnostics._inspection import Guard, Unavailable
from toolkit.diagnostics._models import layer_facts
from toolkit.diagnostics._report import Options, Report, WorkerText, blank_error, blank_frame
from toolkit.diagnostics._source import LiveFrame, frames_of_stack, frames_of_traceback, marked_line
from toolkit.diagnostics._stacks import StackReader, limited
from toolkit.diagnostics._summary import WIDTH, Redactor, Summarizer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import FrameType
    from typing import Any

    from toolkit.diagnostics._schema import Chain, Error, Facts, Frame, SourceLine


_FIRST_IN_CHAIN, _LAST_IN_CHAIN = 3, 7
_MOST_MEMBERS, _MOST_ERRORS, _MOST_NESTED_GROUPS = 15, 60, 10
_ROOM = {"tags": 10_000}  # The characters of a fact that needs more than others.

_HEAD, _TAIL = 6000, 2000  # The characters that a very long message keeps.
_MOST_NOTES = 30
_MOST_CANDIDATES = 3000


def capture(error: BaseException, **options: object) -> Report:
    """Describe an exception, with the values that each frame's statement uses."""
    if not isinstance(error, BaseException):
        raise ToolkitTypeError(
            f"capture takes an exception, not {type(error).__name__}. "
            "Call it as `except Exception as error: capture(error)`."
        )
    return capture_error(error, traceback_of(error), Options(options))


def capture_traceback(error: BaseException, traceback: types.TracebackType | None) -> Report:
    return capture_error(error, traceback, Options({"clear_frames": False}))


def capture_error(
    error: BaseException,
    traceback: types.TracebackType | None,
    options: Options,
    guard: Guard | None = None,
) -> Report:
    try:
        with _Capture(options, guard) as session:
            chain = session.chain(error, traceback)
            session.redactor.finish(chain)
    except Exception:
        return Report([_as_python_would(error, traceback)])
    return Report(chain)


def capture_stacks(
    stacks: list[tuple[int | None, list[LiveFrame]]], options: Options, *, fold: bool
) -> Chain:
    """Describe stacks that have no exception, each with the facts of its thread if it is given."""
    with _Capture(options) as session:
        # A device may be what the program is waiting for.
        may_hang = any(thread is not None for thread, _ in stacks)
        session.summarizer.reading.read_devices = not (
            may_hang or _follows_device_failure(sys.exception())
        )
        records = [session.stack(thread, frames, fold) for thread, frames in stacks]
        session.redactor.finish(records)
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
    with _Capture(Options({})) as session:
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

    def __init__(self, options: Options, guard: Guard | None = None) -> None:
        self._options, self._guard = options, guard or Guard()
        self.redactor = Redactor(options)
        self.summarizer = Summarizer(self._guard, self.redactor)
        self._reader = StackReader(self.summarizer, options)
        self._seen: set[int] = set()
        self._layers_shown: set[int] = set()
        self._frames: list[LiveFrame] = []
        self._nesting = 0

    def __enter__(self) -> _Capture:
        return self

    def __exit__(self, *exception: object) -> None:
        self._guard.close()
        for frame in (live.frame for live in self._frames if self._options.clear_frames):
            with contextlib.suppress(RuntimeError):  # It is still running.
                frame.clear()
                _ = frame.f_locals  # Before 3.13 this is a copy, and reading it renews it.

    def stack(self, thread: int | None, frames: list[LiveFrame], fold: bool) -> Error:
        record = blank_error()
        self._frames += frames
        record["stack"] = self._reader.read(frames, fold=fold)
        if thread is not None:
            record["context"] = self._facts(layers_of_thread(thread, frames)) + self._layer(frames)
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
        notes = _notes_of(error, self.summarizer)
        if worker:
            from copy import deepcopy

            *causes, record = deepcopy(worker.report._chain)
            stack = self._reader.read(frames, fold=self._options.fold, ends_here=False)
            record["stack"][:0] = [*stack, {"kind": "boundary", "label": worker.origin}]
            record["notes"] += notes[worker.notes_sent :]
            return [*causes, record]
        record = blank_error()
        record["link"], record["notes"] = link, notes
        record["type"] = static.exception_name(type(error))
        record["message"] = _message_of(error, self.summarizer)
        record["hint"] = _hint_for(error, record["message"], frames)
        syntax = _syntax_error_frame(error)
        record["stack"] = self._reader.read(frames, fold=self._options.fold, ends_here=not syntax)
        record["stack"] += [syntax] if syntax else []
        record["context"] = self._layer(frames)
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
                    named, facts = self.summarizer.named, layer.describe().items()
                    described.append({k: named(k, v, _ROOM.get(k, WIDTH)) for k, v in facts})
        return [facts for facts in described if facts]

    def _layer(self, frames: list[LiveFrame]) -> list[Facts]:
        with contextlib.suppress(Exception):
            if self._options.with_vars and (facts := layer_facts(frames)):
                return [facts]
        return []


# What an exception says: its message, notes, and Python's "Did you mean".


def _message_of(error: Any, summarizer: Summarizer) -> str:
    if _syntax_error_frame(error) and type(error.msg) is str:
        return _shortened(error.msg, summarizer)
    arguments = _field(error, "args")
    summarizer.redactor.search(static.instance_dict(error))
    printer = static.defined_by(type(error), "__str__") or object
    has_own_str = static.module_of(printer) != "builtins"
    is_plain = all(static.is_exactly(one, (str, int, float, type(None))) for one in arguments)
    prints_arguments = printer is BaseException or printer is KeyError
    if prints_arguments and any(_is_unsafe_to_print(one, summarizer) for one in arguments[:100]):
        return summarizer.text(arguments[0] if len(arguments) == 1 else arguments, _TAIL)
    try:
        if is_plain and not has_own_str:
            return _shortened(str(error), summarizer)
        if holds_lost_array([arguments, static.fields(error)]):
            raise Unavailable("skipped")
        return _shortened(summarizer.guard.ask(str, error, vital=True), summarizer)
    except (Unavailable, ValueError) as reason:
        return f"<str() {reason}> with arguments {summarizer.text(arguments)}"


def _is_unsafe_to_print(argument: Any, summarizer: Summarizer) -> bool:
    if static.is_exactly(argument, (bytes, list, tuple, dict, set)) and len(argument) > 1000:
        return True
    if not summarizer.reading.read_devices and static.derives_from(argument, "torch.Tensor"):
        return True
    return holds_lost_array(argument)


def _notes_of(error: BaseException, summarizer: Summarizer) -> list[str]:
    notes = static.attribute(error, "__notes__")
    if notes is static.MISSING or notes is None:
        return []
    if not static.is_exactly(notes, (list, tuple)):
        notes = [notes]
    texts: list[str] = []
    for note in notes[:_MOST_NOTES]:
        if sum(map(len, texts)) > _HEAD:
            break
        texts.append(_shortened(note, summarizer) if type(note) is str else summarizer.text(note))
    return texts + ([f"[{len(notes) - len(texts)} more notes]"] if len(notes) > len(texts) else [])


def _shortened(text: str, summarizer: Summarizer) -> str:
    hide = summarizer.redactor.by_form
    if len(text) <= _HEAD + _TAIL + 1000:
        return hide(text)
    # Credentials are looked for beyond the cuts, which might leave too little to recognise.
    head, tail = hide(text[: _HEAD + 500])[:_HEAD], hide(text[-_TAIL - 500 :])[-_TAIL:]
    return f"{head}... [{len(text) - _HEAD - _TAIL:,} characters left out] ...{tail}"


def _syntax_error_frame(error: Any) -> Frame | None:
    if not static.is_a(error, SyntaxError) or type(line := error.lineno) is not int:
        return None
    frame = blank_frame(error.filename if type(error.filename) is str else "<unknown>", line, "")
    text = error.text if type(error.text) is str else ""
    if text.strip():
        frame["source"] = [_line_with_caret(error, line, text)]
    return frame


def _line_with_caret(error: Any, line: int, text: str) -> SourceLine:
    text = text.partition("\n")[0].rstrip()
    indent = len(text) - len(text.lstrip())
    start = end = 0
    if type(error.offset) is int and error.offset > 0:
        start = min(max(error.offset - 1, indent), len(text))
        end = error.end_offset - 1 if type(error.end_offset) is int else 0
        if type(error.end_lineno) is int and error.end_lineno > line:
            end = len(text)
        end = max(start + 1, min(end, len(text)))
    text = text.ljust(end)  # What is missing may be missing at the line's end.
    first, last = (len(text[:column].encode(errors="replace")) for column in (start, end))
    return marked_line(line, text, indent, (line, line, first, last))


def _hint_for(error: Any, message: str, frames: list[LiveFrame]) -> str:
    """Suggest a name, as Python's own traceback does, but without calling `__dir__`."""
    if not static.is_exactly(error, (NameError, AttributeError)) or "Did you mean" in message:
        return ""
    if type(error.name) is not str or not frames:
        return ""
    tables: list[Any]
    if type(error) is NameError:
        frame = frames[-1].frame
        if error.name in sys.stdlib_module_names:
            return f"Did you forget to import {error.name!r}?"
        tables = [frame.f_code.co_varnames, frame.f_globals, frame.f_builtins]
    else:
        cls = error.obj if static.is_a(error.obj, type) else type(error.obj)
        stored = static.instance_dict(error.obj)
        tables = [stored, *(stored.get(name, ()) for name in ("_parameters", "_modules"))]
        tables += [
            static.type_field(base, "__dict__") for base in static.type_field(cls, "__mro__")
        ]
    names = itertools.chain.from_iterable(
        table for table in tables if static.is_a(table, (tuple, dict, types.MappingProxyType))
    )
    known = [
        n for n in itertools.islice(names, _MOST_CANDIDATES) if type(n) is str and n[:2] != "__"
    ]
    with contextlib.suppress(ImportError):  # At shutdown.
        from difflib import get_close_matches

        for match in get_close_matches(error.name, set(known) - {error.name}, 1, cutoff=0.75):
            return f"Did you mean {match!r}?"
    return ""


def _as_python_would(error: BaseException, traceback: types.TracebackType | None) -> Error:
    """Describe an exception by the simplest means, for when capture itself has failed."""
    record = blank_error()
    for live in frames_of_traceback(traceback)[-1:]:
        record["stack"].append(blank_frame(live.code.co_filename, live.line, live.code.co_qualname))
    record["type"] = static.exception_name(type(error))
    with contextlib.suppress(Exception):
        record["message"] = redact(str(error))
    with contextlib.suppress(ImportError):  # At shutdown.
        from traceback import format_exception

        own = redact("".join(format_exception(type(error), error, traceback))).rstrip()
        record["notes"] = ["The variables could not be read. Python's own report follows.", own]
    return record


def capture_standing(
    error: BaseException, thread: int, where: FrameType | list[Any] | None
) -> Report:
    """Describe a thread that stands still as if it had raised `error`, without reading any device.

    `where` is its innermost frame, or only each file, line, function and source text of its stack.
    """
    options = Options({"clear_frames": False})
    if isinstance(where, list):
        record = capture_summaries(where, options)
    else:
        (record,) = capture_stacks([(thread, frames_of_stack(where))], options, fold=options.fold)
    record["type"], record["message"] = type(error).__name__, str(error)
    return Report([record])


# A worker's report on its way to the parent process.


class WorkerTraceback(Exception):
    """The made-up cause of an exception from a worker, so that any traceback shows its values."""

    __module__ = "builtins"  # Python's own traceback then prints the bare name.

    def __init__(self, text: WorkerText) -> None:
        super().__init__()
        self.tb = text

    def __str__(self) -> str:
        return self.tb

    def __reduce__(self) -> tuple[object, ...]:
        return Exception, (str(self.tb),)


def attach_worker_text(error: BaseException, text: WorkerText) -> None:
    """In the parent: make the worker's report the cause, even of a frozen exception."""
    vars(BaseException)["__cause__"].__set__(error, WorkerTraceback(text))


def worker_text(
    error: BaseException, traceback: TracebackType | None, origin: str = ""
) -> WorkerText:
    """Capture an exception in a worker, while its frames are still there."""
    report = capture_traceback(error, traceback)
    text = WorkerText(f'\n"""\n{report.text()}"""')
    text.report = report
    text.origin = origin or f"in worker process {os.getpid()}"
    text.notes_sent = len(report._chain[-1]["notes"])
    return text
