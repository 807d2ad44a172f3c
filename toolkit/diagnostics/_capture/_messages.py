"""What an exception says: its message, notes, and Python's "Did you mean"."""

from __future__ import annotations

import contextlib
import itertools
import sys
import types

from toolkit._secrets import hide_secrets
from toolkit.diagnostics._model._blanks import blank_error, blank_frame
from toolkit.diagnostics._source._frames import LiveFrame, frames_of_traceback
from toolkit.diagnostics._source._statements import marked_line
from toolkit.diagnostics._values import _static as static
from toolkit.diagnostics._values._guard import Unavailable
from toolkit.diagnostics._values._hazards import holds_lost_array
from toolkit.diagnostics._values._summary import Summarizer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from toolkit.diagnostics._model._schema import Error, Frame, Line

_HEAD, _TAIL = 6000, 2000  # The characters that a very long message keeps.
_MOST_NOTES = 30
_MOST_CANDIDATES = 3000


def message_of(error: Any, summarizer: Summarizer) -> str:
    if syntax_error_frame(error) and type(error.msg) is str:
        return _shortened(error.msg, summarizer)
    arguments = vars(BaseException)["args"].__get__(error)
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


def notes_of(error: BaseException, summarizer: Summarizer) -> list[str]:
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


def syntax_error_frame(error: Any) -> Frame | None:
    """Describe where a syntax error is, as one more frame."""
    if not static.is_a(error, SyntaxError) or type(line := error.lineno) is not int:
        return None
    frame = blank_frame(error.filename if type(error.filename) is str else "<unknown>", line, "")
    text = error.text if type(error.text) is str else ""
    if text.strip():
        frame["source"] = [_line_with_caret(error, line, text)]
    return frame


def _line_with_caret(error: Any, line: int, text: str) -> Line:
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


def hint_for(error: Any, message: str, frames: list[LiveFrame]) -> str:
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


def as_python_would(error: BaseException, traceback: types.TracebackType | None) -> Error:
    """Describe an exception by the simplest means, for when capture itself has failed."""
    record = blank_error()
    for live in frames_of_traceback(traceback)[-1:]:
        record["stack"].append(blank_frame(live.code.co_filename, live.line, live.code.co_qualname))
    record["type"] = static.exception_name(type(error))
    with contextlib.suppress(Exception):
        record["message"] = hide_secrets(str(error))
    with contextlib.suppress(ImportError):  # At shutdown.
        from traceback import format_exception

        own = hide_secrets("".join(format_exception(type(error), error, traceback))).rstrip()
        record["notes"] = ["The variables could not be read. Python's own report follows.", own]
    return record
