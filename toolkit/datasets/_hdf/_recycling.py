"""Memory for large batches, used again once nobody holds them.

The allocator hands blocks this large back to the system, and getting them anew costs a page fault
and a pass of zeros for each page: about half as much as filling them with data.
"""

import collections
import contextlib
import math
import weakref
from typing import Any

import numpy as np

from toolkit.datasets._base._spec import Array

_LEAST_BYTES = 1 << 20
_MOST_BYTES = 1 << 27

_spare = collections.deque[Array](maxlen=4)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    if dtype.hasobject or not _LEAST_BYTES <= size <= _MOST_BYTES:
        return np.empty(shape, dtype)
    block = _take_block(size)
    # Through a memoryview, so that every view and tensor keeps `lent` alive and not just `block`.
    lent = np.frombuffer(block.data, dtype, count)
    weakref.finalize(lent, _spare.append, block).atexit = False
    return lent.reshape(shape)


def _take_block(size: int) -> Array:
    with contextlib.suppress(IndexError):  # Another thread took the last one.
        for _ in range(len(_spare)):
            if size <= len(block := _spare.pop()) <= 2 * size:
                return block
            _spare.appendleft(block)
    return np.empty(size + size // 8, np.uint8)  # The next batch may be a little larger.
