"""Vocabularies of words, characters and bytes, their files, and cleaning text for them."""

import ast
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit._suggest import did_you_mean
from toolkit.datasets._base._errors import DataError, shown
from toolkit.datasets._base._options import with_plain_paths
from toolkit.datasets._base._run_seed import run_version
from toolkit.datasets._base._spec import Array, Indices, Spec
from toolkit.datasets._bytes._content import (
    each_line,
    parse_literal,
    read_literal,
    read_plain_pickle,
    read_start,
    read_text,
)
from toolkit.datasets._bytes._paths import FilePath, has_suffix
from toolkit.registry import VOCABULARIES

Label: TypeAlias = str | int
Ids: TypeAlias = Sequence[int] | Array

_SINGLE_LABELS = ("unknown_label", "bos_label", "eos_label", "pad_label")
_LABEL_GROUPS = ("control_symbols", "user_defined_symbols")
BYTE_LABELS = tuple(map(chr, range(256)))
_MOST_UNUSED_IDS = 1 << 20
_WITH_NUMBER = re.compile(r"\S+[ \t]+-?\d[\d.e+-]*")
_WHOLE = re.compile(r"[0-9]{1,9}(\.0)?")


class Labels(NamedTuple):
    """Each id's label, and each label's id. Several labels may share an id."""

    names: list[str]
    ids: dict[str, int]


def _labels_from_list(names: Sequence[str]) -> Labels:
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
    filled = _labels_from_list([names.get(n, f"<unused-{n}>") for n in range(count)])
    return Labels(filled.names, {**filled.ids, **ids})


def _read_vocabulary_file(path: FilePath, *, keep_spaces: bool, characters: bool) -> Labels:
    """Read a pickled dict, a dict or a list as text, or lines of a label and perhaps its id."""
    if has_suffix(path, ".pkl"):
        return labels_from_dict(read_plain_pickle(path), file=path)
    if _starts_with_brace(path) or has_suffix(path, ".json"):
        return _from_literal(read_literal(path), path)
    labels = read_symbol_list(path, keep_spaces=keep_spaces, characters=characters)
    if keep_spaces or run_version() < 3 or not all(map(_WITH_NUMBER.fullmatch, labels.names)):
        return labels
    # No word has a space, so these lines as labels would make all text unknown.
    numbers = dict(name.split() for name in labels.names)
    if set(numbers.values()) == set(map(str, range(len(labels.names)))):
        return _from_literal(numbers, path)
    raise DataError(
        f"expected one label per line, found a number beside each, as in {labels.names[0]!r:.60}. "
        "They are not the ids from 0, so remove that column of counts or scores.",
        file=path,
    )


def _from_literal(saved: Any, path: FilePath) -> Labels:
    if isinstance(saved, list) and saved and all(isinstance(name, str) for name in saved):
        return _labels_from_list(saved)
    if isinstance(saved, dict):  # Spreadsheets and other languages write 7 as "7" or 7.0.
        saved = {
            name: int(float(number)) if _WHOLE.fullmatch(str(number)) else number
            for name, number in saved.items()
        }
    return labels_from_dict(saved, file=path)


def read_symbol_map(path: FilePath) -> Labels:
    """Read a pickled dict, a Python dict, or lines of a label and its id."""
    if has_suffix(path, ".pkl"):
        return labels_from_dict(read_plain_pickle(path), file=path)
    if _starts_with_brace(path) and (text := read_text(path)).rstrip().endswith("}"):
        return labels_from_dict(parse_literal(text, file=path), file=path)
    ids = {}
    for number, line in enumerate(each_line(path), 1):
        match line.split():
            case [label, index] if index.isdecimal():
                ids[label] = int(index)
            case [_, *_]:
                problem = f"expected a symbol and its id, found {line!r:.100}."
                raise DataError(problem, file=path, line=number)
    return labels_from_dict(ids, file=path)


def _starts_with_brace(path: FilePath) -> bool:
    return read_start(path, 4096).lstrip().startswith(b"{")


def read_symbol_list(path: FilePath, *, characters: bool, keep_spaces: bool = False) -> Labels:
    names = list(each_line(path))
    # Where a space can be encoded, a line of one whitespace character is that character's label.
    blank = [
        not name.strip() and not (len(name) == 1 and (characters or keep_spaces)) for name in names
    ]
    if all(blank):
        raise DataError("expected one label per line, found an empty file.", file=path)
    del names[len(names) - blank[::-1].index(False) :]
    # BERT's vocabularies have labels such as U+2028, which nobody types by accident.
    empty = [at for at, name in enumerate(names) if blank[at] and name.isascii()]
    if empty and run_version() >= 3:
        raise DataError(
            "expected a label, found an empty line. A line's number is its label's id, so remove "
            "the line, or write a label such as <unused> there to keep the later ids.",
            file=path,
            line=empty[0] + 1,
        )
    return _labels_from_list(names if keep_spaces else [name.strip() or name for name in names])


class Vocabulary:
    """Turns text into label ids and back. This one splits text into words at whitespace.

    To write your own, subclass it, pass `labels` up, and override `encode` and `decode`.

    Ids run from 0 without gaps, and labels may share one. Those of a subclass are checked against
    `num_labels`. Where a dataset takes a dict for a vocabulary, its "class" is this one by default,
    or `BytePairEncoding` if it has a "bpe_file".

    Args:
        vocab_file: A dict from label to id (a Python literal, JSON or `.pkl`), a JSON list, or one
            label per line, perhaps with its id beside it. A blank line between labels is an error.
            It may be compressed.
        labels: The labels in the order of their ids, or a dict of them, instead of a file.
        unknown_label: Stands in for what is not in the vocabulary. With None, that is an error.
        bos_label: Sets `bos_label_id`. Like the next four, it adds nothing to a sequence.
        eos_label: Sets `eos_label_id`.
        pad_label: Sets `pad_label_id`.
        control_symbols: A dict from name to label; sets `control_symbol_ids`.
        user_defined_symbols: A dict from name to label; sets `user_defined_symbol_ids`.
        special_symbols_via_file: A Python dict with values for the six options above.
        seq_postfix: Ids to append to every sequence.
        num_labels: The expected number of ids, as a check.
        single_whitespace_split: Labels are joined by exactly one space, and may hold spaces.
    """

    labels: list[str]
    vocab_file: FilePath | None = None
    unknown_label_id: int | None = None
    bos_label_id: int | None = None
    eos_label_id: int | None = None
    pad_label_id: int | None = None
    control_symbol_ids: Mapping[str, int]
    user_defined_symbol_ids: Mapping[str, int]
    seq_postfix: Sequence[int] = ()
    single_whitespace_split: bool = False

    _default_unknown_label = "UNK"
    # Whether a dataset hands `encode` each sequence's `rng`, as its second argument.
    _draws = False
    _labels_are_characters = False

    def __init__(
        self,
        vocab_file: FilePath | None = None,
        *,
        labels: Sequence[str] | Mapping[str, int] | Callable[[], Sequence[str]] | None = None,
        unknown_label: Label | None = "UNK",
        bos_label: Label | None = None,
        eos_label: Label | None = None,
        pad_label: Label | None = None,
        control_symbols: Mapping[str, Label] | None = None,
        user_defined_symbols: Mapping[str, Label] | None = None,
        special_symbols_via_file: FilePath | None = None,
        seq_postfix: Sequence[int] | None = None,
        num_labels: int | None = None,
        single_whitespace_split: bool = False,
    ) -> None:
        self.vocab_file = vocab_file
        self.single_whitespace_split = single_whitespace_split
        self.labels, self._ids = self._load(labels() if callable(labels) else labels)
        if num_labels not in (None, self.num_labels):
            problem = f"expected num_labels={num_labels}, found {self.num_labels} labels."
            raise DataError(problem, file=vocab_file)

        saved = _read_special_symbols(special_symbols_via_file)
        if unknown_label == self._default_unknown_label:
            unknown_label = saved.get("unknown_label", unknown_label)
        if unknown_label is not None:
            self.unknown_label_id = self._id_for("unknown_label", unknown_label)
        self.bos_label_id = self._optional_id("bos_label", bos_label, saved)
        self.eos_label_id = self._optional_id("eos_label", eos_label, saved)
        self.pad_label_id = self._optional_id("pad_label", pad_label, saved)
        self.control_symbol_ids = self._named_ids("control_symbols", control_symbols, saved)
        self.user_defined_symbol_ids = self._named_ids(
            "user_defined_symbols", user_defined_symbols, saved
        )
        if not isinstance(seq_postfix, list | tuple | None):
            raise ToolkitTypeError(f"Expected a list of ids as seq_postfix, found {seq_postfix!r}.")
        self.seq_postfix = [self._id_for("seq_postfix", label) for label in seq_postfix or ()]

    @functools.cached_property
    def num_labels(self) -> int:
        """The number of ids."""
        return len(self.labels)

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, followed by `seq_postfix`."""
        words = self._label_pattern.findall(text) if self.single_whitespace_split else text.split()
        return self._look_up(words)

    def decode(self, ids: Ids) -> str:
        """Return the text of some ids."""
        return " ".join(self._names(ids))

    def __repr__(self) -> str:
        source = "" if self.vocab_file is None else f" from {shown(self.vocab_file)!r}"
        return f"<{type(self).__name__} of {self.num_labels} labels{source}>"

    def _sample(self, text: str, rng: np.random.Generator | None) -> list[int]:
        encode: Callable[..., list[int]] = self.encode
        return encode(text, rng) if self._draws and rng else encode(text)

    def _count_ids(self, text: str) -> int:
        return len(self.encode(text))

    def _look_up(self, tokens: Sequence[str]) -> list[int]:
        unknown = self.unknown_label_id
        ids: list[Any] = list(map(self._ids.get, tokens, itertools.repeat(unknown)))
        if unknown is None and None in ids:
            raise DataError(
                f"{tokens[ids.index(None)]!r} is not in the vocabulary {self!r}. "
                "Add it, or set unknown_label."
            )
        ids += self.seq_postfix
        return ids

    def _checked(self, ids: Ids) -> list[int]:
        numbers: list[int] = np.asarray(ids).tolist()
        for number in numbers:
            if not isinstance(number, int) or not 0 <= number < self.num_labels:
                raise ToolkitValueError(
                    f"{self!r} decodes one sequence of ids from 0 to {self.num_labels - 1}, "
                    f"found {number!r:.60} in it."
                )
        return numbers

    def _names(self, ids: Ids) -> Iterable[str]:
        return map(self.labels.__getitem__, self._checked(ids))

    @functools.cached_property
    def _label_pattern(self) -> re.Pattern[str]:
        return re.compile(rf"({'|'.join(map(re.escape, self.labels))}|\S+)(?: |$)")

    def _load(self, labels: Sequence[str] | Mapping[str, int] | None) -> Labels:
        if self.vocab_file is not None and labels is None:
            return _read_vocabulary_file(
                self.vocab_file,
                keep_spaces=self.single_whitespace_split,
                characters=self._labels_are_characters,
            )
        if self.vocab_file is not None or labels is None:
            raise ToolkitTypeError(f"{type(self).__name__} needs either vocab_file or labels.")
        return (
            labels_from_dict(labels) if isinstance(labels, Mapping) else _labels_from_list(labels)
        )

    def _id_for(self, option: str, label: Label) -> int:
        if isinstance(label, str) and label in self._ids:
            return self._ids[label]
        if isinstance(label, int | np.integer) and 0 <= label < self.num_labels:
            return int(label)
        way_out = " or None, which makes unknown tokens an error" * (option == "unknown_label")
        raise DataError(
            f"{option} is {label!r}, which is not among the vocabulary's {self.num_labels} labels "
            f"({', '.join(map(repr, self.labels[:5]))}, ...). Choose one of them{way_out}."
            f"{did_you_mean(label, self._ids) if isinstance(label, str) else ''}",
            file=self.vocab_file,
        )

    def _optional_id(self, option: str, label: Label | None, saved: dict[str, Any]) -> int | None:
        label = saved.get(option) if label is None else label
        # SentencePiece, and configs made from it, write -1 for "none".
        return None if label is None or label == -1 else self._id_for(option, label)

    def _named_ids(
        self, option: str, given: Mapping[str, Label] | None, saved: dict[str, Any]
    ) -> dict[str, int]:
        labels = {**saved.get(option, {}), **(given or {})}
        return {name: self._id_for(option, label) for name, label in labels.items()}


def _read_special_symbols(path: FilePath | None) -> dict[str, Any]:
    saved = {} if path is None else read_literal(path)
    names = (*_SINGLE_LABELS, *_LABEL_GROUPS)
    if not isinstance(saved, dict) or not saved.keys() <= set(names):
        raise DataError(f"expected a dict with keys from {names}, found {saved!r:.200}.", file=path)
    return saved


def label_spec(vocabulary: Vocabulary, dtype: npt.DTypeLike) -> Spec:
    return Spec(dtype, (None,), vocabulary.num_labels, getattr(vocabulary, "labels", None))


def end_to_end(sequences: Sequence[Sequence[int]]) -> tuple[Array, Indices]:
    lengths = list(map(len, sequences))
    ids = np.fromiter(itertools.chain.from_iterable(sequences), np.int64, sum(lengths))
    return ids, np.array(lengths, np.int64)


def as_vocabulary(vocabulary: Vocabulary | Mapping[str, Any], *, option: str) -> Vocabulary:
    built: Any = vocabulary
    if isinstance(vocabulary, Mapping):
        default = "BytePairEncoding" if "bpe_file" in vocabulary else "Vocabulary"
        built = VOCABULARIES.build({"class": default, **with_plain_paths(dict(vocabulary))})
    if isinstance(built, Vocabulary):
        return built
    has_labels = hasattr(built, "labels") or hasattr(built, "num_labels")
    if not has_labels or not hasattr(built, "encode"):
        raise ToolkitTypeError(
            f"Expected a vocabulary as {option}: a dict such as {{'vocab_file': ...}}, or an "
            f"object with encode, decode, and labels or num_labels. Found {built!r:.100}."
        )
    return AdoptedVocabulary(built)


class AdoptedVocabulary(Vocabulary):
    """A user's vocabulary that is no subclass."""

    def __init__(self, original: Any) -> None:
        labels = original.labels if hasattr(original, "labels") else range(original.num_labels)
        super().__init__(labels=list(map(str, labels)), unknown_label=None)
        self._original = original

    def encode(self, text: str) -> list[int]:
        return list(self._original.encode(text))

    def decode(self, ids: Ids) -> str:
        return str(self._original.decode(ids))


class CharacterTargets(Vocabulary):
    """One label per character, spaces too.

    Args:
        vocab_file: A dict from character to id, or one character per line. A line of one whitespace
            character is that character.
        unknown_label: Stands in for what is not in the vocabulary. With None, that is an error.
    """

    _default_unknown_label = "@"
    _labels_are_characters = True
    _refused_options: ClassVar = {"single_whitespace_split": "this vocabulary makes no words"}

    def __init__(
        self,
        vocab_file: FilePath | None = None,
        *,
        unknown_label: Label | None = "@",
        **options: Any,
    ) -> None:
        super().__init__(
            vocab_file, unknown_label=unknown_label, single_whitespace_split=False, **options
        )

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, followed by `seq_postfix`."""
        return self._look_up(text)

    def decode(self, ids: Ids) -> str:
        """Return the text of some ids."""
        return "".join(self._names(ids))


class Utf8ByteTargets(Vocabulary):
    """The 256 bytes of UTF-8. It needs no file, and no text is unknown to it."""

    _refused_options: ClassVar = dict.fromkeys(
        ("vocab_file", "labels", "unknown_label", "single_whitespace_split"),
        "the labels are always the 256 bytes",
    )

    def __init__(self, **options: Any) -> None:
        super().__init__(
            None, labels=BYTE_LABELS, unknown_label=None, single_whitespace_split=False, **options
        )

    def encode(self, text: str) -> list[int]:
        """Return the bytes of `text`, followed by `seq_postfix`."""
        return [*text.encode(), *self.seq_postfix]

    def decode(self, ids: Ids) -> str:
        """Return the text of some bytes. Those that are not UTF-8 become U+FFFD."""
        return bytes(self._checked(ids)).decode(errors="replace")


Cleaner: TypeAlias = Callable[[str], str]
Cleaning: TypeAlias = str | Cleaner | Sequence[str | Cleaner] | None

_ORDINARY_WORD = re.compile(r"(?<!\S)(?!\[\S*\]|<\S*>)\S+")


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _lowercase_keep_special(text: str) -> str:
    return _ORDINARY_WORD.sub(lambda word: word[0].lower(), text)


def _basic(text: str) -> str:
    return _collapse_whitespace(text.lower())


def _remove_chars(text: str, *, chars: str) -> str:
    return _collapse_whitespace(text.translate(dict.fromkeys(map(ord, chars), " ")))


def _replace(text: str, *, old: str, new: str) -> str:
    return text.replace(old, new)


_NAMED: dict[str, Cleaner] = {
    "lowercase": str.lower,
    "lowercase_keep_special": _lowercase_keep_special,
    "collapse_whitespace": _collapse_whitespace,
    "basic_cleaners": _basic,
}


def as_cleaner(cleaning: Cleaning, *, option: str) -> Cleaner | None:
    """Return one function for a function, a name or a list of them. Text is never evaluated."""
    return functools.partial(_apply, _steps(cleaning, option), option) if cleaning else None


def _apply(steps: Sequence[Cleaner], option: str, text: str) -> str:
    for step in steps:
        if not isinstance(text := step(text), str):
            raise ToolkitTypeError(f"Expected text from {option}, but {step!r} gave {text!r:.100}.")
    return text


def _steps(cleaning: Any, option: str) -> list[Cleaner]:
    if callable(cleaning):
        return [cleaning]
    if isinstance(cleaning, list | tuple):
        return [step for item in cleaning for step in _steps(item, option)]
    try:
        return _parse(ast.parse(str(cleaning).strip(), mode="eval").body)
    except (SyntaxError, ValueError):
        raise ToolkitValueError(
            f"{option}={cleaning!r} is not supported.{did_you_mean(cleaning, _NAMED)} "
            f"Pass a function, or any of {', '.join(_NAMED)}, get_remove_chars('...') and "
            "get_replace('old', 'new')."
        ) from None


def _parse(node: ast.expr) -> list[Cleaner]:
    match node:
        case ast.Name(name) | ast.Constant(str(name)) if name in _NAMED:
            return [_NAMED[name]]
        case ast.Tuple(items) | ast.List(items):
            return [step for item in items for step in _parse(item)]
        case ast.Call(ast.Name("get_remove_chars"), [chars], []):
            return [functools.partial(_remove_chars, chars="".join(ast.literal_eval(chars)))]
        case ast.Call(
            ast.Name("get_replace"), [ast.Constant(str(old)), ast.Constant(str(new))], []
        ):
            return [functools.partial(_replace, old=old, new=new)]
    raise ValueError(ast.dump(node))
