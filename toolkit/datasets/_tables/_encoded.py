"""A column of text, read as a vocabulary's ids."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from toolkit.datasets._base._spec import Array, Indices, Spec
from toolkit.datasets._tables._columns import Column, Values
from toolkit.datasets._text._counting import count_each
from toolkit.datasets._text._vocabulary import Vocabulary


class Encoded(Column):
    """Encodes each row as it is read. Exact lengths take one pass over all rows.

    Args:
        blame: Adds a row's place to an error.
    """

    def __init__(
        self,
        texts: Values,
        count: int,
        vocabulary: Vocabulary,
        blame: Callable[[Exception, int], None],
    ) -> None:
        labels = getattr(vocabulary, "labels", None)
        self.spec = Spec(np.int32, (None,), vocabulary.num_labels, labels)
        self._texts, self._count, self._vocabulary, self._blame = texts, count, vocabulary, blame

    def frames(self, indices: Indices) -> tuple[Array, Indices]:
        encoded = list(map(self._vocabulary.encode, self._texts.values(indices)))
        lengths = np.array(list(map(len, encoded)), np.int64)
        return np.fromiter(itertools.chain.from_iterable(encoded), np.int64), lengths

    def draw(self, index: int, rng: np.random.Generator | None) -> Array:
        """Return one row's ids. Without `rng`, they are those of `frames`."""
        try:
            (text,) = self._texts.values(np.array([index]))
            ids = self._vocabulary._sample(text, rng) if rng else self._vocabulary.encode(text)
        except Exception as error:
            self._blame(error, index)
            raise
        return np.array(ids, np.int32)

    def lengths(self) -> Indices:
        return self._lengths

    def sizes(self) -> Indices | None:
        return self._texts.sizes()

    @functools.cached_property
    def _lengths(self) -> Indices:
        return count_each(self._count, lambda index: len(self.draw(index, None)))
