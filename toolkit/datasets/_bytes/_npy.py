"""The header of NumPy's .npy files."""

import functools
import io
import math
import tokenize
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

NPY_MAGIC = npy.MAGIC_PREFIX


class NpyHeader(NamedTuple):
    """`start` is the byte of the first value."""

    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    start: int


def read_npy_header(head: bytes, size: int) -> NpyHeader:
    """Raises a `ValueError` unless the array is no pickle, and fills the file's `size` exactly."""
    header = _parse(head[: head.find(b"\n", 10, npy.MAGIC_LEN + 10_000) + 1] or head[:12])
    if header.dtype.hasobject:
        raise ValueError("it holds a pickle, which is never loaded")
    expected = header.start + math.prod(header.shape) * header.dtype.itemsize
    if min(header.shape, default=0) < 0 or expected != size:
        raise ValueError(
            f"{header.dtype} of shape {header.shape} takes {expected} bytes, but there are {size}, "
            "so it is truncated or damaged"
        )
    return header


@functools.lru_cache(4096)  # Parsing takes longer than copying a sample, and shapes repeat.
def _parse(line: bytes) -> NpyHeader:
    file = io.BytesIO(line)
    is_short = npy.read_magic(file) == (1, 0)
    read_header: Any = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
    try:
        shape, is_fortran, dtype = read_header(file)
    except (SyntaxError, TypeError, tokenize.TokenError, RecursionError):
        raise ValueError("its header is damaged") from None
    return NpyHeader(shape, is_fortran, dtype, file.tell())
