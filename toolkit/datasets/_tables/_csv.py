"""Comma-separated values and their relatives: where the header is, and what the cells are.

Each column's cells are counted by their look. The counts of all files of a dataset then choose the
column's form (boolean, number or text), so that no shard is read in another way than the rest.
"""

import collections
import csv
import dataclasses
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from toolkit._extras import lazily
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._bytes._content import LONGEST_LINE
from toolkit.datasets._bytes._files import PinnedFile
from toolkit.datasets._bytes._paths import has_suffix
from toolkit.datasets._bytes._records import Lines
from toolkit.datasets._tables._arrow import LINE_COLUMN, no_such_column, pa, with_notes
from toolkit.datasets._tables._formats import MOST_COLUMNS, ReadRequest, as_json

compute = lazily("pyarrow.compute", purpose="TableDataset")

Counts = collections.Counter[str]

# These patterns match a cell without the spaces around it, for Python and for Arrow.
_SIGN, _EXPONENT, _GAP = "[-+\u2212]?", r"(e[+-]?\d+)?", "'\u2019\xa0\u202f"
_WORDS = "nan|inf|infinity"
_LOOKS = {
    "empty": "",
    # Only among numbers or booleans. In a column of text, "NA" may be Namibia.
    "missing": r"|n/?a|n\.a\.|<na>|null|none|\\n|#n/a|#(div/0|value|num|ref|null)!|\?|--?|\.\.?",
    "bool": "true|false",
    "plain": rf"[+-]?((\d+\.?\d*|\.\d+){_EXPONENT}|{_WORDS})",
    "whole.": rf"{_SIGN}(\d+|[1-9]\d?\d?([,{_GAP}]\d\d\d)+)",
    "whole,": rf"{_SIGN}(\d+|[1-9]\d?\d?([. {_GAP}]\d\d\d)+)",
    "zeros": r"[+-]?0\d[\d.,]*",
    ".": rf"{_SIGN}((\d+\.?\d*|\.\d+){_EXPONENT}|[1-9]\d?\d?([,{_GAP}]\d\d\d)+(\.\d+)?|{_WORDS})",
    ",": rf"{_SIGN}(\d+(,\d+)?{_EXPONENT}|[1-9]\d?\d?([. {_GAP}]\d\d\d)+(,\d+)?|{_WORDS})",
    # Such as $5, 12% and (3.5): neither read as numbers nor passed off as text.
    "unit": rf"{_SIGN}\(?[$€£]? ?\d+([., {_GAP}]\d\d\d)*([.,]\d+)?[ \xa0]?[%$€£]?[-)]?",
}
_LOOKS["number"] = "|".join(_LOOKS[name] for name in (".", ",", "unit"))
_LOOKS = {name: f"(?i)^({pattern})$" for name, pattern in _LOOKS.items()}
is_number, is_bool, is_missing = (
    re.compile(_LOOKS[name], re.ASCII).match for name in ("number", "bool", "missing")
)

_EXACT_DIGITS = 15  # A float64 holds every whole number of as many.
_STRAY_SHARE = 0.02


def _count_looks(cells: Any, *, delimiter: str) -> Counts:
    """Count the cells of each look, and the whole numbers that some type cannot hold."""
    cells = compute.utf8_trim_whitespace(cells)
    counts = Counts(all=len(cells), semicolons=len(cells) * (delimiter == ";"))
    distinct, times = cells.value_counts().flatten()
    for name, pattern in _LOOKS.items():
        alike = times.filter(compute.match_substring_regex(distinct, pattern))
        counts[name] = alike.to_numpy().sum().item()
    counts["negative"] = compute.match_substring_regex(distinct, "^[-\u2212]").true_count
    long = rf"^{_SIGN}(\d[,. {_GAP}]?){{{_EXACT_DIGITS},}}\d$"
    for cell in distinct.filter(compute.match_substring_regex(distinct, long)).to_pylist():
        if re.fullmatch(rf"{_SIGN}(\d+|\d{{1,3}}(\D\d\d\d){{2,}})", cell):
            number = int(re.sub(r"\D", "", cell)[:30])
            counts["past float64"] += number >= 2**64 or float(number) != number
            counts["past int64"] += number >= 2**63 + (not cell[0].isdigit() and cell[0] != "+")
            counts["past uint64"] += number >= 2**64
    return counts


def choose_forms(counts: Mapping[str, Counts], request: ReadRequest) -> dict[str, str]:
    """Return each column's form: "text", "bool", or a decimal mark and a type, as in ".int64".

    A column with a stray cell gets the form of the rest, so that converting it names that cell.
    The mark is "?" where the cells may be numbers, but could be read in two ways.
    """
    if request.of_old_run:
        return {
            key: "text" if key in request.texts else _form_of_old_run(count)
            for key, count in counts.items()
        }
    numeric = {
        key: count
        for key, count in counts.items()
        if (key in request.numbers and key not in request.texts)
        or (_mostly(count, "number") and not count["zeros"])
    }
    marks = {key: _mark(count) for key, count in numeric.items()}
    shown = set(marks.values()) & {".", ","}
    forms = {}
    for key, count in counts.items():
        if key in request.texts or not (key in numeric or _mostly(count, "bool")):
            forms[key] = "text"
        elif count["bool"] > count["number"]:
            forms[key] = "bool"
        else:
            # 1.234 and 1,234 go by the table's other numbers.
            mark = request.decimal or marks[key] or (min(shown) if len(shown) == 1 else "")
            # Beside decimal points or without semicolons, "1,2" is as often a list of labels.
            if mark == "," and not request.decimal and ("." in shown or not count["semicolons"]):
                mark = "" if not marks[key] else "?"
            mark = mark or ("." if count["plain"] == count["."] else "?")
            forms[key] = mark + _number_type(count, mark, is_declared=key in request.numbers)
    return forms


def _look_of(form: str) -> str:
    return {"b": "bool", "?": "plain"}.get(form[0], form[0])


def _convert(cells: Any, form: str) -> Any:
    """Return the cells in a form, or the place of the first that does not fit it."""
    if form == "text":
        return cells
    mark, type_ = ("", form) if form == "bool" else (form[0], form[1:])
    cells = compute.utf8_trim_whitespace(cells)
    missing = compute.match_substring_regex(cells, _LOOKS["missing"])
    fits = compute.or_(missing, compute.match_substring_regex(cells, _LOOKS[_look_of(form)]))
    if fits.false_count:
        return int(compute.index(fits, False).as_py())
    cells = compute.if_else(missing, pa.scalar(None, pa.string()), cells)
    if mark:
        ignored = f"^\\+|[ {_GAP}{'.' if mark == ',' else ','}]"
        for old, new in (ignored, ""), (",", "."), ("\u2212", "-"):
            cells = compute.replace_substring_regex(cells, old, new)
    if type_ == "python":
        return as_json([cell and _exact(cell) for cell in cells.to_pylist()])
    return cells.cast(type_)


def _misfit(cell: str, form: str, key: str) -> str:
    """Say why a cell does not fit its column's form, and what reads it."""
    as_text = f"read the column as text: spec={{{key!r}: Spec('string', ())}}."
    marks = [mark for mark in ".," if re.match(_LOOKS[mark], cell.strip())]
    if form != "bool" and marks:
        options = " or ".join(f"decimal={mark!r}" for mark in marks)
        return (
            f"found {cell!r:.100}, which may have a decimal comma or separators of thousands, or "
            f"be a list. Pass {options} if all numbers are written so, or {as_text}"
        )
    expected = "true or false" if form == "bool" else "a number"
    if form != "bool" and is_number(cell.strip()):
        expected = "a number without a unit, a currency or brackets"
    return (
        f"the column changes its type: expected {expected}, found {cell!r:.100}. If this is a "
        f"note or a total, remove the line. Otherwise mend the cell, or {as_text}"
    )


def _mostly(count: Counts, look: str) -> bool:
    """Whether other cells are so few that they are mistakes. Many make a column of codes."""
    strays = count["all"] - count["missing"] - count[look]
    return strays < count[look] and strays <= max(1, _STRAY_SHARE * count["all"])


def _mark(count: Counts) -> str:
    return "" if count["."] == count[","] else max(".,", key=count.__getitem__)


def _number_type(count: Counts, mark: str, *, is_declared: bool) -> str:
    if count[f"whole{mark}"] == count["all"] - count["missing"]:
        if not count["past int64"]:
            return "int64"
        if not (count["past uint64"] or count["negative"]):
            return "uint64"
    return "python" if count["past float64"] and not is_declared else "float64"


def _exact(cell: str) -> int | float | str:
    if not cell.removeprefix("-").isdigit():
        return float(cell)
    return int(cell) if len(cell) < 4000 else cell  # Python converts no more digits.


def _form_of_old_run(count: Counts) -> str:
    if count["bool"] == count["all"]:
        return "bool"
    if count["plain"] < count["all"]:
        return "text"
    return ".int64" if count["whole."] == count["all"] else ".float64"


_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 1 << 20
_UNNAMED = "Unnamed: "  # And the column's number, as pandas has it.


class _Row(NamedTuple):
    line: int
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class _Layout:
    """How a file is written.

    Attributes:
        line: The first line of the header or, if there is none, of the rows.
        header: Its cells as they are written, or None.
        names: Of all columns, each once.
    """

    delimiter: str
    quote: str | None
    has_spaces: bool = False
    line: int = 1
    header: list[str] | None = None
    names: Sequence[str] = ()


class _QuoteError(DataError):
    """Quotes that do not match, or that may hide rows."""


def read_csv(file: PinnedFile, request: ReadRequest) -> Iterator[Any]:
    """Yield record batches. A first pass counts the cells, so that all have a say in the types."""
    if (layout := _find_layout(file, request)) is None:
        return
    try:
        counts = _count(file, layout, request)
    except _QuoteError:
        # Many programs write tabs without any quoting. Commas they cannot.
        layout = dataclasses.replace(layout, quote=None)
        may_lack_quoting = request.quote == "auto" and layout.delimiter == "\t"
        if not (may_lack_quoting and _lines_fit(file, layout, request)):
            raise
        counts = _count(file, layout, request)
    forms = choose_forms(counts, request)
    for key, form in forms.items():
        if request.forms is not None:
            forms[key] = request.forms.get(key, "text")
        elif counts[key][_look_of(form)] + counts[key]["missing"] != counts[key]["all"]:
            forms[key] = "text"  # Other files may yet show that it is.
    lines, first_row = Lines(file, request.encoding), 0
    for numbers, texts in _blocks(lines, layout, request):
        arrays = {}
        for key, form in forms.items():
            arrays[key] = array = _convert(texts[key], form)
            if isinstance(array, int):
                problem = _misfit(texts[key][array].as_py(), form, key)
                raise lines.error(problem, numbers[array], row=first_row + array, key=key)
        batch = pa.RecordBatch.from_pydict({**arrays, LINE_COLUMN: numbers})
        yield with_notes(batch, counts=counts, forms=forms)
        first_row += len(numbers)


def _count(file: PinnedFile, layout: _Layout, request: ReadRequest) -> dict[str, Counts]:
    counts: dict[str, Counts] = collections.defaultdict(Counts)
    for _, texts in _blocks(Lines(file, request.encoding), layout, request):
        for key, cells in texts.items():
            counts[key].update(_count_looks(cells, delimiter=layout.delimiter))
    # Spreadsheets end lines with spare delimiters.
    return {
        key: count
        for key, count in counts.items()
        if request.columns or not key.startswith(_UNNAMED) or count["empty"] < count["all"]
    }


def _blocks(
    lines: Lines, layout: _Layout, request: ReadRequest
) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Yield the line numbers of some rows, and each wanted column as text."""
    wanted = layout.names
    if request.columns is not None:
        wanted = [key for key in request.columns if key in layout.names]
    elif layout.header and not layout.header[0].strip():  # pandas' index has no name.
        wanted = layout.names[1:]
    for block in lines.blocks(_body(lines, layout, request)):
        numbers, rows = zip(*block, strict=True)
        columns = dict(zip(layout.names, zip(*rows, strict=True), strict=True))
        yield list(numbers), {key: pa.array(columns[key], pa.string()) for key in wanted}


def _body(lines: Lines, layout: _Layout, request: ReadRequest) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows below the header, each with as many cells as there are names."""
    width, row = len(layout.names), 0
    # Where files were joined with `cat`, their headers come again.
    repeated = layout.header if width > 1 and not request.of_old_run else None
    may_hide_rows = request.quote == "auto" and width > 1
    rows = _parse(itertools.islice(lines, layout.line - 1, None), layout, layout.line, lines)
    for line, cells in itertools.islice(rows, layout.header is not None, None):
        if lines.number > line and may_hide_rows and _is_whole_rows(cells, layout.delimiter):
            # A comma in each line of a cell may be chance, unless the whole file has no others.
            if layout.delimiter == "\t" or _lines_fit(lines.file, layout, request):
                raise _quote_error(
                    f"a quote here is closed in line {lines.number}, but each line is also a "
                    f"whole row. If that is one cell, pass quote={layout.quote!r}.",
                    lines,
                    line,
                )
            may_hide_rows = False
        if cells == repeated:
            continue
        if len(cells) != width:
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise lines.error(_other_width(cells, layout, row), line, row=row)
            del cells[width:]
        row += 1
        yield line, cells


def _is_whole_rows(cells: list[str], delimiter: str) -> bool:
    """Whether each line of a row has all cells. A tab at a line's start is code's indentation."""
    lines = re.split("\n+", delimiter.join(cells))
    is_code = any(line.startswith("\t") for line in lines[1:])
    return not is_code and all(line.count(delimiter) == len(cells) - 1 for line in lines)


def _other_width(cells: list[str], layout: _Layout, row: int) -> str:
    advice = "If this is a note or a total, remove the line."
    if len(cells) > len(layout.names):
        advice = f"A cell that holds {layout.delimiter!r} needs quotes around it."
    if not row:
        advice += " If a title stands above the header, pass its number of lines as `skip_lines`."
    return (
        f"expected {len(layout.names)} cells, for the columns {list(layout.names)!s:.200}; found "
        f"{len(cells)}: {cells!s:.200}. {advice}"
    )


def _parse(
    source: Iterable[str], layout: _Layout, first_line: int, lines: Lines | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not blank. Without `lines` to blame, wrong quotes are let pass."""
    reader = csv.reader(
        source,
        delimiter=layout.delimiter,
        skipinitialspace=layout.has_spaces,
        quotechar=layout.quote,
        quoting=csv.QUOTE_MINIMAL if layout.quote else csv.QUOTE_NONE,
        strict=lines is not None,
    )
    # The limit belongs to the whole process. It is only ever raised here.
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    line = first_line
    try:
        for cells in reader:
            if any(map(str.strip, cells)) or (cells == [""] and len(layout.names) == 1):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        if lines is not None:
            raise _quote_error(f"the row's quotes do not match ({error}).", lines, line) from None


def _quote_error(problem: str, lines: Lines, line: int) -> DataError:
    problem += " If quotes in this file are ordinary characters, pass quote=None."
    return _QuoteError(problem, dataset=lines.file.dataset, file=lines.file.name, line=line)


def _lines_fit(file: PinnedFile, layout: _Layout, request: ReadRequest) -> bool:
    """Whether each line is a whole row if quotes are ordinary characters."""
    source = itertools.islice(Lines(file, request.encoding), layout.line - 1, None)
    rows = _parse(source, dataclasses.replace(layout, quote=None), layout.line)
    numeric: list[int] = []
    for row, (_, cells) in enumerate(rows):
        if len(cells) != len(layout.names):
            return False
        # A sentence's second line may hold a comma by chance, but then no number before it.
        if row == (layout.header is not None):
            numeric = [at for at, cell in enumerate(cells) if is_number(cell)]
        if not all(is_number(cells[at]) or is_missing(cells[at]) for at in numeric):
            return False
    return True


def _find_layout(file: PinnedFile, request: ReadRequest) -> _Layout | None:
    """Look at the first lines. Return None if there are none."""
    lines = Lines(file, request.encoding)
    start, sample = _sample(lines, request.skip_lines or 0)
    delimiter = request.delimiter
    if sample and (hint := re.fullmatch(r"sep=(.)\n", sample[0])):  # As Excel reads it.
        start, sample, delimiter = start + 1, sample[1:], delimiter or hint[1]
    if sample and max(map(sample[0].count, delimiter or _DELIMITERS)) >= MOST_COLUMNS:
        raise lines.error(f"expected at most {MOST_COLUMNS:,} columns.", start)
    readings = [_Reading(sample, start, one, request) for one in delimiter or _DELIMITERS]
    if not readings[0].rows:
        return None
    reading = _choose(readings, lines, request)
    (line, first), *body = reading.rows
    if len(first) > MOST_COLUMNS:
        raise lines.error(f"expected at most {MOST_COLUMNS:,} columns.", line)
    given, names = request.header, _unique(first)
    if given is None and not set(request.columns or [""]) <= set(names):
        _require_header(first, [row.cells for row in body], line, lines)
    header = first if given in (None, True) or given == names else None
    if header is None:
        names = list(given) if isinstance(given, list) else list(map(str, range(len(first))))
    for key in request.columns or ():
        if key not in names and key not in request.partitions:
            raise lines.error(no_such_column(key, names), line, key=key)
    has_spaces = _has_spaces(sample[line - start], reading.layout.delimiter)
    return dataclasses.replace(
        reading.layout, has_spaces=has_spaces, line=line, header=header, names=names
    )


def _has_spaces(line: str, delimiter: str) -> bool:
    return 0 < line.count(delimiter) == line.count(f"{delimiter} ")


def _sample(lines: Lines, skipped: int) -> tuple[int, list[str]]:
    """Return the number of the first line that is not empty, and some lines from there on."""
    source = itertools.dropwhile(
        lambda line: not line.strip(), itertools.islice(lines, skipped, None)
    )
    sample, size = [], 0
    for line in itertools.islice(source, _SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > _SAMPLE_CHARACTERS and len(sample) > 2:
            break
    return lines.number - len(sample) + 1, sample


class _Reading:
    """The first rows of a file as one delimiter would cut them."""

    def __init__(self, sample: list[str], line: int, delimiter: str, request: ReadRequest) -> None:
        cut = next((text for text in sample if delimiter in text), "")
        quote = '"' if request.quote == "auto" else request.quote
        self.layout = _Layout(delimiter, quote, _has_spaces(cut, delimiter))
        self.rows = [_Row(*row) for row in _parse(sample, self.layout, line)]
        widths = collections.Counter(len(row.cells) for row in self.rows if len(row.cells) > 1)
        self.even_rows = max(widths.values(), default=0)

    def drop_title(self) -> bool:
        """Start at the header, if narrower rows come first that evidently are no data."""
        widths = [_filled_width(row.cells) for row in self.rows]
        usual = statistics.median_low([width for width in widths if width > 1] or [1])
        at = next(at for at, width in enumerate(widths) if width >= usual)
        header, *body = (row.cells for row in self.rows[at:])
        # Notes may follow the table, and the sample may end within a row.
        even = [len(cells) >= len(header) >= _filled_width(cells) for cells in body]
        if not at or not body or even.count(False) > min(3, len(body) // 2):
            return False
        first, last = self.rows[0], self.rows[at - 1]
        stands_apart = len(last.cells) > 1 or self.rows[at].line > last.line + 1
        stands_apart |= last.cells[0].startswith("#")
        is_phrase = max(widths[:at]) == 1 and " " in first.cells[0].strip()
        is_header = _names_numbers(header, body) or _are_numbered(header, body)
        if (stands_apart and is_phrase) or (is_header and (stands_apart or at <= len(body))):
            del self.rows[:at]
            return True
        return False


def _choose(readings: list[_Reading], lines: Lines, request: ReadRequest) -> _Reading:
    """Return the reading with the right delimiter, from the header on."""
    best = max(readings, key=lambda reading: reading.even_rows)
    may_have_title = request.skip_lines is None and request.header in (None, True)
    if may_have_title and best.even_rows and best.drop_title():
        return best
    line = readings[0].rows[0].line
    cutting = [one for one in readings if one.rows and len(one.rows[0].cells) > 1]
    tabs = next((one for one in readings if one.layout.delimiter == "\t"), None)
    if has_suffix(lines.file.name, ".tsv") and tabs and (tabs in cutting or not cutting):
        return tabs
    most = max((one.even_rows for one in cutting), default=0)
    found = [one for one in cutting if one.even_rows == most]
    if len(found) > 1:
        held = [one.layout.delimiter for one in found]
        raise lines.error(f"the rows hold each of {held}. Pass one of them as `delimiter`.", line)
    is_open = request.delimiter is None and request.skip_lines is None
    others_are_even = 1 < best.even_rows == len(best.rows) - 1
    if not found and is_open and others_are_even and best.layout.delimiter != ",":
        raise lines.error(
            f"all rows but the first hold {best.layout.delimiter!r}. If that one is a title, pass "
            f"skip_lines={line}. If the file has one column, pass delimiter=','.",
            line,
        )
    return found[0] if found else readings[0]


def _filled_width(cells: list[str]) -> int:
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


def _columns(first: list[str], body: list[list[str]]) -> Iterator[tuple[str, list[str]]]:
    """Yield each cell of the first row, with the filled ones below it."""
    rows = [row for row in body if len(row) >= len(first) and (row != first or len(first) == 1)]
    for at, cell in enumerate(first):
        below = (row[at].strip() for row in rows)
        yield cell.strip(), [one for one in below if not is_missing(one)]


def _names_numbers(first: list[str], body: list[list[str]]) -> bool:
    """Whether a word stands above a column of numbers or booleans, as only in a header."""
    return any(
        below and not is_missing(cell) and not look(cell) and all(map(look, below))
        for cell, below in _columns(first, body)
        for look in (is_number, is_bool)
    )


def _require_header(first: list[str], body: list[list[str]], line: int, lines: Lines) -> None:
    """Refuse a first row that may be data or a title, since taking it would lose a row."""
    if _names_numbers(first, body) or _are_numbered(first, body):
        return
    for at, (cell, below) in enumerate(_columns(first, body)):
        is_sentence = cell.endswith((".", "!")) and cell.count(" ") > 2
        if is_number(cell) or is_sentence or _shape(cell) in map(_shape, below):
            doubt = f"{cell!r:.60} looks like data"
        elif at and not cell and body and below and len(below) == len(body):
            doubt = f"column {at + 1} has no name"
        else:
            continue
        raise lines.error(
            f"expected a header with the columns' names, found {first!s:.200}, where {doubt}. If "
            "the file has no header, pass the names as header=[...], or header=False to number "
            f"them. If this is a title, pass skip_lines={line}; if it is the header, header=True.",
            line,
        )


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def _are_numbered(first: list[str], body: list[list[str]]) -> bool:
    """Whether columns are named by years, or by 0, 1, ... as pandas does, above other numbers."""
    columns = [(cell, below) for cell, below in _columns(first, body) if is_number(cell)]
    if not columns or not all(cell.isdecimal() and len(cell) < 9 for cell, _ in columns):
        return False
    names = [int(cell) for cell, _ in columns]
    cells = [cell for _, below in columns for cell in below]
    has_fractions = 2 * sum("." in cell for cell in cells) > len(cells)
    if names == list(range(len(names))):
        has_index = not first[0].strip() and len(names) == len(first) - 1
        return has_index or (has_fractions and len(names) > 1)
    is_year = re.compile(r"(19|20)\d\d").fullmatch
    are_years = all(is_year(cell) for cell, _ in columns) and len(set(names)) == len(names)
    are_others = len(names) > 1 and 2 * sum(bool(is_year(cell)) for cell in cells) < len(cells)
    return are_years and (has_fractions or are_others)


def _unique(header: list[str]) -> list[str]:
    """Name the columns. A name that comes again gets a number, as in pandas: x, x.1."""
    names = [cell.strip() or f"{_UNNAMED}{at}" for at, cell in enumerate(header)]
    taken, seen = set(names), collections.Counter[str]()
    for at, name in enumerate(names):
        if seen[name]:
            while (new := f"{name}.{seen[name]}") in taken:
                seen[name] += 1
            names[at] = new
            taken.add(new)
        seen[name] += 1
    return names
