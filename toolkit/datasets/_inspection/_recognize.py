"""Telling a data file from a config, and which dataset reads it."""

import importlib
import os
import re
from collections.abc import Iterable
from typing import Any

from toolkit import _catalog
from toolkit.datasets._bytes import has_suffix, is_file, is_folder, is_url, open_unzipped

_CONFIG_SUFFIXES = (".py", ".yaml", ".yml", ".json", ".toml", ".pb", ".config")
# A config saved as text starts with a comment, or with `key : value` for its target.
_CONFIG_LINE = re.compile(rb"^# *toolkit|^([\w.\[\]]+\.)?cls : ", re.MULTILINE)
_START_SIZE = 1 << 16


def dataset_options(paths: list[str]) -> dict[str, Any] | None:
    """Return the dict of a dataset that reads `paths`, going by the first; None for a config."""
    first = paths[0]
    if is_run_folder(first):
        return None
    if options := _first_taker([row for row in _catalog.DATASETS if _is_named(first, row)], paths):
        return options
    if is_folder(first):
        rows = (row for row in _catalog.DATASETS if _catalog.FOLDER in row.suffixes)
        return _first_taker(rows, paths)
    # `file.py:function` is no file. A URL is never a config, so its error should come from here.
    if first.lower().endswith(_CONFIG_SUFFIXES) or not (is_url(first) or is_file(first)):
        return None
    with open_unzipped(first, dataset=None) as file:
        start = file.read(_START_SIZE)
    rows = (row for row in _catalog.DATASETS if row.magic and start.startswith(row.magic))
    if options := _first_taker(rows, paths):
        return options
    if has_suffix(first, ".txt") and _CONFIG_LINE.search(start.removeprefix(b"\xef\xbb\xbf")):
        return None
    if b"\0" in start and not has_suffix(first, ".txt"):
        return {"class": "HDFDataset", "files": paths}  # Its error shows what the file is.
    return {"class": "LmDataset", "corpus_file": paths, "orth_vocab": {"class": "Utf8ByteTargets"}}


def is_run_folder(path: str) -> bool:
    return os.path.isfile(os.path.join(path, "run.json"))


def is_hdf_name(path: str) -> bool:
    return any(_is_named(path, row) for row in _catalog.DATASETS if row.name == "HDFDataset")


def _is_named(path: str, row: _catalog.Row) -> bool:
    return any(has_suffix(path, suffix) for suffix in row.suffixes if suffix != _catalog.FOLDER)


def _first_taker(rows: Iterable[_catalog.Row], paths: list[str]) -> dict[str, Any] | None:
    for row in rows:
        kind = getattr(importlib.import_module(f"toolkit.datasets.{row.module}"), row.name)
        if (options := kind._options_for_files(paths)) is not None:
            return {"class": row.name, **options}
    return None
