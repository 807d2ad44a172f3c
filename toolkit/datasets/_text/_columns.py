"""One key of a text dataset: how a line becomes ids, and the quickest way to count them."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from toolkit.datasets._spec import Array, Indices, Spec
from toolkit.datasets._text._bpe import BytePairEncoding
from toolkit.datasets._text._characters import CharacterTargets, Utf8ByteTargets
from toolkit.datasets._text._cleaning import Cleaner
from toolkit.datasets._text._hugging_face import HuggingFaceTokenizer
from toolkit.datasets._text._lines import TextLines
from toolkit.datasets._text._sentence_pieces import SentencePieces
from toolkit.datasets._text._symbols import SymbolVocabulary
from toolkit.datasets._text._vocabulary import Vocabulary

_BUILT_IN = (
    BytePairEncoding,
    CharacterTargets,
    HuggingFaceTokenizer,
    SentencePieces,
    SymbolVocabulary,
    Utf8ByteTargets,
    Vocabulary,
)


def label_spec(vocabulary: Vocabulary, dtype: npt.DTypeLike) -> Spec:
    """Return the type of a vocabulary's sequences."""
    return Spec(dtype, (None,), vocabulary.num_labels, getattr(vocabulary, "labels", None))


class Column:
    """Lines, encoded by a vocabulary.

    The shortcuts go by a vocabulary's exact class, because a subclass may encode in any way.
    """

    def __init__(
        self,
        lines: TextLines,
        vocabulary: Vocabulary,
        dtype: npt.DTypeLike,
        clean: Cleaner | None = None,
    ) -> None:
        self.lines = lines
        self.vocabulary = vocabulary
        self.spec = label_spec(vocabulary, dtype)
        self.clean = clean
        # Ours give only ids that they have; a user's are checked.
        self.is_built_in = type(vocabulary) in _BUILT_IN

    def encode(self, text: str) -> Sequence[int]:
        """Return one line's ids."""
        return self.vocabulary.encode(self.clean(text) if self.clean else text)

    def count(self, text: str) -> int:
        """Return how many ids `encode` gives."""
        vocabulary = self.vocabulary
        text = self.clean(text) if self.clean else text
        if type(vocabulary) is Utf8ByteTargets:
            return len(text.encode()) + len(vocabulary.seq_postfix)
        if type(vocabulary) is CharacterTargets:
            return len(text) + len(vocabulary.seq_postfix)
        if type(vocabulary) is SymbolVocabulary:
            return len(vocabulary.symbols(text))
        return len(vocabulary.encode(text))

    def count_all(self) -> Indices | None:
        """Return `count` of every line, if there is a way without visiting each."""
        vocabulary = self.vocabulary
        if self.clean or type(vocabulary) is not Vocabulary or vocabulary.single_whitespace_split:
            return None
        return self.lines.word_counts() + len(vocabulary.seq_postfix)

    def encode_all(self, texts: list[str]) -> tuple[Array, Indices] | None:
        """Return the ids of several lines end to end, and their lengths, if NumPy can find them."""
        kind, postfix = type(self.vocabulary), self.vocabulary.seq_postfix
        if self.clean or len(texts) < 4 or kind not in (Utf8ByteTargets, CharacterTargets):
            return None
        if kind is Utf8ByteTargets:
            encoded = list(map(str.encode, texts))
            ids, sizes = np.frombuffer(b"".join(encoded), np.uint8), map(len, encoded)
        else:
            points = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
            ids, sizes = self._ids_of_code_points.take(points, mode="clip"), map(len, texts)
            if (ids < 0).any():
                return None
        lengths = np.fromiter(sizes, np.int64, len(texts))
        if postfix:
            ids = np.insert(ids, lengths.cumsum().repeat(len(postfix)), [*postfix] * len(texts))
        return ids, lengths + len(postfix)

    @functools.cached_property
    def _ids_of_code_points(self) -> Array:
        """The last entry stands for all higher code points. Negative means "has no id"."""
        ids = {ord(label): n for label, n in self.vocabulary._ids.items() if len(label) == 1}
        unknown = self.vocabulary.unknown_label_id
        table = np.full(max(ids, default=0) + 2, -1 if unknown is None else unknown, np.int32)
        table[list(ids)] = list(ids.values())
        return table


class DelayedColumn(Column):
    """Another column one step later: a start label, then all its ids but the last."""

    def __init__(self, original: Column, start: int) -> None:
        super().__init__(original.lines, original.vocabulary, original.spec.dtype, original.clean)
        self._start = start

    def encode(self, text: str) -> Sequence[int]:
        return [self._start, *super().encode(text)][:-1]

    def encode_all(self, texts: list[str]) -> None:
        return None


def end_to_end(sequences: Sequence[Sequence[int]]) -> tuple[Array, Indices]:
    """Return the ids of several sequences in one array, and their lengths."""
    lengths = list(map(len, sequences))
    ids = np.fromiter(itertools.chain.from_iterable(sequences), np.int64, sum(lengths))
    return ids, np.array(lengths, np.int64)
