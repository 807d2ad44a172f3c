"""Running a user's program so that it changes none of their files, and still sees its own writes.

What it writes goes to a layer: a temporary folder that lies over the real files. There are two
routes to that. `_overlay` has the kernel do it all. Where that is not allowed, `_redirect` moves
Python's writes, and `_guard` has the kernel stop the others.

This package uses only the standard library, since it is loaded before the program is.
"""

from toolkit._confinement._inside import (
    bring_back,
    can_branch,
    fork_branch,
    hide_own_frames,
    join_branch,
    require_confined,
)
from toolkit._confinement._outside import Confinement, call_confined

__all__ = [
    "Confinement",
    "bring_back",
    "call_confined",
    "can_branch",
    "fork_branch",
    "hide_own_frames",
    "join_branch",
    "require_confined",
]
