"""Vocabularies of characters and of bytes."""

from typing import Any, ClassVar

from toolkit.datasets._bytes import FilePath
from toolkit.datasets._text._vocabulary import Ids, Label, Vocabulary

BYTE_LABELS = tuple(map(chr, range(256)))


class CharacterTargets(Vocabulary):
    """One label per character, spaces too.

    Args:
        vocab_file: A dict from character to id, or one character per line.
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
