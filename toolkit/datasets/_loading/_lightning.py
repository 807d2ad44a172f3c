"""Recognising Lightning, whose loop treats a loader unlike any other.

It asks for the length once and cuts every later epoch to it, so it must not be told a length that
changes. Without a length it fetches one batch ahead of the one in use. It counts epochs itself, so
an empty pass would cost it one. It offers no hook for any of this, short of a callback that users
would have to know of, so the loader looks at who is calling.
"""

import itertools
import sys
import traceback

_PACKAGES = ("lightning.pytorch.", "lightning.fabric.", "pytorch_lightning.", "lightning_fabric.")
_FRAMES_TO_THE_FETCHER = 8


def _callers(depth: int) -> list[str]:
    """Return the nearest `depth` calls outside the toolkit, as `module.function`."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    names = (f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in frames)
    outside = itertools.dropwhile(lambda name: name.startswith("toolkit."), names)
    return list(itertools.islice(outside, depth))


def is_calling() -> bool:
    """Say whether Lightning itself called the loader, and not a user's hook."""
    return any(name.startswith(_PACKAGES) for name in _callers(1))


def is_fetching_ahead() -> bool:
    """Say whether Lightning asks for the first batch while it only sets up its iteration."""
    return any(
        name.startswith(_PACKAGES) and name.endswith(".fetchers.__iter__")
        for name in _callers(_FRAMES_TO_THE_FETCHER)
    )
