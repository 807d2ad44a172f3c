"""One key of a sequence as text: decoded where a vocabulary or labels allow it."""

import itertools
from collections.abc import Mapping

import numpy as np

from toolkit.datasets._base._spec import Array, describe
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._text._vocabulary import Vocabulary
from toolkit.datasets._wrappers._wrapper import Wrapper

_BYTES = tuple(map(chr, range(256)))  # The labels of text that is stored as UTF-8.


def readable(
    array: Array, key: str, dataset: Dataset | None, *, numbers: int, characters: int
) -> str:
    """Return the dtype, the shape and the start of the content, on one line."""
    text = _decoded(array, key, dataset, characters) or _numbers(array, numbers)
    cut = text[:characters] + "..." * (len(text) > characters)
    return f"{describe(array)} {cut}".rstrip()


def _decoded(array: Array, key: str, dataset: Dataset | None, characters: int) -> str | None:
    if array.dtype.hasobject:
        return repr((array[:characters] if array.ndim else array).tolist())
    if dataset is None or key not in dataset.spec or array.dtype.kind not in "iu" or array.ndim > 1:
        return None
    labels, vocabulary = dataset.spec[key].labels, _vocabulary(dataset, key)
    count = vocabulary.num_labels if vocabulary else len(labels or ())
    if not count:
        return None

    def decode(ids: list[int]) -> str:
        if vocabulary:
            return vocabulary.decode(np.array(ids))
        if labels == _BYTES:
            return bytes(ids).decode(errors="replace")
        gap = "" if np.median([len(label) for label in labels or ()]) <= 1 else " "
        return gap.join((labels or ())[label] for label in ids)

    # A label that has no name is often the very fault that is being looked for.
    runs = itertools.groupby(array.ravel()[:characters].tolist(), lambda label: 0 <= label < count)
    pieces = (repr(decode(list(ids))) if named else _unnamed(list(ids)) for named, ids in runs)
    return " ".join(pieces) + " ..." * (array.size > characters) or "''"


def _unnamed(ids: list[int]) -> str:
    counts = ((label, len(list(same))) for label, same in itertools.groupby(ids))
    return " ".join(f"<{label}>" + f"x{count}" * (count > 1) for label, count in counts)


def _vocabulary(dataset: Dataset, key: str) -> Vocabulary | None:
    """Return the vocabulary that made a key's labels, however deep it is wrapped."""
    own = getattr(dataset, "vocabularies", None)
    if isinstance(own, Mapping) and isinstance(found := own.get(key), Vocabulary):
        return found
    origins = dataset._origins_of(key) if isinstance(dataset, Wrapper) else []
    first, *others = [_vocabulary(*origin) for origin in origins] or [None]
    agree = first and all(other and other.labels == first.labels for other in others)
    return first if agree else None


def _numbers(array: Array, count: int) -> str:
    start = array.ravel()[:count].tolist()
    text = " ".join(f"{number:.4g}" if type(number) is float else str(number) for number in start)
    return text + " ..." * (array.size > len(start))
