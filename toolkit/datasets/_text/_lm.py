"""One sequence per line of text, and the older way to ids: symbol files with such as `[NOISE]`."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias, Unpack

import numpy as np
import numpy.typing as npt

from toolkit._errors import ToolkitTypeError, ToolkitValueError, warn
from toolkit.datasets._base._errors import DataError, blaming
from toolkit.datasets._base._spec import Array, Spec, ignoring
from toolkit.datasets._bytes._content import read_literal, read_tag_list
from toolkit.datasets._bytes._files import find_files
from toolkit.datasets._bytes._paths import FilePath, absolute
from toolkit.datasets._core._tags import encode_tags
from toolkit.datasets._core._views import Selected
from toolkit.datasets._dataset import DatasetOptions
from toolkit.datasets._text._drawing import DrawingDataset
from toolkit.datasets._text._lines import TextLines
from toolkit.datasets._text._rows import DelayedColumn, TextColumn, TextRows
from toolkit.datasets._text._vocabulary import (
    Cleaning,
    Ids,
    Vocabulary,
    as_cleaner,
    as_vocabulary,
    read_symbol_list,
    read_symbol_map,
)
from toolkit.registry._api import check_arguments

_BRACKET = re.compile(r"[][]")
_WHITESPACE = re.compile(r"\s")


@dataclass(frozen=True, kw_only=True)
class Orthography:
    """How text is cut into symbols. The fields are the keys of `parse_orth_opts`."""

    word_based: bool = False
    prefix: Sequence[str] = ()
    postfix: Sequence[str] = ()
    remove_chars: str = "(){}"
    collapse_spaces: bool = True
    final_strip: bool = True
    upper_case_special: bool = True
    square_brackets_for_specials: bool = True

    def parse(self, text: str) -> list[str]:
        """Clean `text`, and return its symbols between the prefix and the postfix."""
        for character in self.remove_chars:
            text = text.replace(character, "")
        if self.collapse_spaces:
            text = " ".join(text.split())
        return [*self.prefix, *self.cut(text.strip() if self.final_strip else text), *self.postfix]

    def cut(self, text: str) -> list[str]:
        symbols: list[str] = []
        done = 0
        for start, end in _specials(text) if self.square_brackets_for_specials else ():
            self._add_plain(symbols, text[done:start])
            symbols.append(text[start:end].upper() if self.upper_case_special else text[start:end])
            done = end
        self._add_plain(symbols, text[done:])
        return symbols

    def _add_plain(self, symbols: list[str], text: str) -> None:
        if self.word_based and symbols:
            # What follows a special without a space belongs to its word.
            ending, *rest = _WHITESPACE.split(text, maxsplit=1)
            symbols[-1] += ending
            text = "".join(rest)
        symbols += text.split() if self.word_based else text


def _specials(text: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of the outermost square brackets. One left open runs to the end."""
    depth = start = 0
    for bracket in _BRACKET.finditer(text):
        if bracket[0] == "[":
            start = start if depth else bracket.start()
            depth += 1
        elif depth and not (depth := depth - 1):
            yield start, bracket.end()
    if depth:
        yield start, len(text)


@dataclass(frozen=True, kw_only=True)
class SymbolOptions:
    """Those of `LmDataset`'s options that belong to symbol files."""

    orth_symbols_file: FilePath | None
    orth_symbols_map_file: FilePath | None
    orth_replace_map_file: FilePath | None
    word_based: bool
    word_end_symbol: str | None
    seq_end_symbol: str | None
    parse_orth_opts: Mapping[str, Any] | None
    auto_replace_unknown_symbol: bool
    unknown_symbol: str | None

    def without_effect(self) -> dict[str, str]:
        """Return each option that was set and does nothing, with the reason."""
        defaults = {"seq_end_symbol": "[END]", "unknown_symbol": "[UNKNOWN]"}
        given = [
            name for name, value in vars(self).items() if value and value != defaults.get(name)
        ]
        if not self.orth_symbols_file and not self.orth_symbols_map_file:
            return dict.fromkeys(given, "orth_vocab alone decides how text is encoded")
        reasons = {}
        if self.word_based:
            reasons["word_end_symbol"] = "it is for characters, and word_based is set"
        if not self.auto_replace_unknown_symbol:
            reasons["unknown_symbol"] = "auto_replace_unknown_symbol is not set"
        if "postfix" in (self.parse_orth_opts or {}):
            reasons["seq_end_symbol"] = "parse_orth_opts has a postfix"
        return {name: reason for name, reason in reasons.items() if name in given}


class SymbolVocabulary(Vocabulary):
    """Symbols, after replacements. Two spaces in a row count as one."""

    def __init__(self, options: SymbolOptions) -> None:
        word_end = None if options.word_based else options.word_end_symbol
        postfix = [symbol for symbol in (word_end, options.seq_end_symbol) if symbol]
        details: dict[str, Any] = {"word_based": options.word_based, "postfix": postfix}
        details |= options.parse_orth_opts or {}
        check_arguments(Orthography, (), details, label="parse_orth_opts")
        self._orthography = Orthography(**details)
        self._replacements = _read_replacements(options) | ({" ": [word_end]} if word_end else {})
        self._space = word_end or " "
        # What takes the place of an unknown symbol. With None, such a symbol is an error.
        stand_in = [options.unknown_symbol] if options.unknown_symbol else []
        self._stand_in = stand_in if options.auto_replace_unknown_symbol else None
        if file := options.orth_symbols_file:
            labels = read_symbol_list(file, characters=not self._orthography.word_based)
        else:
            labels = read_symbol_map(file := options.orth_symbols_map_file or "")
        super().__init__(labels=labels.names, unknown_label=None)
        self.vocab_file, self._ids = file, labels.ids

    def symbols(self, text: str) -> list[str]:
        symbols = self._orthography.parse(text)
        if self._replacements:
            symbols = [new for old in symbols for new in self._replacements.get(old, (old,))]
        if self._stand_in is not None and not self._knows(symbols):
            choices = ((old,) if old in self._ids else self._stand_in for old in symbols)
            symbols = list(itertools.chain.from_iterable(choices))
        pairs = itertools.pairwise(["", *symbols])
        return [now for before, now in pairs if now != self._space or before != now]

    def encode(self, text: str) -> list[int]:
        try:
            return [self._ids[symbol] for symbol in self.symbols(text)]
        except KeyError as error:
            raise DataError(
                f"the symbol {error.args[0]!r} is not in {str(self.vocab_file)!r}. Add it there, "
                "or set auto_replace_unknown_symbol with an unknown_symbol that is there, or set "
                "error_on_invalid_seq=False to skip such lines."
            ) from None

    def decode(self, ids: Ids) -> str:
        names = (" " if name == self._space else name for name in self._names(ids))
        return (" " if self._orthography.word_based else "").join(names)

    def _count_ids(self, text: str) -> int:
        """An unknown symbol fails when its line is read, not when an epoch is planned."""
        return len(self.symbols(text))

    def _knows(self, symbols: Sequence[str]) -> bool:
        return all(map(self._ids.__contains__, symbols))


def _read_replacements(options: SymbolOptions) -> dict[str, list[str]]:
    path = options.orth_replace_map_file
    saved = read_literal(path) if path else {}
    if not isinstance(saved, dict) or not all(isinstance(new, str) for new in saved.values()):
        raise DataError(f"expected a dict from symbol to text, found {saved!r:.99}.", file=path)
    return {old: Orthography(word_based=options.word_based).cut(new) for old, new in saved.items()}


_Paths: TypeAlias = FilePath | Sequence[FilePath]
_LatePath: TypeAlias = FilePath | Callable[[], FilePath] | None

_NO_PHONES = "phoneme sequences are drawn at random. Make them in a PostprocessingDataset"


class LmDataset(DrawingDataset):
    """A text corpus: each line is one sequence of label ids, under the key "data".

    The text stays on disk. Give one of `orth_vocab`, `orth_symbols_file` and
    `orth_symbols_map_file`. Orders sort by a line's size in bytes.

    Lines are stripped, and have under 64 MB. A lone CR ends one only in a file without LF. The
    index takes 16 bytes a line. Compressed files and XML are unpacked into a nameless file in
    `TMPDIR`, again by each spawned worker, so unpack a very large corpus yourself. For
    `max_frames`, subwords and your own vocabularies encode the corpus once.

    With a symbol file, `(){}` are deleted from a line and its whitespace is collapsed. It is cut
    into characters or words, with `[noise]` as one symbol in upper case, and gets the end symbols.
    Then symbols are replaced, and unknown ones dealt with.

    Args:
        corpus_file: One or more files or patterns, of UTF-8 text or Bliss XML. They may be
            compressed.
        orth_vocab: A vocabulary, or a dict that describes one.
        skip_empty_lines: Leave out blank lines.
        seq_list_file: A list of tags, one for each sequence, or such a list for each file.
        tag_prefix: Without `seq_list_file`, a tag is this and the sequence's number.
        orth_post_process: Applied to a line first: a function, a name, or a list of them. The names
            are "lowercase", "lowercase_keep_special", "collapse_whitespace", "basic_cleaners",
            "get_remove_chars('...')" and "get_replace('old', 'new')".
        dtype: The ids' type. The default is the smallest of int8, uint8 and int32 that fits.
        add_delayed_seq_data: Add the key "delayed": a start label, then `data[:-1]`.
        delayed_seq_data_start_symbol: That start label.
        orth_symbols_file: One symbol per line. The options from here on are for symbol files.
        orth_symbols_map_file: Lines of a symbol and its id, or a dict of them.
        orth_replace_map_file: A JSON dict from a symbol to the text that replaces it.
        word_based: Symbols are words, not characters.
        word_end_symbol: For characters: replaces each space, and follows the last word.
        seq_end_symbol: Ends each sequence.
        parse_orth_opts: How a line is cut into symbols: `remove_chars`, `collapse_spaces`,
            `final_strip`, `word_based`, `square_brackets_for_specials`, `upper_case_special`,
            `prefix` and `postfix`.
        auto_replace_unknown_symbol: Replace an unknown symbol with `unknown_symbol`.
        unknown_symbol: With None, unknown symbols are dropped instead of replaced.
        error_on_invalid_seq: If false, epochs skip lines that have an unknown symbol.
        log_skipped_seqs: If false, do not warn of those.
        log_auto_replace_unknown_symbols: RETURNN's; has no effect.
    """

    corpus_files: list[FilePath]
    orth_vocab: Vocabulary
    vocabularies: Mapping[str, Vocabulary]
    dtype: np.dtype[Any]
    skip_empty_lines: bool
    error_on_invalid_seq: bool

    _refused_options: ClassVar = {
        "phone_info": _NO_PHONES,
        "add_random_phone_seqs": _NO_PHONES,
        "_debug_limit_line_count": "for a shorter epoch, use partition_epoch",
    }

    def __init__(
        self,
        corpus_file: _Paths | Callable[[], _Paths],
        *,
        orth_vocab: Vocabulary | Mapping[str, Any] | None = None,
        skip_empty_lines: bool = True,
        seq_list_file: _Paths | None = None,
        tag_prefix: str | None = None,
        orth_post_process: Cleaning = None,
        dtype: npt.DTypeLike | None = None,
        add_delayed_seq_data: bool = False,
        delayed_seq_data_start_symbol: str = "[START]",
        orth_symbols_file: _LatePath = None,
        orth_symbols_map_file: _LatePath = None,
        orth_replace_map_file: _LatePath = None,
        word_based: bool = False,
        word_end_symbol: str | None = None,
        seq_end_symbol: str | None = "[END]",
        parse_orth_opts: Mapping[str, Any] | None = None,
        auto_replace_unknown_symbol: bool = False,
        unknown_symbol: str | None = "[UNKNOWN]",
        error_on_invalid_seq: bool = True,
        log_skipped_seqs: bool | int = True,
        log_auto_replace_unknown_symbols: bool | int = False,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__(**options)
        symbols = SymbolOptions(
            orth_symbols_file=_called(orth_symbols_file),
            orth_symbols_map_file=_called(orth_symbols_map_file),
            orth_replace_map_file=_called(orth_replace_map_file),
            word_based=word_based,
            word_end_symbol=word_end_symbol,
            seq_end_symbol=seq_end_symbol,
            parse_orth_opts=parse_orth_opts,
            auto_replace_unknown_symbol=auto_replace_unknown_symbol,
            unknown_symbol=unknown_symbol,
        )
        self.orth_vocab = self._vocabulary(orth_vocab, symbols)
        self.dtype = self._dtype_for(dtype)
        self.skip_empty_lines = skip_empty_lines
        self.error_on_invalid_seq = error_on_invalid_seq
        self._warn_of_skipping = bool(log_skipped_seqs)
        if not error_on_invalid_seq and orth_vocab:
            self._warn_no_effect("error_on_invalid_seq", "orth_vocab's unknown_label decides")
        if log_auto_replace_unknown_symbols:
            self._warn_no_effect("log_auto_replace_unknown_symbols", "nothing is logged")
        if delayed_seq_data_start_symbol != "[START]" and not add_delayed_seq_data:
            self._warn_no_effect("delayed_seq_data_start_symbol", "set add_delayed_seq_data")
        if tag_prefix and seq_list_file:
            self._warn_no_effect("tag_prefix", "the tags come from seq_list_file")

        clean = as_cleaner(orth_post_process, option="orth_post_process")
        self.corpus_files = paths = find_files(
            _called(corpus_file), "corpus_file", dataset=self.name
        )
        lines = TextLines(paths, dataset=self.name, skip_blank=skip_empty_lines, xml=True)
        self._data = TextColumn(lines, self.orth_vocab, self.dtype, clean)
        columns = {"data": self._data}
        if add_delayed_seq_data:
            with blaming(dataset=self.name):
                option = "delayed_seq_data_start_symbol"
                start = self.orth_vocab._id_for(option, delayed_seq_data_start_symbol)
            columns["delayed"] = DelayedColumn(self._data, start)
        self.vocabularies = dict.fromkeys(columns, self.orth_vocab)
        tags = self._read_tags(seq_list_file, lines) if seq_list_file else tag_prefix or "line-"
        files = map(absolute, self.corpus_files)
        self._scopes = list(zip(files, lines.counts, strict=True)) if seq_list_file else []
        self._corpus: TextRows = TextRows(columns, tags, dataset=self.name, sort_by_bytes=True)
        self._corpus.spec = ignoring(self._ignore_labels, self._corpus.spec)

    def _tag_scopes(self) -> Sequence[tuple[str, int]]:
        return self._scopes

    def _vocabulary(
        self, given: Vocabulary | Mapping[str, Any] | None, symbols: SymbolOptions
    ) -> Vocabulary:
        sources = (given, symbols.orth_symbols_file, symbols.orth_symbols_map_file)
        if (count := sum(map(bool, sources))) != 1:
            raise ToolkitTypeError(
                f"Dataset {self.name!r} needs exactly one of orth_vocab, orth_symbols_file and "
                f"orth_symbols_map_file; found {count}."
            )
        for option, reason in symbols.without_effect().items():
            self._warn_no_effect(option, reason)
        with blaming(dataset=self.name):
            made = as_vocabulary(given, option="orth_vocab") if given else SymbolVocabulary(symbols)
        return made

    def _dtype_for(self, given: npt.DTypeLike | None) -> np.dtype[Any]:
        count = self.orth_vocab.num_labels
        smallest = "int8" if count <= 128 else "uint8" if count <= 256 else "int32"
        smallest = "int32" if self._ignore_labels else smallest
        dtype = Spec(smallest if given is None else given, ()).dtype
        if dtype.kind not in "iu" or np.iinfo(dtype).max < count - 1:
            raise ToolkitValueError(
                f"Dataset {self.name!r}: dtype {dtype} cannot hold the ids of {count} labels. "
                f"Use {smallest}."
            )
        return dtype

    def _read_tags(self, seq_list_file: _Paths, lines: TextLines) -> Array:
        paths = find_files(seq_list_file, "seq_list_file", dataset=self.name)
        counts = [len(lines)] if len(paths) == 1 else lines.counts
        if len(paths) != len(counts):
            raise ToolkitValueError(
                f"Dataset {self.name!r}: seq_list_file must be one file, or one for each of the "
                f"{len(counts)} corpus files; found {len(paths)}."
            )
        parts = []
        for path, count in zip(paths, counts, strict=True):
            parts.append(encode_tags(read_tag_list(path, dataset=self.name)))
            if len(parts[-1]) != count:
                raise DataError(
                    f"expected a tag for each of {count} sequences, found {len(parts[-1])} tags."
                    + " Blank lines of the corpus are skipped; see skip_empty_lines."
                    * (self.skip_empty_lines and len(parts[-1]) > count),
                    dataset=self.name,
                    file=path,
                )
        return np.concatenate(parts)

    def _filter_epoch(self, rows: Selected, epoch: int) -> Selected:
        if self.error_on_invalid_seq or (valid := self._valid_lines) is None:
            return rows
        return rows.keep(np.flatnonzero(valid[rows.indices]))

    @functools.cached_property
    def _valid_lines(self) -> Array | None:
        if not isinstance(vocabulary := self.orth_vocab, SymbolVocabulary):
            return None
        clean, symbols = self._data.clean or str, vocabulary.symbols
        valid = self._corpus.scan("data", lambda text: vocabulary._knows(symbols(clean(text)))) > 0
        if self._warn_of_skipping and len(invalid := np.flatnonzero(~valid)):
            warn(
                f"Dataset {self.name!r} skips {len(invalid)} of {len(valid)} lines for unknown "
                f"symbols, the first being {self._corpus.tags(invalid[:1])[0]!r}."
            )
        return valid


def _called(value: Any) -> Any:
    return value() if callable(value) else value
