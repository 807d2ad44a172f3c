"""Comma-separated values under a header, and their relatives."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from toolkit.datasets._bytes import PinnedFile
from toolkit.datasets._tables._arrow import arrow
from toolkit.datasets._tables._lines import Lines, Request
from toolkit.datasets._tables._rows import LINE_COLUMN, no_such_column

_DELIMITERS = ",;\t|"
_LONGEST_FIELD = 1 << 26
# From the narrowest type to the widest. Each matches a cell without the spaces around it.
_TYPES = {
    "bool": r"(?i)^(true|false)$",
    "int64": r"^[+-]?\d+$",
    "float64": r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)$",
}
# Such as 1,5 and 1.234,50 and 12%. These are neither read as numbers nor passed off as text.
_LOCAL_NUMBER = (
    r"^[-+(\x{2212}]?[$€£]? ?\d{1,3}([.,' \x{a0}\x{202f}]?\d{3})*([.,]\d+)? ?[%$€£]?[-)]?$"
)


def read_csv(file: PinnedFile, request: Request) -> Iterator[Any]:
    """Yield record batches. A first pass finds the types, so that all rows have a say in them."""
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    firsts: dict[str, dict[str, int]] = {}
    for _, cells in _blocks(Lines(file), request):
        for key in cells.keys() - set(request.texts):
            counts[key].update(_count_types(cells[key]))
            firsts.setdefault(key, _count_types(cells[key][:1]))
    types = {key: _choose_type(count, firsts[key]) for key, count in counts.items()}
    lines, first_row = Lines(file), 0
    for numbers, cells in _blocks(lines, request):
        for key, name in types.items():
            if name is not None:
                converted = _convert(cells[key], name)
                if isinstance(converted, int):
                    problem = _misfit(cells[key][converted].as_py(), name, key)
                    raise lines.error(
                        problem, numbers[converted], row=first_row + converted, key=key
                    )
                cells[key] = converted
        first_row += len(numbers)
        yield arrow().RecordBatch.from_pydict({**cells, LINE_COLUMN: numbers})


def _blocks(lines: Lines, request: Request) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Yield the line numbers of some rows, and each wanted column as text."""
    records = _records(lines, request)
    if not (header := [name.strip() for name in next(records, (0, []))[1]]):
        return
    keys, row = _choose_columns(header, lines, request), 0
    # pandas writes its index without a name, and spreadsheets end lines with spare delimiters.
    spare = [] if request.columns else [at for at, name in enumerate(header) if at and not name]
    for block in lines.blocks(records):
        for number, cells in block:
            if len(cells) != len(header) or (spare and any(cells[at] for at in spare)):
                problem = (
                    f"expected {len(header)} cells, each under a name of the header "
                    f"{header!s:.200}; found {cells!s:.200}. The header must be the first line."
                )
                raise lines.error(problem, number, row=row)
            row += 1
        columns = dict(zip(header, zip(*(cells for _, cells in block), strict=True), strict=True))
        texts = {key: arrow().array(columns[key], arrow().string()) for key in keys}
        yield [number for number, _ in block], texts


def _choose_columns(header: list[str], lines: Lines, request: Request) -> Sequence[str]:
    names = list(filter(None, header))
    for key in request.columns or names:
        if header.count(key) != 1:
            several = "expected one column of this name, found several."
            raise lines.error(several if key in header else no_such_column(key, header), key=key)
    # pandas numbers the columns that have no names.
    is_counted = names == [str(number) for number in range(len(names))]
    has_numbers = any(re.match(_TYPES["float64"], name) for name in names)
    if has_numbers and not (request.columns or is_counted or any(map(str.isidentifier, names))):
        raise lines.error(f"expected a header with the columns' names, found {header!s:.200}.")
    return request.columns or names


def _records(lines: Lines, request: Request) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not blank, each after the number of its first line."""
    source = iter(lines)
    header = next((line for line in source if line.strip()), "")
    start, delimiter = lines.number, request.delimiter
    if hint := re.fullmatch(r"sep=(.)\n", header):  # As Excel reads and some programs write.
        header, start, delimiter = next(source, ""), start + 1, delimiter or hint[1]
    delimiter = delimiter or _delimiter(header, lines)
    reader = csv.reader(
        itertools.chain([header], source),
        delimiter=delimiter,
        skipinitialspace=0 < header.count(delimiter) == header.count(f"{delimiter} "),
        quotechar=request.quote,
        quoting=csv.QUOTE_MINIMAL if request.quote else csv.QUOTE_NONE,
        strict=True,
    )
    # The limit belongs to the whole process. It is only ever raised here.
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    try:
        for cells in reader:
            if any(map(str.strip, cells)) or (cells == [""] and delimiter not in header):
                yield start, cells
            start = lines.number + 1
    except csv.Error as error:
        advice = "If quotes in this file are ordinary characters, pass quote=None."
        raise lines.error(f"the row's quotes do not match ({error}). {advice}", start) from None


def _delimiter(header: str, lines: Lines) -> str:
    unquoted = re.sub(r'"[^"]*"', "", header)
    found = [delimiter for delimiter in _DELIMITERS if delimiter in unquoted]
    if ".tsv" in lines.file.name.lower().rpartition("/")[2] and ("\t" in found or not found):
        return "\t"
    if len(found) > 1:
        raise lines.error(f"the header holds each of {found}. Pass one of them as `delimiter`.")
    return found[0] if found else ","


def _count_types(cells: Any) -> dict[str, int]:
    compute = arrow("compute")
    cells = compute.utf8_trim_whitespace(cells)
    patterns = {**_TYPES, "numbers": f"{_TYPES['float64']}|{_LOCAL_NUMBER}", "filled": r"(?s)."}
    matches = {name: compute.match_substring_regex(cells, way) for name, way in patterns.items()}
    return {name: int(found.true_count) for name, found in matches.items()}


def _choose_type(count: collections.Counter[str], first: dict[str, int]) -> str | None:
    """Go by most cells, and in a tie by the first: one "n/a" must not turn a column into text."""
    if 2 * count["bool"] + first["bool"] > count["filled"]:
        return "bool"
    if 2 * count["numbers"] + first["numbers"] > count["filled"]:
        return "int64" if count["int64"] == count["numbers"] else "float64"
    return None


def _convert(cells: Any, name: str) -> Any:
    """Return the cells as a type, or the place of the first that is none. Empty ones are null."""
    pa, compute = arrow(), arrow("compute")
    cells = compute.utf8_trim_whitespace(cells)
    empty = compute.equal(cells, "")
    fits = compute.or_(empty, compute.match_substring_regex(cells, _TYPES[name]))
    if fits.false_count:
        return int(compute.index(fits, False).as_py())
    cells = compute.if_else(empty, pa.scalar(None, pa.string()), compute.utf8_ltrim(cells, "+"))
    try:
        return cells.cast(name)
    except pa.ArrowInvalid:  # Past 64 bits.
        numbers = (float(cell or 0) for cell in cells.to_pylist())
        return next((at for at, number in enumerate(numbers) if abs(number) >= 2**63), 0)


def _misfit(cell: str, name: str, key: str) -> str:
    expected = "true or false" if name == "bool" else "a number of 64 bits, such as 1234.5"
    return (
        f"the column changes its type: expected {expected}, found {cell!r:.100}. Mend the cell, or "
        f"read the column as text: spec={{{key!r}: Spec('string', ())}}."
    )
