"""Telling a data file from a config, and which dataset reads it."""

import os
import re
from typing import Any

from toolkit.datasets._files import has_suffix, open_unzipped

HDF_SUFFIXES = (".hdf", ".hdf5", ".h5")
_CONFIG_SUFFIXES = (".py", ".yaml", ".yml", ".json", ".toml", ".pb", ".config")
# A config saved as text starts with a comment, or with `key : value` for its target.
_CONFIG_LINE = re.compile(rb"^# *toolkit|^([\w.\[\]]+\.)?cls : ", re.MULTILINE)
_START_SIZE = 1 << 16


def dataset_options(paths: list[str]) -> dict[str, Any] | None:
    """Return the dict of a dataset that reads `paths`, going by the first; None for a config."""
    first = paths[0]
    # `file.py:function` and a run's folder are configs too.
    if not os.path.isfile(first):
        return {"class": "HDFDataset", "files": paths} if is_hdf_name(first) else None
    if first.lower().endswith(_CONFIG_SUFFIXES):
        return None
    with open_unzipped(first, dataset=None) as file:
        start = file.read(_START_SIZE)
    if is_hdf_name(first) or start.startswith(b"\x89HDF"):
        return {"class": "HDFDataset", "files": paths}
    if has_suffix(first, ".zip"):
        audio = {"features": "raw"}
        return {"class": "OggZipDataset", "path": paths, "audio": audio, "targets": None}
    if len(paths) == 1 and (start.startswith(b"SP_ARC1") or has_suffix(first, ".bundle")):
        return {"class": "SprintCacheDataset", "data": {"data": {"filename": first}}}
    if has_suffix(first, ".txt") and _CONFIG_LINE.search(start.removeprefix(b"\xef\xbb\xbf")):
        return None
    if b"\0" in start and not has_suffix(first, ".txt"):
        return {"class": "HDFDataset", "files": paths}  # Its error shows what the file is.
    return {"class": "LmDataset", "corpus_file": paths, "orth_vocab": {"class": "Utf8ByteTargets"}}


def is_hdf_name(path: str) -> bool:
    return path.lower().endswith(HDF_SUFFIXES)
