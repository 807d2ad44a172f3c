"""Recognising Lightning, whose loop treats a loader unlike any other.

It asks for the length once and cuts every later epoch to it, so it must not be told a length that
changes. Without a length it fetches one batch ahead of the one in use. It counts epochs itself, so
an empty pass would cost it one, and it restores no state from a checkpoint between two epochs. It
offers no hook for any of this, short of a callback that users would have to know of, so the loader
looks at who is calling.
"""

import itertools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

_PACKAGES = ("lightning.pytorch.", "lightning.fabric.", "pytorch_lightning.", "lightning_fabric.")


def is_calling() -> bool:
    """Say whether Lightning itself called the loader, and not a user's hook."""
    return any(_its_frames())


def is_fetching_ahead() -> bool:
    """Say whether Lightning asks for the first batch while it only sets up its iteration."""
    return any(_name(frame).endswith(".fetchers.__iter__") for frame in _its_frames())


def epochs_done() -> int:
    """If Lightning is setting up its training data, return how many epochs it has finished."""
    for frame in _its_frames():
        if _name(frame).endswith(".fit_loop.setup_data"):
            return int(frame.f_locals["self"].epoch_progress.current.processed)
    return 0


def _its_frames() -> Iterator[FrameType]:
    """Yield Lightning's frames, innermost first, up to the first that is another's."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    outside = itertools.dropwhile(lambda frame: _name(frame).startswith("toolkit."), frames)
    return itertools.takewhile(lambda frame: _name(frame).startswith(_PACKAGES), outside)


def _name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
