"""A column of text, read as a vocabulary's ids."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from toolkit.datasets._base._errors import is_excused
from toolkit.datasets._base._spec import Array, Indices, Spec
from toolkit.datasets._tables._columns import Column, Values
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

    def lengths(self) -> Indices:
        return self._lengths

    def sizes(self) -> Indices | None:
        return self._texts.sizes()

    @functools.cached_property
    def _lengths(self) -> Indices:
        lengths = np.zeros(self._count, np.int64)
        for index in range(self._count):
            try:
                (text,) = self._texts.values(np.array([index]))
                lengths[index] = len(self._vocabulary.encode(text))
            except Exception as error:
                self._blame(error, index)
                if not is_excused(error):
                    raise
        return lengths
