"""Turning a value into the annotated type, where it is another way to write one."""

import collections.abc as abc
import enum
import pathlib
import re
import types
from typing import Any

from toolkit.params._typing._annotations import (
    TRUTH,
    class_of,
    enum_members,
    fits,
    is_read_by_name,
    item_type,
    key_type,
    options,
)
from toolkit.params._typing._from_text import read_value


def convert(value: Any, annotation: Any, *, from_file: bool) -> Any:
    """Return `value` as the annotated type if it is another way to write one, else unchanged.

    A list is a fine tuple and a string a fine path. A file has few types, so from one also: a
    whole number for a float and the reverse, `no` for a bool, `None`, and names for enums and
    classes.
    """
    choices = options(annotation)
    classes = [class_of(option) for option in choices]
    if from_file and type(value) is int and float in classes and int not in classes:
        return float(value) if abs(value) < 2**53 else value
    is_container = type(value) in (list, tuple, dict)
    if fits(value, annotation) and not (from_file and is_container and None not in classes):
        return value
    if from_file and type(value) is str and value == "None" and types.NoneType in choices:
        return None
    # A list stays a list where both a list and a tuple would do.
    ranked = sorted(zip(choices, classes, strict=True), key=lambda c: not fits(value, c[0]))
    for option, cls in ranked:
        if cls is not None:
            converted = _convert_to(value, option, cls, from_file)
            if fits(converted, option):
                return converted
    return value


def _convert_to(value: Any, option: Any, cls: type, from_file: bool) -> Any:
    if type(value) in (list, tuple) and issubclass(cls, abc.Iterable):
        items = [convert(x, item_type(option, i), from_file=from_file) for i, x in enumerate(value)]
        if cls in (set, frozenset) and all(isinstance(item, abc.Hashable) for item in items):
            return cls(items)
        return tuple(items) if cls is tuple else type(value)(items)
    if type(value) is dict and issubclass(cls, abc.Mapping):
        wanted = item_type(option, None)
        keys = [_convert_key(key, key_type(option)) if from_file else key for key in value]
        items = [convert(item, wanted, from_file=from_file) for item in value.values()]
        return dict(zip(keys, items, strict=True)) if len(set(keys)) == len(keys) else value
    if isinstance(value, str) and issubclass(cls, pathlib.PurePath):
        return cls(value)
    if not from_file:
        return value
    if cls is int and type(value) is float and value.is_integer():
        return int(value)
    if issubclass(cls, enum.Enum) and type(value) in (str, int):
        return next(iter(enum_members(cls, str(value))), value)
    if cls is bool and type(value) in (str, int):
        return TRUTH.get(str(value).lower(), value)
    if isinstance(value, str) and is_read_by_name(cls):
        try:
            return read_value(value, option)
        except ValueError:
            return value
    return value


def _convert_key(key: Any, annotation: Any) -> Any:
    """JSON and TOML have only strings for keys."""
    is_number = isinstance(key, str) and re.fullmatch(r"-?[0-9]{1,18}", key)
    if is_number and not fits(key, annotation):
        key = int(key)
    return convert(key, annotation, from_file=True)
