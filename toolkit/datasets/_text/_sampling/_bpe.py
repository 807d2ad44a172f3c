"""Subwords that are found in the vocabulary alone, in another way each time."""

from typing import Any, ClassVar

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._bytes import FilePath
from toolkit.datasets._text._vocabulary import Ids, Vocabulary


class SamplingBytePairEncoding(Vocabulary):
    """Cuts each word into known pieces: the longest that fit, or at random shorter ones.

    Args:
        vocab_file: A dict from piece to id, or one piece per line.
        breadth_prob: The chance, wherever a piece could end or go on, that it ends.
        label_postfix_merge_symbol: Ends all but a word's last piece. The default is `@@`.
        word_prefix_symbol: Instead of that, starts each word, as `\u2581` does in SentencePiece.
    """

    breadth_prob: float

    _refused_options: ClassVar = {"single_whitespace_split": "pieces never hold whitespace"}

    def __init__(
        self,
        vocab_file: FilePath | None = None,
        breadth_prob: float = 0.0,
        *,
        label_postfix_merge_symbol: str | None = None,
        word_prefix_symbol: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(vocab_file, single_whitespace_split=False, **options)
        if not isinstance(breadth_prob, int | float) or not 0 <= breadth_prob <= 1:
            raise ToolkitValueError(
                f"SamplingBytePairEncoding: breadth_prob must be from 0 to 1; "
                f"found {breadth_prob!r}."
            )
        if label_postfix_merge_symbol and word_prefix_symbol:
            raise ToolkitValueError(
                "SamplingBytePairEncoding takes label_postfix_merge_symbol or word_prefix_symbol; "
                "found both."
            )
        self.breadth_prob = breadth_prob
        self._draws = breadth_prob > 0
        self._word_start = word_prefix_symbol or ""
        self._joiner = "" if word_prefix_symbol else label_postfix_merge_symbol or "@@"
        self._longest = max(map(len, self._ids))

    def encode(self, text: str, rng: np.random.Generator | None = None) -> list[int]:
        """Return the ids of `text`, followed by `seq_postfix`. Without `rng`, nothing is drawn."""
        ids = []
        for word in text.split():
            if pieces := self._cut(self._word_start + word, rng):
                ids += pieces
            elif self.unknown_label_id is not None:
                ids.append(self.unknown_label_id)
            else:
                raise DataError(
                    f"{word!r} cannot be cut into pieces of {self!r}. Add its characters, or set "
                    "unknown_label."
                )
        return [*ids, *self.seq_postfix]

    def decode(self, ids: Ids) -> str:
        """Return the text of some ids, with the pieces joined into words."""
        if self._word_start:
            return "".join(self._names(ids)).replace(self._word_start, " ").strip()
        return super().decode(ids).replace(f"{self._joiner} ", "").removesuffix(self._joiner)

    def _cut(self, word: str, rng: np.random.Generator | None) -> list[int]:
        # From the back: at each place, the pieces after which the rest of the word can be cut too.
        choices: dict[int, list[tuple[int, int]]] = {len(word): []}
        for start in reversed(range(len(word))):
            for end in range(start + 1, min(start + self._longest, len(word)) + 1):
                label = word[start:end] + self._joiner * (end < len(word))
                if end in choices and label in self._ids:
                    choices.setdefault(start, []).append((end, self._ids[label]))
        ids, at = [], 0
        while options := choices.get(at):
            shorter = (each for each in options[:-1] if rng and rng.random() < self.breadth_prob)
            at, number = next(shorter, options[-1])
            ids.append(number)
        return ids
