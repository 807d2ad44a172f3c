"""Recognising Lightning, whose loop treats a loader unlike any other.

It asks for the length once and cuts every later epoch to it, so it must not be told a length that
changes. Without a length it fetches one batch ahead of the one in use. It counts epochs itself, so
an empty pass would cost it one, and it restores no state from a checkpoint between two epochs. It
offers no hook for any of this, short of a callback that users would have to know of, so the loader
looks at who is calling.

This reads names that Lightning does not promise, and nothing else in `datasets` does. It serves
programs that hand a loader straight to a `Trainer`. `check_assumptions` says when the names change.
"""

import itertools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from toolkit.datasets._base._options import warn

_PACKAGES = ("lightning.pytorch.", "lightning.fabric.", "pytorch_lightning.", "lightning_fabric.")
_TRAINER_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# The module, class and method of each frame that is looked for.
_RELIED_ON = (
    ("loops.fetchers", "_PrefetchDataFetcher", "__iter__"),
    ("loops.fit_loop", "_FitLoop", "setup_data"),
)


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
            try:
                return int(frame.f_locals["self"].epoch_progress.current.processed)
            except (KeyError, AttributeError):
                _warn_of_change("count of finished epochs")
    return 0


def check_assumptions() -> None:
    """If a `Trainer` is calling, warn unless it is built as this module expects."""
    caller = next(map(_name, _its_frames()), "")
    for package in filter(caller.startswith, _TRAINER_PACKAGES):
        for module, name, method in _RELIED_ON:
            found = getattr(sys.modules.get(f"{package}.{module}"), name, None)
            if not hasattr(found, method):
                _warn_of_change(f"{module}.{name}.{method}")


def _warn_of_change(missing: str) -> None:
    warn(
        f"This version of Lightning has no {missing}, by which a Loader follows its Trainer. A "
        "resume from Lightning's checkpoint may skip a batch or repeat an epoch's order. Use "
        "run.attach(trainer), or an earlier Lightning."
    )


def _its_frames() -> Iterator[FrameType]:
    """Yield Lightning's frames, innermost first, up to the first that is another's."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    outside = itertools.dropwhile(lambda frame: _name(frame).startswith("toolkit."), frames)
    return itertools.takewhile(lambda frame: _name(frame).startswith(_PACKAGES), outside)


def _name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
