"""Where a file keeps each chunk of an array.

RETURNN's writer leaves hundreds of thousands of tiny chunks, and h5py lists them with a Python
call each, which takes longer than reading an epoch. Its files index them with the "version 1
B-tree" of the HDF5 format specification, which NumPy reads in bulk. Any other goes through h5py.
"""

import array
import contextlib
import math
import mmap
import struct
from typing import TYPE_CHECKING

import numpy as np

from toolkit.datasets._base._spec import Array, Indices
from toolkit.datasets._hdf._handles import DataFile

if TYPE_CHECKING:
    import h5py

_FEW_CHUNKS = 32
_OBJECT_HEADER = struct.Struct("<BxHxxxxIxxxx")  # Version, messages, their size.
_MESSAGE = struct.Struct("<HHxxxx")  # Kind, size.
_LAYOUT_MESSAGE = 8
_LAYOUT = struct.Struct("<BBxQ")  # Version, class, the tree's address.
_CHUNKED_IN_TREE = (3, 2)
_NODE = struct.Struct("<5sBH16x")  # Signature, level, entries.
_NODE_OF_CHUNKS = b"TREE\1"


def list_chunks(stored: "h5py.Dataset", grid: tuple[int, int], file: DataFile) -> Indices | None:
    """Return each chunk's first byte, in the shape `grid`; None if any is missing or cut off."""
    count, places = math.prod(grid), None
    if count > _FEW_CHUNKS:
        with contextlib.suppress(ValueError, struct.error, OSError):
            places = _read_tree(stored, grid, file)
    if places is None:
        places = _ask_h5py(stored)
    last = file.stamp.size - math.prod(stored.chunks) * stored.dtype.itemsize
    if len(places) != count or places.min() < 0 or places.max() > last:
        return None
    return places.reshape(grid)


def _ask_h5py(stored: "h5py.Dataset") -> Indices:
    places = array.array("q")
    # Chunks come in row-major order, except in newer files where only a later axis is unlimited.
    in_order = stored.maxshape[0] is None or None not in stored.maxshape
    if in_order and hasattr(stored.id, "chunk_iter"):
        stored.id.chunk_iter(lambda chunk: places.append(chunk.byte_offset))
    return np.array(places, np.int64)


def _read_tree(stored: "h5py.Dataset", grid: tuple[int, int], file: DataFile) -> Indices:
    """Raise a `ValueError` on anything but a tree of exactly the chunks in `grid`."""
    import h5py

    if stored.file.id.get_create_plist().get_sizes() != (8, 8):
        raise ValueError("short addresses")
    entry = np.dtype(
        [("size", "<u4"), ("filters", "<u4"), ("corner", "<i8", stored.ndim + 1), ("place", "<i8")]
    )
    with open(file.path, "rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as data:
        data.madvise(mmap.MADV_RANDOM)  # Reading ahead would fetch the data between the nodes.
        root = _find_root(data, h5py.h5g.get_objinfo(stored.id).objno[0])
        leaves = _read_leaves(data, root, entry, math.prod(grid)).reshape(grid)
    corners = leaves["corner"]
    bands, columns = np.ogrid[: grid[0], : grid[1]]
    width = stored.chunks[1] if stored.ndim > 1 else 0
    if (corners[..., 0] != bands * stored.chunks[0]).any() or (
        corners[..., 1] != columns * width
    ).any():
        raise ValueError("other chunks")
    return leaves["place"].flatten().astype(np.int64, copy=False)


def _find_root(data: mmap.mmap, header: int) -> int:
    version, _, size = _OBJECT_HEADER.unpack_from(data, header)
    at = header + _OBJECT_HEADER.size
    end = at + size
    while version == 1 and at < end:
        kind, size = _MESSAGE.unpack_from(data, at)
        at += _MESSAGE.size
        if kind == _LAYOUT_MESSAGE and _LAYOUT.unpack_from(data, at)[:2] == _CHUNKED_IN_TREE:
            return int(_LAYOUT.unpack_from(data, at)[2])
        at += size
    raise ValueError("no such tree")


def _read_leaves(data: mmap.mmap, root: int, entry: np.dtype[np.void], count: int) -> Array:
    """Go down the tree, a whole level at a time."""
    nodes, top = [root], _NODE.unpack_from(data, root)[1]
    for level in range(top, -1, -1):
        found = bytearray()
        for node in nodes:
            signature, own_level, used = _NODE.unpack_from(data, node)
            if (signature, own_level) != (_NODE_OF_CHUNKS, level):
                raise ValueError("not a node")
            start = node + _NODE.size
            found += data[start : start + used * entry.itemsize]
            if len(found) > count * entry.itemsize:
                raise ValueError("too many entries")
        entries = np.frombuffer(found, entry)
        nodes = entries["place"].tolist() if level else []
    return entries
