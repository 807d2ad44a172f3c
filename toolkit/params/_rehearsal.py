"""Finding options of our own classes that cannot hold together, without reading any data.

A constructor checks its options before it turns to its data. So it is called with a stand-in for
each argument that leads to data or to the user's code, and stopped when it first uses one. No rule
is written twice, and a new one is found with no further step.
"""

import warnings
from pathlib import PurePath
from typing import Any, NoReturn

from toolkit._errors import ToolkitError
from toolkit.params._schema import Schema
from toolkit.params._types import fits
from toolkit.params._values import CONTAINERS, items_of, replace_item, texts_in
from toolkit.registry._api import signature_of


class _NeedsData(BaseException):
    """No `except Exception` on the way takes it for a fault."""


class _StandIn:
    """It tells only that it was given. Even `isinstance` stops at it, by asking for its class."""

    def _stop(*_: object, **__: object) -> NoReturn:
        raise _NeedsData

    __getattribute__ = __call__ = __hash__ = __repr__ = __fspath__ = _stop
    __iter__ = __len__ = __getitem__ = __lt__ = __le__ = __gt__ = __ge__ = _stop

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return other is not None and self._stop()


def rehearse(schema: Schema, values: dict[str, Any]) -> None:
    """Raise what the target would for these arguments, if it is ours and needs no data to tell."""
    target = schema.target
    if not (isinstance(target, type) and target.__module__.startswith("toolkit.datasets")):
        return
    own, arguments = signature_of(target).parameters, {}
    for name, value in values.items():
        if _is_only_an_option(value, schema.annotation(name)):
            arguments[name] = value
        elif isinstance(value, str) and not value:
            return  # A stand-in would count as given.
        elif name in own or not isinstance(value, str | PurePath):
            # A base class would read its file, such as a list of tags, before the class's checks.
            arguments[name] = _StandIn()
    try:
        with warnings.catch_warnings(action="ignore"):  # The real call gives them.
            target(**arguments)
    except (_NeedsData, Exception) as error:
        if isinstance(error, ToolkitError) and not isinstance(error, ImportError | OSError):
            raise


def _is_only_an_option(value: Any, annotation: Any) -> bool:
    """Text may name a file wherever a path would do in its place."""
    if not (_is_plain(value) and fits(value, annotation)):
        return False
    steps = next((steps for steps, _ in texts_in(value)), None)
    return steps is None or not fits(replace_item(value, steps, PurePath()), annotation)


def _is_plain(value: Any) -> bool:
    if type(value) in CONTAINERS:
        return all(_is_plain(item) for _, item in items_of(value))
    return isinstance(value, str | int | float | None)
