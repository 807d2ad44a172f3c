"""What the toolkit's other packages may use of `diagnostics`, beside its public names."""

from toolkit.diagnostics._capture import (
    attach_worker_text,
    capture_standing,
    capture_traceback,
    summarize,
    worker_text,
)
from toolkit.diagnostics._context import (
    Mark,
    loop_context,
    loops_of,
    mark_as_late,
    mark_progress,
    progress_time,
)
from toolkit.diagnostics._hooks import InstallOnArrival, capture_fatal, is_installed, report_error
from toolkit.diagnostics._inspection import instance_dict
from toolkit.diagnostics._printing import print_report
from toolkit.diagnostics._report import context_of, failure_of, render_fragment, skim_report
from toolkit.diagnostics._source import names_in_statement
from toolkit.diagnostics._text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from toolkit.diagnostics._html import page
    from toolkit.diagnostics._transport import pack_error, unpack_error


def __getattr__(name: str) -> object:
    """These need `html` and `typing`, which a program with reports installed need not load."""
    lazy = {"page": "_html", "pack_error": "_transport", "unpack_error": "_transport"}
    if name in lazy:
        return getattr(__import__(f"toolkit.diagnostics.{lazy[name]}", fromlist=[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
