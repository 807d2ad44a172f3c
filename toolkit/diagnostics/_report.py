"""A report, what others read from one, and the options of its making."""

from __future__ import annotations

import re

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit.diagnostics._text import render_chain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from toolkit.diagnostics._schema import Chain, CrashGist, Error, Frame


FORMAT_VERSION = 1


class Report:
    """An exception with its frames, values and context.

    It holds only text, so it keeps none of the program's objects alive.
    """

    __module__ = "toolkit.diagnostics"

    def __init__(self, chain: Chain) -> None:
        self._chain = chain

    def text(self, color: bool = False) -> str:
        """Return the report for a log or, with `color`, for a terminal."""
        return "".join(render_chain(self._chain, color))

    def html(self) -> str:
        """Return one page that needs no other file and no network."""
        from toolkit.diagnostics._html import page

        return page(self._headline(), render_fragment(self))

    def to_json(self) -> str:
        """Return JSON from which `from_json` makes an equal report."""
        import json

        return json.dumps({"version": FORMAT_VERSION, "exceptions": self._chain})

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        """Read what `to_json` wrote, in this release or an earlier one."""
        import json

        from toolkit.diagnostics._schema import Chain, check

        try:
            data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
            version = data.get("version") if isinstance(data, dict) else None
            if type(version) is not int or version < 1 or not data.get("exceptions", True):
                raise ValueError("it lacks a format version or an exception")
        except (ValueError, RecursionError) as error:
            raise ToolkitValueError(
                f"This is not a crash report: {error}. Pass the text that Report.to_json() wrote."
            ) from None
        if version > FORMAT_VERSION:
            raise ToolkitValueError(
                f"The crash report has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade the toolkit."
            )
        check(data.get("exceptions"), Chain, "exceptions")
        return cls(data["exceptions"])

    def _headline(self) -> str:
        last = self._chain[-1]
        summary = last["message"].strip().partition("\n")[0][:100]
        return f"{last['type']}: {summary}" if summary else last["type"]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and self._chain == other._chain

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<Report of {self._headline()!r}>"


class WorkerText(str):
    """A worker's report where other code expects a traceback's text, with its data attached."""

    origin: str
    notes_sent: int
    report: Report


def skim_report(text: str) -> Report:
    """Like `Report.from_json`, but far faster: it checks only what `failure_of` reads."""
    import contextlib
    import json

    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        data = json.loads(text)
        report = Report(data["exceptions"])
        failure = failure_of(report)
        if data["version"] == FORMAT_VERSION and type(failure.type) is type(failure.message) is str:
            return report
    return Report.from_json(text)


def render_fragment(report: Report, *, styled: bool = False) -> str:
    """Return a report's HTML for the body of a `page` or, `styled`, for someone else's page."""
    from toolkit.diagnostics._html import fragment

    return fragment(report._chain, styled=styled)


def context_of(report: Report) -> dict[str, str]:
    """Return the facts of `diagnostics.context`, as the report shows them. Inner ones win."""
    return {name: text for facts in report._chain[-1]["context"] for name, text in facts.items()}


def failure_of(report: Report) -> CrashGist:
    """Return what was raised and where, to compare one crash with another."""
    from toolkit.diagnostics._schema import CrashGist

    error = report._chain[-1]
    frames = [entry for entry in error["stack"] if entry["kind"] == "frame"]
    frame = frames[-1] if frames else blank_frame("", 0, "")
    texts = [line["text"] for line in frame["source"]]
    for index, line in enumerate(frame["source"]):
        # Whether a `raise` is shown under its `if` depends on the values, so that is left out.
        if line["number"] == frame["line"] and line["text"].lstrip().startswith("raise"):
            indent = line["text"].index("raise")
            texts = [text.removeprefix(" " * indent) for text in texts[index:]]
    statement = "\n".join(texts)
    return CrashGist(
        error["type"], error["message"], frame["file"], frame["function"], frame["line"], statement
    )


# Empty records, for capture to fill.


def blank_error() -> Error:
    return {
        "link": "",
        "omitted_before": 0,
        "stack": [],
        "context": [],
        "type": "",
        "message": "",
        "hint": "",
        "notes": [],
        "members": [],
        "omitted_members": 0,
    }


def blank_frame(file: str, line: int, function: str) -> Frame:
    return {
        "kind": "frame",
        "file": file,
        "line": line,
        "function": function,
        "library": False,
        "source": [],
        "remark": "",
        "variables": [],
    }


# The options that `install`, `capture` and the printing functions share.


class Options:
    """Checked options: the defaults below, then those of `install`, then those of one call."""

    with_vars: bool = True
    with_color: bool | None = None
    limit: int | None = None
    chain: bool = True
    fold: bool = True
    clear_frames: bool = False
    post_mortem: bool = False
    show_builtins: bool = False
    show_unknown_names: bool = False
    show_bound_methods: bool = False
    show_modules: bool = False
    show_functions: bool = False
    show_classes: bool = False
    secret_names: tuple[re.Pattern[str], ...] = ()
    secret_values: tuple[re.Pattern[str], ...] = ()

    def __init__(self, given: Mapping[str, object]) -> None:
        vars(self).update(installed_options)
        for name, value in given.items():
            if name not in Options.__annotations__:
                from toolkit._suggest import did_you_mean

                known = list(Options.__annotations__)
                raise ToolkitTypeError(
                    f"Crash reports have no option {name!r}.{did_you_mean(name, known)} "
                    f"The options are: {', '.join(known)}."
                )
            if name.startswith("secret_"):
                value = tuple(dict.fromkeys([*getattr(self, name), *_patterns(name, value)]))
            elif name == "limit" and not isinstance(value, int | None):
                raise ToolkitTypeError(f"limit must be a number of frames or None, not {value!r}.")
            setattr(self, name, value)


installed_options: dict[str, object] = {}


def _patterns(option: str, value: object) -> list[re.Pattern[str]]:
    sources: Any = value if isinstance(value, list | tuple | set | frozenset) else [value]
    flags = re.IGNORECASE if option == "secret_names" else 0
    patterns = []
    for source in sources:
        if not isinstance(getattr(source, "pattern", source), str):
            raise ToolkitTypeError(f"{option} takes regular expressions, not {source!r}.")
        try:
            patterns.append(source if isinstance(source, re.Pattern) else re.compile(source, flags))
        except re.error as error:
            raise ToolkitValueError(
                f"{option}: {source!r} is not a regular expression ({error}). "
                "Use re.escape for literal text."
            ) from None
    return patterns
