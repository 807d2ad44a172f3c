"""A config's faults: saying whose they are, and collecting them to list them all at once."""

import contextvars
from collections.abc import Hashable, Iterator
from typing import TypeVar

from toolkit._errors import contextmanager
from toolkit.params._values._origins import LazyOrigin, describe_origin

Error = TypeVar("Error", bound=Exception)

_faults: contextvars.ContextVar[list[Exception]] = contextvars.ContextVar("faults")


@contextmanager
def collecting_faults() -> Iterator[list[Exception]]:
    """Let a config run on past its faults, for `toolkit check`."""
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


def raise_faults(faults: list[Exception]) -> None:
    if faults:
        raise as_one_error(faults)


def as_one_error(faults: list[Exception]) -> Exception:
    """Return an error that lists the faults, of the built-in kind of the first."""
    messages = dict.fromkeys(map(str, faults))
    if len(messages) == 1:
        return faults[0]
    listed = "".join(f"\n  - {message}" for message in messages)
    return type(faults[0])(f"The config has {len(messages)} faults:{listed}")


def prefixed(error: Exception, prefix: str) -> Exception:
    """Return an error of the same kind that also says whose it is."""
    longer = type(error)(f"{prefix}: {error}")
    vars(longer).update(vars(error))
    return longer


def with_cause(error: Error, cause: Hashable) -> Error:
    """Mark an error that several settings run into, such as a missing module, to list it once."""
    vars(error)["config_cause"] = cause
    return error


def cause_of(error: Exception) -> Hashable:
    return getattr(error, "config_cause", None) or str(error)


def about(error: Error, name: str, origin: LazyOrigin) -> Error:
    """Mark an error with the assignment that it refuses, to know it when it is found again."""
    vars(error)["config_assignment"] = (name, describe_origin(origin))
    return error


def assignment_of(error: Exception) -> tuple[str, str] | None:
    return getattr(error, "config_assignment", None)


class Unreadable(ValueError):
    """Text that is no value of the type asked for. Its message, if any, is advice for the user."""
