"""The files that list a vocabulary's labels."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._options import warn
from toolkit.datasets._bytes import (
    FilePath,
    has_suffix,
    parse_literal,
    read_plain_pickle,
    read_text,
    shown,
)

_MOST_UNUSED_IDS = 1 << 20


class Labels(NamedTuple):
    """Each id's label, and each label's id. Several labels may share an id."""

    names: list[str]
    ids: dict[str, int]


def labels_from_list(names: Sequence[str]) -> Labels:
    """Number labels by their position."""
    return Labels(list(names), {name: position for position, name in enumerate(names)})


def labels_from_dict(ids: Any, *, file: FilePath | None = None, gaps: bool = False) -> Labels:
    """Check a dict from label to id. With `gaps`, an id without a label is given one."""
    if not isinstance(ids, Mapping) or not ids:
        raise DataError(f"expected a dict from label to id, found {ids!r:.100}.", file=file)
    for label, number in ids.items():
        if not isinstance(label, str) or type(number) is not int or number < 0:
            problem = f"expected labels as text with ids from 0, found {label!r}: {number!r}."
            raise DataError(problem, file=file)
    names = {number: label for label, number in sorted(ids.items())}
    count = max(names) + 1
    if count - len(names) > (_MOST_UNUSED_IDS if gaps else 0):
        unused = list(itertools.islice((n for n in range(count) if n not in names), 5))
        raise DataError(
            f"expected a label for each id from 0 to {count - 1}, found none for "
            f"{count - len(names)} of them, such as {unused}. Number the labels without gaps.",
            file=file,
        )
    filled = labels_from_list([names.get(n, f"<unused-{n}>") for n in range(count)])
    return Labels(filled.names, {**filled.ids, **ids})


def read_vocabulary_file(path: FilePath, *, keep_spaces: bool, characters: bool) -> Labels:
    """Read a pickled dict, a Python dict, or one label per line."""
    if has_suffix(path, ".pkl"):
        return labels_from_dict(read_plain_pickle(path, dataset=None), file=path)
    text = read_text(path, dataset=None)
    if text.lstrip().startswith("{") or has_suffix(path, ".json"):
        return labels_from_dict(parse_literal(text, dataset=None, file=path), file=path)
    return _one_per_line(text, path, keep_spaces=keep_spaces, characters=characters)


def read_symbol_list(path: FilePath, *, characters: bool) -> Labels:
    """Read one label per line."""
    text = read_text(path, dataset=None)
    return _one_per_line(text, path, keep_spaces=False, characters=characters)


def read_symbol_map(path: FilePath) -> Labels:
    """Read a pickled dict, a Python dict, or lines of a label and its id."""
    if has_suffix(path, ".pkl"):
        return labels_from_dict(read_plain_pickle(path, dataset=None), file=path)
    text = read_text(path, dataset=None)
    if text.lstrip().startswith("{") and text.rstrip().endswith("}"):
        return labels_from_dict(parse_literal(text, dataset=None, file=path), file=path)
    ids = {}
    for number, line in enumerate(text.split("\n"), 1):
        match line.split():
            case [label, index] if index.isdecimal():
                ids[label] = int(index)
            case [_, *_]:
                problem = f"expected a symbol and its id, found {line!r:.100}."
                raise DataError(problem, file=path, line=number)
    return labels_from_dict(ids, file=path)


def _one_per_line(text: str, path: FilePath, *, keep_spaces: bool, characters: bool) -> Labels:
    names = text.split("\n")
    # Where a space can be encoded, a line of one whitespace character is that character's label.
    blank = [
        not name.strip() and not (len(name) == 1 and (characters or keep_spaces)) for name in names
    ]
    if all(blank):
        raise DataError("expected one label per line, found an empty file.", file=path)
    del names[len(names) - blank[::-1].index(False) :]
    if True in blank[: len(names)]:
        warn(
            f"Line {blank.index(True) + 1} of the vocabulary {shown(path)!r} is empty. "
            "A line's number is its label's id, so the empty line takes an id too."
        )
    return labels_from_list(names if keep_spaces else [name.strip() or name for name in names])
