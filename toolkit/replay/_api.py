"""What the toolkit's other packages may use of `replay`."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from toolkit.replay._asking import check_data, loaders_of, show_data
from toolkit.replay._replay import ReplayOptions, replay
from toolkit.replay._skipping import plan_skipping

if TYPE_CHECKING:
    from toolkit.replay._audit._audit import Audit

__all__ = [
    "ReplayOptions",
    "audit",
    "check_data",
    "loaders_of",
    "plan_skipping",
    "replay",
    "show_data",
]


def audit(command: Sequence[str], ignored: Collection[str], seconds: float) -> "Audit":
    """Only an audit pays for importing the rules."""
    from toolkit.replay._audit import _audit

    return _audit.audit(command, ignored, seconds)
