"""Nodes whose settings are the arguments of a class or function."""

from collections.abc import Callable
from typing import Any

from toolkit._errors import ToolkitTypeError
from toolkit.params._params import Built, InstantiableParams
from toolkit.params._tree._node import OF, PARTIAL
from toolkit.params._values._origins import calling_origin


def of(target: Callable[..., Built] | str, /, **values: Any) -> InstantiableParams[Built]:
    """Return a node whose settings are the arguments of `target`.

    Args:
        target: A class or function, a registered name, or an import path.
        **values: Settings that differ from the target's defaults.
    """
    return _call(OF, target, values)


def partial(target: Callable[..., Any] | str, /, **values: Any) -> InstantiableParams[Any]:
    """As `of`, but the node builds a `functools.partial`, so arguments may be left open."""
    return _call(PARTIAL, target, values)


def _call(kind: str, target: Any, values: dict[str, Any]) -> InstantiableParams[Any]:
    from toolkit.params._settings._binding import new_call

    if "cls" in values:
        raise ToolkitTypeError("'cls' is the key of the target, so no argument can be set by it.")
    tree: InstantiableParams[Any] = new_call(kind, target, calling_origin()).tree
    return tree.Set(**values)
