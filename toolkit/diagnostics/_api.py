"""What the toolkit's other packages may use of `diagnostics`, beside its public names."""

from toolkit.diagnostics._capture._capture import summarize
from toolkit.diagnostics._capture._stack import library_of
from toolkit.diagnostics._capture._versions import names_in_statement
from toolkit.diagnostics._context._context import loop_context, loops_of
from toolkit.diagnostics._context._layers import mark_progress
from toolkit.diagnostics._model._report import failure_of
from toolkit.diagnostics._process._hooks import capture_fatal, is_installed
from toolkit.diagnostics._process._transport import pack_error, unpack_error
from toolkit.diagnostics._render import _text
from toolkit.diagnostics._render._text import printable
from toolkit.diagnostics._render._html import page, render_fragment
from toolkit.diagnostics._render._output import print_report

__all__ = [
    "_text",
    "capture_fatal",
    "failure_of",
    "is_installed",
    "library_of",
    "loop_context",
    "loops_of",
    "mark_progress",
    "names_in_statement",
    "pack_error",
    "page",
    "print_report",
    "printable",
    "render_fragment",
    "summarize",
    "unpack_error",
]
