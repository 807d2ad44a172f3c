"""Letting a `.py` config run on past its faults, so that `toolkit check` can list them all."""

import contextlib
import contextvars
from collections.abc import Iterator

_faults: contextvars.ContextVar[list[Exception]] = contextvars.ContextVar("faults")


@contextlib.contextmanager
def collecting_faults() -> Iterator[list[Exception]]:
    faults: list[Exception] = []
    token = _faults.set(faults)
    try:
        yield faults
    finally:
        _faults.reset(token)


def is_collected(fault: Exception) -> bool:
    """Note `fault`, if faults are being collected. If not, the caller has to raise it."""
    faults = _faults.get(None)
    if faults is not None:
        faults.append(fault)
    return faults is not None
