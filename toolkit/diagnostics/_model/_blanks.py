"""Empty records, for capture to fill."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from toolkit.diagnostics._model._schema import Error, Frame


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
