"""Checking a dataset's options, and warning of those that have no effect."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral

from toolkit._errors import ToolkitTypeError, ToolkitValueError


def whole_number(value: object, option: str, *, dataset: str, minimum: int | None = 0) -> int:
    """Return `value` as an int, or say what is wrong with the option."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ToolkitTypeError(
            f"Dataset {dataset!r}: {option} must be a whole number; found {value!r}."
        )
    if minimum is not None and int(value) < minimum:
        raise ToolkitValueError(
            f"Dataset {dataset!r}: {option} must be {minimum} or more; found {value!r}."
        )
    return int(value)


def warn_no_effect(option: str, reason: str, *, dataset: str) -> None:
    """Warn, at the user's own line, that an option does nothing where it stands."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("toolkit."):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"Dataset {dataset!r}: {option} has no effect: {reason}.", stacklevel=level)


def accepted_keywords(function: Callable[..., object], offered: Sequence[str]) -> list[str]:
    """Return those of `offered` that a user's function takes."""
    parameters = parameters_of(function)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return list(offered)
    return [parameter.name for parameter in parameters if parameter.name in offered]


def parameters_of(function: Callable[..., object]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # A built-in such as `dict` has no signature.
        return []


def function_name(function: object) -> str:
    """Name a user's function in a way that is the same in every process."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))
