"""What users pass to a dataset: numbers, their functions, and other libraries' objects."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from toolkit._errors import ToolkitTypeError, ToolkitValueError, warn
from toolkit.registry._api import signature_of


def whole_number(
    value: object, option: str, *, dataset: str | None = None, minimum: int | None = 0
) -> int:
    """Return `20000`, `2e4` or a NumPy integer as an int, or say what is wrong with the option."""
    who = option if dataset is None else f"Dataset {dataset!r}: {option}"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ToolkitTypeError(f"{who} must be a whole number; found {value!r}.")
    if not isinstance(value, Integral) and not float(value).is_integer():
        raise ToolkitValueError(f"{who} must be a whole number; found {value!r}.")
    number = int(value) if isinstance(value, Integral) else int(float(value))
    if minimum is not None and number < minimum:
        raise ToolkitValueError(f"{who} must be {minimum} or more; found {value!r}.")
    return number


def warn_no_effect(option: str, reason: str, *, dataset: str) -> None:
    warn(f"Dataset {dataset!r}: {option} has no effect: {reason}.")


def accepted_keywords(function: Callable[..., object], offered: Sequence[str]) -> list[str]:
    parameters = parameters_of(function)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return list(offered)
    return [parameter.name for parameter in parameters if parameter.name in offered]


def parameters_of(function: Callable[..., object]) -> list[inspect.Parameter]:
    try:
        return list(signature_of(function).parameters.values())
    except ValueError:  # A built-in such as `dict` has no signature.
        return []


def function_name(function: object) -> str:
    """Name a user's function in a way that is the same in every process."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


# `adapter(dataset) -> Dataset`, wherever a dataset is expected.
DATASET_ADAPTERS = {
    "returnn.datasets.basic.Dataset": "toolkit._integrations._returnn:AdoptedDataset",
}
# `adapter(source, *, dataset, keys, spec, tag) -> Rows | None`, for `MapDataset`. With None, the
# source is read item by item, like any other.
SOURCE_ADAPTERS = {
    "datasets.arrow_dataset.Dataset": "toolkit._integrations._hf_datasets:arrow_rows",
}


def adapter_for(value: object, table: Mapping[str, str]) -> Callable[..., Any] | None:
    """Import the adapter of `value`'s class or of its nearest base, if `table` has one."""
    for kind in type(value).__mro__:
        if path := table.get(f"{kind.__module__}.{kind.__qualname__}"):
            adapter: Callable[..., Any] = pkgutil.resolve_name(path)
            return adapter
    return None


def with_plain_paths(value: Any) -> Any:
    """Replace each of RETURNN's `CachedFile`s in nested options by the path that it stands for."""
    if (module := sys.modules.get("returnn.util.file_cache")) is None:
        return value
    if isinstance(value, module.CachedFile):
        return value.filename
    if type(value) is dict:
        return {key: with_plain_paths(item) for key, item in value.items()}
    return type(value)(map(with_plain_paths, value)) if type(value) in (list, tuple) else value
