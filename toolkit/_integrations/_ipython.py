"""`%load_ext toolkit`: crash reports in IPython, and as HTML in Jupyter."""

from __future__ import annotations

import contextlib
import io
import json
import sys
from types import TracebackType
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from toolkit._errors import attributes_of
from toolkit.diagnostics import Report
from toolkit.diagnostics._api import capture_traceback, failure_of, printable, render_fragment

_RENDER = "_render_traceback_"  # IPython lets an exception give its own traceback's lines.
_EARLIER = "toolkit_earlier_handler"


def load(shell: Any) -> None:
    shell.meta.setdefault(_EARLIER, (shell.custom_exceptions, shell.CustomTB))
    shell.set_custom_exc((Exception, KeyboardInterrupt, *shell.custom_exceptions), _show)


def unload(shell: Any) -> None:
    if _EARLIER in shell.meta:
        shell.custom_exceptions, shell.CustomTB = shell.meta.pop(_EARLIER)


def _show(
    shell: Any,
    kind: type[BaseException],
    error: BaseException,
    traceback: TracebackType | None,
    tb_offset: int | None = None,
) -> None:
    earlier_kinds, earlier_handler = shell.meta[_EARLIER]
    if isinstance(error, earlier_kinds):
        earlier_handler(kind, error, traceback)
        return
    # Only `showtraceback` tells a notebook that the cell failed, and sets up `%debug` and `%pdb`.
    # For these it has a better form, or takes no lines from us.
    if isinstance(error, SyntaxError | UsageError) or hasattr(kind, _RENDER):
        shell.showtraceback((kind, error, traceback), running_compiled_code=True)
        return
    report = _report(shell, error, traceback)
    if hasattr(shell, "kernel"):
        forms = {"text/html": render_fragment(report, styled=True), "text/plain": report.text()}
        display(forms, raw=True)
        failure = failure_of(report)
        text = printable(f"{failure.type}: {failure.message}".partition("\n")[0].rstrip(": "))
    else:
        text = report.text(color=sys.stdout.isatty() and shell.colors.lower() != "nocolor")
    stderr: Any = sys.stderr
    if _has_group(error):  # IPython prints Python's own traceback for these, secrets and all.
        print(text)
        stderr = io.StringIO()
    attributes_of(error)[_RENDER] = text.splitlines
    try:
        with contextlib.redirect_stderr(stderr):
            shell.showtraceback((kind, error, traceback))
    finally:
        del attributes_of(error)[_RENDER]


def _has_group(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, BaseExceptionGroup):
            return True
        seen.add(id(error))
        error = error.__context__
    return False


def _report(shell: Any, error: BaseException, traceback: TracebackType | None) -> Report:
    """Leave out IPython's frame that ran the cell, and call cells as IPython does."""

    def name_cell(record: dict[str, Any]) -> dict[str, Any]:
        is_frame = record.get("kind") == "frame"
        if is_frame and (label := shell.compile.format_code_name(record["file"])):
            record["file"] = " ".join(label)
        return record

    report = capture_traceback(error, traceback and traceback.tb_next)
    return Report.from_json(json.dumps(json.loads(report.to_json(), object_hook=name_cell)))
