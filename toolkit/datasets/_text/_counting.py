"""Finding lengths that no index holds."""

from collections.abc import Callable

import numpy as np

from toolkit.datasets._base._errors import is_excused
from toolkit.datasets._base._spec import Indices


def count_each(size: int, count: Callable[[int], int]) -> Indices:
    """Count each sequence's frames. One that cannot be read, and that the run skips, has none."""
    counts = np.zeros(size, np.int64)
    for index in range(size):
        try:
            counts[index] = count(index)
        except Exception as error:
            if not is_excused(error):
                raise
    return counts
