"""The dataset of tables. A file is mapped where it lies, or converted once into the cache."""

import collections
import copy
import dataclasses
import functools
import itertools
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit.datasets._base._errors import DataError, MissingFileError, is_url, shown
from toolkit.datasets._base._run_seed import run_version
from toolkit.datasets._base._spec import Array, SpecsLike, as_specs
from toolkit.datasets._bytes._cache import CacheEntry
from toolkit.datasets._bytes._content import read_literal, read_start
from toolkit.datasets._bytes._files import (
    PinnedFile,
    fetch_ahead,
    find_files,
    is_file,
    is_folder,
    pin_files,
)
from toolkit.datasets._bytes._paths import COMPRESSIONS, FilePath, as_paths, has_suffix
from toolkit.datasets._core._rows import Rows
from toolkit.datasets._dataset import DatasetOptions
from toolkit.datasets._tables._arrow import notes_of, pa
from toolkit.datasets._tables._csv import Counts, choose_forms, read_csv
from toolkit.datasets._tables._formats import (
    ReadRequest,
    as_tables,
    map_arrow,
    read_arrow,
    read_json,
    read_parquet,
)
from toolkit.datasets._tables._hashes import choose_hashes, hash_rows
from toolkit.datasets._tables._rows import Choice, TableRows
from toolkit.datasets._text._drawing import DrawingDataset
from toolkit.datasets._text._vocabulary import Vocabulary, as_vocabulary

Reader = Callable[[PinnedFile, ReadRequest], Iterator[Any]]

# An entry holds 0.arrow, 1.arrow, ...: Arrow streams, with a new one wherever the schema changes.
# In format 2 they may differ in their columns, and their schemas hold the reader's notes.
_FORMAT = 2
_NAMES_IN_FORMAT_1: dict[Reader, str] = {
    read_json: "read_jsonl",
    read_parquet: "_read_parquet",
    read_arrow: "_read_arrow",
}
_READERS: dict[str, Reader] = {
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
    **dict.fromkeys([".arrow", ".feather"], read_arrow),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json),
    **dict.fromkeys([".csv", ".tsv"], read_csv),
}
# A plain .json beside other tables is more often a note about the data than the data.
_IN_FOLDERS = (
    *(".parquet", ".pq", ".arrow", ".feather"),
    *(name + end for name in (".jsonl", ".ndjson", ".csv", ".tsv") for end in ("", *COMPRESSIONS)),
    *(".json" + end for end in COMPRESSIONS),
)
_PARTITION = re.compile(r"([^\W\d][\w .%-]*)=([^=]*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class TableDataset(DrawingDataset):
    """Rows of Parquet, Arrow, JSON or CSV files. Each column is a key.

    A column of lists has a time axis. Text, bytes and structures reach a `map_seq` as Python's
    values. A missing value is None, or NaN among numbers. Files that cannot be read at random are
    converted once, into the cache.

    - A column has one type over all files, and may be missing in some. JSON and CSV give `int64`,
      `uint64` if that is needed, or `float64` if a value has a fraction or is missing. Integers
      that no dtype holds come as Python's. Inner lists of one size are further axes. A picture
      stays bytes.
    - JSON has an object on each line, or is one list of objects. JSON and CSV may be compressed
      with gzip, bzip2, xz or zstd. A line or object has under 64 M characters and 100 levels, and a
      table at most 100,000 columns. Memory holds 8 bytes a row for each column.
    - In CSV, an empty cell, `NA`, `null`, `?`, `-` and the like are missing values among numbers,
      and text among text. Leading zeros make a column text, and so do words in over 2% of its
      cells. Fewer words are an error, as `12%` and `$5` are, unless `spec` makes the column text.
    - Empty rows and a repeated header are skipped. Names that repeat or are missing become `x.1`
      and `Unnamed: 3`, as in pandas.

    Args:
        files: Paths, URLs, patterns or folders, also one that Hugging Face `datasets` saved. A
            folder stands for its tables at any depth, but for names that start with `_` or `.`, and
            plain `.json` files beside other tables. Folders such as `lang=en` make a column.
        columns: The columns to read. By default all, but for `tag` and pandas' unnamed index.
        tag: The column of tags. By default a tag is `FILE:ROW`, without the folder that all files
            share. One that several files have becomes `FILE::TAG`.
        vocabularies: For some columns of text, a vocabulary that turns them into ids.
        spec: For some columns, the type to check them against. Numbers are converted, unless that
            changes an integer, and with `labels` the names of classes become their numbers.
            Integers, like tags and a vocabulary's text, need a value in every row.
        encoding: Of JSON and CSV files. Spreadsheets also save "utf-16" and "cp1252".
        field: For a JSON file that is one object, the key of its list of rows.
        delimiter: Between the cells of a CSV file, which may then have any suffix. By default the
            comma, semicolon, bar or tab that its first rows hold.
        quote: Around a cell of a CSV file, or None if no character is special. "auto" is `"`,
            but none in a file of tabs whose quotes do not match or would hide rows.
        header: The columns' names for a CSV file that has no header, or False to number them
            from "0". True takes the first row as the header even if it looks like data.
        skip_lines: How many lines of a CSV file come before the table. By default, an evident
            title is skipped.
        decimal: The decimal mark of a CSV file's numbers, "." or ",". The other one then
            separates thousands. By default the numbers tell.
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
        encoding: str = "utf-8",
        field: str | None = None,
        delimiter: str | None = None,
        quote: str | None = "auto",
        header: bool | Sequence[str] | None = None,
        skip_lines: int | None = None,
        decimal: str | None = None,
        **options: Unpack[DatasetOptions],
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
        of_text = {"encoding": encoding, "field": field, "decimal": decimal, "quote": quote}
        layout = {"delimiter": delimiter, "header": header, "skip_lines": skip_lines}
        request = self._check_request(choice, {**of_text, **layout})
        given = as_paths(files, "files", dataset=self.name)
        paths = [path for item in given for path in _table_files(item, self.name, or_json=True)]
        pinned = pin_files(paths, dataset=self.name)
        self.files = tuple(file.name for file in pinned)
        self._open = functools.partial(_open_rows, pinned, given, choice)
        self._request = request.for_old_run() if run_version() < 3 else request
        self._corpus = self._open(self._request)

    @property
    def _corpus(self) -> Rows:
        """An old run may be resumed after the dataset was built."""
        rows: Rows = vars(self)["_corpus"]
        return self._corpus_of_old_run if self._order_options.is_of_old_run else rows

    @_corpus.setter
    def _corpus(self, rows: Rows) -> None:
        vars(self)["_corpus"] = rows

    @functools.cached_property
    def _corpus_of_old_run(self) -> Rows:
        rows: Rows = vars(self)["_corpus"]
        if isinstance(rows, TableRows) and not self._request.of_old_run:
            return self._open(self._request.for_old_run())
        return rows

    def _tag_scopes(self) -> Sequence[tuple[str, int]]:
        rows = self._corpus
        return rows.tag_scopes() if isinstance(rows, TableRows) else ()

    @classmethod
    def _options_for_files(cls, paths: list[str]) -> dict[str, Any] | None:
        if is_folder(paths[0]):
            try:
                _table_files(paths[0], cls.__name__, or_json=False)
            except MissingFileError:
                return None
        elif paths[0].lower().endswith(".json") and not _has_rows(paths[0]):  # A config.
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

    def _check_request(self, choice: Choice, options: dict[str, Any]) -> ReadRequest:
        for option, (expected, fits) in _TEXT_OPTIONS.items():
            if not fits(value := options[option]):
                raise ToolkitValueError(
                    f"Dataset {self.name!r}: expected {expected} as `{option}`, found "
                    f"{value!r:.200}."
                )
        if not isinstance(options["header"], bool | None):
            options["header"] = list(options["header"])
        tags = [] if choice.tag is None else [choice.tag]
        texts = [key for key, spec in choice.spec.items() if spec.dtype.hasobject]
        named = [key for key, spec in choice.spec.items() if spec.labels and spec.num_classes]
        return ReadRequest(
            columns=sorted({*choice.columns, *tags}) if choice.columns else None,
            texts=sorted({*tags, *texts, *named, *choice.vocabularies}),
            numbers=sorted(choice.spec.keys() - set(texts)),
            **options,
        )


class TableFile:
    """A `TablePart` of a `TableDataset`.

    Args:
        partitions: Columns that its folders' names give, each with its one value.
    """

    def __init__(
        self, file: PinnedFile, request: ReadRequest, partitions: Mapping[str, Any]
    ) -> None:
        self.name = file.name
        self.file = file
        self._partitions = partitions
        self._request = dataclasses.replace(request, partitions=sorted(partitions))
        self._reader = _reader_of(file.name) or self._unknown_format()
        # The cache's files are only ever removed whole, which leaves a mapping as it is.
        self.mapped: PinnedFile | None = None
        self._entry = self._find_entry()

    @property
    def is_converted(self) -> bool:
        return self._entry.exists()

    def convert_unless_busy(self) -> None:
        if self._reader is not read_arrow:  # That is mostly mapped where it lies.
            self._entry.build_unless_busy(self._convert, size=self.file.size)

    def tables(self) -> list[Any]:
        return list(map(self._with_partitions, self._stored_tables()))

    def csv_notes(self) -> dict[str, Any]:
        """Return the `counts` and `forms` of a CSV file's columns; for other files, nothing."""
        tables = self._stored_tables() if self._reader is read_csv else []
        return notes_of(tables[0]) if tables else {}

    def content_hashes(self) -> Array:
        header = True if self._request.header is None else self._request.header
        as_written = dataclasses.replace(
            self._request,
            columns=None,
            texts=(),
            numbers=(),
            partitions=(),
            forms={},
            header=header,
        )

        def build(folder: Path) -> None:
            with (folder / "hashes").open("wb") as hashes:
                hashes.writelines(map(hash_rows, self._reader(self.file, as_written)))
            self.file.check()

        entry = self.file.cache_entry("hashes", 1, dataclasses.asdict(as_written))
        return choose_hashes((entry.get(build) / "hashes").read_bytes())

    def read_as(self, forms: Mapping[str, str]) -> None:
        self._request = dataclasses.replace(self._request, forms=forms)
        self._entry = self._find_entry()

    def _find_entry(self) -> CacheEntry:
        request, reader = self._request, self._reader
        if reader is not read_csv and request.field is None and request.encoding == "utf-8":
            # Format 1 is still written for Arrow's own files, and is right for the JSON it took.
            name = _NAMES_IN_FORMAT_1[reader]
            options = {"columns": request.columns, "texts": request.texts, "delimiter": None}
            entry = self.file.cache_entry("table", 1, name, {**options, "quote": '"'})
            if reader is not read_json or entry.exists():
                return entry
        return self.file.cache_entry("table", _FORMAT, reader.__name__, dataclasses.asdict(request))

    def _with_partitions(self, table: Any) -> Any:
        for key, value in self._partitions.items():
            if isinstance(value, str):  # Stored once, not for each row.
                column = pa.DictionaryArray.from_arrays(np.zeros(len(table), np.int8), [value])
            else:
                column = pa.repeat(value, len(table))
            table = table if key in table.schema.names else table.append_column(key, column)
        return table

    def _stored_tables(self) -> list[Any]:
        if self._reader is read_arrow and not self.is_converted:
            with self.file.expecting("Arrow", pa.ArrowException):
                batches, in_place = map_arrow(self.file.path)
                if in_place:
                    self.mapped = self.file
                    return as_tables(batches)
        folder = self._entry.get(self._convert, size=self.file.size)
        paths = sorted(folder.glob("*.arrow"), key=lambda path: int(path.stem))
        with self.file.expecting("cached", pa.ArrowException, advice=f" Remove {folder}."):
            return [table for path in paths for table in as_tables(map_arrow(str(path))[0])]

    def _convert(self, folder: Path) -> None:
        file = copy.copy(self.file)  # Once it is converted, a download may leave the cache.
        batches = itertools.groupby(self._reader(file, self._request), lambda batch: batch.schema)
        for number, (schema, alike) in enumerate(batches):
            with (
                (folder / f"{number}.arrow").open("wb") as sink,
                pa.ipc.new_stream(sink, schema) as writer,
            ):
                for batch in alike:
                    writer.write_batch(batch)
        file.check()

    def _unknown_format(self) -> Reader:
        start = self.file.head(6)
        if start.startswith(b"PAR1"):
            return read_parquet
        if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            return read_arrow
        if self._request.delimiter or self._request.header is not None:
            return read_csv
        raise self.file.error(
            f"expected a table, whose name ends in one of {', '.join(_READERS)}. For CSV under "
            "another name, pass its `delimiter`."
        )


def _convert_all(parts: Sequence[TableFile], request: ReadRequest) -> None:
    """Convert what needs it. A column of CSV gets one form in all files."""
    remote = (part for part in parts if is_url(part.file.location))
    fetch_ahead(copy.copy(part.file) for part in remote if not part.is_converted)
    for part in parts:
        part.convert_unless_busy()
    notes = [(part, found) for part in parts if (found := part.csv_notes())]
    counts: dict[str, Counts] = collections.defaultdict(Counts)
    for _, found in notes:
        for key, count in found["counts"].items():
            counts[key].update(count)
    forms = choose_forms(counts, request)
    for part, found in notes:
        if (wanted := {key: forms[key] for key in found["forms"]}) != found["forms"]:
            part.read_as(wanted)
            part.convert_unless_busy()


def _reader_of(name: str) -> Reader | None:
    for suffix, reader in _READERS.items():
        may_be_packed = reader in (read_csv, read_json)
        if has_suffix(name, suffix) if may_be_packed else name.lower().endswith(suffix):
            return reader
    return None


def _open_rows(
    files: Sequence[PinnedFile], given: Sequence[FilePath], choice: Choice, request: ReadRequest
) -> TableRows:
    partitions = _partitions([file.name for file in files], given, request)
    parts = [TableFile(file, request, one) for file, one in zip(files, partitions, strict=True)]
    _convert_all(parts, request)
    return TableRows(parts, choice)


def _is_character(value: object) -> bool:
    return value is None or (isinstance(value, str) and len(value) == 1 and value not in "\r\n")


def _is_encoding(value: Any) -> bool:
    try:
        "a".encode(value)  # Python looks no encoding up for empty text.
    except (LookupError, TypeError, ValueError):
        return False
    return True


def _is_header(value: object) -> bool:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return isinstance(value, bool | None)
    return all(isinstance(name, str) for name in value) and 0 < len(set(value)) == len(value)


_TEXT_OPTIONS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "encoding": ("a name such as 'cp1252'", _is_encoding),
    "field": ("one key", lambda value: isinstance(value, str | None)),
    "delimiter": ("one character", _is_character),
    "quote": ("one character", lambda value: value == "auto" or _is_character(value)),
    "header": ("True, False or a list of different names", _is_header),
    "skip_lines": ("a count", lambda value: value is None or (type(value) is int and value >= 0)),
    "decimal": ("'.' or ','", lambda value: value in (None, ".", ",")),
}


def _table_files(item: FilePath, dataset: str, *, or_json: bool) -> list[FilePath]:
    name = os.fspath(item)
    if (is_url(name) and _reader_of(name)) or not is_folder(name, dataset=dataset):
        return find_files(item, "files", dataset=dataset, suffixes=_IN_FOLDERS)
    if is_file(listing := os.path.join(name, "dataset_dict.json"), dataset=dataset):
        splits = read_literal(listing, dataset=dataset)
        problem = f"this folder holds several datasets: {splits!s:.200}. Give the folder of one."
        raise DataError(problem, dataset=dataset, file=name)
    if is_file(state := os.path.join(name, "state.json"), dataset=dataset):
        # Only the files that it lists: `map` and `filter` leave their results beside them.
        match read_literal(state, dataset=dataset):
            case {"_data_files": [*rows]}:
                listed: list[Any] = [isinstance(row, dict) and row.get("filename") for row in rows]
                if all(isinstance(one, str) for one in listed):
                    return [os.path.join(name, one) for one in listed] or [state]
    try:
        found = find_files(item, "files", dataset=dataset, suffixes=_IN_FOLDERS)
    except MissingFileError:
        if not or_json:
            raise
        found = find_files(item, "files", dataset=dataset, suffixes=(*_IN_FOLDERS, ".json"))
    start = len(os.path.expanduser(name).rstrip("/"))
    # Spark and Delta keep their own records in folders such as _temporary.
    return [path for path in found if "/_" not in os.fspath(path)[start:]] or found


def _partitions(
    paths: Sequence[str], given: Sequence[FilePath], request: ReadRequest
) -> list[dict[str, str | int | None]]:
    """Return for each file the columns that folders such as `lang=en` stand for."""
    # A folder that is part of the one name that the user wrote tells no rows apart.
    spelt_out = shown(os.path.expanduser(given[0])).split("/") if len(given) == 1 else []
    asked = {*(request.columns or ()), *request.texts, *request.numbers}
    found: list[dict[str, Any]] = [{} for _ in paths]
    for values, path in zip(found, paths, strict=True):
        for match in filter(None, map(_PARTITION.fullmatch, path.split("/")[:-1])):
            key, value = map(urllib.parse.unquote, match.groups())
            if key in asked or not (match[0] in spelt_out or request.of_old_run):
                values[key] = None if value == _NULL_PARTITION else value
    for key in {key for values in found for key in values} - set(request.texts):
        filled = [values for values in found if values.get(key) is not None]
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", values[key]) for values in filled):
            for values in filled:
                values[key] = int(values[key])
    return found


def _has_rows(path: str) -> bool:
    """Whether it is a list of objects or has one on each line, as no config does."""
    start = read_start(path, 1 << 22) if is_file(path) else b""
    return re.search(rb"\A\s*\[\s*\{|\}\s*\n\s*\{", start) is not None
