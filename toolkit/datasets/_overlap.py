"""Finding the sequences that are in both training and held-out data, by their content.

Small items, such as rows of a few categories, are in both by chance. So a match counts only if the
item holds too much information for that, or if there are far more matches than repeats.
"""

import array
import contextlib
import functools
import hashlib
import itertools
import math
import operator
import os
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toolkit._chance import is_beyond_luck
from toolkit.datasets._base._spec import TEXT_KINDS, Array, Seq
from toolkit.datasets._core._rows import Rows, Stream
from toolkit.datasets._core._tags import Strings
from toolkit.datasets._core._views import source_of
from toolkit.datasets._folder import FolderRows
from toolkit.datasets._loading._content import leaves_of
from toolkit.datasets._tables._rows import TableRows

_ID = re.compile(r"(?i:(?<![a-z])(?:u?u?id|idx|index)$|^unnamed)|[a-z]I[dD]$")

_VIEWS = ("whole", "main", "shared", "stored", "file", "place")
_IN_FILES = (FolderRows, TableRows)
_LEAST_VALUES = 4  # With fewer, a key is a label, a number or a name.
_SAMPLED_ITEMS, _SAMPLED_VALUES = 512, 64
_BITS_BEYOND_DOUBT = 128
_SPARE_BITS = 10
_SAMPLED_LETTERS = 128
_FEW_LETTERS = 0.3  # Where so many names agree, the letter is part of a suffix or a folder.
_NEARLY_INDEPENDENT = 1.2
_FEW_REPEATS, _SOME_REPEATS = 0.02, 0.1
_NEARLY_ALL = 0.97  # A loader may drop its last batch.


class Role(NamedTuple):
    """What a dataset is for, as far as can be told.

    Attributes:
        name: What it is called: "training", "held out", "evaluation", or None.
        is_evaluated: It is read as for an evaluation, which may also be one on training data.
        is_loaded: It has a loader. One without may be the whole that others are parts of.
        path: Where it is in the program. Of several folds, the nearest is compared.
    """

    name: str | None
    is_evaluated: bool = False
    is_loaded: bool = False
    path: tuple[str, ...] = ()

    @property
    def is_held_out(self) -> bool:
        return self.is_evaluated if self.name is None else self.name != "training"


@dataclass
class _Digests:
    """Of each item, a digest or else 0, and how many values it has, or 0 if they are all equal.

    `letters` counts those of its texts of a few words, and `names` is a sample of those texts.
    """

    digests: "array.array[int]" = field(default_factory=lambda: array.array("Q"))
    sizes: "array.array[int]" = field(default_factory=lambda: array.array("Q"))
    letters: bytearray = field(default_factory=bytearray)
    sample: list[list[Hashable]] = field(default_factory=list)
    names: set[bytes] = field(default_factory=set)

    def add(self, parts: Sequence["_Part"]) -> None:
        digest = hashlib.blake2b(b"".join(part.digest for part in parts), digest_size=8)
        self.digests.append(int.from_bytes(digest.digest()) if parts else 0)
        self.sizes.append(sum(part.size for part in parts))
        name = b"".join(part.name for part in parts)[-_SAMPLED_LETTERS:]
        self.letters.append(len(name))
        if name and len(self.names) < _SAMPLED_ITEMS:
            self.names.add(name)
        if parts and len(self.sample) < _SAMPLED_ITEMS:
            self.sample.append([value for part in parts for value in part.some_values()])

    def bits_of_names(self) -> Array:
        """For each length, estimate what a name such as a hash holds, which is only one word.

        Letters count only while one does not foretell the next, as it does in a language. Names
        are laid side by side from their ends, since their folders may differ.
        """
        bits, total, found, expected = np.zeros(_SAMPLED_LETTERS + 1), 0.0, 0.0, 0.0
        for at in range(1, max(map(len, self.names), default=0)):
            twos = [(name[-at], name[-at - 1]) for name in self.names if len(name) > at]
            pairs = math.comb(len(twos), 2)
            first, second = (_equal_pairs(letters) for letters in zip(*twos, strict=True))
            if 0 < max(first, second) < _FEW_LETTERS * pairs:
                total += math.log2(pairs / max(first, second))
                found, expected = found + _equal_pairs(twos), expected + first * second / pairs
                if found <= _NEARLY_INDEPENDENT * expected + 1:
                    bits[at + 1 :] = total
        return bits

    def bits_per_value(self) -> float:
        """Estimate it from how often two items agree in one place."""
        places = [Counter(values) for values in itertools.zip_longest(*self.sample)]
        squares = (sum(n * n for n in one.values()) / one.total() ** 2 for one in places)
        return sum(-math.log2(square) for square in squares) / max(len(places), 1)


def _equal_pairs(values: Iterable[Hashable]) -> int:
    return sum(math.comb(count, 2) for count in Counter(values).values())


class _Part(NamedTuple):
    """One array or text of an item. A text's values are its words; if few, it is a `name`."""

    digest: bytes
    values: Any
    size: int
    name: bytes = b""

    @classmethod
    def of(cls, value: Any) -> "_Part":
        if not isinstance(value, str | bytes | os.PathLike):
            numbers = np.asarray(value)
            if numbers.dtype.kind in "biuf":
                return cls._of_numbers(numbers)
            value = repr(numbers.tolist())
        text = value if isinstance(value, bytes) else str(value).encode(errors="replace")
        # Some scripts have no spaces, and neither has a file's content.
        words = text.split() if b" " in text or text.isascii() else list(text[::3])
        name = text if len(words) < _LEAST_VALUES else b""
        return cls(hashlib.blake2b(text, digest_size=8).digest(), words, len(words), name)

    @classmethod
    def _of_numbers(cls, numbers: Array) -> "_Part":
        """Two files may hold the same numbers in other types."""
        if numbers.dtype != np.uint8 or numbers.ndim < 2:
            with np.errstate(over="ignore"):
                numbers = numbers.astype(np.float32 if numbers.dtype.kind == "f" else np.int64)
        flat = numbers.ravel()
        is_blank = flat.size > 1 and flat.min() == flat.max()
        digest = hashlib.blake2b(flat.data, digest_size=8).digest()
        return cls(digest, flat, 0 if is_blank else flat.size)

    def some_values(self) -> Any:
        values = self.values[:: len(self.values) // _SAMPLED_VALUES + 1]
        return np.nan_to_num(values).tolist() if isinstance(values, np.ndarray) else values


def _parts_of(item: Mapping[str, Any]) -> tuple[list[_Part], list[_Part]]:
    """Return all parts, and the main ones: the larger ones, or else all but a row's id."""
    parts, without_id = [], []
    for key in sorted(item):
        value = item[key]
        if isinstance(value, np.ndarray) and value.dtype.kind in TEXT_KINDS:
            value = value.tolist()
        own = [_Part.of(leaf) for _, leaf in leaves_of(value)]
        parts += own
        without_id += [] if _ID.search(key) else own
    return parts, [part for part in parts if len(part.values) >= _LEAST_VALUES] or without_id


class Contents:
    """What one dataset's sequences hold, in a few bytes each. They are compared in six views.

    - `whole`: all keys.
    - `main`: without a label, name or id, in which a copy may differ.
    - `shared`: only the keys that all datasets have, since test data may lack its label.
    - `stored`: as the source has them, since augmentation makes equal sequences differ.
    - `file`: the bytes of a picture or recording, which two datasets may scale differently.
    - `place`: which file or row they are, where that is known.
    """

    def __init__(self, role: Role, shared: Collection[str] = ()) -> None:
        self.role, self._shared = role, shared
        self.tags = Strings()
        self.views = {name: _Digests() for name in _VIEWS}

    def note(self, seq: Seq, rows: Rows | Stream, index: int) -> None:
        stored, place, content = None, None, b""
        if isinstance(rows, Rows):
            source, at = source_of(rows, index)
            for file, row, _ in source.locate(at) if isinstance(source, _IN_FILES) else ():
                place = (real := _real_path(file)) and f"{real}:{row}"
                if real and isinstance(source, FolderRows):
                    content = Path(real).read_bytes()
            if not rows.exact_lengths:  # A function lies between them.
                with contextlib.suppress(Exception):
                    stored = source.read(at)
        self.add(seq, stored, place, content)

    def add(
        self, seq: Seq, stored: Mapping[str, Any] | None, place: str | None, file: bytes = b""
    ) -> None:
        self.tags.extend([seq.tag.encode(errors="replace")])
        parts, main = _parts_of(seq)
        self.views["whole"].add(parts)
        self.views["main"].add(main)
        self.views["shared"].add(_parts_of({key: seq[key] for key in self._shared})[1])
        self.views["stored"].add(main if stored is None else _parts_of(stored)[1])
        self.views["file"].add([_Part.of(np.frombuffer(file, np.uint8)[None])] if file else [])
        self.views["place"].add([_Part.of(place)] if place else [])


@functools.lru_cache(64)
def _real_path(name: str) -> str | None:
    """A table in memory has a name too, which others share."""
    path = os.path.expanduser(name)
    return os.path.realpath(path) if os.path.isfile(path) else None


@dataclass(frozen=True)
class Overlap:
    """Of `count` held-out sequences, `pairs` has those in training, with their tags there.

    So many more are equal to one there `by_chance`.
    """

    held_out: str
    training: str
    count: int
    pairs: list[tuple[str, str]]
    by_chance: int


def compare(datasets: Mapping[str, Contents], *, are_whole: bool) -> list[Overlap]:
    """Compare each held-out dataset with its training data. `are_whole`: all of each was read."""
    roles = {name: one.role for name, one in datasets.items() if len(one.tags)}
    found = []
    held_out = [name for name, role in roles.items() if role.is_held_out]
    for name in held_out:
        for other in _training_data_for(roles[name], roles):
            held, trained = datasets[name], datasets[other]
            matches, share, share_of_training = _matches(held, trained)
            if share >= _NEARLY_ALL and not (roles[other].name or roles[other].is_loaded):
                continue  # That is the whole, and no training data.
            if roles[name].name != "held out":
                # A program may also score its training data, a part of that, or all its data.
                is_only_one = roles[name].name == "evaluation" and len(held_out) == 1
                is_a_part = share >= _NEARLY_ALL and not is_only_one
                if is_a_part or share_of_training >= _NEARLY_ALL or not are_whole:
                    continue
            pairs = [(held.tags[at], trained.tags[matches[at]]) for at in sorted(matches)]
            count = len(held.tags)
            found.append(Overlap(name, other, count, pairs, round(share * count) - len(pairs)))
    return found


def _training_data_for(held_out: Role, roles: Mapping[str, Role]) -> list[str]:
    def rank(role: Role) -> tuple[object, ...]:
        same = map(operator.eq, role.path, held_out.path)
        nearness = sum(itertools.takewhile(bool, same))
        return bool(role.name or role.is_loaded), not role.is_evaluated, nearness, bool(role.name)

    ranks = {name: rank(role) for name, role in roles.items() if not role.is_held_out}
    return [name for name in ranks if ranks[name] == max(ranks.values())]


def _matches(held: Contents, trained: Contents) -> tuple[dict[int, int], float, float]:
    """Return each match that is no chance, and the shares of both that have any equal at all."""
    matches: dict[int, int] = {}
    in_training, in_held = np.zeros(len(held.tags), bool), np.zeros(len(trained.tags), bool)
    for view, own in held.views.items():
        other = trained.views[view]
        ours, theirs = np.array(own.digests), np.array(other.digests)
        known, firsts, counts = np.unique(theirs, return_index=True, return_counts=True)
        is_shared = np.isin(ours, known) & (ours > 0)
        in_training |= is_shared
        in_held |= np.isin(theirs, ours) & (theirs > 0)
        # As often as a training item has a twin, a new one has one too.
        repeats = int(counts[(counts > 1) & (known > 0)].sum())
        total = int(np.count_nonzero(theirs))
        chance = (repeats + 1) / (total + 1)
        needed: float = _BITS_BEYOND_DOUBT
        # Repeats that the held-out data does not share are copies, as from oversampling.
        if repeats <= _FEW_REPEATS * total or 4 * is_shared.mean() < chance > _SOME_REPEATS:
            needed = math.log2(len(ours) * len(theirs)) + _SPARE_BITS
        is_sure = np.array(own.sizes) * other.bits_per_value() >= needed
        is_sure |= other.bits_of_names()[np.array(own.letters)] >= needed
        # A source's small rows may be mere numbers, by which a function finds the real data. And
        # where repeats are common, their rate differs between healthy parts.
        share = float(is_shared.mean())
        is_much = view == "whole" and chance <= _SOME_REPEATS and share > 5 * chance
        is_much = is_much and is_beyond_luck(share, len(ours), chance)
        if view == "place":  # One file may hold many items.
            is_sure = np.isin(ours, known[counts == 1])
        for at in np.flatnonzero(is_shared & (is_sure | is_much)).tolist():
            matches.setdefault(at, firsts.item(known.searchsorted(ours[at])))
    return matches, float(in_training.mean()), float(in_held.mean())
