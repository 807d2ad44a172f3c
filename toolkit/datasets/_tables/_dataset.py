"""The dataset of tables."""

import copy
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit.datasets._base._errors import DataError, MissingFileError
from toolkit.datasets._base._options import warn
from toolkit.datasets._base._spec import SpecsLike, as_specs
from toolkit.datasets._bytes import (
    FilePath,
    as_paths,
    fetch_ahead,
    find_files,
    is_file,
    is_folder,
    is_url,
    open_unzipped,
    pin_files,
    read_literal,
)
from toolkit.datasets._tables._lines import Request
from toolkit.datasets._tables._parts import COMPRESSIONS, TableFile, reader_of
from toolkit.datasets._tables._rows import Choice, TableRows
from toolkit.datasets._text._sampling._drawing import DrawingDataset
from toolkit.datasets._text._vocabulary import Vocabulary, as_vocabulary

# A plain .json in a folder is more often a note about the data than the data.
_IN_FOLDERS = (
    *(".parquet", ".pq", ".arrow", ".feather"),
    *(name + end for name in (".jsonl", ".ndjson", ".csv", ".tsv") for end in COMPRESSIONS),
    *(".json" + end for end in COMPRESSIONS if end),
)
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")


class TableDataset(DrawingDataset):
    """Rows of Parquet, Arrow, JSONL or CSV files. Each column is a key.

    A column of lists has a time axis. Text, bytes and structures reach a `map_seq` as Python's
    values. Files that cannot be read at random are converted once, into the cache.

    Args:
        files: Paths, URLs, patterns or folders, also one that Hugging Face `datasets` saved.
        columns: The columns to read. By default all, but for `tag`.
        tag: The column of tags. By default a tag is the file's name and the row's number.
        vocabularies: For some columns of text, a vocabulary that turns them into ids.
        spec: For some columns, the type to check them against and to convert their numbers to.
        delimiter: Between the cells of a CSV file. By default the one that its header holds.
        quote: Around a cell of a CSV file, or None if no character is special.
    """

    files: tuple[str, ...]
    vocabularies: Mapping[str, Vocabulary]

    def __init__(
        self,
        files: FilePath | Iterable[FilePath],
        *,
        columns: Sequence[str] | None = None,
        tag: str | None = None,
        vocabularies: Mapping[str, Vocabulary | Mapping[str, Any]] | None = None,
        spec: SpecsLike | None = None,
        delimiter: str | None = None,
        quote: str | None = '"',
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.vocabularies = self._build_vocabularies({} if vocabularies is None else vocabularies)
        specs = as_specs(spec, who=f"The spec of dataset {self.name!r}") if spec else {}
        if both := sorted(specs.keys() & self.vocabularies.keys()):
            raise ToolkitValueError(
                f"Dataset {self.name!r}: the vocabulary of {both[0]!r} gives its type. Leave it "
                "out of `spec`."
            )
        keys = self._check_columns(columns, tag)
        choice = Choice(self.name, keys, tag, specs, self.vocabularies, self._ignore_labels)
        request = self._request(choice, delimiter, quote)
        given = as_paths(files, "files", dataset=self.name)
        paths = [path for item in given for path in _table_files(item, self.name)]
        parts = [TableFile(file, request) for file in pin_files(paths, dataset=self.name)]
        self.files = tuple(part.name for part in parts)
        remote = (part for part in parts if is_url(part.file.location))
        fetch_ahead(copy.copy(part.file) for part in remote if not part.is_converted)
        for part in parts:
            part.convert_unless_busy()
        self._corpus = TableRows(parts, choice)

    @classmethod
    def _options_for_files(cls, paths: list[str]) -> dict[str, Any] | None:
        if is_folder(paths[0]):
            try:
                _table_files(paths[0], cls.__name__)
            except MissingFileError:
                return None
        elif paths[0].lower().endswith(".json") and not _has_json_lines(paths[0]):  # A config.
            return None
        return {"files": paths}

    def _check_columns(self, columns: Any, tag: object) -> list[str] | None:
        names = [columns] if isinstance(columns, str) else columns
        fits = isinstance(names, Sequence) and names and all(isinstance(one, str) for one in names)
        if not (fits or names is None) or not isinstance(tag, str | None):
            raise ToolkitTypeError(
                f"Dataset {self.name!r}: expected a list of names as `columns` and one name as "
                f"`tag`, found {columns!r:.200} and {tag!r:.200}."
            )
        return None if names is None else list(dict.fromkeys(names))

    def _build_vocabularies(self, given: object) -> dict[str, Vocabulary]:
        if not isinstance(given, Mapping) or any(isinstance(one, str) for one in given.values()):
            raise ToolkitTypeError(
                f"Dataset {self.name!r}: expected `vocabularies` to give a vocabulary for each "
                f"column, as in {{'text': {{'class': 'Utf8ByteTargets'}}}}; found {given!r:.200}."
            )
        return {
            key: as_vocabulary(one, option=f"vocabularies[{key!r}]") for key, one in given.items()
        }

    def _request(self, choice: Choice, delimiter: str | None, quote: str | None) -> Request:
        for option, value in ("delimiter", delimiter), ("quote", quote):
            if value is not None and (not isinstance(value, str) or len(value) != 1):
                raise ToolkitValueError(
                    f"Dataset {self.name!r}: expected one character as `{option}`, found {value!r}."
                )
        tags = [] if choice.tag is None else [choice.tag]
        texts = [key for key, spec in choice.spec.items() if spec.dtype.hasobject]
        columns = sorted({*choice.columns, *tags}) if choice.columns else None
        return Request(columns, sorted({*tags, *texts, *choice.vocabularies}), delimiter, quote)


def _table_files(item: FilePath, dataset: str) -> list[FilePath]:
    """Return the files that one item of `files` stands for."""
    name = os.fspath(item)
    if (is_url(name) and reader_of(name)) or not is_folder(name, dataset=dataset):
        return find_files(item, "files", dataset=dataset, suffixes=_IN_FOLDERS)
    if is_file(listing := os.path.join(name, "dataset_dict.json"), dataset=dataset):
        splits = read_literal(listing, dataset=dataset)
        problem = f"this folder holds several datasets: {splits!s:.200}. Give the folder of one."
        raise DataError(problem, dataset=dataset, file=name)
    if is_file(state := os.path.join(name, "state.json"), dataset=dataset):
        # Only the files that it lists: `map` and `filter` leave their results beside them.
        match read_literal(state, dataset=dataset):
            case {"_data_files": [*entries]} if all(_is_listed_file(one) for one in entries):
                return [os.path.join(name, one["filename"]) for one in entries] or [state]
    found = find_files(item, "files", dataset=dataset, suffixes=_IN_FOLDERS)
    inside = [os.fspath(path)[len(os.path.expanduser(name).rstrip("/")) :] for path in found]
    splits = {split for path in inside for split in _SPLIT.findall(path.lower())}
    if "train" in splits and len(splits) > 1:
        warn(
            f"Dataset {dataset!r} reads all of {name!r}, whose files are named for the splits "
            f"{sorted(splits)}. To keep them apart, give a pattern such as 'train*'."
        )
    # Spark and Delta keep their own records in folders such as _temporary.
    return [path for path, end in zip(found, inside, strict=True) if "/_" not in end] or found


def _has_json_lines(path: str) -> bool:
    """Whether one object starts on the line after another has ended, as in no JSON document."""
    if not is_file(path):
        return False
    with open_unzipped(path, dataset=None) as file:
        return re.search(rb"\}\s*\n\s*\{", file.read(1 << 22)) is not None


def _is_listed_file(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("filename"), str)
