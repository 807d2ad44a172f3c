"""The header of NumPy's .npy files."""

import math
import tokenize
import warnings
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

NPY_MAGIC = npy.MAGIC_PREFIX


def read_npy_header(file: BinaryIO, size: int) -> tuple[np.dtype[Any], tuple[int, ...], bool]:
    """Return the dtype, the shape, and whether the order is Fortran's. Stops at the first value.

    Raises a `ValueError` unless the array is no pickle, and fills the file's `size` bytes exactly.
    """
    is_short = npy.read_magic(file) == (1, 0)
    read_header: Any = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's, on a damaged header's syntax.
            shape, by_columns, dtype = read_header(file)
    except (SyntaxError, TypeError, tokenize.TokenError, RecursionError):
        raise ValueError("its header is damaged") from None
    if dtype.hasobject:
        raise ValueError("it holds a pickle, which is never loaded")
    expected = file.tell() + math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or expected != size:
        raise ValueError(
            f"{dtype} of shape {shape} takes {expected} bytes, but there are {size}, so it is "
            "truncated or damaged"
        )
    return dtype, shape, by_columns
